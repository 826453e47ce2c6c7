"""The parameter lens backwards: from a token to the weights."""

from typing import Any

import numpy as np
import xarray as xr

from entoscope.cache import layout
from entoscope.errors import require_count
from entoscope.kernels.devices import plain_arithmetic, to_tensor
from entoscope.kernels.product import linear
from entoscope.lenses.inputs import checked_weights
from entoscope.store.reading import plain
from entoscope.text.labels import Token


def search(
    w: xr.DataArray, cache: xr.DataTree, token: Token, *, top_k: int = 20, projection: str = "unembedding"
) -> xr.Dataset:
    """The `layer`, `[head]`, `neuron` and `score` of the vectors in `w` with the largest product with `token`'s.

    `w` is the result of `weights`. `projection="embedding"` suits the sites that read.
    """
    cache = plain(cache)
    w, _ = checked_weights(w, cache)
    top_k, vocabulary = require_count("top_k", top_k), layout.vocabulary_of(cache)
    index = vocabulary.token_id(token, layout.vocab_size(cache))
    direction = to_tensor(layout.token_matrix(cache, projection)[[index]])

    @plain_arithmetic()
    def product(values: np.ndarray) -> np.ndarray:
        return linear(direction, to_tensor(values).reshape(-1, values.shape[-1])).numpy().reshape(values.shape[:-1])

    dims = [dim for dim in w.dims if dim != "d_model"]
    # A layer at a time, so that a store is streamed.
    parts = (
        (w.variable.isel(layer=slice(i, i + 1)) for i in range(w.sizes["layer"])) if "layer" in dims else [w.variable]
    )
    found = [product(np.moveaxis(part.values, w.dims.index("d_model"), -1)) for part in parts]
    scores = np.concatenate(found, axis=dims.index("layer")) if "layer" in dims else found[0]
    best = np.argsort(-scores.ravel(), kind="stable")[:top_k]
    variables: dict[str, Any] = {
        name: ("top", w[name].variable.set_dims({dim: w.sizes[dim] for dim in dims}).values.flat[best])
        for name in ("layer", "head", "neuron")
        if name in w.coords
    }
    coords = {"top": np.arange(len(best)), "site": w["site"].variable, "target": layout.scalar(vocabulary.label(index))}
    return xr.Dataset(variables | {"score": ("top", scores.ravel()[best])}, coords)
