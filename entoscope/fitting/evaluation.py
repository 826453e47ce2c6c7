"""How near each lens comes to the model's final prediction."""

from collections.abc import Callable, Iterable, Mapping
from typing import Any

import numpy as np
import torch
import xarray as xr
from einops import repeat
from torch import Tensor

from entoscope.errors import require_count
from entoscope.fitting.prompting import examples_from, framed_prompts
from entoscope.fitting.states import Example, States, model_windows, residual_states, tokens_in
from entoscope.kernels.devices import Device, plain_arithmetic, to_tensor
from entoscope.kernels.projections import translate_vectors
from entoscope.kernels.readout import Readout
from entoscope.kernels.reducer import Query, Reference, reduce_vocabulary
from entoscope.model.forms import as_model
from entoscope.model.inputs import required_encoder
from entoscope.model.interface import Model
from entoscope.progress import progress_bar
from entoscope.sites import BLOCK_INPUT
from entoscope.text.prompts import refuse_bos, with_bos
from entoscope.translators.lookup import Translators, translators_for

Translation = dict[int, tuple[Tensor, Tensor]] | None  # weight and bias by state; None is the logit lens

MEASURES = ("kl", "cross_entropy", "top1")
_CLEAR_AFTER, _CLEAR_LOSS = 1000, 1.03  # tokens, and a ratio of KL


def evaluate_lenses(
    model: Any,
    texts: Any,
    translators: Mapping[str, Translators] | None = None,
    *,
    window: int = 128,
    max_tokens: int | None = None,
    prepend_bos: bool = False,
    tokenizer: Any = None,
    device: Device = None,
    progress: bool | None = None,
) -> xr.Dataset:
    """Compare the logit lens with each named set of translators, on the first `max_tokens` of `texts`.

    Returns means over tokens, by `(lens, state)`: `kl` = KL(final prediction || lens) and `cross_entropy` on the next
    token, in nats, and `top1`, how often the lens's best token is the model's. `texts` is as in `fit_translators`.
    A masked model is measured at masks, and its `cross_entropy` is on the tokens that they hide. An encoder-decoder is
    measured on answers that it samples. Both are the same in every call.

    Windows get no BOS unless `prepend_bos` is set. The other arguments are `fit_translators`'s.

    Example:
        >>> scores = es.evaluate_lenses("gpt2", "The kettle is on the stove, and the tea is in the pot.")
        >>> scores.kl.dims, scores.kl.sel(lens="logit").idxmin().item()  # the last state is nearest the output
        (('lens', 'state'), 11.0)
    """
    translators = {} if translators is None else translators
    if not isinstance(translators, Mapping) or isinstance(translators, xr.Dataset) or "logit" in translators:
        raise ValueError("translators must map names other than 'logit' to translators, as in {'tuned': fitted}.")
    max_tokens = None if max_tokens is None else require_count("max_tokens", max_tokens)
    live = as_model(model, device)
    refuse_bos(live.kind, prepend_bos or None)
    encoder = live.encoder(tokenizer)
    facts = live.facts() | {"tokenizer": encoder.source.name_or_path if encoder else ""}
    lenses = {name: _on_device(translators_for(source, facts), live) for name, source in translators.items()}
    bos = required_encoder(live, encoder)().bos if prepend_bos else None
    examples: Iterable[Example]
    if live.kind == "decoder":
        examples = (
            Example(np.array(with_bos(ids.tolist(), bos)[: live.context]) if is_text else ids)
            for ids, is_text in model_windows(live, texts, encoder, window, max_tokens)
        )
    else:
        examples = examples_from(live, framed_prompts(live, texts, encoder, window), encoder, 0, max_tokens)
    with progress_bar(progress, "Evaluating", max_tokens, " tokens") as bar:
        scores = measure(live, examples, {"logit": None} | lenses, bar.update)
    return scores.assign_coords(model_name=np.array(live.name, dtype=object))


def _on_device(translators: xr.Dataset, model: Model) -> Translation:
    weight, bias = (to_tensor(translators[name].values, model.device) for name in ("weight", "bias"))
    return dict(zip(translators["state"].values.tolist(), zip(weight, bias, strict=True), strict=True))


def checked_readout(model: Model) -> Readout:
    model.verify([BLOCK_INPUT], range(model.n_layers))
    return model.readout()


@plain_arithmetic()
def measure(
    model: Model,
    examples: Iterable[Example],
    lenses: Mapping[str, Translation],
    advance: Callable[[int], object],
    *,
    drop_losers: bool = False,
) -> xr.Dataset:
    """With `drop_losers`, a translator that is clearly behind another lens at its state is read no more, and is NaN."""
    read = list(lenses.values())
    readout, totals = checked_readout(model), np.zeros((len(MEASURES), len(lenses), model.n_layers))
    tokens = predicted = 0
    for batch in residual_states(model, examples):
        totals += _sums(batch, readout, read)
        tokens, predicted = tokens + len(batch.final), predicted + int((batch.targets() >= 0).sum())
        if drop_losers and tokens >= _CLEAR_AFTER:
            behind = totals[0] > _CLEAR_LOSS * np.fmin.reduce(totals[0])
            read = [
                None if lens is None else {state: lens[state] for state in lens if not lost[state]}
                for lens, lost in zip(read, behind, strict=True)
            ]
        advance(tokens_in(batch.examples))
    if not tokens:
        raise ValueError("There is no text to evaluate on. Give some.")
    counts = (tokens, predicted or np.nan, tokens)
    means = {name: (("lens", "state"), total / n) for name, total, n in zip(MEASURES, totals, counts, strict=True)}
    coords = {"lens": np.array(list(lenses), dtype=object), "state": np.arange(model.n_layers)}
    return xr.Dataset(means, coords, {"model_name": model.name, "tokens": tokens})


def _sums(batch: States, readout: Readout, lenses: list[Translation]) -> np.ndarray:
    """`[measure, lens, state]`. A state that a lens has no translator for is NaN."""
    vectors = torch.cat([_translate(state, i, lens) for lens in lenses for i, state in enumerate(batch.states)])
    copies = len(lenses) * len(batch.states)
    rows = repeat(torch.arange(len(batch.final), device=vectors.device), "row -> (copy row)", copy=copies)
    read = reduce_vocabulary(vectors, readout, Query(1, reference=Reference(readout, batch.final, rows)))
    best = reduce_vocabulary(batch.final, readout, Query(1))["token"][rows]
    # The best token's logit and probability give the target's, with no pass that ranks it.
    targets = batch.targets()
    logit = torch.cat([_own_logits(part, targets.clamp(min=0), readout) for part in vectors.split(len(targets))])
    surprise = torch.where(targets[rows] >= 0, read["logit"][:, 0] - logit - read["probability"][:, 0].log(), 0.0)
    agrees = torch.where(read["token"] >= 0, (read["token"] == best).float(), torch.nan)
    values = torch.stack([read["kl"], surprise, agrees[:, 0]]).cpu().double()
    return values.unflatten(1, (len(lenses), len(batch.states), -1)).sum(-1).numpy()


def _own_logits(vectors: Tensor, tokens: Tensor, readout: Readout) -> Tensor:
    """The logit of each row's own token."""
    parts = zip(vectors.split(256), tokens.split(256), strict=True)
    return torch.cat([readout.bind(rows)(columns).diagonal() for rows, columns in parts])


def _translate(vectors: Tensor, state: int, lens: Translation) -> Tensor:
    if lens is None:
        return vectors
    return translate_vectors(vectors, *lens[state]) if state in lens else torch.full_like(vectors, torch.nan)
