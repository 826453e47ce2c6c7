"""What each head or neuron of a sublayer writes."""

from collections.abc import Mapping
from typing import Any, NamedTuple

from einops import rearrange
from jaxtyping import Float
from torch import Tensor

from entoscope.kernels.devices import Device, to_tensor
from entoscope.kernels.norms import Norm, build_norm
from entoscope.kernels.projections import total_write

Numbers = tuple[dict[str, Any], dict[Any, Any]]  # arrays or tensors, and the settings that go with them


class Basis(NamedTuple):
    """The sublayer adds `norm(multiplier * (x @ weight + bias))` to the stream. An MLP counts as one head."""

    weight: Float[Tensor, "head neuron d_model"]
    multiplier: float = 1.0
    bias: Float[Tensor, " d_model"] | None = None
    norm: Norm | None = None

    def output(self, x: Float[Tensor, "row head neuron"]) -> Float[Tensor, "row d_model"]:
        """Before the norm."""
        total = rearrange(total_write(x, self.weight), "row 1 1 d_model -> row d_model")
        return (total if self.bias is None else total + self.bias) * self.multiplier

    def added(self, x: Float[Tensor, "row head neuron"]) -> Float[Tensor, "row d_model"]:
        return self.norm(self.output(x)) if self.norm else self.output(x)


def build_basis(weight: Any, multiplier: float, sublayer: Numbers | None, device: Device = None) -> Basis:
    """`weight` is over `[(head), neuron, d_model]`, and `sublayer` holds the output bias and any post-norm."""
    vectors = to_tensor(weight, device)
    vectors = vectors if vectors.ndim == 3 else rearrange(vectors, "neuron d_model -> 1 neuron d_model")
    if sublayer is None:
        return Basis(vectors, multiplier)
    arrays: Mapping[str, Any] = sublayer[0]
    return Basis(vectors, multiplier, to_tensor(arrays["bias"], device), build_norm(*sublayer, device))
