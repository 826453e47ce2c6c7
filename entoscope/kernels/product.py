"""The float32 matrix product, by the fastest exact means that each device has."""

import functools
import math
from collections.abc import Callable
from typing import Any

import torch
from einops import rearrange
from jaxtyping import Float, Int
from torch import Tensor
from torch.nn import functional

from entoscope.internals.of_torch import has_onednn, onednn_linear
from entoscope.kernels.devices import plain_arithmetic

Columns = slice | Int[Tensor, " column"]
Product = Callable[[Columns], Float[Tensor, "row column"]]


_WIDENED_AT_ONCE = 2**22  # numbers
_SPLIT_TOLERANCE = (
    5e-5  # of a typical entry. Sums in float32 are ten times closer, and in float16 twenty times further.
)


def linear(
    x: Float[Tensor, "*batch d_in"], weight: Float[Tensor, "d_out d_in"], bias: Float[Tensor, " d_out"] | None = None
) -> Float[Tensor, "*batch d_out"]:
    """`torch.nn.functional.linear`, without gradients. A weight of another dtype is converted a part at a time."""
    if weight.dtype != x.dtype:
        parts = weight.split(max(_WIDENED_AT_ONCE // weight.shape[1], 1))
        product = torch.cat([linear(x, part.to(x.dtype)) for part in parts], dim=-1)
        return product if bias is None else product.add_(bias)
    if not (_takes_onednn(x) and x.ndim > 1 and weight.numel()):
        return functional.linear(x, weight, bias)
    weight, bias = dense(weight), bias if bias is None else bias.contiguous()
    if (padded := _padded(x)) is x:
        return onednn_linear(x, weight, bias)
    return onednn_linear(padded, weight, bias)[: x.shape[:-1].numel()].view(*x.shape[:-1], -1)


def _takes_onednn(x: Tensor) -> bool:
    return bool(x.is_cpu and x.dtype == torch.float32 and x.numel() and has_onednn())


def _padded(x: Float[Tensor, "*batch width"]) -> Float[Tensor, "*rows width"]:
    """oneDNN keeps compiled code for each shape, which over a corpus of uneven lengths comes to hundreds of MB."""
    rows = x.shape[:-1].numel()
    return x if rows < 256 or not rows % 16 else functional.pad(x.reshape(rows, -1), (0, 0, 0, -rows % 16))


class _ByInputAlone(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        context.weight = weight
        return linear(x, weight, bias).detach()  # so that it is no view, and may be added to in place

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        return linear(gradient.contiguous(), context.weight.T), None, None


def tracked_linear(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """`linear`, which keeps the gradient by `x` if that has one. The weight and bias get none."""
    if not torch.is_grad_enabled():
        return linear(x, weight, bias)
    return _ByInputAlone.apply(x, weight.detach(), None if bias is None else bias.detach())


def dense(weight: Float[Tensor, "d_out d_in"]) -> Float[Tensor, "d_out d_in"]:
    """`weight` with no gaps in memory, which would send oneDNN down its slow reference path."""
    return weight.T.contiguous().T if weight.stride(0) == 1 and weight.stride(1) != 1 else weight.contiguous()


class Matrix:
    """A matrix with a row for each token, prepared for many products on the device where it lies."""

    def __init__(self, weight: Float[Tensor, "vocab width"]) -> None:
        self.vocab, self.width = weight.shape
        self.device = weight.device
        self._weight = weight

    def bind(self, rows: Float[Tensor, "row width"], bias: Float[Tensor, " vocab"] | None = None) -> Product:
        """A function from a choice of tokens to `rows @ weight[tokens].T + bias[tokens]`."""
        padded = _padded(rows) if _takes_onednn(rows) else rows  # once, and not for each tile
        return lambda columns: linear(padded, self._weight[columns], None if bias is None else bias[columns])[
            : len(rows)
        ]


class TensorCoreMatrix(Matrix):
    """Float32 accuracy from float16 tensor cores.

    Each operand is a float16 high part plus a float16 low part. The three largest of their four products are taken
    as one, smallest first so that they are not lost in the accumulator.
    """

    def __init__(self, weight: Float[Tensor, "vocab width"]) -> None:
        self.vocab, self.width = weight.shape
        self.device = weight.device
        self._unit = float(_unit(torch.linalg.vector_norm(weight, math.inf).float()))
        self._weight = torch.cat([_split(part.float() / self._unit, "hlh") for part in weight.split(8192)])

    def bind(self, rows: Float[Tensor, "row width"], bias: Float[Tensor, " vocab"] | None = None) -> Product:
        def whole(columns: Columns) -> Tensor:  # if torch's settings have changed since it was split
            return linear(rows, self._joined(columns))

        product = self.bind_split(rows) if _splits_exactly(self.device) else whole
        return product if bias is None else lambda columns: product(columns).add_(bias[columns])

    def _joined(self, columns: Columns) -> Float[Tensor, "column width"]:
        high, low, _ = rearrange(self._weight[columns], "column (part width) -> part column width", part=3)
        return (high.float() + low)[:, : self.width] * self._unit

    def bind_split(self, rows: Float[Tensor, "row width"]) -> Product:
        units = _unit(rearrange(rows.abs().amax(1), "row -> row 1"))
        smallest, largest = torch.stack(units.aminmax()).tolist()
        # Rows of a like size share a unit, which the product then undoes at no cost.
        shared = largest <= 256 * smallest
        parts = _split(rows / (largest if shared else units), "lhh")

        def product(columns: Columns) -> Tensor:
            weight = self._weight[columns]
            out = rows.new_empty(len(rows), len(weight))
            alpha = self._unit * (largest if shared else 1.0)
            torch.addmm(out, parts, weight.T, torch.float32, beta=0, alpha=alpha, out=out)
            return out if shared else out.mul_(units)

        return product


def _unit(largest: Tensor) -> Tensor:
    """The power of two that brings `largest` just under 2**14, high in float16's range."""
    return torch.ldexp(torch.ones_like(largest), (torch.frexp(largest).exponent - 14).clamp(min=-100))


def _split(x: Float[Tensor, "row width"], order: str) -> Float[Tensor, "row parts"]:
    x = functional.pad(x, (0, -x.shape[1] % 8))  # tensor cores want widths in multiples of 8
    high = x.half()
    parts = {"h": high, "l": (x - high).half()}
    return torch.cat([parts[name] for name in order], dim=1)


def _splits_exactly(device: torch.device) -> bool:
    matmul = torch.backends.cuda.matmul
    return _probe_split(device, matmul.allow_fp16_accumulation, matmul.allow_fp16_reduced_precision_reduction)


@functools.cache
@plain_arithmetic()
def _probe_split(device: torch.device, *settings: bool) -> bool:
    """Whether the split product runs on `device` and agrees with float64. It is tried anew under other `settings`."""
    generator = torch.Generator().manual_seed(0)
    weight, rows = (torch.randn(n, 512, generator=generator, dtype=torch.float32, device="cpu") for n in (256, 16))
    uneven = rows * torch.logspace(-3, 3, len(rows), dtype=torch.float32, device="cpu")[:, None]  # a unit for each row
    try:
        matrix = TensorCoreMatrix(weight.to(device))
        found = torch.cat([matrix.bind_split(x.to(device))(slice(None)).cpu() for x in (rows, uneven)])
    except (RuntimeError, TypeError):
        return False
    exact = functional.linear(torch.cat([rows, uneven]).double(), weight.double())
    return bool(((found - exact).abs() <= _SPLIT_TOLERANCE * exact.std(1, keepdim=True)).all())


def prepare_matrix(weight: Float[Tensor, "vocab width"]) -> Matrix:
    """`weight` in the form that is fastest on its device."""
    return TensorCoreMatrix(weight) if weight.is_cuda and _splits_exactly(weight.device) else Matrix(weight)
