"""Fitting a Jacobian lens (Gurnee et al., 2026). docs/gradients.md has the estimator."""

import functools
from collections.abc import Callable, Iterator

import numpy as np
import torch
import xarray as xr
from einops import einsum, reduce
from jaxtyping import Float
from torch import Tensor

from entoscope.errors import argument
from entoscope.kernels.devices import plain_arithmetic
from entoscope.memory import require_memory
from entoscope.model.checks import Place
from entoscope.model.gradients import differentiating, tracking
from entoscope.model.interface import Model
from entoscope.model.resuming import Prefix, can_share
from entoscope.model.taps import Batch
from entoscope.progress import progress_bar
from entoscope.sites import BLOCK_OUTPUT
from entoscope.translators.files import translator_dataset

DEFAULT_TOKENS = 256  # each costs a backward pass for every dimension of the stream
SKIPPED = 16  # the first positions, whose states are not typical

_CPU_LIMITS, _DEVICE_LIMITS = (1024, 2**30), (8192, 2**32)  # the tokens in a pass, and the bytes that it keeps


def fit_jacobian(model: Model, sequences: list[np.ndarray], progress: bool | None) -> xr.Dataset:
    """Translators for states 1 and up: the mean Jacobian of the final state by each, less the identity.

    Sequences count equally. One of 17 tokens or fewer has no position to average over, and adds nothing.
    """
    usable = [ids for ids in sequences if len(ids) > SKIPPED + 1]
    if not usable:
        raise ValueError(
            f"A Jacobian lens leaves out the first {SKIPPED} tokens of a sequence and the last, so it needs one of at "
            f"least {SKIPPED + 2}, and the longest has {max(map(len, sequences), default=0)}. Give more text, or raise "
            f"{argument('window')} or {argument('max_tokens')}."
        )
    if model.n_layers < 2:
        raise ValueError(f"{model.name!r} has one layer, whose output is the final state. Read it with the logit lens.")
    model.verify()
    shape, tokens = (model.n_layers - 1, model.d_model, model.d_model), sum(map(len, usable))
    require_memory(4 * int(np.prod(shape)), "A Jacobian lens for this model", "Use a machine with more memory.")
    mean = np.zeros(shape, np.float32)
    with plain_arithmetic(), progress_bar(progress, "Fitting", tokens, " tokens") as bar, differentiating(model):
        for ids in usable:
            for outputs, rows in _jacobian_rows(model, ids):
                if not rows.isfinite().all():
                    raise ValueError(f"{model.name!r} computed a gradient that is not finite. Load it in float32.")
                mean[:, outputs] += rows.cpu().numpy() / len(usable)
                bar.update(min(len(ids) * len(outputs) / model.d_model, tokens - bar.n))
    mean -= np.eye(model.d_model, dtype=np.float32)
    facts = model.facts()
    attrs = {
        "lens_type": "jacobian",
        "base_model_name_or_path": model.name,
        "base_model_revision": facts["revision"],
        "base_model_fingerprint": facts["fingerprint"],
        "num_hidden_layers": model.n_layers,
        "compatibility_mode": facts["compatibility_mode"],
        "n_prompts": len(usable),
        "tokens": tokens,
    }
    return translator_dataset(mean, np.zeros(shape[:2], np.float32), np.arange(1, model.n_layers), attrs)


def _jacobian_rows(model: Model, ids: np.ndarray) -> Iterator[tuple[np.ndarray, Float[Tensor, "layer d_out d_model"]]]:
    """One forward pass over a few copies of a sequence. In each backward pass, each copy takes one output dimension."""
    copies = [ids] * _copies(model, len(ids))
    run: Callable[..., Tensor]
    if can_share(model, len(ids)):  # no gradient at a later position goes through the skipped ones
        prefix = Prefix(model, ids[:SKIPPED])
        run, counted = functools.partial(prefix.run, prefix.rest(copies)), slice(0, -1)
    else:
        run, counted = functools.partial(model.run, Batch.of(copies)), slice(SKIPPED, -1)
    seen: dict[Place, Tensor] = {}
    places = [(BLOCK_OUTPUT.name, layer) for layer in range(model.n_layers - 1)]
    final = run(tracking(places, seen), gradients=True)
    is_counted = final.new_zeros(final.shape[1])
    is_counted[counted] = 1
    for start in range(0, model.d_model, len(copies)):
        outputs = np.arange(start, min(start + len(copies), model.d_model))
        chosen = final.new_zeros(len(copies), model.d_model)
        chosen[:, start : start + len(outputs)].fill_diagonal_(1)
        asked = einsum(chosen, is_counted, "copy d_out, position -> copy position d_out")
        found = torch.autograd.grad(final, [seen[place] for place in places], asked, retain_graph=True)
        kept = (gradient[: len(outputs), counted].float() for gradient in found)
        yield outputs, torch.stack([reduce(x, "d_out position d_model -> d_out d_model", "mean") for x in kept])


def _copies(model: Model, length: int) -> int:
    most_tokens, most_bytes = _CPU_LIMITS if model.device.type == "cpu" else _DEVICE_LIMITS
    kept_for_a_token = 4 * model.n_layers * (20 * model.d_model + 2 * model.n_heads * length)
    return int(np.clip(min(most_tokens, most_bytes // kept_for_a_token) // length, 1, model.d_model))
