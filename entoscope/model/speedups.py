"""Faster forwards for a model's plainest modules on a CPU, in place only while entoscope runs it."""

import functools
from collections.abc import Callable, Iterable

import torch
from torch import Tensor, nn
from torch.nn import functional

from entoscope.kernels.product import dense, tracked_linear

Forward = Callable[..., Tensor]


def faster_forwards(modules: Iterable[nn.Module], *, are_tapped: bool = True) -> dict[int, Forward]:
    """By each module's id. They hold for as long as its weights are unchanged."""
    from transformers.activations import NewGELUActivation
    from transformers.pytorch_utils import Conv1D

    found: dict[int, Forward] = {}
    for module in modules:
        kind = type(module)
        if kind is NewGELUActivation:  # the same function, in one step instead of eight
            found[id(module)] = functools.partial(_gelu, in_place=not are_tapped)
        elif kind in (nn.Linear, Conv1D):
            weight, bias = (getattr(module, name) for name in ("weight", "bias"))
            if type(weight) is nn.Parameter and weight.is_cpu and weight.dtype == torch.float32:
                matrix = dense(weight.detach().T if kind is Conv1D else weight.detach())
                found[id(module)] = functools.partial(tracked_linear, weight=matrix, bias=bias)
    return found


def _gelu(x: Tensor, *, in_place: bool) -> Tensor:
    """With a second array of this size, the heap would be given back and paged in again for each layer."""
    gelu = torch.ops.aten.gelu_ if in_place and not x.requires_grad else functional.gelu
    return gelu(x, approximate="tanh")
