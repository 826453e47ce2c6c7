"""An edit as plain numbers, once its labels have been checked against a model and its prompts."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np
import xarray as xr

from entoscope.hashing import digest
from entoscope.memory import require_memory
from entoscope.sites import SITES, Site
from entoscope.store.numbering import sliced

KINDS = ("replace", "remove", "add")  # in the order that they apply

Cells = Mapping[str, np.ndarray]  # for each name in `over`, each row's index along it

_INDICES = ("layers", "positions", "heads", "units")


class Edit(NamedTuple):
    """An index that is None means all of that axis. Along a dimension that `values` lacks, it is repeated."""

    kind: str
    site: Site
    values: xr.Variable  # may be lazy; its prompts are in the run's order
    layers: np.ndarray
    positions: np.ndarray | None  # [prompt, position]; -1 where the prompt has none
    heads: np.ndarray | None
    units: np.ndarray | None  # neurons or experts; or a pattern's keys, as positions are
    stage: int  # a cache's edits come before those of a call on it
    description: str
    mark: str  # a hash of the array that it came from
    named: tuple[str, ...] = ()  # the dimensions of which each cell takes one entry
    only: tuple[tuple[str, int], ...] = ()  # it is in those cells alone that have these indices

    def applies(self, layer: int, cells: Cells, count: int) -> np.ndarray:
        """Which of `count` rows it is written in, in one of its layers."""
        rows = self.layers[cells["layer"]] == layer if self.is_named("layer") else np.ones(count, bool)
        for name, index in self.only:
            rows &= cells[name] == index
        return rows

    @property
    def tokens(self) -> dict[str, np.ndarray]:
        """Its indices into each prompt, along the axes that have them."""
        found = {"position": self.positions, "key_position": self.units if self.site.is_pattern else None}
        return {axis: index for axis, index in found.items() if index is not None}

    def fits(self, sizes: Mapping[str, int]) -> bool:
        """Whether a model with these sizes at its site has its heads, neurons or experts."""
        return all(
            self.values.sizes.get(axis, sizes[axis]) == sizes[axis] if index is None else index.max() < sizes[axis]
            for axis, index in (("head", self.heads), ("neuron", self.units), ("expert", self.units))
            if axis in self.site.axes
        )

    def is_named(self, axis: str) -> bool:
        return axis in self.named and axis in self.site.places


def edits_digest(edits: Sequence[Edit]) -> str | None:
    parts = (
        part
        for edit in edits
        for part in (
            edit.kind,
            edit.site.name,
            edit.mark,
            str(edit.stage),
            *(_text(getattr(edit, n)) for n in _INDICES),
        )
    )
    return digest(*parts) if edits else None


def _text(indices: np.ndarray | None) -> str:
    return "" if indices is None else f"{indices.shape}{digest(np.ascontiguousarray(indices, np.int64))}"


def edit_nodes(edits: Sequence[Edit], *, copy: bool) -> dict[str, xr.Dataset]:
    """As a cache keeps them. Dimensions get names of their own, so that selecting from the cache cannot reach them."""
    nodes = {}
    for i, edit in enumerate(edits):
        values = edit.values.copy(deep=False) if edit.values.ndim else edit.values.set_dims("direction")
        if copy:
            require_memory(4 * values.size, "A copy of this edit", "Pass store=, or edit fewer places.")
            values = xr.Variable(values.dims, np.array(values.values, np.float32))
        attrs = {name: getattr(edit, name) for name in ("kind", "stage", "description", "mark")}
        attrs |= {"site": edit.site.name, "dims": list(map(str, values.dims))}
        values.dims, values.attrs, values.encoding = [f"value_{axis}" for axis in range(values.ndim)], {}, {}
        indices = {name: index for name in _INDICES if (index := getattr(edit, name)) is not None}
        variables = {name: ([f"{name}_{axis}" for axis in range(x.ndim)], x) for name, x in indices.items()}
        node = xr.Dataset(variables | {"value": values}, attrs=attrs)
        nodes[f"edits/{i}"] = node.assign_attrs(sizes=dict(node.sizes))
    return nodes


def kept_edits(cache: xr.DataTree) -> list[Edit]:
    edits = []
    for i in range(len(cache.attrs.get("edits", ()))):
        if f"/edits/{i}" not in cache.groups:
            raise ValueError("This cache has lost the edits that it was made with. Keep the cache whole.")
        node = cache[f"edits/{i}"]
        if cut := [dim for dim, size in node.attrs["sizes"].items() if node.sizes.get(dim) != size]:
            raise sliced(*cut)
        values = node.variables["value"].copy(deep=False)
        values.dims = node.attrs["dims"]
        fields = {name: node.variables[name].values if name in node.variables else None for name in _INDICES}
        fields |= {name: node.attrs[name] for name in ("kind", "stage", "description", "mark")}
        edits.append(Edit(site=SITES[node.attrs["site"]], values=values, **fields))  # type: ignore[arg-type]
    return edits
