"""Telling models apart, and noticing when one has changed.

Everything that a module holds counts, but for the few names that are known to change no activation.
"""

import functools
import re
import sys
from collections import defaultdict
from collections.abc import Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from types import BuiltinFunctionType, FunctionType, MethodType
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from entoscope.hashing import digest
from entoscope.internals.of_torch import MODULE_ATTRIBUTES, children, named_modules, own_tensors
from entoscope.kernels.storage import extent, memory_owners
from entoscope.model.anatomy import Anatomy
from entoscope.model.internals import shown_name

_ATOMS = frozenset((type(None), bool, int, float, complex, str, bytes, torch.dtype, torch.Size))
_NOT_SETTINGS = MODULE_ATTRIBUTES | {"forward"}
_DEEPEST, _PIECE = 6, 2**24
# Where a model came from, how it is placed, trained or decoded, and what it returns.
_INERT = re.compile(
    r"_?name_or_path|model_name|model_type|_commit_hash|architectures|transformers_version|_?output_(attentions|hidden_states)"
    r"|return_dict|use_cache|gradient_checkpointing|_gradient_checkpointing_func|generation_config|loss_type|dtype"
    r"|device|_?attn_implementation(_internal)?|_experts_implementation_internal|(bos|eos|pad)_token_id"
    r"|_is_hf_initialized|tokenizer_\w+|default_padding_side|default_prepend_bos|n_params|n_devices|trust_remote_code"
    r"|_hf_hook|_old_forward|hf_device_map|peft_config|all_tied_weights_keys|disable_warnings"
    r"|use_native_layernorm_autograd"
)


class Identity(NamedTuple):
    """Both parts are the same in another process, on another device, and for a folder, its model and its bridge."""

    weights: str  # a hash of the parameters' values, and of which block has each
    settings: dict[str, str]  # a hash of each setting, buffer and parameter, by its name with `*` for a layer

    @property
    def fingerprint(self) -> str:
        return f"{self.weights}-{digest(repr(sorted(self.settings.items())))[:8]}"


def identify(anatomy: Anatomy) -> Identity:
    modules = named_modules(anatomy.model)
    parameters = _parameters(modules) | dict(enumerate(anatomy.added_parameters))
    with ThreadPoolExecutor(torch.get_num_threads()) as pool:
        hashes = dict(zip(parameters, pool.map(_exact_hash, parameters.values()), strict=True))
    groups = [hashes, *(hashes.keys() & _parameters(named_modules(block)).keys() for block in anatomy.blocks)]
    weights = digest(*(digest(*sorted({hashes[key] for key in group})) for group in groups))

    describe = _Describer(lambda tensor: hashes.get(id(tensor)) or _rounded_hash(tensor), lasting=True)
    found = defaultdict(list)
    for part, held in _settings(anatomy.model.config, anatomy.settings, modules, lasting=True):
        kind = re.sub(r"\b\d+\b", "*", shown_name(part))
        for key in filter(lambda key: not _is_inert(key), held):
            found[f"{kind}.{key}"].append((shown_name(part), describe(held[key])))
    return Identity(weights, {name: digest(repr(values)) for name, values in found.items()})


def state_of(config: Any, bridge_config: Any, modules: Mapping[nn.Module, str]) -> object:
    """A value, good within this process, that changes whenever the model does, the caller's hooks aside.

    It reads every value, because an edit through `parameter.data` leaves no other trace.
    """
    tensors: list[Tensor] = []

    def place(tensor: Tensor) -> Any:
        tensors.append(tensor)
        return tensor.data_ptr(), tensor.stride()

    describe = _Describer(place, lasting=False)
    settings = [
        (*held, *[value if type(value) in _ATOMS else describe(value) for value in held.values()])
        for _, held in _settings(config, bridge_config, modules, lasting=False)
    ]
    if any(tensor.is_meta for tensor in tensors):
        raise ValueError("Some of this model's weights are offloaded or not loaded. Load all of it into memory.")
    owners, threads = memory_owners([tensor for tensor in tensors if tensor.numel()]), torch.get_num_threads()
    pieces = [piece for x in owners for piece in _bytes_of(x)]
    with ThreadPoolExecutor(threads) as pool:
        return settings, list(map(id, modules)), list(pool.map(lambda i: digest(*pieces[i::threads]), range(threads)))


def _settings(
    config: Any, bridge_config: Any, modules: Mapping[nn.Module, str], *, lasting: bool
) -> Iterator[tuple[str, dict[str, Any]]]:
    """What each part of the model holds. `lasting` keeps to those that are the same in another process."""
    from transformers import PreTrainedModel

    # A model can have none of these unless they have been imported, which takes seconds.
    hook_point = getattr(sys.modules.get("transformer_lens.hook_points"), "HookPoint", None)
    bridges = sys.modules.get("transformer_lens.model_bridge.generalized_components.base")

    yield "config", vars(config)
    yield "bridge", vars(bridge_config) if bridge_config else {}
    for module, name in modules.items():
        kind, attributes = type(module), vars(module)
        if kind is hook_point:
            continue
        links = [(key, modules.get(child)) for key, child in children(module).items() if type(child) is not hook_point]
        parameters, buffers = own_tensors(module)
        keys = attributes.keys() - _NOT_SETTINGS
        if bridges and isinstance(module, bridges.GeneralizedComponent):  # private ones are each pass's bookkeeping
            keys = {key for key in keys if key[0] != "_" and type(attributes[key]) in _ATOMS}
        elif lasting and isinstance(module, PreTrainedModel):  # and this, that of loading
            keys = {key for key in keys if key[0] != "_"}
        held = {key: attributes[key] for key in sorted(keys) if attributes[key] is not config} | buffers
        if attributes.get("rope_type") in ("dynamic", "longrope"):  # these rewrite their frequencies as they run
            held = {key: value for key, value in held.items() if key in ("config", "original_inv_freq", "rope_type")}
        yield (
            name or "model",
            {"class": kind.__name__ if lasting else id(kind.forward), "children": repr(links)} | held | parameters,
        )


@functools.cache
def _is_inert(key: Any) -> bool:
    return bool(_INERT.fullmatch(str(key)))


class _Describer:
    """Any value as plain data."""

    def __init__(self, tensor: Any, *, lasting: bool) -> None:
        self._tensor, self._lasting = tensor, lasting
        self._objects: dict[int, str] = {}

    def __call__(self, value: Any, depth: int = 0) -> Any:
        kind = type(value)
        if kind in _ATOMS:
            return value
        if isinstance(value, Tensor):
            return value.dtype, value.shape, self._tensor(value)
        if isinstance(value, np.ndarray | np.generic):
            return value.shape, digest(repr(value.tolist()))
        if isinstance(value, FunctionType | MethodType | BuiltinFunctionType | type):
            return value.__qualname__ if self._lasting else id(getattr(value, "__func__", value))
        if depth > _DEEPEST or isinstance(value, nn.Module):
            return kind.__name__ if self._lasting else id(value)
        if isinstance(value, Mapping):
            items = [(str(key), item) for key, item in value.items() if not (self._lasting and _is_inert(key))]
            return [(key, self(item, depth + 1)) for key, item in sorted(items, key=lambda pair: pair[0])]
        if isinstance(value, list | tuple):
            return [self(item, depth + 1) for item in value]
        if isinstance(value, set | frozenset):
            return sorted(repr(self(item, depth + 1)) for item in value)
        if isinstance(value, functools.partial):
            return self((value.func, value.args, value.keywords), depth + 1)
        if not hasattr(value, "__dict__"):
            return kind.__name__ if self._lasting and kind.__repr__ is object.__repr__ else repr(value)
        if id(value) not in self._objects:
            self._objects[id(value)] = kind.__name__  # in case it holds itself
            self._objects[id(value)] += digest(repr(self(vars(value), depth + 1)))
        return self._objects[id(value)]


def _parameters(modules: Mapping[nn.Module, str]) -> dict[int, Tensor]:
    found = (parameter for module in modules for parameter in own_tensors(module)[0].values())
    return {id(parameter): parameter.detach() for parameter in found if parameter is not None and parameter.numel()}


def _exact_hash(tensor: Tensor) -> str:
    return digest(tensor.detach().contiguous().view(-1).cpu().view(torch.uint8).numpy())


def _rounded_hash(buffer: Tensor) -> str:
    """A buffer is computed as the model is built, and its last bits depend on the processor."""
    if buffer.dtype == torch.float32:
        buffer = (buffer.detach().cpu().contiguous().view(-1).view(torch.int32) + 128) >> 8
    return _exact_hash(buffer) if buffer.numel() else ""


def _bytes_of(tensor: Tensor) -> list[np.ndarray]:
    """What to hash, in pieces. From an accelerator, only the row and column sums of the bits come back."""
    data = tensor.detach().as_strided((extent(tensor),), (1,)).view(torch.uint8)
    if data.is_cpu:
        values = data.numpy()
        return [values[start : start + _PIECE] for start in range(0, len(values), _PIECE)]
    return [_sums(piece).cpu().numpy() for piece in data.split(_PIECE)]


def _sums(data: Tensor) -> Tensor:
    if len(data) % 4096 or data.storage_offset() % 4:
        return data
    words = data.view(torch.int32).view(-1, 1024).long()  # in 32 bits, flipped signs would cancel in pairs
    return torch.cat([words.sum(0), words.sum(1)])
