"""The prediction head of a masked model, as plain numbers."""

import functools
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import torch
from jaxtyping import Float
from torch import Tensor
from torch.nn import functional

from entoscope.kernels.devices import Device, to_tensor
from entoscope.kernels.norms import Norm, build_norm
from entoscope.kernels.product import linear, tracked_linear

_TANH_GELU = functools.partial(functional.gelu, approximate="tanh")
ACTIVATIONS: dict[str, Callable[[Tensor], Tensor]] = {  # by their names in `transformers`
    "gelu": functional.gelu,
    "gelu_new": _TANH_GELU,
    "gelu_pytorch_tanh": _TANH_GELU,
    "relu": functional.relu,
    "silu": functional.silu,
}


class Head(NamedTuple):
    """It lies between any final norm and the unembedding, and is not linear."""

    weight: Float[Tensor, "d_head_out d_model"]
    bias: Float[Tensor, " d_model"]
    activation: Callable[[Tensor], Tensor]
    norm: Norm | None

    def __call__(self, x: Float[Tensor, "*batch d_model"]) -> Float[Tensor, "*batch d_model"]:
        x = self.activation(tracked_linear(x, self.weight, self.bias))
        return self.norm(x) if self.norm else x

    def pull_back(
        self, x: Float[Tensor, "*batch d_model"], gradient: Float[Tensor, "*batch d_model"]
    ) -> Float[Tensor, "*batch d_model"]:
        """A gradient by this head's output at `x`, as a gradient by `x`."""
        hidden = linear(x, self.weight, self.bias)
        with torch.inference_mode(False), torch.enable_grad():
            hidden = hidden.clone().requires_grad_()  # a copy, since autograd takes no tensor of inference mode
            active = self.activation(hidden)
            (slope,) = torch.autograd.grad(active.sum(), hidden)
        gradient = self.norm.pull_back(active.detach(), gradient) if self.norm else gradient
        return linear(gradient * slope, self.weight.T)


def has_head(settings: Mapping[Any, Any]) -> bool:
    return "head_activation" in settings


def build_head(arrays: Mapping[str, Any], settings: Mapping[Any, Any], device: Device = None) -> Head | None:
    """The head that the numbers whose names start with `head_` describe."""
    if not has_head(settings):
        return None
    own, options = ({name[5:]: each[name] for name in each if name.startswith("head_")} for each in (arrays, settings))
    weight, bias = (to_tensor(own[name], device) for name in ("weight", "bias"))
    return Head(weight, bias, ACTIVATIONS[options["activation"]], build_norm(own, options, device))
