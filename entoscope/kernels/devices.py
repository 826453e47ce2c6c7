"""Choosing a device, and moving arrays to and from it."""

import contextlib
import functools
import warnings
from collections.abc import Iterator, Mapping
from typing import Any, TypeVar

import numpy as np
import torch
from torch import Tensor

from entoscope.errors import argument, first_line
from entoscope.memory import available_memory

Device = str | torch.device | None
Size = TypeVar("Size")


def resolve_device(device: Device) -> torch.device:
    """`device` with its index filled in; by default CUDA where there is one."""
    try:
        chosen = torch.device(device if device is not None else "cuda" if torch.cuda.is_available() else "cpu")
        return torch.empty(0, device=chosen).device
    except (RuntimeError, AssertionError, ImportError, TypeError) as error:
        raise ValueError(
            f"Device {device!r} cannot be used: {first_line(error)} Pass {argument('device', 'cpu')}."
        ) from error


@contextlib.contextmanager
def plain_arithmetic() -> Iterator[None]:
    """No gradients, and none of the caller's autocast."""
    with torch.no_grad(), contextlib.ExitStack() as stack:
        for kind in filter(torch.is_autocast_enabled, ("cpu", "cuda", "mps", "xpu")):
            stack.enter_context(torch.autocast(kind, enabled=False))
        yield


@functools.cache
def has_float64(device: torch.device) -> bool:
    """A Mac's `mps` has none."""
    try:
        return bool(torch.ones(1, dtype=torch.float64, device=device).sum() == 1)
    except (TypeError, RuntimeError):
        return False


def require_dtype(dtype: torch.dtype, device: torch.device) -> None:
    if dtype == torch.float64 and not has_float64(device):
        raise ValueError(f"{device} has no float64. Use the model in float32, or pass {argument('device', 'cpu')}.")


def float64_device(device: torch.device) -> torch.device:
    """Where to do the work in float64 for `device`."""
    return device if has_float64(device) else torch.device("cpu")


def in_float64(x: Tensor) -> Tensor:
    """`x` in float64: on its own device if that has it, and otherwise on the CPU."""
    return x.to(float64_device(x.device)).double()


def sized_for(device: torch.device, sizes: Mapping[str, Size]) -> Size:
    """The entry for this kind of device. One that has none gets the CPU's."""
    return sizes.get(device.type, sizes["cpu"])


def to_tensor(array: np.ndarray | Tensor, device: Device = None) -> Tensor:
    """`array` as a float32 tensor, without a copy where possible. Never write to the result."""
    if isinstance(array, Tensor):
        return array.detach().to(device or "cpu", torch.float32)
    array = np.asarray(array, dtype=np.float32, order="C")
    if min(array.strides, default=0) < 0:  # a reversed axis of length 1 counts as contiguous
        array = array.copy()
    if array.flags.writeable:
        return torch.from_numpy(array).to(device)
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "The given NumPy array is not writable")
        return torch.from_numpy(array).to(device)


def as_array(values: Any) -> np.ndarray:
    """A tensor on any device, or anything that NumPy takes, as an array."""
    if not isinstance(values, Tensor):
        return np.asarray(values)
    return (values.float() if values.dtype == torch.bfloat16 else values).numpy(force=True)


def free_memory(device: torch.device) -> int:
    """In bytes. Only CUDA is asked; other devices are taken to share the host's."""
    if device.type != "cuda":
        return available_memory()
    return torch.cuda.mem_get_info(device)[0] + torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
