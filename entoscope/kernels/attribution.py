"""Splitting a product with the residual stream among the parts that were added to it."""

from typing import NamedTuple

import torch
from einops import einsum, rearrange
from jaxtyping import Float
from torch import Tensor

from entoscope.kernels.norms import Norm
from entoscope.kernels.product import linear
from entoscope.kernels.projections import total_write


class Sublayer(NamedTuple):
    """It adds `norm(multiplier * (writes + bias))` to the stream; most have no norm and a multiplier of 1."""

    bias: Float[Tensor, " d_model"]
    multiplier: float
    norm: Norm | None


def dot(a: Float[Tensor, "*row d_model"], b: Float[Tensor, "row d_model"]) -> Float[Tensor, " row"]:
    return einsum(a.expand_as(b), b, "row d_model, row d_model -> row")


def through_norm(
    direction: Float[Tensor, "row d_model"], norm: Norm | None, x: Float[Tensor, "row d_model"]
) -> tuple[Float[Tensor, "row d_model"], Float[Tensor, " row"]]:
    """`direction` as seen from before `norm`, whose scale is held at that of `x`; and what the norm's bias adds."""
    if norm is None:
        return direction, torch.zeros_like(direction[:, 0])
    return norm.centred(direction * norm.gain) * norm.inverse_scale(x), dot(norm.bias, direction)


def neuron_shares(
    direction: Float[Tensor, "row d_model"],
    x: Float[Tensor, "row head neuron"],
    weight: Float[Tensor, "head neuron d_model"],
    sublayer: Sublayer,
) -> tuple[Float[Tensor, "row head neuron"], Float[Tensor, " row"]]:
    """What each neuron, and the sublayer's biases, add along `direction`."""
    from_norm: Tensor | float = 0.0
    if sublayer.norm:
        output = rearrange(total_write(x, weight), "row 1 1 d_model -> row d_model") + sublayer.bias
        direction, from_norm = through_norm(direction, sublayer.norm, output * sublayer.multiplier)
    direction = direction * sublayer.multiplier
    each = linear(direction, rearrange(weight, "head neuron d_model -> (head neuron) d_model"))
    return x * each.view_as(x), dot(sublayer.bias, direction) + from_norm
