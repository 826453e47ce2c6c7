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
    """The `layer`, `[expert or head]`, `neuron` and `score` of the vectors with the largest product with `token`'s.

    `w` is the result of `weights`, and `top_k` how many to keep. `projection="embedding"` suits the sites that read.

    Example:
        >>> cache = es.record("gpt2", sites="mlp.post", layer=9)
        >>> es.search(es.weights(cache, "mlp.post"), cache, " Monday", top_k=2)["neuron"].values.tolist()
        [286, 732]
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
    scores = np.empty([w.sizes[dim] for dim in dims], np.float32)
    outer = [dim for dim in dims if dim in ("layer", "expert")]  # one at a time, so that a store is streamed
    for cell in np.ndindex(*(w.sizes[dim] for dim in outer)):
        place: dict[Any, Any] = dict(zip(outer, cell, strict=True))
        part = w.variable.isel(place)
        values = np.moveaxis(part.values, part.dims.index("d_model"), -1)
        scores[tuple(place.get(dim, slice(None)) for dim in dims)] = product(values)
    best = np.argsort(-scores.ravel(), kind="stable")[:top_k]
    variables: dict[str, Any] = {
        name: ("top", w[name].variable.set_dims({dim: w.sizes[dim] for dim in dims}).values.flat[best])
        for name in ("layer", "expert", "head", "neuron")
        if name in w.coords
    }
    coords = {"top": np.arange(len(best)), "site": w["site"].variable, "target": layout.scalar(vocabulary.label(index))}
    return xr.Dataset(variables | {"score": ("top", scores.ravel()[best])}, coords)
