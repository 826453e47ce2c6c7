"""Writing edits into a pass, whose rows may each be another cell of a sweep."""

import functools
import itertools
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np
import torch
from einops import rearrange
from jaxtyping import Float
from torch import Tensor

from entoscope.interventions.edits import KINDS, Cells, Edit
from entoscope.kernels.devices import to_tensor
from entoscope.kernels.projections import without_span
from entoscope.model.checks import Place
from entoscope.model.interface import Model
from entoscope.model.reaching import Prepared
from entoscope.model.taps import Batch, Tap, first_block
from entoscope.model.write_checks import visible_keys
from entoscope.sites import SITES, Site

Units = Float[Tensor, "row position head unit"]  # a unit is a neuron, an expert, or a pattern's key

_NUMBERS_AT_ONCE = 2**22
_ROUNDING = 4e-6  # between two passes over the same tokens, relative to a vector


class _Touched(NamedTuple):
    """The rows and columns of a batch that an edit is written at, one entry each."""

    rows: np.ndarray
    columns: np.ndarray
    positions: np.ndarray
    lasts: np.ndarray  # the last position of each one's row
    along: dict[str, np.ndarray]  # indices along `prompt`, `position` and the named dimensions of the edit

    def take(self, chosen: np.ndarray) -> "_Touched":
        index = {name: each[chosen] for name, each in self.along.items()}
        return _Touched(self.rows[chosen], self.columns[chosen], self.positions[chosen], self.lasts[chosen], index)


class Editor:
    """The edits of a few prompts, whose values it holds once they are read. A row is a place among those prompts."""

    def __init__(self, model: Model, edits: Sequence[Edit], prompts: np.ndarray) -> None:
        self._model, self._prompts = model, prompts
        self._tables: dict[tuple[int, int], tuple[list[str], Tensor]] = {}
        self.places: dict[Place, list[Edit]] = {}
        for edit in sorted(edits, key=lambda edit: (edit.stage, KINDS.index(edit.kind))):
            for layer in edit.layers.tolist():
                self.places.setdefault((edit.site.name, layer), []).append(edit)

    def taps(self, rows: np.ndarray | None = None, cells: Cells | None = None) -> list[Tap]:
        """For a batch of these rows; by default each prompt once."""
        rows, cells = np.arange(len(self._prompts)) if rows is None else rows, cells or {}
        taps = []
        for (name, layer), edits in self.places.items():
            if edits := [edit for edit in edits if edit.applies(layer, cells, len(rows)).any()]:
                site, write = SITES[name], functools.partial(self.write, edits, layer, rows, cells)
                has_mask = site.is_pattern and site.keys(self._model.kind) != "source"
                act = Prepared(write, functools.partial(self._find_mask, layer)) if has_mask else write
                taps.append(Tap(site, layer, act, writes=True))
        return taps

    def _find_mask(self, layer: int, batch: Batch) -> None:
        self._model.first_visible_keys(layer, int(batch.positions.max()) + 1)

    def first_changes(
        self, rows: np.ndarray, cells: Cells, positions: np.ndarray, baseline: Mapping[Place, Tensor]
    ) -> tuple[np.ndarray, np.ndarray]:
        """For each row, the first block and column that differ from the baseline's; past the last if none does."""
        blocks, columns = np.full(len(rows), self._model.n_layers), np.full(len(rows), positions.shape[1])
        for (name, layer), edits in self.places.items():
            site, block = SITES[name], first_block(SITES[name], layer)
            for edit in edits:
                touched = self._touched(edit, layer, rows, cells, positions)
                touched = touched.take((touched.columns < columns[touched.rows]) | (block < blocks[touched.rows]))
                before = as_units(baseline[name, layer], site)
                step = max(_NUMBERS_AT_ONCE // before[0, 0].numel() // self._table(edit, layer)[1].shape[-3], 1)
                for start in range(0, len(touched.rows), step):
                    part = touched.take(np.arange(start, min(start + step, len(touched.rows))))
                    values = self._values(edit, layer, part, before)
                    if edit.kind == "replace":
                        old = torch.where(values[:, 0].isnan(), 0, before[rows[part.rows], part.columns].float())
                        changed = _size(values[:, 0].nan_to_num() - old) > _ROUNDING * _size(old)
                    else:
                        changed = values.nan_to_num().flatten(1).any(1)
                    part = part.take(changed.cpu().numpy())
                    np.minimum.at(columns, part.rows, part.columns)
                    np.minimum.at(blocks, part.rows, block)
        return blocks, columns

    def write(self, edits: list[Edit], layer: int, rows: np.ndarray, cells: Cells, x: Tensor, batch: Batch) -> Tensor:
        site, result = edits[0].site, x.clone(memory_format=torch.contiguous_format)
        units = as_units(result, site)
        for (_, kind), alike in itertools.groupby(edits, lambda edit: (edit.stage, edit.kind)):
            found = [(edit, self._touched(edit, layer, rows, cells, batch.positions)) for edit in alike]
            found = [(edit, touched) for edit, touched in found if len(touched.rows)]
            if kind == "remove":
                self._remove(found, layer, units)
            for edit, touched in found if kind != "remove" else ():
                old, values = units[touched.rows, touched.columns], self._values(edit, layer, touched, units)[:, 0]
                new = torch.where(values.isnan(), old, values if kind == "replace" else old + values).to(old.dtype)
                if old.dtype == torch.float16 and (new.isinf() & old.isfinite()).any():
                    raise ValueError(f"The edit {edit.description} overflows float16. Load the model in another dtype.")
                units[touched.rows, touched.columns] = new
        return result

    def _remove(self, found: list[tuple[Edit, _Touched]], layer: int, units: Units) -> None:
        """Where several are written, it is their joint span that goes."""
        choices, directions = np.full((*units.shape[:2], len(found)), -1), []
        for i, (edit, touched) in enumerate(found):
            keys = [touched.along[dim] for dim in {*edit.named, *self._table(edit, layer)[0]}] or [0 * touched.rows]
            _, first, choice = np.unique(np.stack(keys, 1), axis=0, return_index=True, return_inverse=True)
            choices[touched.rows, touched.columns, i] = choice.ravel()
            directions.append(self._values(edit, layer, touched.take(first), units).nan_to_num())
        rows, columns = np.nonzero((choices >= 0).any(2))
        distinct, which = np.unique(choices[rows, columns], axis=0, return_inverse=True)
        for i, choice in enumerate(distinct):
            span = torch.cat([each[j] for each, j in zip(directions, choice, strict=True) if j >= 0])
            here = rows[which.ravel() == i], columns[which.ravel() == i]
            units[here] = without_span(units[here], span)

    def _touched(self, edit: Edit, layer: int, rows: np.ndarray, cells: Cells, positions: np.ndarray) -> _Touched:
        active = np.flatnonzero(edit.applies(layer, cells, len(rows)))
        positions = positions[active]
        last = positions.max(1, initial=-1, keepdims=True)
        if edit.positions is None:
            which, columns = np.nonzero(positions >= 0)
            slots = 0 * which
        else:
            slots = (
                cells["position"][active, None]
                if edit.is_named("position")
                else np.arange(edit.positions.shape[1])[None]
            )
            wanted = edit.positions[self._prompts[rows[active]][:, None], slots]
            columns = wanted - last + (positions == last).argmax(1, keepdims=True)
            which, slot = np.nonzero((wanted >= 0) & (wanted <= last) & (columns >= 0))
            columns, slots = columns[which, slot], np.broadcast_to(slots, wanted.shape)[which, slot]
        index = {name: cells[name][active[which]] for name in edit.named}
        index |= {"prompt": rows[active[which]], "position": slots}
        return _Touched(active[which], columns, positions[which, columns], last[which, 0], index)

    def _table(self, edit: Edit, layer: int) -> tuple[list[str], Float[Tensor, "*index direction head unit"]]:
        """An edit's values in one layer, and the dimensions that come before the last three."""
        if (id(edit), layer) not in self._tables:
            values, site = edit.values, edit.site
            if site.layered and "layer" in values.dims:
                values = values.isel(layer=edit.layers.tolist().index(layer))
            values = values.isel(prompt=self._prompts, missing_dims="ignore").compute()
            inner = [axis for axis in site.axes if axis in values.dims]
            index = [str(dim) for dim in values.dims if dim in (*edit.named, "prompt", "position") and dim not in inner]
            values = values.transpose(*index, ..., *inner)
            heads = values.sizes.get("head", 1) if "head" in site.axes else 1
            table = values.values.reshape(*values.shape[: len(index)], -1, heads, values.sizes.get(site.axes[-1], 1))
            self._tables[id(edit), layer] = index, to_tensor(table, self._model.device)
        return self._tables[id(edit), layer]

    def _values(
        self, edit: Edit, layer: int, touched: _Touched, like: Units
    ) -> Float[Tensor, "entry direction head unit"]:
        """What is written at each entry, across the site's whole width. NaN is left alone."""
        dims, table = self._table(edit, layer)
        values = table[tuple(touched.along[dim] for dim in dims)] if dims else table
        _, width, n_heads, n_units = like.shape
        heads, units = (
            n if own is None else own.shape[-1] for own, n in ((edit.heads, n_heads), (edit.units, n_units))
        )
        values = values.expand(len(touched.rows), table.shape[-3], heads, units)

        def on_device(array: np.ndarray, pattern: str) -> Tensor:
            return rearrange(torch.tensor(array, device=values.device), pattern)

        for axis, count, pattern in (("head", heads, "e h -> e 1 h 1"), (edit.site.axes[-1], units, "e u -> e 1 1 u")):
            if edit.is_named(axis):
                values = values.where(on_device(touched.along[axis][:, None] == np.arange(count), pattern), torch.nan)
        if edit.heads is not None:
            values = _spread(values, 2, on_device(edit.heads, "h -> 1 1 h 1"), n_heads)
        if not edit.site.is_pattern:
            return values if edit.units is None else _spread(values, 3, on_device(edit.units, "u -> 1 1 1 u"), n_units)
        keys, visible = self._keys(edit.site, layer, touched, width, n_units)
        if edit.units is not None:
            wanted = edit.units[self._prompts[touched.along["prompt"]]]
            columns = np.where((wanted >= 0) & (wanted >= keys[:, :1]), wanted - keys[:, :1], n_units).clip(max=n_units)
            values = _spread(values, 3, on_device(columns, "e u -> e 1 1 u"), n_units + 1)[..., :-1]
        return values.where(on_device(visible, "e u -> e 1 1 u"), torch.nan)

    def _keys(self, site: Site, layer: int, touched: _Touched, width: int, count: int) -> tuple[np.ndarray, np.ndarray]:
        """For each entry of a pattern, the position of each of its `count` keys, and whether it may attend to it."""
        model, queries = self._model, touched.positions[:, None]
        if model.sources and site.keys(model.kind) == "source":
            keys = np.broadcast_to(np.arange(count), (len(queries), count))
            return keys, keys < model.sources.lengths[self._prompts[touched.along["prompt"]], None]
        keys = np.arange(count) + queries - touched.columns[:, None] - count + width  # the last are the queries
        first = model.first_visible_keys(layer, touched.lasts.max() + 1)
        return keys, visible_keys(first, queries, keys, model.kind) & (keys <= touched.lasts[:, None])


def as_units(x: Tensor, site: Site) -> Units:
    """A view of an activation."""
    if site.is_pattern:
        return x.transpose(1, 2)
    return x if "head" in site.axes else x.unsqueeze(2)


def _spread(values: Tensor, dim: int, index: Tensor, size: int) -> Tensor:
    """`values` at `index` along a dimension of this size, and NaN elsewhere."""
    shape = [size if i == dim else own for i, own in enumerate(values.shape)]
    return values.new_full(shape, torch.nan).scatter_(dim, index.expand_as(values), values)


def _size(x: Float[Tensor, "entry head unit"]) -> Float[Tensor, " entry"]:
    return torch.linalg.vector_norm(x, dim=(1, 2))
