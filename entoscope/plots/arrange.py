"""Laying any number of dimensions out as the rows and columns of one grid."""

import itertools
import re
from collections.abc import Collection, Hashable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import xarray as xr

from entoscope.plots.models import Labelled, model_of, with_model_names
from entoscope.plots.style import shorten, show_spaces

Dims = str | Sequence[str] | None

_UNITS = ("layer", "expert", "head", "neuron")
SCALARS = ("site", "circuit", "side", *_UNITS, "mark", "position", "target", "token_set")
PANELS = ("model", "mark")  # these stand side by side under headings
_PREFIXES = {"layer": "L", "expert": "E", "head": "H", "neuron": "N", "prompt": "P"}
TOKEN_COORDS = {"position": "input_str_token", "key_position": "key_str_token"}
_NUMERIC = re.compile(r"[-+.,]?\d")


class Side(NamedTuple):
    """The rows or the columns."""

    dims: list[Hashable]
    kept: np.ndarray  # the combinations that hold anything
    labels: list[str]
    panels: list[str]  # the start of each label that names its panel, if there are panels

    @property
    def title(self) -> str:
        return _joined(self.dims)

    @property
    def title_in_panel(self) -> str:
        return _joined(self.dims[_panel_depth(self.dims) :])

    def take(self, indices: np.ndarray) -> "Side":
        panels = [self.panels[i] for i in indices if self.panels]
        return Side(self.dims, self.kept[indices], [self.labels[i] for i in indices], panels)


class Grid(NamedTuple):
    data: xr.Dataset
    rows: Side
    columns: Side

    def values(self, variable: xr.DataArray, *inner: str) -> np.ndarray:
        """`variable` as `[row, column, *inner]`."""
        values = _matrix(variable, self.data, self.rows.dims, self.columns.dims, inner)
        return values[np.ix_(self.rows.kept, self.columns.kept)]


def arrange(data: xr.Dataset, filled: xr.DataArray, x: Dims, y: Dims) -> Grid:
    """Lay out the dimensions of `filled`, less those of size 1. Rows and columns with nothing in them are left out."""
    data = _with_plain_labels(with_model_names(data))
    named = [listed(x), listed(y)]
    for dim in (*named[0], *named[1]):
        if dim not in filled.dims or (dim in named[0] and dim in named[1]):
            raise ValueError(f"{dim!r} cannot be that axis. Give x and y different dimensions among {filled.dims}.")
    single = {dim: 0 for dim, size in filled.sizes.items() if size == 1 and dim not in (*named[0], *named[1])}
    data, filled = data.isel(single), filled.isel(single)
    rest = [dim for dim in filled.dims if dim not in (*named[0], *named[1])]
    across: list[Hashable] = [*named[0]] if x else rest if y else _default_columns(rest)
    down: list[Hashable] = [*named[1], *(dim for dim in rest if dim not in across)]
    present = _matrix(filled, data, down, across, ())
    if not present.any():
        raise ValueError("There is nothing to draw: every cell is empty. Check the selection.")
    return Grid(data, _side(data, down, present.any(1)), _side(data, across, present.any(0)))


def listed(dims: Dims) -> list[str]:
    return [dims] if isinstance(dims, str) else list(dims or ())


def slices(data: Labelled, dims: Sequence[Hashable]) -> Iterator[Labelled]:
    """`data` at each combination of `dims`."""
    data = data.assign_coords({dim: data[dim] for dim in dims if dim not in data.coords})
    for index in np.ndindex(*(data.sizes[dim] for dim in dims)):
        yield data.isel(dict(zip(dims, index, strict=True)))


def members(data: xr.Dataset | xr.DataArray, dim: Hashable) -> list[str] | None:
    """Names such as `L3 H1`, where `dim` merely counts through a list of heads, neurons or packed tokens."""
    axes = ("prompt", *_UNITS, "position")
    along = [name for name in axes if name in data.coords and data[name].dims == (dim,)]
    labels = data[dim].values.tolist()
    if dim in axes or len(along) < 1 + (dim in data.coords) or any(isinstance(each, str | float) for each in labels):
        return None
    parts = [[_name(_PREFIXES.get(name, ""), value) for value in data[name].values.tolist()] for name in along]
    return [" ".join(each) for each in zip(*parts, strict=True)]


def with_member_names(data: Labelled, dims: Sequence[Hashable]) -> tuple[Labelled, list[str]]:
    """`data` with each list among `dims` labelled by its `members`, and those dimensions."""
    lists = {str(dim): names for dim in dims if dim != "row" and (names := members(data, dim))}
    return data.assign_coords(lists), list(lists)


def _joined(dims: list[Hashable]) -> str:
    return " × ".join(str(dim).replace("_", " ") for dim in dims)


def _panel_depth(dims: list[Hashable]) -> int:
    return len(list(itertools.takewhile(PANELS.__contains__, dims[:-1])))


def _with_plain_labels(data: xr.Dataset) -> xr.Dataset:
    """An outer join or an unstack fills a token's text with NaN."""
    texts = (name for name in ("str_token", *TOKEN_COORDS.values()) if name in data.variables)
    return data.assign({name: data.variables[name].fillna("") for name in texts})


def _default_columns(dims: list[Hashable]) -> list[Hashable]:
    if "model" in dims and len(dims) > 1:
        return ["model", *_default_columns([dim for dim in dims if dim != "model"])]
    if {"position", "mark", "row"} & set(dims) and dims != [
        "row"
    ]:  # each prompt has its own tokens, so prompts stand side by side
        order = ("mark", "prompt", "position") if "position" in dims else ("prompt", "mark", "row")
        return [dim for dim in order if dim in dims]
    others = [dim for dim in dims if dim != "layer"]
    return others[-1:] if len(dims) > 1 else []


def _matrix(
    variable: xr.DataArray, data: xr.Dataset, down: list[Hashable], across: list[Hashable], inner: Sequence[str]
) -> np.ndarray:
    sizes = {dim: data.sizes[dim] for dim in (*down, *across, *inner)}
    shape = [int(np.prod([sizes[dim] for dim in dims])) for dims in (down, across)]
    return variable.variable.set_dims(sizes).values.reshape(*shape, *(sizes[dim] for dim in inner))


def _side(data: xr.Dataset, dims: list[Hashable], used: Any) -> Side:
    depth = _panel_depth(dims)
    prefixes = _PREFIXES if len(dims) - depth > 1 else {}
    names = [
        members(data, dim) or [_name(prefixes.get(str(dim), ""), value) for value in data[dim].values.tolist()]
        for dim in dims
    ]
    panels = [" ".join(combination[:depth]) for combination in itertools.product(*names)]
    labels = [" ".join(combination[depth:]) for combination in itertools.product(*names)]
    for dim, coord in TOKEN_COORDS.items():
        if coord in data.coords and data[coord].dims and set(data[coord].dims) <= set(dims) and dim in data.coords:
            if dim not in dims and len(set(data[coord].values.flat)) == 1:
                continue
            tokens = _matrix(data[coord], data, dims, [], ()).ravel()
            shown = (f" {_beside_a_number(token)}" if token else "" for token in tokens)
            labels = [label + token for label, token in zip(labels, shown, strict=True)]
    if "generated" in data.coords and data["generated"].dims and set(data["generated"].dims) <= set(dims):
        marks = _matrix(data["generated"], data, dims, [], ()).ravel()
        labels = [
            f"+{' ' * label.startswith('-')}{label}" if mark else label
            for label, mark in zip(labels, marks, strict=True)
        ]
    kept = np.flatnonzero(used)
    whole = [f"{panels[i]} {labels[i]}" if depth else labels[i] for i in kept]
    return Side(dims, kept, whole, [panels[i] for i in kept if depth])


def _beside_a_number(token: str) -> str:
    """A token that would read as more of the position's number is quoted."""
    shown = show_spaces(shorten(token))
    return f'"{shown}"' if _NUMERIC.match(token) else shown


def _name(prefix: str, value: Any) -> str:
    if isinstance(value, int):
        return f"{prefix}{value}"
    if isinstance(value, float):
        return f"{value:g}"
    return show_spaces(value) if isinstance(value, str) and value.startswith(" ") else str(value)


def describe(data: xr.Dataset | xr.DataArray, names: Sequence[Hashable], bare: Collection[str] = ()) -> list[str]:
    """What these coordinates say, where they are scalars. Those in `bare` speak for themselves."""
    facts = []
    for name in (str(name) for name in names if name in data.coords and not data[name].dims):
        value = data[name].item()
        shown = show_spaces(str(value)) if name == "target" else f"{value:g}" if isinstance(value, float) else value
        facts.append(str(shown) if name in ("site", "circuit", "model", *bare) else f"{name.replace('_', ' ')} {shown}")
        if (text := TOKEN_COORDS.get(name)) in data.coords and not data[text].dims:
            facts[-1] += f" ({show_spaces(token)})" if (token := data[text].item()) else ""
    return facts


def measured(data: xr.Dataset | xr.DataArray) -> str:
    """The target less any versus, each as its token if all the prompts have the same."""
    tokens = {name: set(data[name].values.flat) - {""} for name in ("target", "versus") if name in data.coords}
    tokens = {name: each for name, each in tokens.items() if len(each) == 1 or name not in data.dims}  # an axis says it
    return " − ".join(show_spaces(str(*each)) if len(each) == 1 else name for name, each in tokens.items())


def title_of(data: xr.Dataset | xr.DataArray, attrs: Mapping[Any, Any], otherwise: str = "lens") -> str:
    """The lens, if one is named, then the model and whatever was selected down to one value."""
    lens = str(attrs.get("lens", otherwise)).replace("_", " ").capitalize()
    edit = [attrs["edit_title"]] if "edit_title" in attrs else []
    facts = ", ".join([*model_of(data, attrs), *describe(data, SCALARS), *edit])
    return f"{lens}: {facts}" if facts else lens
