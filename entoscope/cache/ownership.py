"""Whether the values of heads or neurons are their own.

Each has a basis of its own, and xarray keeps the labels of `a` on `a += b`. So labels are believed only where each
number is masked, or is what a cache recorded at those labels, or is a plain mean of what it recorded.
"""

import functools
import math
import weakref
from collections.abc import Hashable, Iterable, Iterator, Mapping, Sequence

import numpy as np
import xarray as xr

from entoscope.cache import layout
from entoscope.cache.recorded import Recorded
from entoscope.cache.views import PaddedView
from entoscope.internals.of_xarray import unread_selection
from entoscope.sites import Site
from entoscope.store.format import same_model

_BLOCK_NUMBERS = 2**21
_selected_from: "weakref.WeakValueDictionary[int, xr.DataTree]" = weakref.WeakValueDictionary()


def remember(cache: xr.DataTree) -> None:
    """So that its arrays can be read with another cache of the model, for as long as it lives."""
    _selected_from[id(cache)] = cache


def sources_of(x: xr.DataArray, cache: xr.DataTree, site: Site) -> list[xr.DataTree]:
    """The caches that may have recorded `x`."""
    runs = set(x["run"].values.flat) if "run" in x.coords else set()
    others = [each for each in list(_selected_from.values()) if each is not cache and each.attrs["run"] in runs]
    if runs == {cache.attrs.get("run")} and x.chunks is not None and site.name in layout.recorded(cache, "activations"):
        others = []  # they would be sent to every worker
    return [
        each
        for each in (cache, *others)
        if site.name in layout.recorded(each, "activations")
        and same_model(each.attrs["fingerprint"], cache.attrs["fingerprint"])
    ]


def is_unread(x: xr.DataArray, cache: xr.DataTree, site: Site) -> bool:
    """Whether `x` is still a selection from a cache, with its own labels."""
    view, chosen = unread_selection(x.variable) or (None, {})
    if not isinstance(view, PaddedView):
        return False
    units, dims = view.units(chosen), dict(zip((dim for dim in chosen if chosen[dim].ndim), x.dims, strict=True))
    group = cache.attrs["n_heads"] // cache["weights"][site.name].sizes["head"] if site.shared_heads else 1
    return units.pop("path") == f"activations/{site.name}" and all(
        x[axis].dims == ((dims[axis],) if axis in dims else ())
        and np.array_equal(x[axis].values // (group if axis == "head" else 1), own)
        for axis, own in units.items()
    )


def with_prompt_indices(x: xr.DataArray) -> xr.DataArray:
    """Prompts that were given names are taken to be in order. This must come before they are cut into chunks."""
    if "prompt" in x.dims and x["prompt"].dtype.kind not in "iu":
        return x.assign_coords(_prompt=("prompt", np.arange(x.sizes["prompt"])))
    return x.assign_coords(_prompt=x["prompt"].variable) if "prompt" in x.dims and "prompt" not in x.coords else x


def require_own_values(x: xr.DataArray, sources: Sequence[xr.DataTree], site: Site) -> None:
    coords = x.coords.variables
    names = {name: name for name in ("layer", *site.axes, "prompt", "position")} | {"_prompt": "prompt"}
    labels = {
        axis: coords[name].to_base_variable()
        for name, axis in names.items()
        if name in coords and coords[name].dtype.kind in "iu"
    }
    recording = functools.cache(lambda i: Recorded(sources[i], site))  # the first is nearly always enough
    variable = x.variable
    arrays = {axis: label.set_dims(x.dims).values for axis, label in labels.items()}
    for box in _boxes(variable.sizes, labels, recording(0).width if sources else 1):
        here = {axis: _within(array, box) for axis, array in arrays.items()}
        values = variable.isel(box).values
        if (doubtful := _doubtful(values, here, map(recording, range(len(sources))))) is not None:
            first = np.unravel_index(doubtful.argmax(), values.shape)
            unit = ", ".join(
                f"{axis} {np.broadcast_to(here[axis], values.shape)[first]}" for axis in ("layer", site.axes[0])
            )
            raise ValueError(_refusal(site, unit, has_source=bool(sources)))


def _within(label: np.ndarray, box: Mapping[Hashable, slice]) -> np.ndarray:
    spans = zip(label.shape, box.values(), strict=True)
    return np.asarray(label[tuple(span if size > 1 else slice(None) for size, span in spans)])


def _boxes(
    sizes: Mapping[Hashable, int], labels: Mapping[str, xr.Variable], width: int
) -> Iterator[dict[Hashable, slice]]:
    """Blocks of one layer each. Both they and the recorded rows that they reach are small."""
    row_dims = {dim for axis in ("prompt", "position") if axis in labels for dim in labels[axis].dims}
    order = sorted(sizes, key=lambda dim: (dim not in labels["layer"].dims, dim in labels["neuron"].dims))
    layers = labels["layer"].set_dims(tuple(sizes)).values
    pending = [{dim: slice(0, size) for dim, size in sizes.items()}]
    while pending:
        box = pending.pop()
        lengths = {dim: span.stop - span.start for dim, span in box.items()}
        cuts = list(labels["layer"].dims) if np.ptp(_within(layers, box)) else []
        cuts += [
            dim
            for dim in order
            if dim in row_dims and math.prod(map(lengths.__getitem__, row_dims)) * width > 4 * _BLOCK_NUMBERS
        ]
        cuts += order * (math.prod(lengths.values()) > _BLOCK_NUMBERS)
        cut = next((dim for dim in cuts if lengths[dim] > 1), None)
        if cut is None:
            yield box
        else:
            middle = box[cut].start + lengths[cut] // 2
            pending += [box | {cut: slice(middle, box[cut].stop)}, box | {cut: slice(box[cut].start, middle)}]


def _doubtful(
    values: np.ndarray, labels: Mapping[str, np.ndarray], recordings: Iterable[Recorded]
) -> np.ndarray | None:
    """Where `values` cannot be shown to be their units' own; None if nowhere."""
    doubtful = None
    for recording in recordings:
        for expected in recording.candidates(labels, values):
            if doubtful is None and np.array_equal(values, expected):
                return None
            # A mean rounds by the size of its terms, and a float16 copy by its own.
            sizes = np.abs(np.nan_to_num(expected, posinf=0, neginf=0))
            with np.errstate(invalid="ignore"):
                differs = ~(np.abs(values - expected) <= 1e-3 * sizes + 1e-4 * sizes.mean())
            doubtful = differs & (_unmasked(values) if doubtful is None else doubtful)
            if not doubtful.any():
                return None
    doubtful = _unmasked(values) if doubtful is None else doubtful
    return doubtful if doubtful.any() else None


def _unmasked(values: np.ndarray) -> np.ndarray:
    """Zero is zero in every basis, and a row that is not finite is not read."""
    return np.isfinite(values) & (values != 0)


def _refusal(site: Site, unit: str, *, has_source: bool) -> str:
    cause = (
        f"This array's values at {unit} are not those that this cache recorded for {site.name!r}, or their plain mean"
    )
    cause += " (a mean must take in every recorded prompt or position, and those dimensions must keep their names)"
    if not has_source:
        cause = f"This cache has no activations of {site.name!r} to compare this array with (its own cache would)"
    linear = (
        "Call to_residual first and do the arithmetic after it, which gives the same numbers for anything linear; or p"
    )
    return (
        f"{cause}. They may mix several heads, neurons or layers, and then no one unit's weights can read them. "
        f"{linear if site.space == 'write' else 'P'}ass trust_labels=True to say that the labels are meant."
    )
