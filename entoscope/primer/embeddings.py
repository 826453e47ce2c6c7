"""Token and position embeddings."""

from typing import Any

import numpy as np
import xarray as xr
from torch import nn

from entoscope.cache.layout import token_matrix
from entoscope.errors import require_count
from entoscope.kernels.devices import as_array
from entoscope.store.reading import plain


def embed(cache_or_matrix: Any, tokens: Any) -> xr.DataArray:
    """The rows of the `[vocab, d_model]` embedding matrix for token ids or the result of `tokenize`.

    No scale or position embedding is applied. Token -1 gives NaN.

    Example:
        >>> cache = es.record("gpt2", sites="mlp.post", layer=0)
        >>> dict(es.embed(cache, es.tokenize(cache, "Hello world")).sizes)  # with a BOS token
        {'prompt': 1, 'position': 3, 'd_model': 768}
    """
    if isinstance(cache_or_matrix, nn.Embedding):
        cache_or_matrix = cache_or_matrix.weight
    is_cache = isinstance(cache_or_matrix, xr.DataTree)
    matrix = token_matrix(plain(cache_or_matrix), "embedding") if is_cache else as_array(cache_or_matrix)
    if matrix.ndim != 2:
        raise ValueError(f"The embedding has the shape {matrix.shape}. Give a cache, or a matrix of [vocab, d_model].")
    tokens = tokens["token"] if isinstance(tokens, xr.Dataset) else tokens
    if not isinstance(tokens, xr.DataArray):
        ids = as_array(tokens)
        tokens = xr.DataArray(ids, dims=("prompt", "position")[2 - ids.ndim :] if ids.ndim <= 2 else None)
    ids = tokens.values
    if ids.dtype.kind not in "iu" or ((ids < -1) | (ids >= len(matrix))).any():
        raise ValueError(f"{ids.ravel()[:8]} are not all token ids. Give integers from 0 to {len(matrix) - 1}.")
    vectors = np.where(ids[..., None] < 0, np.nan, as_array(matrix[np.array(ids)]))
    return xr.DataArray(vectors, tokens.coords, (*tokens.dims, "d_model"), "embedding")


def sinusoidal_positions(n_positions: int, d_model: int) -> xr.DataArray:
    """Vaswani et al.'s position vectors: coordinates 2i and 2i + 1 are the sine and cosine of p / 10000^(2i / d).

    Example:
        >>> es.sinusoidal_positions(2, 4).values.astype(float).round(2).tolist()
        [[0.0, 1.0, 0.0, 1.0], [0.84, 0.54, 0.01, 1.0]]
    """
    position, index = np.arange(require_count("n_positions", n_positions)), np.arange(require_count("d_model", d_model))
    angles = np.outer(position, 10000.0 ** (-(index - index % 2) / d_model))
    values = np.where(index % 2, np.cos(angles), np.sin(angles)).astype(np.float32)
    return xr.DataArray(values, {"position": position}, ("position", "d_model"), "position_embedding")
