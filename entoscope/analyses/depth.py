"""The layer at which a prediction is settled."""

import numpy as np
import xarray as xr


def prediction_depth(result: xr.Dataset | xr.DataArray) -> xr.DataArray:
    """The first of the result's layers from which `top1` stays 1, over its other dimensions.

    `result` is that of a lens with `measures="top1"`, or its `top1`. The depth is NaN on padding, where the last layer
    disagrees, and where a layer that was not read could change it.

    Example:
        >>> cache = es.record("gpt2", "Japan has Tokyo, and France has")
        >>> result = es.logit_lens(es.activations(cache, "resid.post", position=-1), cache, measures="top1")
        >>> es.prediction_depth(result).item()
        8.0
    """
    top1 = result.get("top1") if isinstance(result, xr.Dataset) else result
    if not isinstance(top1, xr.DataArray):
        raise ValueError(f"This {type(result).__name__} has no top1. Give the result of a lens with measures='top1'.")
    layers = top1.indexes.get("layer")
    if layers is None or layers.dtype.kind not in "iu" or not layers.is_unique or layers.empty:
        raise ValueError(
            f"top1 has the sizes {dict(top1.sizes)}, and needs a layer dimension that is labelled with each layer's "
            "number, once. Read several layers of a site such as 'resid.post'."
        )
    top1 = top1.sortby("layer")
    depth = xr.apply_ufunc(
        _depth,
        top1 if top1.chunks is None else top1.chunk(layer=-1),
        kwargs={"layers": top1["layer"].values},
        input_core_dims=[["layer"]],
        dask="parallelized",
        output_dtypes=[np.float32],
        keep_attrs=False,
    )
    return depth.rename("prediction_depth")


def _depth(top1: np.ndarray, layers: np.ndarray) -> np.ndarray:
    agrees, disagrees = top1 == 1, top1 == 0
    if (other := ~(agrees | disagrees) & (top1 == top1)).any():
        raise ValueError(f"top1 holds {top1[other][0]}, which is not 0 or 1. Take the depth first, and average that.")
    first = len(layers) - np.logical_and.accumulate(agrees[..., ::-1], axis=-1).sum(-1)
    is_known = (first == 0) | np.take_along_axis(disagrees, np.expand_dims(first - 1, -1), -1)[..., 0]
    return np.where(is_known, np.append(layers, np.nan)[first], np.nan).astype(np.float32)
