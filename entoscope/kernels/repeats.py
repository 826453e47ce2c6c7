"""Rows that are the same to the bit, as those of prompts with a common start are, need reading only once."""

import torch
from jaxtyping import Float, Int
from torch import Tensor

from entoscope.kernels.readout import Readout
from entoscope.kernels.reducer import Query, reduce_vocabulary


def reduce_distinct(vectors: Float[Tensor, "row width"], readout: Readout, query: Query) -> dict[str, Tensor]:
    """`reduce_vocabulary`, on the distinct rows alone."""
    first, inverse = _first_equal(vectors, query).unique(return_inverse=True)
    if len(first) == len(vectors):
        return reduce_vocabulary(vectors, readout, query)
    return {name: x[inverse] for name, x in reduce_vocabulary(vectors[first], readout, query.take(first)).items()}


def _first_equal(vectors: Float[Tensor, "row width"], query: Query) -> Int[Tensor, " row"]:
    """For each row, an equal one that is asked the same; or else itself."""
    own = _first_with_same_bits(vectors)
    same = torch.ones_like(own, dtype=torch.bool)
    if query.targets is not None:
        same &= (query.targets[own] == query.targets).all(1)
    if query.row_sets is not None:
        same &= (query.row_sets[own] == query.row_sets).flatten(1).all(1)
    if query.reference:
        states = _first_with_same_bits(query.reference.states)[query.reference.state_of_row]
        same &= states[own] == states
    return torch.where(same, own, torch.arange(len(own), device=own.device))


def _first_with_same_bits(x: Float[Tensor, "row width"]) -> Int[Tensor, " row"]:
    bits, rows = x.contiguous().view(torch.int32), torch.arange(len(x), device=x.device)
    sums, group = bits.sum(1, dtype=torch.int32).unique(return_inverse=True)
    first = rows.new_empty(len(sums)).scatter_reduce_(0, group, rows, "amin", include_self=False)[group]
    (later,) = (first != rows).nonzero(as_tuple=True)
    collided = later[(bits[later] != bits[first[later]]).any(1)]
    first[collided] = collided
    return first
