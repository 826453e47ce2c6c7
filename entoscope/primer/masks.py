"""Where attention may go."""

from typing import Any

import numpy as np
import xarray as xr

from entoscope.kernels.devices import as_array


def causal_mask(attention_mask: Any) -> xr.DataArray:
    """True where `position` may attend to `key_position`: to itself or an earlier token, neither being a pad.

    `attention_mask` is over `(prompt, position)`. Given the whole result of `tokenize`, the mask carries its tokens.

    Example:
        >>> es.causal_mask([[0, 1, 1]]).astype(int).values.tolist()  # a pad, then two tokens
        [[[0, 0, 0], [0, 1, 0], [0, 1, 1]]]
    """
    coords: dict[Any, Any] = {}
    if isinstance(attention_mask, xr.Dataset) and {"attention_mask", "str_token"} <= set(attention_mask):
        labels = attention_mask["str_token"].variable
        keys = [{"position": "key_position"}.get(str(dim), dim) for dim in labels.dims]
        coords = {"input_str_token": labels, "key_str_token": (keys, labels.values)}
        attention_mask = attention_mask["attention_mask"]
    real = attention_mask
    if not isinstance(real, xr.DataArray):
        values = np.atleast_2d(as_array(attention_mask))
        real = xr.DataArray(values, dims=("prompt", "position") if values.ndim == 2 else None)
    if "position" not in real.dims or not real.isin([0, 1]).all():
        raise ValueError(
            f"This array over {real.dims} is not an attention mask. Give 0s and 1s over (prompt, position)."
        )
    real = real.astype(bool).assign_coords({dim: real[dim].values for dim in real.dims}).transpose(..., "position")
    earlier = np.tri(real.sizes["position"], dtype=bool)
    allowed = real.values[..., :, None] & real.values[..., None, :] & earlier
    coords |= {**real.coords, "key_position": real["position"].values}
    return xr.DataArray(allowed, coords, (*real.dims, "key_position"), "causal_mask")
