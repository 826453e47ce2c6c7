"""Splitting a product with the residual stream among the parts that were added to it."""

import torch
from einops import einsum, rearrange
from jaxtyping import Float
from torch import Tensor

from entoscope.kernels.basis import Basis
from entoscope.kernels.norms import Norm
from entoscope.kernels.product import linear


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
    direction: Float[Tensor, "row d_model"], x: Float[Tensor, "row head neuron"], basis: Basis
) -> tuple[Float[Tensor, "row head neuron"], Float[Tensor, " row"]]:
    """What each neuron, and the sublayer's biases, add along `direction`."""
    from_bias = torch.zeros_like(direction[:, 0])
    if basis.norm:
        direction, from_bias = through_norm(direction, basis.norm, basis.output(x))
    direction = direction * basis.multiplier
    each = linear(direction, rearrange(basis.weight, "head neuron d_model -> (head neuron) d_model"))
    return x * each.view_as(x), from_bias if basis.bias is None else from_bias + dot(basis.bias, direction)
