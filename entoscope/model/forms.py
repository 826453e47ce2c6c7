"""Every form in which a model can be given, as a `Model`."""

import contextlib
import functools
import os
import threading
import weakref
from collections.abc import Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from entoscope.errors import argument
from entoscope.internals.of_torch import may_be_compiled, named_modules, uncompiled
from entoscope.kernels.devices import Device, require_dtype, resolve_device
from entoscope.model import copying, wrapping
from entoscope.model.anatomy import Anatomy
from entoscope.model.bridged import Bridge, Bridged
from entoscope.model.families import kind_of
from entoscope.model.identity import identify, state_of
from entoscope.model.interface import Findings, Model
from entoscope.model.loading import Checkpoint, latest, published_tokenizer
from entoscope.model.passes import Runner, caller_logits, our_forwards
from entoscope.model.provenance import published_as
from entoscope.model.speedups import faster_forwards
from entoscope.model.taps import Batch
from entoscope.model.user_code import find_user_code


class _Copy(NamedTuple):
    anatomy: Anatomy
    twins: dict[int, nn.Module]
    forwards: dict[nn.Module, Any]


class _Memory:
    """What is kept about a caller's model between calls. It does not keep that model alive."""

    def __init__(self) -> None:
        self.lock = threading.RLock()
        self.state: Any = None
        self.findings: Findings
        self.copy: _Copy | None = None


_memories: "weakref.WeakKeyDictionary[nn.Module, _Memory]" = weakref.WeakKeyDictionary()
_memories_lock = threading.Lock()


def as_model(model: Any, device: Device = None) -> Model:
    """`model` as it is now, ready to run. A model object stays where it is unless `device` is given."""
    if isinstance(model, str | os.PathLike | Checkpoint):
        return latest(model if isinstance(model, Checkpoint) else Checkpoint(os.fspath(model)), resolve_device(device))
    target = None if device is None else resolve_device(device)
    if isinstance(model, Model):
        _require_on(model.device, target)
        return model
    is_bridge = wrapping.is_bridge(uncompiled(model))
    inner = uncompiled(model) if is_bridge else copying.inner_model(model)
    with _memories_lock:
        memory = _memories.setdefault(inner, _Memory())
    with memory.lock:
        return _from_bridge(inner, target, memory) if is_bridge else _from_object(model, inner, target, memory)


def _require_on(device: torch.device, target: torch.device | None) -> None:
    if target not in (None, device):
        raise ValueError(f"This model is on {device}, not {target}. Put it there, or leave {argument('device')} out.")


def _from_bridge(bridge: Bridge, device: torch.device | None, memory: _Memory) -> Model:
    name, inner = str(bridge.cfg.model_name), bridge.original_model
    if kind_of(inner.config) != "decoder":
        raise ValueError(
            f"{name!r} is not a decoder, and a bridge shows only some sites of any other kind. Give its name, or a "
            "`transformers` model that no bridge has wrapped."
        )
    anatomy = Bridged(bridge)
    _require_on(anatomy.embedding.device, device)
    modules = named_modules(inner, bridge)
    inside = {module: path for module, path in modules.items() if module is not bridge}
    constants = bridge.compatibility_mode, bridge.adapter.output_logits_scale()
    state = state_of(inner.config, bridge.cfg, inside), constants
    if memory.state != state:
        memory.findings, memory.state = _findings(name, anatomy, inner), state
    faster = memory.findings.remembered.get("forwards") or faster_forwards(modules)
    memory.findings.remembered["forwards"] = faster
    dtype = bridge.W_U.dtype
    forwards = our_forwards(anatomy, dtype, modules, faster)
    return Model(Runner(anatomy, dtype, modules, forwards, memory.lock, find_user_code(modules), None), memory.findings)


def _from_object(model: nn.Module, inner: Any, device: torch.device | None, memory: _Memory) -> Model:
    name, modules = inner.config.name_or_path or type(inner).__name__, named_modules(inner, model)
    user_code = find_user_code(modules)
    own = modules if model is inner else named_modules(inner)
    state = state_of(inner.config, None, own), user_code.patches, device
    if memory.state != state or memory.copy is None:
        require_dtype(inner.dtype, device or inner.device)
        memory.state = memory.copy = None  # so that two copies are never held
        with torch.inference_mode(next(inner.parameters()).is_inference()):  # such weights can be wrapped nowhere else
            plain, twins, widened = copying.plain_copy(inner)
            anatomy = wrapping.anatomy_of(plain if device is None else plain.to(device), name)
        copied = named_modules(anatomy.model)
        forwards = our_forwards(anatomy, inner.dtype, copied, faster_forwards(copied), wide_weights=widened)
        memory.findings, memory.copy = _findings(name, anatomy, inner), _Copy(anatomy, twins, forwards)
        memory.state = state
    anatomy, twins, forwards = memory.copy
    # A patched forward may call the caller's own modules, so they must not be training either.
    runner = Runner(anatomy, inner.dtype, modules if user_code.places else (), forwards, memory.lock, user_code, twins)
    return Model(runner, memory.findings, functools.partial(_own_logits, model, modules, runner))


def _own_logits(
    model: nn.Module, modules: Mapping[nn.Module, str], runner: Runner, batch: Batch, user_hooks: bool
) -> Tensor:
    is_compiled = any(map(may_be_compiled, modules))
    with runner.lock, torch.compiler.set_stance("force_eager") if is_compiled else contextlib.nullcontext():
        return caller_logits(model, modules, () if user_hooks else runner.user_code.hooks, batch)


def _findings(name: str, anatomy: Anatomy, inner: Any) -> Findings:
    source = inner.config.name_or_path
    revision, branch = published_as(source, anatomy.model, named_by_hand=source != inner.name_or_path)
    return Findings(name, identify(anatomy), functools.partial(published_tokenizer, [(source, None)]), revision, branch)
