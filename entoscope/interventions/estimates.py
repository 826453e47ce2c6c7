"""The first-order estimate of a sweep: each cell's change to the activations, times their gradient."""

import math
from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
import xarray as xr
from torch import Tensor

from entoscope.errors import argument
from entoscope.interventions.branches import Branch
from entoscope.interventions.editor import Editor, as_units
from entoscope.interventions.edits import Edit
from entoscope.interventions.grid import Grid
from entoscope.interventions.runs import Run
from entoscope.model.batching import batches, most_tokens_for
from entoscope.model.gradients import Slopes
from entoscope.model.interface import Model
from entoscope.model.taps import Batch
from entoscope.sites import Site

_NUMBERS_AT_ONCE = 2**23


class _Part(NamedTuple):
    """Edits that are written together at one place, in the same cells."""

    site: Site
    layer: int
    named: tuple[str, ...]
    only: tuple[tuple[str, int], ...]  # its cells, with the layer among them if it is named


def estimate(
    model: Model,
    run: Run,
    edits: list[Edit],
    grid: Grid,
    branch: Branch,
    batch_size: int | None,
    advance: Callable[[int], object],
) -> tuple[np.ndarray, np.ndarray]:
    """The baseline and the estimated effects of one branch of the metric."""
    # Each is written at all its places at once, and the products are then told apart by place.
    whole = [edit._replace(named=tuple(dim for dim in edit.named if not edit.is_named(dim)), only=()) for edit in edits]
    parts: dict[_Part, list[Edit]] = {}
    for edit, written in zip(edits, whole, strict=True):
        for i, layer in enumerate(edit.layers.tolist()):
            only = (*edit.only, ("layer", i)) if edit.is_named("layer") else edit.only
            named = tuple(dim for dim in edit.named if dim != "layer" or not edit.is_named(dim))
            parts.setdefault(_Part(edit.site, layer, named, only), []).append(written)
    _require_additive(parts, grid)
    baseline, effect = np.zeros(len(run.inputs), np.float32), np.zeros(grid.shape, np.float32)
    wanted = grid.wanted().set_dims(grid.sizes).values
    for prompts in map(np.array, batches(model, branch.lengths, batch_size, most_tokens_for(model) // 2)):
        editor = Editor(model, whole, prompts)
        batch, found = branch.slopes(model, prompts, run.edits, editor.places)
        total = xr.Variable(tuple(grid.sizes), np.zeros((len(prompts), *grid.shape[1:]), np.float32))
        for part, together in parts.items():
            cells = total.isel(dict(part.only))
            cells += _products(editor, part, together, grid, batch, found)
        baseline[prompts], effect[prompts] = found.result.cpu().numpy(), np.where(wanted[prompts], total.values, np.nan)
        advance(int(wanted[prompts].sum()))
    return baseline, effect


def _products(
    editor: Editor, part: _Part, edits: Sequence[Edit], grid: Grid, batch: Batch, found: Slopes
) -> xr.Variable:
    """Over `prompt` and what the part names, but for the layer."""
    site, count = part.site, len(batch.prompts)
    x, gradient = (each[site.name, part.layer].float() for each in (found.activations, found.gradients))
    x = torch.zeros_like(x) if all(edit.kind == "add" for edit in edits) else x  # which rounds less
    sizes = {"prompt": count} | {dim: grid.sizes[dim] for dim in edits[0].named}
    axes = {"position": 1, "head": 2, site.axes[-1]: 3}
    named = {axis: dim for axis, dim in axes.items() if axis in part.named and axis in site.places}
    pieces, step = [], max(_NUMBERS_AT_ONCE // x[0].numel(), 1)
    for start in range(0, math.prod(sizes.values()), step):
        flat = np.arange(start, min(start + step, math.prod(sizes.values())))
        rows, *indices = np.unravel_index(flat, tuple(sizes.values()))
        own, before = Batch(batch.tokens[rows], batch.prompts[rows], batch.positions[rows]), x[rows]
        after = editor.write(
            list(edits), part.layer, rows, dict(zip(edits[0].named, indices, strict=True)), before, own
        )
        products = as_units(after.sub_(before).mul_(gradient[rows]), site)
        for dim in {1, 2, 3} - set(named.values()):
            products = products.sum(dim, keepdim=True)
        for axis, dim in named.items():
            products = _at_labels(products, dim, axis, edits, own.prompts)
        pieces.append(products.cpu())
    shape = (*sizes.values(), *(grid.sizes[axis] for axis in named))
    return xr.Variable((*sizes, *named), torch.cat(pieces).numpy().reshape(shape))


def _at_labels(products: Tensor, dim: int, axis: str, edits: Sequence[Edit], prompts: np.ndarray) -> Tensor:
    if axis not in edits[0].tokens:
        held = edits[0].heads if axis == "head" else edits[0].units
        return products if held is None else products.index_select(dim, torch.tensor(held, device=products.device))
    index = torch.tensor(np.max([edit.tokens[axis][prompts] for edit in edits], axis=0), device=products.device)
    index = index.view(len(index), *(-1 if i == dim else 1 for i in (1, 2, 3)))
    last = products.shape[dim] - 1  # a versus may be shorter than the target
    return products.take_along_dim(index.clamp(0, last), dim) * ((index >= 0) & (index <= last))


def _require_additive(parts: dict[_Part, list[Edit]], grid: Grid) -> None:
    """Additions add up. Whatever is overwritten must not follow another of its cell's edits, which it would undo."""
    dims = list(dict.fromkeys(dim for part in parts for dim, _ in part.only))
    shape = [grid.sizes[dim] for dim in dims]
    overwrites, count = np.zeros(shape, bool), np.zeros(shape, int)
    sites: dict[Hashable, np.ndarray] = {}
    families: dict[Hashable, np.ndarray] = {}
    for part, edits in parts.items():
        if "neuron" in part.named and any(edit.kind == "remove" for edit in edits):
            raise ValueError(
                f"To remove a direction from one neuron zeroes it. Use replace, or {argument('method', 'exact')}."
            )
        cells: Any = (*(dict(part.only).get(dim, slice(None)) for dim in dims), ...)
        overwrites[cells] |= any(edit.kind != "add" for edit in edits)
        count[cells] += 1
        side_by_side = frozenset((part.site.name, *part.site.partners))
        for table, key in ((sites, part.site.name), (families, side_by_side)):
            table.setdefault((key, part.layer), np.zeros(shape, bool))[cells] = True
    if (overwrites & ((sum(families.values()) > 1) | (sum(sites.values()) < count))).any():
        raise ValueError(
            "A cell of this sweep replaces or removes in several layers, or at sites that follow one another, and "
            f"such effects do not add. Name 'layer' in over, or use {argument('method', 'exact')}."
        )
