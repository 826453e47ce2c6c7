"""Where tensors lie in memory."""

from collections.abc import Sequence
from typing import TypeVar

from torch import Tensor

Parameter = TypeVar("Parameter", bound=Tensor)


def memory_owners(parameters: Sequence[Parameter]) -> list[Parameter]:
    """The parameters that do not lie within another. A bridge adds such views of a fused matrix."""
    extents = [(str(p.device), p.data_ptr(), -extent(p) * p.element_size(), i) for i, p in enumerate(parameters)]
    owners, covered = [], ("", 0)
    for device, start, negative_size, i in sorted(extents):
        if not start or (device, start - negative_size) > covered:  # a meta or empty tensor lies nowhere
            owners.append(i)
            covered = max(covered, (device, start - negative_size))
    return [parameters[i] for i in sorted(owners)]


def extent(tensor: Tensor) -> int:
    if tensor.is_contiguous():
        return tensor.numel()
    return 1 + sum((size - 1) * step for size, step in zip(tensor.shape, tensor.stride(), strict=True))
