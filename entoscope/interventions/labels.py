"""Reading where an array goes from its labels. What they do not say is refused."""

import math
from collections.abc import Hashable, Iterator, Mapping
from typing import Any

import numpy as np
import xarray as xr

from entoscope.cache import layout, selectors
from entoscope.cache.origins import mixed_sites
from entoscope.errors import summarise
from entoscope.hashing import digest
from entoscope.interventions.edits import Edit
from entoscope.interventions.placing import (
    ALL,
    ASKED,
    POSITIONS,
    asked_of,
    placed_sites,
    require_own_heads,
    require_own_labels,
    with_plain_labels,
)
from entoscope.interventions.runs import Run, axis_sizes
from entoscope.model.interface import Model
from entoscope.sites import Site, find_site
from entoscope.store.format import same_model

_NUMBERS_AT_ONCE = 2**22


def site_of(x: xr.DataArray) -> Site:
    return find_site(x["site"].values.flat[0])


def is_all(x: xr.DataArray, name: str) -> bool:
    label = x.coords.variables.get(name)
    return label is not None and not label.ndim and label.item() == ALL


def layers_of(x: xr.DataArray, model: Model) -> list[int]:
    site = site_of(x)
    if not site.layered:
        return [0]
    return model.layers_with(site) if is_all(x, "layer") else np.unique(x["layer"].values).tolist()


def checked(x: Any, kind: str, model: Model, run: Run) -> xr.DataArray:
    """`x` with a label for each of its site's axes, inside the model; and with its prompts in the run's order."""
    if not isinstance(x, xr.DataArray):
        raise ValueError(
            f"{kind} was given a value of type {type(x).__name__}, which does not say where it goes. Pass it through "
            "place, or give the result of activations."
        )
    if not x.size:
        raise ValueError(
            f"The array in {kind} is empty: its sizes are {dict(x.sizes)}. Check what selected or masked it."
        )
    if x.dtype.kind not in "fiu":
        raise ValueError(f"The array in {kind} holds {x.dtype} values. An edit is real numbers.")
    require_own_heads(x)
    x = _with_site(with_plain_labels(x), kind)
    require_own_labels(x)
    site = site_of(x)
    if kind == "remove" and "neuron" not in site.axes:
        raise ValueError(f"remove projects over neuron, which {site.name!r} lacks. Use replace or add.")
    x = _with_prompts_in_order(x, kind, len(run.inputs))
    if site.layered:
        x = _with_axis(x, kind, "layer", model.n_layers)
    sizes = axis_sizes(model, site, layers_of(x, model))
    is_foreign = "model" in x.coords and not all(
        same_model(m, model.identity.fingerprint) for m in x["model"].values.flat
    )
    if is_foreign and "neuron" in x.dims and x.sizes["neuron"] != sizes.get("neuron", x.sizes["neuron"]):
        x = x.drop_vars("neuron", errors="ignore")  # its labels do not make it a part of this model's vector
    for axis in site.places[site.layered :]:
        x = _with_axis(x, kind, axis, None if axis in POSITIONS else sizes[axis])
        if axis in POSITIONS and not is_all(x, axis):
            _require_same_lengths(x, kind, axis, run)
            _require_inside(x[axis].variable, axis, run.along(site, axis))
    return x


def _with_site(x: xr.DataArray, kind: str) -> xr.DataArray:
    placed = placed_sites(x)
    if len(placed or mixed_sites(x)) > 1:
        raise ValueError(
            f"The array in {kind} is a sum of values from different places. Pass a list, or place the sum."
        )
    if (
        placed and "site" not in (*x.dims, *x.coords) and set(mixed_sites(x)) <= set(placed)
    ):  # only a mask was another site's
        x = x.assign_coords(site=layout.scalar(placed[0].name))
    if "site" not in x.coords or len({*x["site"].values.flat, *(site.name for site in placed)}) > 1:
        raise _lost(kind, "site")
    return x


def _lost(kind: str, axis: str) -> ValueError:
    how = "" if axis == "site" else f", {axis}=...), or leave {axis} out of place to mean all of them"
    return ValueError(
        f"The array in {kind} has no single {axis!r} label; a mean, a sum or a difference may have dropped it. Say "
        f"where it goes with place(x, site{how or ')'}."
    )


def _with_prompts_in_order(x: xr.DataArray, kind: str, count: int) -> xr.DataArray:
    if "prompt" not in (*x.dims, *x.coords):
        return x
    if x["prompt"].dims not in ((), ("prompt",)):
        raise ValueError(f"The array in {kind} has its prompts along {x['prompt'].dims}. Give it a 'prompt' dimension.")
    labels = np.atleast_1d(x["prompt"].values)
    if labels.dtype.kind not in "iu" or not np.array_equal(np.sort(labels), np.arange(count)):
        raise ValueError(
            f"The array in {kind} is for prompt {summarise(labels)}, and the run has prompt {summarise(range(count))}. "
            "Give it the run's prompts; or for one prompt's values in all, select it and pass it through place."
        )
    return x if (np.diff(labels) > 0).all() else x.isel(prompt=np.argsort(labels))


def _with_axis(x: xr.DataArray, kind: str, axis: str, size: int | None) -> xr.DataArray:
    """`size` is the model's, and None for positions."""
    asked = asked_of(x, axis)
    if axis in x.dims and axis not in x.coords:
        if size not in (None, x.sizes[axis]):
            raise ValueError(
                f"The array in {kind} has {x.sizes[axis]} entries along {axis}, and this model's {site_of(x).name} has "
                f"{size}. Give that many, or say which they are with place(x, site, {axis}=[...])."
            )
        x = x.assign_coords({axis: np.arange(x.sizes[axis])})
    elif axis not in x.coords and asked is not None:
        x = x.assign_coords({axis: asked})
    if is_all(x, axis):
        return x
    if axis not in x.coords or x[axis].dtype.kind not in "iu":
        raise _lost(kind, axis)
    labels = x[axis].variable.to_base_variable().astype(np.int64)
    if crossed := {*labels.dims, *(() if asked is None else asked.dims)} & {
        *site_of(x).places,
        *["prompt"] * (axis not in POSITIONS),
    } - {axis}:
        raise ValueError(
            f"The {axis} of the array in {kind} changes along {crossed.pop()}. Pass a list of edits instead."
        )
    if size is not None:
        labels, asked = (
            _from_the_start(axis, labels, size),
            None if asked is None else _from_the_start(axis, asked, size),
        )
    if asked is not None and axis not in x.dims and (labels != asked).any():
        raise ValueError(
            f"The array in {kind} was placed at another {axis} than it now shows. Pass it through place again."
        )
    if not (x[axis].dtype == labels.dtype and np.array_equal(x[axis].values, labels.values)):
        x = x.assign_coords({axis: labels})
    if size is None:
        return x
    if axis in x.dims and len(set(labels.values)) < labels.size:
        raise ValueError(f"The array in {kind} names a {axis} twice: {summarise(labels.values)}. Name each once.")
    if asked is not None and axis in x.dims:
        inside = labels == asked
        if not inside.any():
            raise ValueError(
                f"The array in {kind} is empty: its mask leaves out the {axis} that it was placed at. Check it."
            )
        return x.where(xr.DataArray(inside)) if inside.ndim > 1 else x.isel({axis: np.flatnonzero(inside.values)})
    return x


def _from_the_start(axis: str, labels: xr.Variable, size: int) -> xr.Variable:
    return xr.Variable(labels.dims, selectors.resolve(axis, labels.values.ravel(), size).reshape(labels.shape))


def _require_same_lengths(x: xr.DataArray, kind: str, axis: str, run: Run) -> None:
    """A position that was counted in another run must mean the same in this one."""
    counted = run.along(site_of(x), axis)
    is_source, run, labels, lengths = counted is not run, counted, x[axis].values, counted.lengths
    if asked_of(x, axis) is not None:
        return
    if "generate" in x.coords and not is_source and (labels < 0).any():
        raise ValueError(
            f"The array in {kind} was read at position {labels.min()} of a run with generate=, which counts from the "
            "last generated token, and an edit counts from the end of the prompt. Say which is meant with "
            "place(x, site, position=...)."
        )
    if (labels < 0).all():
        return
    remedy = f"Use negative positions, or say where each prompt's goes: place(x, site, {axis}=find(...))."
    name = "source_length" if is_source else "prompt_length"
    source = x.coords.get(name if is_source or "given_length" not in x.coords else "given_length")
    if source is None:
        if (ASKED.format(axis) not in x.coords or mixed_sites(x)) and np.ptp(lengths):
            both = " and ".join(
                shown(run.vocabulary.labels(run.inputs[i])) for i in (lengths.argmin(), lengths.argmax())
            )
            raise ValueError(
                f"The array in {kind} counts {axis} from the start and has lost its {name}, and this run's "
                f"prompts have {lengths.min()} to {lengths.max()} tokens: {both}. {remedy}"
            )
        return
    # A generated run's positions fit its prompts both as they were given and with what followed.
    own = xr.Variable("prompt", lengths)
    differs = (source.variable != own) & (x.coords.get(name, source).variable != own)
    if differs.any():
        first = dict(zip(differs.dims, np.unravel_index(differs.values.argmax(), differs.shape), strict=True))
        prompt, text = int(first["prompt"]), x.coords.get("key_str_token", x.coords.get("input_str_token"))
        length, theirs = source.isel(first, missing_dims="ignore").item(), ""
        if text is not None:
            held = text.isel(first, missing_dims="ignore").values.ravel()
            theirs = f"{', among them' if len(held) < length else ':'} {shown(held)}"
        raise ValueError(
            f"The array in {kind} counts {axis} from the start of a prompt of {length} tokens{theirs}. This run's "
            f"prompt {prompt} has {lengths[prompt]}: {shown(run.vocabulary.labels(run.inputs[prompt]))}. {remedy}"
        )


def shown(labels: np.ndarray) -> str:
    return "'" + "|".join(filter(None, labels[:80])) + "|..." * (len(labels) > 80) + "'"


def resolved(labels: xr.Variable, run: Run) -> xr.Variable:
    """Positions as indices into each prompt, or -1."""
    index = xr.Variable("prompt", run.lengths) * (labels < 0) + labels
    return index.where((index >= 0) & (index < xr.Variable("prompt", run.reach)), -1)


def _require_inside(labels: xr.Variable, axis: str, run: Run) -> None:
    labels = labels.to_base_variable()
    inside = resolved(labels, run) >= 0
    outside = ~(inside.transpose(*labels.dims) if "prompt" in labels.dims else inside.any("prompt")).values
    if outside.any():
        which = "its prompt" if "prompt" in labels.dims else f"the longest prompt, of {run.lengths.max()} tokens"
        remedy = "Select those inside."
        if run.kind == "encoder-decoder" and axis == "position":
            which = f"the decoder's positions, of which there are {run.reach.max()}"
            remedy += " They are its start, then any answer, what it generates, or all but the last token of a target."
        raise ValueError(f"The edit's {axis} {labels.values[outside].flat[0]} lies outside {which}. {remedy}")


def content_mark(values: xr.Variable, kind: str) -> str:
    """A hash of values, of which none is infinite."""
    parts = [repr(dict(values.sizes))]
    for piece in _pieces(values.sizes):
        with np.errstate(over="ignore"):
            numbers = np.ascontiguousarray(values.isel(piece).values, np.float32)
        if np.isinf(numbers).any():
            raise ValueError(
                f"The array in {kind} holds a value that is infinite in float32. Use finite ones, or NaN to skip."
            )
        parts.append(digest(numbers))
    return digest(*parts)


def has_numbers(edit: Edit, *, is_causal: bool) -> bool:
    """Whether it is not NaN somewhere that it goes. A direction must not be zero, nor a key masked."""
    if is_causal and edit.positions is not None and edit.units is not None:
        first_keys = np.where(edit.units < 0, np.inf, edit.units).min(1)
        if (first_keys > edit.positions.max(1)).all():
            return False
    inside = [xr.Variable(("prompt", axis), index >= 0) for axis, index in edit.tokens.items()]
    for piece in _pieces(edit.values.sizes):
        values = edit.values.isel(piece).compute()
        found = values.notnull() & (values != 0) if edit.kind == "remove" else values.notnull()
        found = found.any([dim for dim in found.dims if dim not in ("prompt", *POSITIONS)])
        for mask in inside:
            found = found & mask.isel(piece, missing_dims="ignore")
        if found.any():
            return True
    return False


def _pieces(sizes: Mapping[Hashable, int]) -> Iterator[dict[Hashable, slice]]:
    """Selections that are small enough to read."""
    pending = [{dim: range(size) for dim, size in sizes.items()}]
    while pending:
        spans = pending.pop()
        if math.prod(map(len, spans.values())) <= _NUMBERS_AT_ONCE:
            yield {dim: slice(span.start, span.stop) for dim, span in spans.items()}
        else:
            dim, span = next((dim, span) for dim, span in spans.items() if len(span) > 1)
            pending += [spans | {dim: span[len(span) // 2 :]}, spans | {dim: span[: len(span) // 2]}]
