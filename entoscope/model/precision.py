"""Arithmetic for models in half precision."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from entoscope.kernels.product import linear

HALF = (torch.float16, torch.bfloat16)

_PRODUCTS = frozenset(("matmul", "__matmul__", "bmm", "baddbmm"))
_LOOK_UPS = frozenset(("embedding", "__getitem__"))


def _widened(value: Any) -> Any:
    if isinstance(value, Tensor):
        return value.float() if value.dtype in HALF else value
    if type(value) in (list, tuple):
        return type(value)(map(_widened, value))
    if type(value) is dict:
        return {key: _widened(item) for key, item in value.items()}
    return torch.float32 if isinstance(value, torch.dtype) and value in HALF else value


class InFloat32(TorchFunctionMode):
    """The model as if it had been cast to float32, one weight at a time. Checks then need no allowance for rounding."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, kwargs = getattr(func, "__name__", ""), kwargs or {}
        if name in ("__get__", "size", "dim", "numel"):
            return func(*args, **kwargs)
        if name in _LOOK_UPS:
            return _widened(func(*args, **kwargs))
        if func is functional.linear and not kwargs and args[1].dtype in HALF:
            return linear(_widened(args[0]), *args[1:])
        return func(*_widened(args), **_widened(kwargs))


class _WideScores(TorchFunctionMode):
    """Within one attention, q·k in float32, as fused kernels compute it. In half precision it can lose every digit."""

    scored = False

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if getattr(func, "__name__", "") in _PRODUCTS:
            operands = [x for x in (*args, *kwargs.values()) if isinstance(x, Tensor)]
            if all(x.ndim > 2 for x in operands):  # so none is a weight
                if not self.scored:
                    self.scored = True
                    return func(*_widened(args), **_widened(kwargs))
                if len(args) == 2:  # the pattern meets the values
                    return func(args[0].to(args[1].dtype), args[1], **kwargs)
        return func(*args, **kwargs)


def with_wide_scores(attention: nn.Module) -> Callable[..., Any]:
    forward = attention.forward

    def run(*args: Any, **kwargs: Any) -> Any:
        with _WideScores():
            return forward(*args, **kwargs)

    return run


def with_wide_weights(module: nn.Module, dtype: torch.dtype) -> Callable[..., Tensor]:
    """The forward of a module whose weights are in float32, in a model of `dtype`."""
    return functools.partial(_through_float32, module.forward, dtype)


def _through_float32(forward: Callable[..., Tensor], dtype: torch.dtype, *args: Any, **kwargs: Any) -> Tensor:
    return forward(*_widened(args), **_widened(kwargs)).to(dtype)
