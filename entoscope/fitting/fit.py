"""Fitting translators. A tuned lens is least squares, then a short refinement; docs/translators.md has the method."""

import itertools
from collections.abc import Callable, Iterable
from typing import Any, Literal, NamedTuple

import numpy as np
import torch
import xarray as xr
from jaxtyping import Float
from torch import Tensor

from entoscope.errors import argument, require_count
from entoscope.fitting.evaluation import checked_readout, measure
from entoscope.fitting.jacobian import DEFAULT_TOKENS, fit_jacobian
from entoscope.fitting.prompting import examples_from, framed_prompts, until
from entoscope.fitting.sampling import sample, sampled_states
from entoscope.fitting.states import Example, Replay, States, model_windows, residual_states, tokens_in
from entoscope.kernels.devices import Device, plain_arithmetic, to_tensor
from entoscope.kernels.readout import Readout
from entoscope.kernels.refinement import Refiner
from entoscope.kernels.regression import LeastSquares
from entoscope.model.forms import as_model
from entoscope.model.interface import Model
from entoscope.progress import progress_bar
from entoscope.text.encoder import Encoder
from entoscope.text.prompts import with_bos
from entoscope.translators.files import translator_dataset

_TUNED_TOKENS, _REFINE = 160_000, 0.3
_SAMPLED_FROM = 8  # times max_tokens
_MOST_HELD_OUT = 3072


class _Text(NamedTuple):
    training: Iterable[States]
    held_out: list[Example]
    tokens: int  # in `training`
    refined: int  # how many of its first tokens the refinement goes over


def fit_translators(
    model: Any,
    texts: Any = None,
    *,
    method: Literal["tuned", "jacobian"] = "tuned",
    max_tokens: int | None = None,
    seed: int | None = None,
    window: int = 128,
    refine: float | None = None,
    tokenizer: Any = None,
    device: Device = None,
    progress: bool | None = None,
) -> xr.Dataset:
    """Fit a translator for each residual state of `model`.

    Args:
        model: Anything that `record` takes.
        texts: Anything that `record` takes as prompts; a text file is running text. Strings are joined and
            cut into windows, half of which get a BOS. Token ids are taken as given. None samples text from the model.
            A masked model or an encoder-decoder needs text, and takes each string alone, with its special tokens. The
            one has some tokens masked; the other is fitted on answers that it samples, which `max_tokens` counts.
        method: A tuned lens, or a Jacobian lens, which takes the sequences in order and holds none out.
        max_tokens: How many tokens to use. A tuned lens takes 160,000 by default, held-out ones included, and draws
            them from the first eight times as many. A Jacobian lens takes far fewer.
        seed: Decides the draw, and any masks or sampled text; 0 by default.
        window: The tokens in a window.
        refine: The fraction of the tokens that a tuned lens's refinement goes over again; 0.3 by default, and 0
            leaves least squares alone.
        tokenizer, device, progress: As in `record`.

    Returns:
        `weight` and `bias`. A tuned lens has the held-out `kl`, `cross_entropy` and `top1` of it and the logit lens,
        as `evaluate_lenses` measures them.

    Example:
        >>> import transformers as hf
        >>> model = hf.GPT2LMHeadModel(hf.GPT2Config(vocab_size=32, n_embd=8, n_layer=2, n_head=2)).eval()
        >>> dict(es.fit_translators(model, max_tokens=1024).weight.sizes)  # on text that the model samples
        {'state': 2, 'd_out': 8, 'd_model': 8}
    """
    if method not in ("tuned", "jacobian"):
        raise ValueError(f"{argument('method', method)} is not known. Give 'tuned' or 'jacobian'.")
    if method == "jacobian" and refine is not None:
        raise ValueError(f"{argument('refine', refine)} is for a tuned lens, not a Jacobian lens. Leave it out.")
    if method == "jacobian" and seed is not None and texts is not None:
        raise ValueError(
            f"{argument('seed', seed)} decides nothing, since a Jacobian lens takes the text in order. Leave it out."
        )
    max_tokens = None if max_tokens is None else require_count("max_tokens", max_tokens)
    seed, window = require_count("seed", 0 if seed is None else seed, 0, 2**63 - 1), require_count("window", window, 2)
    refine = _REFINE if refine is None else refine
    if not (isinstance(refine, int | float) and 0 <= refine <= 1):
        raise ValueError(f"refine={refine!r} is out of range. Give a fraction from 0 to 1.")
    live = as_model(model, device)
    encoder, window = live.encoder(tokenizer), min(window, live.context)
    _require_meaning(live, method, texts)
    if method == "jacobian":
        return _fit_jacobian(live, texts, encoder, window, max_tokens, seed, progress)
    max_tokens = max_tokens or _TUNED_TOKENS
    if texts is None:
        text = _sampled(live, encoder, window, max_tokens, refine, seed)
    elif live.kind == "decoder":
        text = _split(live, _drawn(live, texts, encoder, window, max_tokens, seed), max_tokens, refine)
    else:
        text = _split(live, _prompted(live, texts, encoder, window, max_tokens, seed, progress), max_tokens, refine)
    return _fit_tuned(live, text, seed, progress)


def _require_meaning(model: Model, method: str, texts: Any) -> None:
    if model.kind == "decoder":
        return
    what = f"{model.name!r} is {'a masked model' if model.kind == 'masked' else 'an encoder-decoder'}"
    if method == "jacobian":
        raise ValueError(
            f"{argument('method', method)} averages over a decoder's running text, and {what}. Leave it out, to fit "
            "a tuned lens."
        )
    if texts is None:
        raise ValueError(f"{what}, which cannot write its own text to fit on. Give some, like your prompts.")


def _fit_jacobian(
    model: Model, texts: Any, encoder: Encoder | None, window: int, most: int | None, seed: int, progress: bool | None
) -> xr.Dataset:
    most = most or DEFAULT_TOKENS
    if texts is None:
        model.verify()
        sequences = [ids for ids, _ in sample(model, encoder, most, window, seed, states=False)]
    else:
        given = model_windows(model, texts, encoder, window, most)
        sequences = [_bos_if_odd(index, ids, is_text, encoder) for index, (ids, is_text) in enumerate(given)]
    if not sequences:
        raise ValueError("There is no text to fit on. Give some, or leave it out to sample it from the model.")
    return fit_jacobian(model, sequences, progress)


def _fit_tuned(live: Model, text: _Text, seed: int, progress: bool | None) -> xr.Dataset:
    readout, held_out, again = checked_readout(live), text.held_out, Replay(live)
    sizes = text.tokens, text.refined, tokens_in(held_out)

    with plain_arithmetic(), progress_bar(progress, "Fitting", sum(sizes), " tokens") as bar:
        maps, whiteners = _least_squares(live, text, again, readout, bar.update)
        candidates = {"least squares": maps}
        if again.tokens:
            bar.total += again.tokens - text.refined  # it is whole batches
            refiner = Refiner(
                maps, whiteners, readout, to_tensor(live.readout_numbers()[0]["unembedding"], live.device), seed
            )
            done = 0
            for batch in again.drain():
                refiner.step(batch.states, batch.final, left=1 - done / again.tokens)
                done += tokens_in(batch.examples)
                bar.update(tokens_in(batch.examples))
            candidates["refined"] = refiner.maps
        identity = torch.eye(live.d_model, dtype=torch.float32, device=live.device)
        lenses = {
            name: {i: (m[:, :-1] - identity, m[:, -1]) for i, m in enumerate(ms)} for name, ms in candidates.items()
        }
        scores = measure(live, held_out, {"logit": None, **lenses}, bar.update, drop_losers=True)

    best = scores["kl"].fillna(np.inf).idxmin("lens")
    weight, bias = (np.zeros((live.n_layers, *shape), np.float32) for shape in (identity.shape, identity.shape[:1]))
    for state, name in enumerate(best.values):
        if name in lenses:
            weight[state], bias[state] = (part.cpu().numpy() for part in lenses[name][state])
    facts = live.facts()
    attrs = {
        "base_model_name_or_path": live.name,
        "base_model_revision": facts["revision"],
        "base_model_fingerprint": facts["fingerprint"],
        "num_hidden_layers": live.n_layers,
        "compatibility_mode": facts["compatibility_mode"],
        "tokens": sizes[0],
        "held_out_tokens": sizes[2],
    } | ({"held_out_masks": scores.attrs["tokens"]} if live.kind == "masked" else {})
    kept = xr.DataArray([["logit"] * live.n_layers, best.values], dims=("kept", "state"))
    report = scores.sel(lens=kept).drop_vars("lens").rename(kept="lens")
    report = report.assign_coords(lens=np.array(["logit", "tuned"], dtype=object))
    return translator_dataset(weight, bias, np.arange(live.n_layers), attrs).assign(report.data_vars)


def _drawn(model: Model, texts: Any, encoder: Encoder | None, window: int, max_tokens: int, seed: int) -> list[Example]:
    """Sequences of `texts`, in random order."""
    pool = list(model_windows(model, texts, encoder, window, _SAMPLED_FROM * max_tokens))
    drawn: list[np.ndarray] = []
    total = 0
    for index in np.random.default_rng(seed).permutation(len(pool)):
        ids, is_text = pool[index]
        drawn.append(_bos_if_odd(len(drawn), ids, is_text, encoder)[: max_tokens - total])
        if (total := total + len(drawn[-1])) == max_tokens:
            break
    return list(map(Example, drawn))


def _prompted(
    model: Model, texts: Any, encoder: Encoder | None, window: int, max_tokens: int, seed: int, progress: bool | None
) -> list[Example]:
    """The same for a masked model or an encoder-decoder."""
    pool = list(until(_SAMPLED_FROM * max_tokens, framed_prompts(model, texts, encoder, window), len))
    checked_readout(model)
    shuffled, drawn = (pool[i] for i in np.random.default_rng(seed).permutation(len(pool))), []
    with progress_bar(progress, "Preparing", max_tokens, " tokens") as bar:
        for example in examples_from(model, shuffled, encoder, seed, max_tokens):
            drawn.append(example)
            bar.update(len(example.ids))
    return drawn


def _split(model: Model, drawn: list[Example], max_tokens: int, refine: float) -> _Text:
    held = _held_out(model, [len(example.ids) for example in drawn], max_tokens)
    # Translators that were fitted at masks alone would be worse than none at the other positions.
    training = [example._replace(read=None) for example in drawn[held:]]
    again = round(refine * len(training))
    batches = itertools.chain(residual_states(model, training[:again]), residual_states(model, training[again:]))
    return _Text(batches, drawn[:held], tokens_in(training), tokens_in(training[:again]))


def _sampled(model: Model, encoder: Encoder | None, window: int, max_tokens: int, refine: float, seed: int) -> _Text:
    """The model's own text. Most of it is sampled only as the fit asks for it."""
    held = _held_out(model, [min(window, left) for left in range(max_tokens, 0, -window)], max_tokens)
    checked_readout(model)
    sequences = sample(model, encoder, max_tokens, window, seed, states=True)
    held_out, tokens = [Example(ids) for ids, _ in itertools.islice(sequences, held)], max_tokens - held * window
    return _Text(sampled_states(model, sequences, window), held_out, tokens, round(refine * tokens))


def _bos_if_odd(index: int, ids: np.ndarray, is_text: bool, encoder: Encoder | None) -> np.ndarray:
    if is_text and index % 2 and encoder and encoder.has_bos:
        return np.array(with_bos(ids.tolist(), encoder.bos)[: len(ids)], ids.dtype)
    return ids


def _held_out(model: Model, lengths: list[int], max_tokens: int) -> int:
    """How many of the first sequences to hold out."""
    needed, total = max(16 * (model.d_model + 1), 1024), sum(lengths)
    if total < needed or len(lengths) < 2:
        remedy = f"Raise {argument('max_tokens')} above {max_tokens}." if total >= max_tokens else "Give more text."
        size = f"about {needed * 4 // 1000 + 1} kB of English"
        if model.kind == "encoder-decoder":  # whose answers may be far shorter than the prompts that were drawn
            size = "of its answers"
            remedy = remedy if total >= max_tokens else f"Give more prompts, or raise {argument('max_tokens')}."
        raise ValueError(
            f"There are {total:,} tokens to fit on, and {model.name!r} needs at least {needed:,} ({size}), in two "
            f"sequences or more. {remedy}"
        )
    enough = np.searchsorted(np.cumsum(lengths), min(_MOST_HELD_OUT, total // 10))
    return min(int(enough) + 1, len(lengths) - 1)


def _least_squares(
    model: Model, text: _Text, again: Replay, readout: Readout, advance: Callable[[int], object]
) -> tuple[Float[Tensor, "state d_out d_in"], Float[Tensor, "state d_in d_in"]]:
    """Regress the normalised final state, at the final state's usual size, on each state."""
    sums, usual = LeastSquares(model.n_layers, model.d_model, model.device), None
    for batch in text.training:
        if again.tokens < text.refined:
            again.add(batch)
        target = batch.final
        if readout.norm:
            inverse_scale = readout.norm.inverse_scale(target)
            usual = inverse_scale.median() if usual is None else usual
            target = readout.norm.centred(target) * (inverse_scale / usual)
        sums.update(batch.states, target)
        advance(tokens_in(batch.examples))
    return sums.solve()
