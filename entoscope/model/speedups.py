"""Faster forwards for a model's plainest modules on a CPU, in place only while entoscope runs it."""

import contextlib
import functools
import weakref
from collections.abc import Callable, Iterator

import torch
from torch import Tensor, nn
from torch.nn import functional

from entoscope.kernels.devices import plain_arithmetic
from entoscope.kernels.product import dense, linear
from entoscope.model.wrapping import all_modules

Forward = Callable[[Tensor], Tensor]


class Speedups:
    """Valid for as long as the model's weights are unchanged."""

    def __init__(self) -> None:
        self._forwards: weakref.WeakKeyDictionary[nn.Module, Forward | None] = weakref.WeakKeyDictionary()

    @contextlib.contextmanager
    def inference(self, *roots: nn.Module) -> Iterator[None]:
        """No dropout, no gradients and fast forwards, with every module put back afterwards."""
        modules = all_modules(*roots)
        training = [module for module in modules if module.training]
        faster = {m: forward for m in modules if "forward" not in vars(m) and (forward := self._faster(m))}
        try:
            for module in training:
                module.training = False
            for module, forward in faster.items():
                vars(module)["forward"] = forward
            with plain_arithmetic():
                yield
        finally:
            for module in training:
                module.training = True
            for module in faster:
                vars(module).pop("forward", None)

    def _faster(self, module: nn.Module) -> Forward | None:
        kind = type(module).__name__
        if kind == "NewGELUActivation":  # the same function, in one step instead of eight
            return _gelu
        if type(module) is not nn.Linear and kind != "Conv1D":
            return None
        if module not in self._forwards:
            weight, bias = (getattr(module, name) for name in ("weight", "bias"))
            plain = type(weight) is nn.Parameter and weight.is_cpu and weight.dtype == torch.float32
            self._forwards[module] = None
            if plain:
                matrix = dense(weight.detach().T if kind == "Conv1D" else weight.detach())
                self._forwards[module] = functools.partial(linear, weight=matrix, bias=bias)
        return self._forwards[module]


def _gelu(x: Tensor) -> Tensor:
    return functional.gelu(x, approximate="tanh")
