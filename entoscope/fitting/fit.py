"""Fitting a tuned lens: least squares, then a short refinement. docs/translators.md has the method."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
import xarray as xr
from jaxtyping import Float
from torch import Tensor

from entoscope.errors import argument, require_count
from entoscope.fitting.evaluation import checked_readout, measure
from entoscope.fitting.states import model_windows, residual_states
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

_SAMPLED_FROM = 8  # times max_tokens
_MOST_HELD_OUT = 3072


def fit_translators(
    model: Any,
    texts: Any,
    *,
    max_tokens: int = 160_000,
    seed: int = 0,
    window: int = 128,
    refine: float = 0.3,
    tokenizer: Any = None,
    device: Device = None,
    progress: bool | None = None,
) -> xr.Dataset:
    """Fit a translator for each residual state of `model`.

    Args:
        model: Anything that `record` takes.
        texts: Anything that `record` takes as prompts; a text file is running text. Strings are joined and
            cut into windows, half of which get a BOS. Token ids are taken as given.
        max_tokens: How many tokens to use, held-out ones included. They are drawn from the first eight times as many.
        seed: Decides the draw.
        window: The tokens in a window.
        refine: The fraction of the tokens that the refinement goes over again; 0 leaves least squares alone.
        tokenizer, device, progress: As in `record`.

    Returns:
        `weight` and `bias`, with the held-out `kl`, `cross_entropy` and `top1` of the logit and tuned lenses.
    """
    max_tokens, seed = require_count("max_tokens", max_tokens), require_count("seed", seed, 0, 2**63 - 1)
    if not (isinstance(refine, int | float) and 0 <= refine <= 1):
        raise ValueError(f"refine={refine!r} is out of range. Give a fraction from 0 to 1.")
    live = as_model(model, device)
    training, held_out = _draw(live, texts, live.encoder(tokenizer), window, max_tokens, seed)
    again = training[: round(refine * len(training))]
    readout, sizes = checked_readout(live), [sum(map(len, part)) for part in (training, again, held_out)]

    with plain_arithmetic(), progress_bar(progress, "Fitting", sum(sizes), " tokens") as bar:
        maps, whiteners = _least_squares(live, training, readout, bar.update)
        candidates = {"least squares": maps}
        if again:
            refiner = Refiner(
                maps, whiteners, readout, to_tensor(live.readout_numbers()[0]["unembedding"], live.device), seed
            )
            done = 0
            for batch in residual_states(live, again):
                refiner.step(batch.states, batch.final, left=1 - done / sizes[1])
                done += len(batch.final)
                bar.update(len(batch.final))
            candidates["refined"] = refiner.maps
        identity = torch.eye(live.d_model, dtype=torch.float32, device=live.device)
        lenses = {
            name: {i: (m[:, :-1] - identity, m[:, -1]) for i, m in enumerate(ms)} for name, ms in candidates.items()
        }
        scores = measure(live, held_out, {"logit": None, **lenses}, bar.update)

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
    }
    kept = xr.DataArray([["logit"] * live.n_layers, best.values], dims=("kept", "state"))
    report = scores.sel(lens=kept).drop_vars("lens").rename(kept="lens")
    report = report.assign_coords(lens=np.array(["logit", "tuned"], dtype=object))
    return translator_dataset(weight, bias, np.arange(live.n_layers), attrs).assign(report.data_vars)


def _draw(
    model: Model, texts: Any, encoder: Encoder | None, window: int, max_tokens: int, seed: int
) -> tuple[list[np.ndarray], list[np.ndarray]]:
    """Sequences to train on and to hold out, in random order."""
    needed = max(16 * (model.d_model + 1), 1024)
    pool = list(model_windows(model, texts, encoder, window, _SAMPLED_FROM * max_tokens))
    drawn: list[np.ndarray] = []
    total = 0
    for index in np.random.default_rng(seed).permutation(len(pool)):
        ids, is_text = pool[index]
        if is_text and len(drawn) % 2 and encoder and encoder.has_bos:
            ids = np.array(with_bos(ids.tolist(), encoder.bos)[: len(ids)])
        drawn.append(ids[: max_tokens - total])
        if (total := total + len(drawn[-1])) == max_tokens:
            break
    if total < needed or len(drawn) < 2:
        remedy = f"Raise {argument('max_tokens', max_tokens)}." if total == max_tokens else "Give more text."
        raise ValueError(
            f"There are {total:,} tokens to fit on, and {model.name!r} needs at least {needed:,} (about "
            f"{needed * 4 // 1000 + 1} kB of English), in two sequences or more. {remedy}"
        )
    enough = np.searchsorted(np.cumsum([len(ids) for ids in drawn]), min(_MOST_HELD_OUT, total // 10))
    held = min(int(enough) + 1, len(drawn) - 1)
    return drawn[held:], drawn[:held]


def _least_squares(
    model: Model, sequences: list[np.ndarray], readout: Readout, advance: Callable[[int], object]
) -> tuple[Float[Tensor, "state d_out d_in"], Float[Tensor, "state d_in d_in"]]:
    """Regress the normalised final state, at the final state's usual size, on each state."""
    sums, usual = LeastSquares(model.n_layers, model.d_model, model.device), None
    for batch in residual_states(model, sequences):
        target = batch.final
        if readout.norm:
            inverse_scale = readout.norm.inverse_scale(target)
            usual = inverse_scale.median() if usual is None else usual
            target = readout.norm.centred(target) * (inverse_scale / usual)
        sums.update(batch.states, target)
        advance(len(target))
    return sums.solve()
