"""Which selections an array was computed from.

Arithmetic in xarray drops a scalar coordinate that conflicts, and then takes the next operand's, so a sum of three
heads is labelled as the last. Attributes with different names are all kept, so each selection leaves one.
"""

from collections.abc import Mapping
from typing import Any

import numpy as np
import xarray as xr

_LABELS = ("site", "layer", "head", "neuron", "prompt", "position", "model", "run")


def origin_attrs(coords: Mapping[str, Any]) -> dict[str, int]:
    """An attribute that is named for the scalar ones among `coords`."""
    labels = {name: np.asarray(coords[name]) for name in _LABELS if name in coords}
    return {" ".join(["from", *(f"{name}={label}" for name, label in labels.items() if not label.ndim)]): 1}


def origins(x: xr.DataArray, name: str) -> list[str]:
    """The values that the label `name` had in the selections that `x` was computed from."""
    words = (word.partition("=") for key in map(str, x.attrs) if key.startswith("from site=") for word in key.split())
    return list(dict.fromkeys(value for label, _, value in words if label == name))


def require_unmixed(x: xr.DataArray, names: tuple[str, ...], remedy: str) -> None:
    """Refuse a scalar label that is true of only one of the arrays that went into `x`."""
    for name in names:
        if len(values := origins(x, name)) > 1 and name in x.coords and not x[name].ndim:
            raise ValueError(
                f"This array mixes {name} {', '.join(values[:20])}, so its label {name}={x[name].item()} would "
                f"mislead. {remedy} If that label is meant, call .drop_attrs() first."
            )
