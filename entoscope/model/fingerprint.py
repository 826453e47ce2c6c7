"""Telling models apart, and noticing when one has changed."""

import re
from concurrent.futures import ThreadPoolExecutor
from numbers import Number
from typing import Any

import torch
from torch import Tensor, nn

from entoscope.hashing import digest
from entoscope.kernels.storage import extent, memory_owners
from entoscope.model.wrapping import Bridge, all_modules

_PLAIN = (int, float, str, tuple, list, set, dict)


def fingerprint(bridge: Bridge) -> str:
    """A hash of the parameters' values and of the blocks' order. It does not depend on their names or device."""
    parameters = _parameters(all_modules(bridge.original_model)) | {0: bridge.b_U.detach()}
    with ThreadPoolExecutor(torch.get_num_threads()) as pool:
        hashes = dict(zip(parameters, pool.map(_exact_hash, parameters.values()), strict=True))
    groups = [hashes, *(hashes.keys() & _parameters(all_modules(block)).keys() for block in bridge.blocks)]
    return digest(*(digest(*sorted({hashes[key] for key in group})) for group in groups))


def settings_hash(bridge: Bridge) -> str:
    """A hash of what besides its weights decides a model's results, which is the same in another process."""
    modules = _own_modules(all_modules(bridge.original_model))
    code = [(type(m).__name__, type(m).forward.__module__, getattr(type(m).forward, "__name__", "")) for m in modules]
    numbers = [
        sorted((name, value) for name, value in _attributes(owner) if isinstance(value, Number) and _matters(name))
        for owner in (*modules, bridge.original_model.config)
    ]
    # Some rotary embeddings rewrite their buffers as they run. Rounding hides which device computed the others.
    steady = [m for m in modules if getattr(m, "rope_type", None) not in ("dynamic", "longrope")]
    return digest(repr((code, numbers)), *(_exact_hash(b.bfloat16()) for b in _buffers(steady)))


def state_of(model: nn.Module, *, hooks: bool = True) -> str:
    """A hash that changes whenever the model's behaviour may have.

    It reads every value, because an edit through `parameter.data` leaves no other trace. `hooks` takes in hooks and
    patched forwards, which a copy of the model would not follow.
    """
    modules = all_modules(model)
    parameters, threads = [*_parameters(modules).values(), *_buffers(modules)], torch.get_num_threads()
    structure: list[Any] = [(id(m), *m._forward_hooks, *m._forward_pre_hooks) for m in modules] if hooks else []
    structure += [
        (name, value if isinstance(value, _PLAIN) else id(getattr(value, "__func__", value)))
        for module in _own_modules(modules)
        for name, value in _attributes(module)
        if hooks or name != "forward"
    ]
    places = [(p.data_ptr(), p.dtype, p.stride()) for p in parameters]
    pieces = [piece for p in memory_owners(parameters) for piece in p.as_strided((extent(p),), (1,)).split(2**22)]
    with ThreadPoolExecutor(threads) as pool:
        hashes = pool.map(lambda i: digest(*map(_summary, pieces[i::threads])), range(threads))
        return digest(repr((structure, places, vars(model.config))), *hashes)


def _own_modules(modules: list[nn.Module]) -> list[nn.Module]:
    return [module for module in modules if not type(module).__module__.startswith("transformer_lens.")]


def _attributes(owner: Any) -> list[tuple[str, Any]]:
    return [(name, value) for name, value in vars(owner).items() if name[0] != "_" and name != "training"]


def _matters(setting: str) -> bool:
    """Special tokens, caching and what is returned change no activation, and a bridge sets them as it likes."""
    return not re.fullmatch(r".*_id|output_.*|return_dict|use_cache|gradient_checkpointing", setting)


def _buffers(modules: list[nn.Module]) -> list[Tensor]:
    return [
        buffer for module in modules for buffer in module._buffers.values() if buffer is not None and buffer.numel()
    ]


def _parameters(modules: list[nn.Module]) -> dict[int, Tensor]:
    found = {id(p): p.detach() for module in modules for p in module._parameters.values() if p is not None}
    if any(parameter.is_meta for parameter in found.values()):
        raise ValueError("Some of this model's weights are offloaded or not loaded. Load all of it into memory.")
    return {key: parameter for key, parameter in found.items() if parameter.numel()}


def _exact_hash(parameter: Tensor) -> str:
    return digest(parameter.contiguous().view(-1).cpu().view(torch.uint8).numpy())


def _summary(piece: Tensor) -> object:
    """The bytes to hash. From an accelerator, only the row and column sums of the bits come back."""
    data = piece.view(torch.uint8)
    if not data.is_cpu and not len(data) % 4096 and not data.storage_offset() % 4:
        words = data.view(torch.int32).view(-1, 1024).long()  # in 32 bits, flipped signs would cancel in pairs
        data = torch.cat([words.sum(0), words.sum(1)])
    return data.cpu().numpy()
