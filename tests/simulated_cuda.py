"""A pytest plugin that gives a CPU build of torch a `cuda` device: `pytest -p tests.simulated_cuda`.

Its tensors are computed on the CPU, under CUDA's rules: they do not mix with host tensors, and NumPy cannot read them.
So it finds misplaced tensors and runs the CUDA branches, but says nothing of a GPU's speed, memory or rounding.
"""

import ctypes
import weakref
from pathlib import Path

import torch
from torch.utils._pytree import tree_leaves, tree_map_only

aten = torch.ops.aten
DEVICE, MEMORY = torch.device("cuda", 0), 8 * 2**30
# These take host tensors as indices.
INDEXING = {aten.index.Tensor, aten.index_put.default, aten.index_put_.default, aten._index_put_impl_.default}
FROM_NOTHING = {aten.empty.memory_format, aten.empty_strided.default, aten.eye.default, aten.logspace.default}
FROM_NOTHING |= {aten.arange.default, aten.arange.start, aten.arange.start_step}
held = {}
usage = {"now": 0, "peak": 0}


class DeviceTensor(torch.Tensor):
    __torch_function__ = torch._C._disabled_torch_function_impl

    def __new__(cls, host):
        layout = {"strides": host.stride(), "storage_offset": host.storage_offset(), "dtype": host.dtype}
        tensor = torch.Tensor._make_wrapper_subclass(cls, host.shape, device=DEVICE, **layout)
        tensor.host = host
        count(host.untyped_storage())
        return tensor

    def data_ptr(self):
        return self.host.data_ptr()

    def tolist(self):
        return self.host.tolist()

    def numpy(self, *, force=False):
        if not force:
            raise TypeError("can't convert cuda:0 device type tensor to numpy")
        return self.host.numpy(force=True).copy()

    def __deepcopy__(self, memo):
        copy = self.detach().clone()
        return torch.nn.Parameter(copy, self.requires_grad) if isinstance(self, torch.nn.Parameter) else copy

    def __repr__(self):
        return f"cuda {self.host!r}"

    @classmethod
    def __torch_dispatch__(cls, operator, types, args=(), kwargs=None):
        return dispatch(operator, *args, **(kwargs or {}))


def count(storage):
    if (key := id(storage)) not in held:
        held[key] = storage.nbytes()
        usage["now"] += held[key]
        usage["peak"] = max(usage.values())
        weakref.finalize(storage, lambda: usage.update(now=usage["now"] - held.pop(key)))


def require_one_device(operator, args, kwargs):
    operands = tree_leaves(([args[0], *args[2:]] if operator in INDEXING else args, kwargs))
    hosts = [x for x in operands if isinstance(x, torch.Tensor) and not isinstance(x, DeviceTensor)]
    if any(x.ndim or (x is args[0] and operator._schema.is_mutable) for x in hosts):
        raise RuntimeError(f"Expected all tensors to be on the same device, in {operator}")


def dispatch(operator, *args, **kwargs):
    if operator not in (aten.is_set_to.default, aten.copy_.default):
        require_one_device(operator, args, kwargs)
    host_args, host_kwargs = tree_map_only(DeviceTensor, lambda x: x.host, (args, kwargs))
    leaves_device = (kwargs.get("device") or DEVICE).type != "cuda"
    if "device" in kwargs and not leaves_device:
        host_kwargs["device"] = torch.device("cpu")
    if operator is aten.addmm.dtype_out:  # tensor cores, which the CPU lacks
        added, a, b, dtype = host_args
        assert a.dtype == b.dtype == torch.float16 and added.dtype == dtype == torch.float32
        result = torch.addmm(added, a.float(), b.float(), **host_kwargs)
    else:
        result = operator(*host_args, **host_kwargs)
    if leaves_device:
        return result
    if operator._schema.is_mutable:
        written = kwargs.get("out", args[0])
        resized = isinstance(written, DeviceTensor) and written.shape != written.host.shape
        return DeviceTensor(written.host) if resized else written
    return tree_map_only(torch.Tensor, DeviceTensor, result)


class Guard(torch._C._acc.DeviceGuard):
    def type_(self):
        return torch._C._autograd.DeviceType.CUDA


# Python can register a guard only for the spare kind of device, so it is moved from that slot to CUDA's.
torch._C._acc.register_python_privateuseone_device_guard(guard := Guard())
c10 = ctypes.CDLL(str(Path(torch.__file__).parent / "lib" / "libc10.so"))
slots = (ctypes.c_void_p * 21).in_dll(c10, "_ZN3c104impl26device_guard_impl_registryE")
slots[1], slots[20] = slots[20], None
torch.__future__.set_overwrite_module_params_on_conversion(True)  # `.data =` would lose the subclass
library = torch.library.Library("aten", "IMPL")
for operator in FROM_NOTHING | {aten.copy_.default}:
    library.impl(operator, lambda *args, operator=operator, **kwargs: dispatch(operator, *args, **kwargs), "CUDA")
vars(torch.cuda).update(
    _lazy_init=lambda: None,
    is_available=lambda: True,
    current_device=lambda: 0,
    device_count=lambda: 1,
    is_bf16_supported=lambda **_: True,
    is_current_stream_capturing=lambda: False,
    synchronize=lambda *_: None,
    memory_allocated=lambda *_: usage["now"],
    memory_reserved=lambda *_: usage["now"],
    mem_get_info=lambda *_: (MEMORY - usage["now"], MEMORY),
    max_memory_allocated=lambda *_: usage["peak"],
    reset_peak_memory_stats=lambda *_: usage.update(peak=usage["now"]),
)
