"""What heads and neurons write into the residual stream, and translation between layers."""

import torch
from einops import einsum, rearrange, reduce
from jaxtyping import Float, Int
from torch import Tensor

from entoscope.kernels.product import linear

# The members of each sum along an axis. None sums nothing: each index stays apart.
Parts = list[slice | Int[Tensor, " member"]] | None


def total_write(
    x: Float[Tensor, "row head neuron"], basis: Float[Tensor, "head neuron d_model"]
) -> Float[Tensor, "row 1 1 d_model"]:
    flat = linear(
        rearrange(x, "row head neuron -> row (head neuron)"),
        rearrange(basis, "head neuron d_model -> d_model (head neuron)"),
    )
    return rearrange(flat, "row d_model -> row 1 1 d_model")


def head_writes(
    x: Float[Tensor, "row head neuron"], basis: Float[Tensor, "head neuron d_model"]
) -> Float[Tensor, "row head 1 d_model"]:
    if len(basis) == 1:
        return total_write(x, basis)
    writes = einsum(x, basis, "row head neuron, head neuron d_model -> row head d_model")
    return rearrange(writes, "row head d_model -> row head 1 d_model")


def neuron_writes(
    x: Float[Tensor, "row head neuron"], basis: Float[Tensor, "head neuron d_model"]
) -> Float[Tensor, "row head neuron d_model"]:
    return rearrange(x, "row head neuron -> row head neuron 1") * basis


def neuron_writes_over_heads(
    x: Float[Tensor, "row head neuron"], basis: Float[Tensor, "head neuron d_model"]
) -> Float[Tensor, "row 1 neuron d_model"]:
    writes = einsum(x, basis, "row head neuron, head neuron d_model -> row neuron d_model")
    return rearrange(writes, "row neuron d_model -> row 1 neuron d_model")


_BY_SUMS = {
    (True, True): total_write,
    (False, True): head_writes,
    (True, False): neuron_writes_over_heads,
    (False, False): neuron_writes,
}


def writes(
    x: Float[Tensor, "row head neuron"], basis: Float[Tensor, "head neuron d_model"], heads: Parts, neurons: Parts
) -> Float[Tensor, "row head_part neuron_part d_model"]:
    """`x` times its basis vectors, summed within each part."""
    project, whole = _BY_SUMS[heads is not None, neurons is not None], [slice(None)]
    by_head = [
        join([project(x[:, head][:, :, neuron], basis[head][:, neuron]) for neuron in neurons or whole], dim=2)
        for head in heads or whole
    ]
    return join(by_head, dim=1)


def sum_parts(
    vectors: Float[Tensor, "row head neuron d_model"], heads: Parts, neurons: Parts
) -> Float[Tensor, "row head_part neuron_part d_model"]:
    """`vectors` summed within each part."""
    if neurons:
        pattern = "row head neuron d_model -> row head 1 d_model"
        vectors = join([reduce(vectors[:, :, part], pattern, "sum") for part in neurons], dim=2)
    if heads:
        pattern = "row head neuron d_model -> row 1 neuron d_model"
        vectors = join([reduce(vectors[:, part], pattern, "sum") for part in heads], dim=1)
    return vectors


def translate_vectors(
    vectors: Float[Tensor, "*batch d_model"],
    weight: Float[Tensor, "d_out d_model"],
    bias: Float[Tensor, " d_out"] | None,
) -> Float[Tensor, "*batch d_out"]:
    """A translator is residual: it adds to the vector."""
    return linear(vectors, weight, bias).add_(vectors)


def join(parts: list[Tensor], dim: int = 0) -> Tensor:
    """`torch.cat`, with no copy of a lone part."""
    return parts[0] if len(parts) == 1 else torch.cat(parts, dim)


def without_span(
    x: Float[Tensor, "row head neuron"], directions: Float[Tensor, "direction head neuron"]
) -> Float[Tensor, "row head neuron"]:
    """`x` less its projection on the span of each head's directions, which may be zero or depend on each other."""
    unit = directions.cpu().double().transpose(0, 1)
    _, sizes, basis = torch.linalg.svd(unit / unit.norm(dim=-1, keepdim=True).clamp(min=1e-300), full_matrices=False)
    wide = x.to(torch.promote_types(x.dtype, torch.float32))
    basis = (basis * (sizes > 1e-5).unsqueeze(-1)).to(wide.dtype).to(x.device)
    along = einsum(wide, basis, "row head neuron, head rank neuron -> row head rank")
    return (wide - einsum(along, basis, "row head rank, head rank neuron -> row head neuron")).to(x.dtype)
