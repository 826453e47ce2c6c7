"""The directions in the residual stream that raise tokens' logits."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
import xarray as xr
from einops import rearrange

from entoscope.cache import layout
from entoscope.kernels.devices import plain_arithmetic, to_tensor
from entoscope.kernels.heads import has_head
from entoscope.kernels.norms import build_norm
from entoscope.kernels.readout import mean_token
from entoscope.lenses.targets import token_list
from entoscope.store.reading import plain
from entoscope.text.labels import Token
from entoscope.translators.lookup import Translators, translators_for


@plain_arithmetic()
def token_directions(
    cache: xr.DataTree, tokens: Token | Sequence[Token], translators: Translators = None
) -> xr.DataArray:
    """The unit vector that raises each token's logit above the vocabulary's mean, over `(target, d_model)`.

    It is taken through the final norm, with the norm's scale held fixed. With `translators` it goes on through their
    linear parts, over `(target, layer, d_model)`, and is for `resid.post` of each layer that they cover, and the last.

    Example:
        >>> direction = es.token_directions(es.record("gpt2", "Hi", layer=0), [" Paris"]).sel(target=" Paris")
        >>> push = es.place(100 * direction, "resid.post", layer=8)
        >>> es.generate("gpt2", "I spent last summer in", max_tokens=1, add=push).text.item()
        ' Paris'
    """
    cache = plain(cache)
    ids, texts = token_list(tokens, cache, "tokens")
    arrays, settings = layout.readout_arrays(cache), cache["readout"].attrs
    if has_head(settings):
        raise ValueError(
            f"{cache.attrs['model']!r} has a non-linear head, so no one direction raises a token's logit everywhere. "
            "Record with gradients_of=, and use the gradient at your own prompt."
        )
    directions = (to_tensor(arrays["unembedding"][ids]) - mean_token(arrays)["unembedding"]) * settings["logit_scale"]
    if norm := build_norm(arrays, settings):
        directions = norm.centred(directions * norm.gain)
    coords: dict[str, Any] = {"target": texts}
    if translators is not None:
        weight, depth = translators_for(translators, cache.attrs)["weight"], cache.attrs["n_layers"]
        states = sorted(state for state in weight["state"].values.tolist() if state > 0)  # state 0 is no layer's output
        earlier = [directions + directions @ to_tensor(weight.sel(state=state).values) for state in states]
        directions = rearrange([*earlier, directions], "layer target d_model -> target layer d_model")
        coords["layer"] = np.array([*states, depth]) - 1
    units = (directions / torch.linalg.vector_norm(directions, dim=-1, keepdim=True)).numpy()
    for text, unit in zip(texts, units, strict=True):
        if not np.isfinite(unit).all():
            raise ValueError(
                f"Token {text!r} has no direction: its vector is zero or not finite. Check the model's unembedding and "
                "any translators."
            )
    return xr.DataArray(units, coords | {"target_token": ("target", ids)}, (*coords, "d_model"), "direction")
