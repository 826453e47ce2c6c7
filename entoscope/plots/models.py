"""Calling models by their names, in results that may have been joined."""

import re
from collections.abc import Mapping
from typing import Any, TypeVar

import xarray as xr

Labelled = TypeVar("Labelled", xr.DataArray, xr.Dataset)

_FINGERPRINT = re.compile(r"[0-9a-f]{16}.*")


def with_model_names(data: Labelled) -> Labelled:
    """`data` with names along its `model` dimension. Labels that the user gave it stay."""
    if "model" not in data.dims:
        return data
    labels = [str(label) for label in data["model"].values]
    if "model" in data.coords and not all(map(_FINGERPRINT.fullmatch, labels)):
        return data
    # A single name beside several models may be the first one's, since a join can keep just that.
    if "model_name" not in data.coords or data["model_name"].size != len(labels):
        return data.assign_coords(model=[label[:8] for label in labels])
    full = [str(name) for name in data["model_name"].values.flat]
    names = list(map(_short, full)) if len(set(map(_short, full))) == len(set(full)) else full
    return data.assign_coords(
        model=[f"{name} ({i + 1})" if names.count(name) > 1 else name for i, name in enumerate(names)]
    )


def model_of(data: xr.Dataset | xr.DataArray, attrs: Mapping[Any, Any]) -> list[str]:
    """The model's short name, if there is one model and it is known."""
    if "model_title" in attrs:
        return [attrs["model_title"]]
    if any(name in data.coords and data[name].size > 1 for name in ("model", "model_name")):
        return []
    if data.sizes.get("model", 1) > 1:
        return []
    name = data["model_name"].item() if "model_name" in data.coords else attrs.get("model_name")
    return [_short(str(name))] if name else []


def _short(name: str) -> str:
    return name.rpartition("/")[2]
