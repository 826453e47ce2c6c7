"""What `layer=`, `head=`, `neuron=`, `prompt=` and `position=` mean."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
import xarray as xr

from entoscope.errors import argument, is_integer, summarise

Selector = int | Sequence[int] | np.ndarray | None
Position = Selector | xr.DataArray | Mapping[str, int | xr.DataArray]


def as_indices(name: str, selector: Any) -> np.ndarray:
    """An int, or a list or range of them, as an array of 0 or 1 dimensions."""
    usable = not (isinstance(selector, range) and len(selector) > 10**7)
    try:
        indices = np.asarray(selector if usable else None)
    except ValueError:  # ragged
        indices = np.asarray(None)
    if not indices.size:
        raise ValueError(f"{name}={selector!r} selects nothing. Give at least one index, or None for all.")
    if indices.dtype.kind not in "iu" or indices.ndim > 1:
        other = "; for words, the result of find, or a dict of named positions" * (name == "position")
        raise ValueError(
            f"{name}={repr(selector)[:60]} is not a selection. Give an int, a list of ints, or a range{other}."
        )
    return indices.astype(np.int64)


def resolve(name: str, selector: Any, size: int) -> np.ndarray:
    """The indices that `selector` picks out of `size`, with negative ones counted from the end."""
    if selector is None:
        return np.arange(size)
    indices = as_indices(name, selector)
    outside = indices[(indices < -size) | (indices >= size)]
    if outside.size:
        raise ValueError(
            f"{name} {outside[0]} is out of range: there are {size}. Use 0 to {size - 1}, or -1 to -{size}."
        )
    return np.where(indices < 0, indices + size, indices)


def locate(name: str, wanted: np.ndarray, held: np.ndarray, holder: str = "This cache") -> np.ndarray:
    """Where each of the labels `wanted` lies in `held`."""
    places = find(wanted, held)
    if (places < 0).any():
        missing = np.asarray(wanted)[places < 0].flat[0]
        raise ValueError(f"{holder} has no {name} {missing}: it has {name} {summarise(held)}. Select among those.")
    return places


def find(wanted: np.ndarray, held: np.ndarray) -> np.ndarray:
    """Where each of `wanted` first lies in `held`, or -1."""
    if np.size(wanted) * len(held) <= 4096 and len(held):  # pandas takes longer to set up than this takes
        matches = np.asarray(wanted)[..., None] == held
        return np.where(matches.any(-1), matches.argmax(-1), -1)
    unique, first = np.unique(held, return_index=True)
    places = pd.Index(unique).get_indexer(np.ravel(wanted))
    return np.where(places < 0, -1, first[places]).reshape(np.shape(wanted))


def as_slice(indices: np.ndarray) -> slice | np.ndarray:
    """A slice where one selects the same, since it needs no copy."""
    return slice(int(indices[0]), int(indices[-1]) + 1) if (np.diff(indices) == 1).all() else indices


def position_labels(position: Any, prompts: xr.DataArray, n_prompts: int | None = None) -> xr.Variable:
    """`position` as a variable over `position`; or over the dimensions of `prompts`, `mark`, both or neither."""
    position = marked_positions(position) if isinstance(position, Mapping) else position
    if isinstance(position, xr.DataArray) and {"prompt", "mark"} & set(position.dims):
        if set(position.dims) - {"prompt", "mark"} or position.dtype.kind not in "iu":
            raise ValueError(
                f"position has the dimensions {position.dims} and type {position.dtype}. Give one integer a prompt."
            )
        if "prompt" not in position.dims:
            return position.variable.to_base_variable()
        places = xr.Variable(prompts.dims, prompt_places(position, prompts, "position", n_prompts))
        return position.variable.transpose("prompt", ...).to_base_variable().isel(prompt=places)
    indices = as_indices("position", position)
    return xr.Variable(("position",)[: indices.ndim], indices)


def marked_positions(marks: Mapping[Any, Any]) -> xr.DataArray:
    """Named positions, each an int or one for each prompt, over `mark`."""
    parts = [
        each if isinstance(each, xr.DataArray) else xr.DataArray(as_indices("position", each))
        for each in marks.values()
    ]
    if not parts or any(part.dims not in ((), ("prompt",)) or part.dtype.kind not in "iu" for part in parts):
        raise ValueError(
            f"position={repr(marks)[:80]} is not understood. Give each name an int, or a DataArray over prompt."
        )
    first = max(parts, key=lambda part: (part.ndim, "prompt" in part.indexes))
    prompts = first["prompt"] if first.ndim else xr.DataArray(0)
    values = [
        position_labels(part if part.ndim else part.item(), prompts).set_dims(first.sizes).values for part in parts
    ]
    coords = {dim: first[dim].values for dim in first.indexes} | {"mark": np.array(list(marks), dtype=object)}
    return xr.DataArray(np.stack(values, -1), coords, (*first.dims, "mark"))


def prompt_places(values: xr.DataArray, prompts: xr.DataArray, name: str, n_prompts: int | None) -> np.ndarray:
    """Where each of `prompts` lies in `values`: by label, or else in order among those selected or among all."""
    if "prompt" in values.coords:
        return locate("prompt", prompts.values, values["prompt"].values, name)
    count, in_order = values.sizes["prompt"], np.arange(prompts.size).reshape(prompts.shape)
    are_indices = prompts.dtype.kind in "iu"
    if count != prompts.size:
        if count == n_prompts and are_indices:
            return prompts.values
        raise ValueError(f"{name} has {count} values for {prompts.size} prompts. Give one for each.")
    if are_indices and prompts.values.max() < count and (prompts.values != in_order).any():
        raise ValueError(
            f"{name} has no prompt labels, and the prompts are in the order {summarise(prompts.values)}, so its own "
            "order could be theirs or the cache's. Give a DataArray with a prompt coordinate."
        )
    return in_order


class Lengths(NamedTuple):
    """For each prompt, what a negative position counts from, and how many positions there are with any answer."""

    prompt: xr.Variable
    whole: xr.Variable
    after_encoder: bool = False  # so they are not the lengths of the texts that were given

    @classmethod
    def of(cls, array: xr.DataArray | xr.Dataset) -> "Lengths | None":
        if "prompt_length" not in array.coords:
            return None
        own = array["prompt_length"].variable.compute()
        return cls(own, own + array["answer_length"].variable.compute() if "answer_length" in array.coords else own)


def absolute_positions(labels: xr.Variable, lengths: Lengths) -> xr.Variable:
    """Each label as an index into each prompt; -1 where the prompt is too short."""
    index = lengths.prompt * (labels < 0) + labels
    return index.where((index >= 0) & (index < lengths.whole), -1)


def checked_positions(labels: xr.Variable, lengths: Lengths) -> xr.Variable:
    """`absolute_positions`. A position shared by the prompts must lie in one of them; a prompt's own, in that one."""
    index = absolute_positions(labels, lengths)
    shared_over = [dim for dim in index.dims if dim not in labels.dims]
    outside = ~(index >= 0).any(shared_over).transpose(*labels.dims).values
    if outside.any():
        own, whole = (
            int(n.max() if shared_over else n.set_dims(labels.sizes).values[outside].flat[0])
            for n in (lengths.prompt, lengths.whole)
        )
        which = "the longest prompt" if shared_over else "its prompt"
        cause = f"{which} has {whole} token{'s' * (whole != 1)}"
        remedy = f"Use {f'0 to {whole - 1}' if whole > 1 else 0}, or {f'-1 to -{own}' if own > 1 else -1}."
        if lengths.after_encoder:
            cause = f"an encoder-decoder's positions are its decoder's, not the prompt's, and here it has {whole}"
            remedy += f" For more than its start, record with answers= or {argument('generate')}."
        raise ValueError(f"Position {labels.values[outside].flat[0]} is out of range: {cause}. {remedy}")
    return index


def position_places(wanted: xr.Variable, lengths: Lengths | None, held: np.ndarray, holder: str) -> xr.Variable:
    """Where each position lies in `held`, under its label from either end. Past a prompt's end it is -1."""
    if lengths is None:
        if (wanted.values < 0).any() and (held >= 0).all():
            raise ValueError(
                f"{holder} has no prompt_length to count a negative position from, as after combining prompts of "
                f"different lengths. Use position {summarise(held)}, or select before combining."
            )
        return wanted.copy(data=locate("position", wanted.values, held, holder))
    index = absolute_positions(wanted, lengths)
    from_end = (index - lengths.prompt).values
    places = np.maximum(find(index.values, held), np.where(from_end < 0, find(from_end, held), -1))
    missing = (places < 0) & (index.values >= 0)
    if missing.any():
        label = wanted.set_dims(index.sizes).values[missing].flat[0]
        resolved = f", which is a prompt's position {index.values[missing].flat[0]}" if label < 0 else ""
        raise ValueError(f"{holder} has no position {label}{resolved}: it has {summarise(held)}. Select among those.")
    return index.copy(data=np.where(index.values < 0, -1, places))


def position_attrs(position: Position, n_prompts: int) -> dict[str, Any]:
    """A selection as a cache keeps it."""
    if position is None:
        return {}
    labels = position_labels(position, xr.DataArray(np.arange(n_prompts), dims="prompt"))
    if "prompt" not in labels.dims and "mark" not in labels.dims:
        return {"positions": list(dict.fromkeys(labels.values.ravel().tolist()))}
    marks = {
        name: [each if is_integer(each) else str(each) for each in names.tolist()]
        for name, names in mark_coords(position).items()
    }
    return {"prompt_positions" if "prompt" in labels.dims else "positions": labels.values.tolist()} | marks


def kept_position(attrs: Mapping[Any, Any]) -> Position:
    """The reverse of `position_attrs`."""
    marks = {"mark": np.array(attrs["mark"], dtype=object)} if "mark" in attrs else {}
    if "prompt_positions" in attrs:
        values = np.array(attrs["prompt_positions"])
        return xr.DataArray(values, {"prompt": np.arange(len(values))} | marks, ("prompt", *marks))
    return xr.DataArray(attrs["positions"], marks, ("mark",)) if marks else attrs.get("positions")


def mark_coords(position: Position) -> dict[str, np.ndarray]:
    if isinstance(position, Mapping):
        return {"mark": np.array(list(position), dtype=object)}
    return {"mark": position["mark"].values} if isinstance(position, xr.DataArray) and "mark" in position.dims else {}


def require_from_start(positions: Any) -> None:
    """For the gradients of a generated run."""
    if (np.asarray(positions) < 0).any():
        raise ValueError(
            f"With generate=, position {np.min(positions)} counts from the last generated token, where a gradient is "
            "zero: the metric is measured in the prompt. Count from the start, or record without generate=."
        )
