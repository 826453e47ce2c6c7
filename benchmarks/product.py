"""Putting both sides on one matrix product, so that a speed-up does not depend on the processor's liking for ours."""

import functools
from collections.abc import Callable
from typing import Any
from unittest import mock

import torch
from torch import Tensor
from torch.nn import functional

from entoscope.kernels import product

_MATMUL, _ADDMM = Tensor.__matmul__, torch.addmm


def _matmul(x: Tensor, matrix: Any) -> Tensor:
    is_weight = isinstance(matrix, Tensor) and matrix.ndim == 2 and x.ndim > 1
    return product.tracked_linear(x, matrix.T) if is_weight else _MATMUL(x, matrix)


def _addmm(bias: Tensor, x: Tensor, matrix: Tensor, **options: Any) -> Tensor:
    return _ADDMM(bias, x, matrix, **options) if options else product.tracked_linear(x, matrix.T, bias)


def on_our_product(work: Callable[[], Any]) -> Callable[[], Any]:
    """`work`, with every product by a weight taken as entoscope takes it."""
    if not product.has_onednn():
        return work

    @functools.wraps(work)
    def run() -> Any:
        with (
            mock.patch.object(functional, "linear", product.tracked_linear),
            mock.patch.object(torch, "addmm", _addmm),
            mock.patch.object(Tensor, "__matmul__", _matmul),
        ):
            return work()

    return run


def use_torchs_product() -> None:
    """For entoscope too, from now on."""
    product.has_onednn = lambda: False
