"""From the arrays of a call to its edits and its grid."""

import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import xarray as xr

from entoscope.errors import summarise
from entoscope.interventions import labels
from entoscope.interventions.edits import KINDS, Edit
from entoscope.interventions.grid import Grid, build_grid, names_in, with_same_labels
from entoscope.interventions.labels import is_all, site_of
from entoscope.interventions.placing import ASKED, POSITIONS, asked_of
from entoscope.interventions.runs import Run, axis_sizes
from entoscope.model.interface import Model

Arrays = xr.DataArray | Sequence[xr.DataArray] | None

_MOST_PARTS = 10_000


def read_edits(
    model: Model, run: Run, given: Mapping[str, Arrays], over: Any = (), room: int | np.ndarray = 0
) -> tuple[list[Edit], Grid]:
    """The call's own edits. Each prompt may grow by `room` tokens."""
    names, run = names_in(over), run._replace(room=room)
    if not run.inputs:
        raise ValueError("There are no prompts to run. Give at least one.")
    listed = [(kind, x) for kind in KINDS for x in _listed(kind, given[kind])]
    arrays = [labels.checked(x, kind, model, run) for kind, x in listed]
    originals = [x.variable for x in arrays]
    for name in names:
        arrays = with_same_labels(_opened(arrays, name, model, run), name)
    grid = build_grid(arrays, names, run)
    stage = 1 + max((edit.stage for edit in run.edits), default=-1)
    edits: list[Edit] = []
    for (kind, _), x, original in zip(listed, arrays, originals, strict=True):
        mark, first = labels.content_mark(original, kind), len(edits)
        for part, only in _parts(x, kind, names):
            edit = _as_edit(part, kind, model, run, stage, mark)
            _require_distinct(part, edit, names)
            edits.append(edit._replace(named=tuple(name for name in names if name in part.dims), only=only))
        is_causal = site_of(x).is_pattern and site_of(x).keys(run.kind) == "earlier"
        if not any(labels.has_numbers(edit, is_causal=is_causal) for edit in edits[first:]):
            other = ", or its keys all come after its queries" * is_causal
            other += ", or it is zero, which has no direction (to zero a place, use replace)" * (kind == "remove")
            raise ValueError(
                f"The array in {kind} is wholly NaN where it goes{other}, so it would change nothing. Check it."
            )
    for edit in (*run.edits, *edits):
        model.verify_writes(edit.site, edit.layers.tolist())
    return edits, grid


def _listed(kind: str, given: Any) -> list[Any]:
    if isinstance(given, list | tuple) and not given:
        raise ValueError(f"{kind} is an empty list. Give an edit, or None.")
    return [] if given is None else list(given) if isinstance(given, list | tuple) else [given]


def _opened(arrays: list[xr.DataArray], name: str, model: Model, run: Run) -> list[xr.DataArray]:
    """Where an axis that `over` names is marked as all, it becomes a dimension."""
    explicit = next((x[name].values for x in arrays if name in x.dims), None)

    def opened(x: xr.DataArray) -> xr.DataArray:
        layers = labels.layers_of(x, model)
        if name in POSITIONS:
            counted = run.along(site_of(x), name)
            whole: Any = range((counted.reach if run.kind == "encoder-decoder" else counted.lengths).max())
        else:
            whole = layers if name == "layer" else range(axis_sizes(model, site_of(x), layers)[name])
        usable = explicit is not None and (name in POSITIONS or set(explicit) <= set(whole))
        return x.drop_vars(name).expand_dims({name: explicit if usable else np.array(whole)})

    found = [opened(x) if is_all(x, name) and name in site_of(x).places else x for x in arrays]
    if not any(name in x.dims for x in found):
        offered = {str(dim) for x in arrays for dim in (*x.dims, *x.coords) if dim in x.dims or is_all(x, str(dim))}
        offered = {each for each in offered - {"prompt"} if not each.startswith(ASKED.format(""))}
        raise ValueError(
            f"over names {name!r}, which is not a dimension of the edit, nor an axis that place marked as all. "
            f"It may name: {summarise(sorted(offered))}."
        )
    return found


def _parts(
    x: xr.DataArray, kind: str, over: Sequence[str]
) -> Iterator[tuple[xr.DataArray, tuple[tuple[str, int], ...]]]:
    """An array whose place changes along another dimension, as in a list of heads, is an edit for each entry."""
    places = site_of(x).places
    varying = {dim for name in (*places, *map(ASKED.format, places)) if name in x.coords for dim in x[name].dims}
    listing = [dim for dim in x.dims if dim in varying and dim not in (*places, "prompt")]
    unnamed = [dim for dim in x.dims if dim not in (*places, "prompt", *listing, *over)]
    if unnamed and kind != "remove":
        raise ValueError(
            f"The array in {kind} has the dimension {unnamed[0]!r}, which is not a place in {site_of(x).name!r}. "
            "Select one entry, or name it in the over= of patch or generate."
        )
    shape = [x.sizes[dim] for dim in listing]
    if math.prod(shape) > _MOST_PARTS:
        raise ValueError(
            f"The array in {kind} lists {math.prod(shape):,} places along {listing}, and the limit is {_MOST_PARTS:,}. "
            "Give it the site's own dimensions, and mask it with where."
        )
    for index in np.ndindex(*shape):
        chosen = dict(zip(map(str, listing), index, strict=True))
        yield x.isel(chosen), tuple((dim, i) for dim, i in chosen.items() if dim in over)


def _as_edit(x: xr.DataArray, kind: str, model: Model, run: Run, stage: int, mark: str) -> Edit:
    site = site_of(x)
    indices: dict[str, np.ndarray] = {}
    words = []
    for axis in (axis for axis in site.places if not is_all(x, axis)):
        own, asked = x[axis].variable.to_base_variable(), asked_of(x, axis)
        shown = own if asked is None or axis not in x.dims else asked
        words.append(f"{axis} {'by prompt' if 'prompt' in shown.dims else summarise(shown.values.flat)}")
        indices[axis] = _positions(x, axis, run.along(site, axis)) if axis in POSITIONS else np.atleast_1d(own.values)
    layers = indices.get("layer", np.array(labels.layers_of(x, model)))
    sizes = axis_sizes(model, site, layers.tolist())
    indices = {a: found for a, found in indices.items() if not np.array_equal(found, np.arange(sizes.get(a, 0)))}
    heads, units = indices.get("head"), indices.get(site.axes[-1])
    description = f"{kind} {site.name} ({'; '.join(words) or 'everywhere'})"
    return Edit(kind, site, x.variable, layers, indices.get("position"), heads, units, stage, description, mark)


def _positions(x: xr.DataArray, axis: str, run: Run) -> np.ndarray:
    """`[prompt, position]`."""
    index = labels.resolved(x[axis].variable.to_base_variable(), run)
    if (asked := asked_of(x, axis)) is not None:
        index = index.where(index == labels.resolved(asked, run), -1)
    return index.transpose("prompt", ...).values.reshape(len(run.inputs), -1)


def _require_distinct(x: xr.DataArray, edit: Edit, over: Sequence[str]) -> None:
    """Positions that are written together, some counted from each end, must not meet."""
    for axis, index in edit.tokens.items():
        ordered = np.sort(index)
        if axis not in over and ((ordered[:, 1:] == ordered[:, :-1]) & (ordered[:, 1:] >= 0)).any():
            raise ValueError(
                f"The array in {edit.kind} names a {axis} twice: {summarise(x[axis].values.flat)}. Name each once."
            )
