"""LayerNorm and RMSNorm as plain numbers, in the parts that lenses and attribution need."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import torch
from einops import reduce
from jaxtyping import Float
from torch import Tensor

from entoscope.kernels.devices import Device, to_tensor


class Norm(NamedTuple):
    """`linear_part(x) * inverse_scale(x) + bias`."""

    centre: bool
    eps: float
    gain: Float[Tensor, " d_model"]
    bias: Float[Tensor, " d_model"]

    def centred(self, x: Float[Tensor, "*batch d_model"]) -> Float[Tensor, "*batch d_model"]:
        return x - reduce(x, "... d_model -> ... 1", "mean") if self.centre else x

    def linear_part(self, x: Float[Tensor, "*batch d_model"]) -> Float[Tensor, "*batch d_model"]:
        return self.centred(x) * self.gain

    def inverse_scale(self, x: Float[Tensor, "*batch d_model"]) -> Float[Tensor, "*batch 1"]:
        return self._inverse_scale(self.centred(x))

    def _inverse_scale(self, x: Float[Tensor, "*batch d_model"]) -> Float[Tensor, "*batch 1"]:
        variance = torch.linalg.vector_norm(x, dim=-1, keepdim=True).square() / x.shape[-1]
        # An overflow would otherwise scale the row to zero, and it would read as the bias's tokens.
        return torch.where(variance.isfinite(), torch.rsqrt(variance + self.eps), torch.nan)

    def pull_back(
        self, x: Float[Tensor, "*batch d_model"], gradient: Float[Tensor, "*batch d_model"]
    ) -> Float[Tensor, "*batch d_model"]:
        """A gradient by this norm's output at `x`, as a gradient by `x`."""
        inverse_scale, gradient = self.inverse_scale(x), gradient * self.gain
        unit = self.centred(x) * inverse_scale
        return self.centred(gradient - unit * reduce(gradient * unit, "... d_model -> ... 1", "mean")) * inverse_scale

    def __call__(self, x: Float[Tensor, "*batch d_model"]) -> Float[Tensor, "*batch d_model"]:
        x = self.centred(x)
        return torch.addcmul(self.bias, x * self.gain, self._inverse_scale(x))


def build_norm(arrays: Mapping[str, Any], settings: Mapping[Any, Any], device: Device = None) -> Norm | None:
    """The norm that `norm_gain` and `norm_bias`, with the settings `norm` and `norm_eps`, describe."""
    if settings["norm"] == "none":
        return None
    gain, bias = (to_tensor(arrays[name], device) for name in ("norm_gain", "norm_bias"))
    return Norm(settings["norm"] == "layer", settings["norm_eps"], gain, bias)
