"""`place`: labelling a value with where it goes."""

import math
from collections.abc import Hashable, Mapping
from typing import Any

import numpy as np
import xarray as xr

from entoscope.cache import layout, selectors
from entoscope.cache.origins import mixed_sites, with_true_labels
from entoscope.cache.selectors import Position, Selector
from entoscope.errors import summarise
from entoscope.hashing import digest
from entoscope.internals.of_xarray import unread_selection
from entoscope.kernels.devices import as_array
from entoscope.sites import Site, find_site

ALL = "all"
# A mask's dimension takes the place of a scalar label of the same name, so what was asked for is kept twice.
ASKED = "placed_{}"
POSITIONS = ("position", "key_position")
# Starts an attribute that holds the site. That is the one kind of label that a sum keeps from all its terms.
PLACED = "placed "
_OWN_UNITS = "own_units"  # an attribute, so that they are still a head's or neuron's own when placed again
# What shows that placed arrays were concatenated: the encodings of the array and of its labels, which no mask brings.
_SIZES, _WAS_NO_DIM = "placed_sizes", "placed"

_OF_TOKENS = ("input_token", "input_str_token", "generated", "answer")
_OF_LENGTHS = ("prompt_length", "given_length", "answer_length")


def place(
    value: Any,
    site: str,
    *,
    layer: Selector = None,
    position: Position = None,
    head: Selector = None,
    neuron: Selector = None,
    key_position: Position = None,
    expert: Selector = None,
) -> xr.DataArray:
    """Label a number, a vector or a DataArray with where it goes, for `replace=`, `add=` or `remove=`.

    The arguments override the value's own labels. An axis that is not given, and is not a dimension of the value,
    means all of it; but the activations of a head, a neuron or an expert keep their own layer and number. A negative
    position counts from the end of each prompt as it was given, and a DataArray over `prompt` gives each its own.
    `key_position` is the token attended to, in a pattern.

    Example:
        >>> ablation = es.place(0, "attn.z", layer=9, head=8)
        >>> ablation["layer"].item(), ablation["head"].item(), ablation["position"].item()
        (9, 8, 'all')
    """
    row = find_site(site)
    given = {"layer": layer, "position": position, "head": head, "neuron": neuron, "key_position": key_position}
    given["expert"] = expert
    told = {axis: _as_label(axis, selector) for axis, selector in given.items() if selector is not None}
    if foreign := [axis for axis in told if axis not in row.places]:
        raise ValueError(f"Site {row.name!r} has no {foreign[0]} axis. Leave it out: it has {', '.join(row.places)}.")
    x = _as_labelled(value, row)
    sources = [*mixed_sites(x), *placed_sites(x)]
    own_units = bool(mixed_sites(x) or _OWN_UNITS in x.attrs) and all(map(_units_of, (row, *sources)))
    if "neuron" in x.dims and any(_units_of(source) != _units_of(row) for source in sources):
        x = x.drop_vars("neuron", errors="ignore")  # its labels do not make it a part of this site's vector
    is_recorded = "model" in x.coords and "placed_position" not in x.coords

    def is_kept(axis: str) -> bool:
        if axis in x.dims or (axis in x.coords and set(x[axis].dims) - {"prompt"}):
            return True
        return own_units and axis not in POSITIONS and axis in x.coords and x[axis].dtype.kind in "iu"

    kept = [axis for axis in row.places if axis not in told and is_kept(axis)]
    narrowed = [axis for axis in kept if axis in x.dims and asked_of(x, axis) is not None]
    if narrowed:
        require_own_labels(x)
    stale = {"site", "run", "generate"} | {ASKED.format(axis) for axis in given if axis not in narrowed}
    stale |= {axis for axis in given if axis not in (*kept, *x.dims)}
    stale |= set() if "position" in kept else {*_OF_TOKENS, *(() if "key_position" in kept else _OF_LENGTHS)}
    stale |= set() if "key_position" in kept else {"source_length"}
    stale |= set() if "prompt" in x.dims or ("prompt" in x.coords and x["prompt"].ndim) else {"prompt"}
    x = x.drop_vars(stale, errors="ignore")

    for axis, label in told.items():
        x = _relabelled(x, axis, label)
    marks: dict[Hashable, Any] = {"site": layout.scalar(row.name)}
    for axis in row.places:
        if axis not in (*told, *kept):
            marks[axis] = layout.scalar(ALL)
        elif axis not in x.dims and (axis in told or axis not in POSITIONS):
            marks[ASKED.format(axis)] = x[axis].variable
        if axis in POSITIONS and axis not in narrowed and not (axis in kept and is_recorded):
            marks.setdefault(ASKED.format(axis), layout.scalar(ALL))
    x = x.assign_coords(marks).drop_encoding()
    places = (str((np.sort(x[axis].values) if axis in x.dims else x[axis].values).tolist()) for axis in row.places)
    x.attrs = {PLACED + digest(row.name, *places): row.name} | ({_OWN_UNITS: 1} if own_units else {})
    x = _read_only(x).rename(row.name)
    x.encoding = {_SIZES: dict(x.sizes)}
    for axis in (axis for axis in row.places if axis not in x.dims and asked_of(x, axis) is not None):
        x.coords.variables[axis].encoding = {_WAS_NO_DIM: True}
    return x


def _read_only(x: xr.DataArray) -> xr.DataArray:
    """After `a += b`, nothing would show that `b` had another place."""
    if x.chunks is not None or unread_selection(x.variable):
        return x
    values = x.values.view()
    values.flags.writeable = False
    return x.copy(deep=False, data=values)


def require_own_labels(x: xr.DataArray) -> None:
    """With coords="minimal", `xr.concat` gives all its parts the first one's labels, and so looks like a mask."""
    asked = [coord for name, coord in x.coords.variables.items() if str(name).startswith(ASKED.format(""))]
    varying = {dim for coord in asked for dim in coord.dims}
    joined = {dim for dim, size in x.sizes.items() if size > 1 and _WAS_NO_DIM in x[dim].encoding}
    if (before := x.encoding.get(_SIZES)) is not None and x.size > math.prod(before.values()):
        strides = dict(zip(x.dims, getattr(x.data, "strides", x.shape), strict=True))  # 0 where it is only repeated
        joined |= {dim for dim, size in x.sizes.items() if size > before.get(dim, 1) and strides[dim]}
    if joined - varying:
        raise ValueError(
            "This array was concatenated or enlarged after it was placed, so its labels may be those of its first part "
            "alone. Pass a list of placed arrays, or join the values first and then place them."
        )


def placed_sites(x: xr.DataArray) -> list[Site]:
    """One for each differently placed array that went into `x`."""
    return [find_site(site) for name, site in x.attrs.items() if str(name).startswith(PLACED)]


def asked_of(x: xr.DataArray, axis: str) -> xr.Variable | None:
    """The indices that `place` was given, unless they became a dimension."""
    asked = x.coords.variables.get(ASKED.format(axis))
    return asked if asked is not None and asked.dtype.kind in "iu" else None


def with_plain_labels(x: xr.DataArray) -> xr.DataArray:
    """Only those that are true, and none stacked."""
    # Arithmetic leaves a label such as "all" in place when an unlabelled mask brings a dimension of that name.
    for dim in [dim for dim in x.dims if dim in x.coords and dim not in x.coords.variables[dim].dims]:
        x = x.copy(deep=False)
        del x.coords[dim]  # drop_vars refuses such an array
    x = with_true_labels(x)
    stacked = [dim for dim in x.dims if dim in x.indexes and x.indexes[dim].nlevels > 1]
    return x.reset_index(stacked) if stacked else x


def _units_of(site: Site) -> str | None:
    """What its `neuron` counts: a head's numbers, an MLP's, or the stream's. A router has experts instead."""
    return "expert" if "expert" in site.axes else site.sublayer if site.weight else None


def _as_label(axis: str, selector: Any) -> xr.DataArray:
    if axis == "position" and isinstance(selector, Mapping):
        return selectors.marked_positions(selector)
    if isinstance(selector, xr.DataArray):
        if selector.dtype.kind not in "iu" or not selector.size:
            raise ValueError(f"{axis} holds {selector.dtype} values of sizes {dict(selector.sizes)}. Give integers.")
        return with_plain_labels(selector).reset_coords(drop=True).astype(np.int64)
    indices = selectors.as_indices(axis, selector)
    return xr.DataArray(indices, dims=(axis,)[: indices.ndim])


def _as_labelled(value: Any, site: Site) -> xr.DataArray:
    if not isinstance(value, xr.DataArray):
        try:
            numbers = np.ma.filled(value * 1.0, np.nan) if np.ma.isMaskedArray(value) else as_array(value)
        except (ValueError, TypeError):  # ragged, or a Dataset
            numbers = np.asarray(None)
        if numbers.ndim > 1 or numbers.dtype.kind not in "fiu":
            raise ValueError(
                f"A {type(value).__name__} of shape {numbers.shape} cannot be placed. Give a number, a vector, or a "
                "DataArray that names its dimensions."
            )
        return xr.DataArray(numbers.astype(np.result_type(numbers, np.float32)), dims=site.axes[-1:] * numbers.ndim)
    require_own_heads(value)
    x = with_plain_labels(value)
    if "d_model" not in x.dims:
        return x
    if site.space != "stream" or "neuron" in x.dims:
        remedy = (
            "Rename its 'neuron' dimension." if site.space == "stream" else "Place it at a site such as 'resid.post'."
        )
        raise ValueError(f"This array is over {x.dims}, and {site.name!r} is over {site.axes}. {remedy}")
    return x.drop_vars("neuron", errors="ignore").rename(d_model="neuron").drop_attrs(deep=False)


def require_own_heads(x: xr.DataArray) -> None:
    if "per_query_head" in x.coords and "d_model" not in x.dims:
        raise ValueError(
            "This array was made with per_query_head=True, so its heads are not the model's key or value heads, and "
            "it cannot be an edit. Select it again without that."
        )


def _relabelled(x: xr.DataArray, axis: str, label: xr.DataArray) -> xr.DataArray:
    if axis in x.dims and x.sizes[axis] != label.sizes.get(axis):
        if x.sizes[axis] > 1:
            raise ValueError(
                f"This value has {x.sizes[axis]} entries along {axis}, which cannot go to {axis} "
                f"{summarise(label.values.flat)}. Give as many, select from the value first, or rename that dimension."
            )
        x = x.isel({axis: 0}, drop=True)
    for dim in (dim for dim in label.dims if dim != axis and dim in x.dims):
        if label.sizes[dim] != x.sizes[dim] or (
            dim in x.indexes and dim in label.indexes and set(x.indexes[dim]) != set(label.indexes[dim])
        ):
            raise ValueError(
                f"{axis} is for {dim} {summarise(label[dim].values)}, and the value for {dim} "
                f"{summarise(x[dim].values)}. Give the same to both."
            )
        if dim in x.indexes and dim in label.indexes:
            label = label.sel({dim: x[dim].values})
    if missing := {dim: size for dim, size in label.sizes.items() if dim not in x.dims}:
        x = x.drop_vars(missing, errors="ignore").expand_dims(missing)
    return x.assign_coords({dim: label[dim].variable for dim in label.indexes} | {axis: label.variable})
