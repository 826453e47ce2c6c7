"""Where in a corpus something is largest."""

import math

import numpy as np
import xarray as xr

from entoscope.analyses.cells import TokenStream
from entoscope.cache import layout
from entoscope.cache.layout import Tokens
from entoscope.cache.origins import with_true_labels
from entoscope.errors import require_count
from entoscope.internals.of_xarray import text_variable
from entoscope.kernels.leaders import Leaders
from entoscope.memory import require_memory
from entoscope.store.reading import plain

_OF_TOKENS = ("prompt", "position", "input_token", "input_str_token", "generated", "answer", "mark")
_OF_PROMPTS = ("prompt_length", "given_length", "answer_length")
_RESULT_NAMES = ("top", "offset", "value", "str_token", "context_value")


def top_contexts(
    x: xr.DataArray, cache: xr.DataTree, *, top_k: int = 20, before: int = 16, after: int = 4
) -> xr.Dataset:
    """The `top_k` largest values of `x` over prompts and positions, for each of its other labels, in one pass.

    `x` is padded or packed, and in memory, in a store or over dask. Padding and NaN are ignored. Returns `value`,
    `prompt` and `position` over `top`; and `str_token` and `context_value` over `(top, offset)`, which runs from
    `-before` to `after` and holds "" and NaN outside the prompt.

    Example:
        >>> cache = es.record("gpt2", ["The kettle is on.", "It rained in Paris."], "mlp.post", layer=5)
        >>> neuron = es.activations(cache, "mlp.post", layer=5, neuron=7)
        >>> es.top_contexts(neuron, cache, top_k=1, before=1, after=0).str_token.values.tolist()
        [[' in', ' Paris']]
    """
    cache = plain(cache)
    top_k, tokens = require_count("top_k", top_k), Tokens.of(cache)
    before, after = require_count("before", before, 0), require_count("after", after, 0)
    if not layout.has_token_ids(cache):
        raise ValueError("This cache does not know its tokens. Give cache_from_arrays tokens=.")
    x = _checked(x)
    stream = TokenStream(x, cache, tokens)
    if not len(stream.prompts):
        raise ValueError("All the positions of this array lie outside its prompts. Give the cache that it came from.")
    count, top_k = math.prod(stream.label_sizes.values()), min(top_k, len(stream.prompts))
    remedy = "Select fewer labels, or lower top_k, before or after."
    require_memory(48 * count * top_k * (before + after + 1), "These contexts", remedy)
    offsets = np.arange(-before, after + 1)

    def around(rows: np.ndarray) -> np.ndarray:
        """The places among all tokens; -1 outside the prompt."""
        prompts, positions = stream.prompts[rows, None], stream.positions[rows, None] + offsets
        return tokens.index(
            prompts, np.where((positions < tokens.lengths[prompts]) & (rows[:, None] >= 0), positions, -1)
        )

    leaders = Leaders(count, top_k, stream.dtype)
    contexts = np.full((count, top_k, len(offsets)), np.nan, stream.dtype)
    row_at = np.full(len(tokens.ids) + 1, -1)
    row_at[tokens.index(stream.prompts, stream.positions)] = np.arange(len(stream.prompts))
    for span, block in stream.blocks():
        # A block holds whole prompts, so a new leader's context is copied while it is at hand.
        label, slot, row = leaders.add(block)
        distinct, which = np.unique(row, return_inverse=True)
        near = row_at[around(distinct + span.start)][which] - span.start
        contexts[label, slot] = np.where(near < 0, np.nan, block[near.clip(min=0), label[:, None]])

    order = np.arange(count)[:, None], leaders.order()
    rows = leaders.rows[order].ravel()
    places = around(rows)
    vocabulary = layout.vocabulary_of(cache)
    labels = vocabulary.labels(np.where(places < 0, -1, tokens.ids[places]))
    sizes = stream.label_sizes | {"top": top_k}
    of_top = {"value": leaders.values[order]}
    of_top |= {"prompt": np.where(rows < 0, -1, stream.prompts[rows])}
    of_top |= {"position": np.where(rows < 0, -1, stream.positions[rows])}
    variables = {name: xr.Variable(tuple(sizes), v.reshape(*sizes.values())) for name, v in of_top.items()}
    for name, values in (("str_token", labels), ("context_value", contexts[order])):
        variables[name] = text_variable((*sizes, "offset"), values.reshape(*sizes.values(), -1))
    variables["str_token"].attrs = vocabulary.label_attrs
    coords = {
        name: coord.compute()
        for name, coord in x.coords.variables.items()
        if set(coord.dims) <= set(sizes) and (coord.ndim or name not in (*_OF_TOKENS, *_OF_PROMPTS))
        if name not in _RESULT_NAMES
    }
    return xr.Dataset(
        variables, coords | {"top": np.arange(top_k), "offset": offsets}, {"model_name": cache.attrs["model"]}
    )


def _checked(x: xr.DataArray) -> xr.DataArray:
    if not isinstance(x, xr.DataArray):
        raise ValueError(
            f"A {type(x).__name__} has no single value for a token. Give a DataArray, such as the result of "
            "activations or one variable of a lens's."
        )
    if x.dtype.kind not in "fiub" or not x.size:
        raise ValueError(f"This array holds {x.dtype} values of sizes {dict(x.sizes)}. Give some real numbers.")
    x = with_true_labels(x)
    for name in ("prompt", "position"):
        if name not in (*x.dims, *x.coords) or x[name].dtype.kind not in "iu":
            raise ValueError(
                f"This array is over {x.dims}, with no integer {name!r} label; a mean may have dropped it. Give a "
                "value for each prompt and position."
            )
    if taken := [dim for dim in x.dims if dim in _RESULT_NAMES]:
        raise ValueError(f"The result has a {taken[0]!r} of its own. Select one entry of this array's, or rename it.")
    return x
