"""From vectors to logits: norm, any prediction head, product, bias, scale and soft cap."""

import weakref
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
import torch
from einops import rearrange, reduce
from jaxtyping import Float
from torch import Tensor
from torch.nn import functional

from entoscope.kernels.devices import plain_arithmetic, to_tensor
from entoscope.kernels.heads import Head, build_head
from entoscope.kernels.norms import Norm, build_norm
from entoscope.kernels.product import Matrix, Product, linear, prepare_matrix

MASKED = -1e30  # a bias this low stands for -inf
_TOKENS_AT_ONCE = 2048


class Readout(NamedTuple):
    """`cap * tanh((head(norm(x)) @ matrix.T + bias) * scale / cap)`, each step but the product being optional."""

    matrix: Matrix
    norm: Norm | None = None
    bias: Float[Tensor, " vocab"] | None = None
    scale: float = 1.0
    cap: float | None = None
    head: Head | None = None

    def bind(self, vectors: Float[Tensor, "row d_model"]) -> Product:
        """A function from a choice of tokens to their logits for each of `vectors`."""
        rows = normed(vectors, self.norm, self.head)
        factor = self.scale / (self.cap or 1.0)
        bias = self.bias if self.bias is None or factor == 1.0 else self.bias * factor
        product, cap = self.matrix.bind(rows if factor == 1.0 else rows * factor, bias), self.cap
        return (lambda columns: product(columns).tanh_().mul_(cap)) if cap else product

    def factored(
        self, coefficients: Float[Tensor, "row rank"], basis: Float[Tensor, "rank d_model"]
    ) -> tuple[Float[Tensor, "row width"], "Readout"]:
        """Narrow rows and a readout of them that gives the logits of `coefficients @ basis`. There must be no head."""
        if self.norm:
            scales = [self.norm.inverse_scale(linear(part, basis.T)) for part in coefficients.split(1024)]
            coefficients = functional.pad(coefficients * torch.cat(scales), (0, 1), value=1.0)
            basis = torch.cat([self.norm.linear_part(basis), rearrange(self.norm.bias, "d_model -> 1 d_model")])
        table = rearrange(self.matrix.bind(basis)(slice(None)), "rank vocab -> vocab rank")
        return coefficients, self._replace(matrix=prepare_matrix(table.contiguous()), norm=None)


def normed(x: Float[Tensor, "*batch d_model"], norm: Norm | None, head: Head | None) -> Float[Tensor, "*batch d_model"]:
    """All of a readout that comes before its product."""
    x = norm(x) if norm else x
    return head(x) if head else x


def build_readout(arrays: Mapping[str, Any], settings: Mapping[Any, Any], device: torch.device) -> Readout:
    """The readout that a model's plain numbers describe."""
    bias = arrays["unembedding_bias"]
    return Readout(
        shared_matrix(arrays["unembedding"], device),
        build_norm(arrays, settings, device),
        to_tensor(bias, device) if bias.any() else None,
        settings["logit_scale"],
        settings["soft_cap"] or None,
        build_head(arrays, settings, device),
    )


@plain_arithmetic()
def mean_token(arrays: Mapping[str, Any]) -> dict[str, Tensor]:
    """The unembedding and bias that give the mean logit of the tokens that are not masked."""
    bias, table = to_tensor(arrays["unembedding_bias"]), arrays["unembedding"]
    counted = bias > MASKED
    total = torch.zeros(table.shape[1], dtype=torch.float64)
    for start in range(0, len(table), _TOKENS_AT_ONCE):  # the table may be in half precision, or on a device
        part, kept = to_tensor(table[start : start + _TOKENS_AT_ONCE]), counted[start : start + _TOKENS_AT_ONCE]
        total += reduce(part if kept.all() else part[kept], "token d_model -> d_model", "sum")
    return {"unembedding": (total / counted.sum()).float(), "unembedding_bias": bias[counted].mean()}


_on_device: dict[tuple[int, torch.device], Matrix] = {}


def shared_matrix(array: Float[np.ndarray | Tensor, "vocab d_model"], device: torch.device) -> Matrix:
    """A read-only array prepared for `device`. It moves there once, and stays for as long as the array lives."""
    if isinstance(array, Tensor) and array.is_cpu and device.type == "cpu":
        return prepare_matrix(array)
    if isinstance(array, np.ndarray) and device.type == "cpu":
        return prepare_matrix(to_tensor(array))
    key = id(array), device
    if key not in _on_device:
        is_narrow = isinstance(array, Tensor) and array.itemsize < 4  # it is widened only as it is used
        weight = torch.as_tensor(array).detach().to(device) if is_narrow else to_tensor(array, device)
        _on_device[key] = prepare_matrix(weight)
        weakref.finalize(array, _on_device.pop, key, None)
    return _on_device[key]


def factoring_pays(rows: int, rank: int, d_model: int) -> bool:
    """Whether `Readout.factored` is the cheaper way to read `rows` vectors from one subspace of this rank."""
    pass_over_weights = 32  # a product costs at least this many rows, being bound by memory
    return (rank + 1 + pass_over_weights) * d_model + rows * (rank + 1) < rows * d_model
