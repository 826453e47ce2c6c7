"""torch's private names."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

HookTable = dict[int, Callable[..., Any]]

# What every module has in its `vars`, as against what its own class put there.
MODULE_ATTRIBUTES = frozenset(vars(nn.Module())) | {"_compiled_call_impl"}


def onednn_linear(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    return torch.ops.mkldnn._linear_pointwise(x, weight, bias, "none", [], "")


@functools.cache
def has_onednn() -> bool:
    """oneDNN's product is up to twice as fast as MKL's on AMD processors, but torch may drop or change the operator."""
    if not torch.backends.cpu.get_cpu_capability().startswith("AVX"):
        return False
    ones = torch.ones(2, 2, dtype=torch.float32, device="cpu")
    try:
        return bool((onednn_linear(ones, ones, ones[0]) == 3).all())
    except (AttributeError, RuntimeError, TypeError):
        return False


def children(module: nn.Module) -> dict[str, Any]:
    """`named_children`, several times faster, and with a child that is held twice listed twice."""
    found = vars(module).get("_modules")
    return dict(module.named_children()) if found is None else found


def named_modules(*roots: nn.Module) -> dict[nn.Module, str]:
    """Each module under its shortest name, in a fraction of the time that torch takes on a bridge."""
    names = dict.fromkeys(roots, "")
    queue = list(names)
    for module in queue:
        for name, child in children(module).items():
            if child is not None and child not in names:
                names[child] = f"{names[module]}.{name}" if names[module] else name
                queue.append(child)
    return names


def own_tensors(module: nn.Module) -> tuple[dict[str, Any], dict[str, Any]]:
    """Its parameters and its buffers by name, where a value may be None."""
    attributes = vars(module)
    try:
        return attributes["_parameters"], attributes["_buffers"]
    except KeyError:
        return dict(module.named_parameters(recurse=False)), dict(module.named_buffers(recurse=False))


def hook_tables(module: nn.Module | None) -> tuple[HookTable, HookTable]:
    """The hooks that run before a module and after it; for None, those of every module."""
    try:
        if module is None:
            return nn.modules.module._global_forward_pre_hooks, nn.modules.module._global_forward_hooks
        return vars(module)["_forward_pre_hooks"], vars(module)["_forward_hooks"]
    except (AttributeError, KeyError) as error:
        raise ValueError(
            f"entoscope cannot see a model's hooks in torch {torch.__version__}, so it cannot tell what a model object "
            "computes. Give the model's name or folder instead, or upgrade entoscope."
        ) from error


def takes_keywords(module: nn.Module, key: int) -> bool:
    """Whether the hook under `key` was registered with `with_kwargs`."""
    return key in module._forward_hooks_with_kwargs or key in module._forward_pre_hooks_with_kwargs


def uncompiled(module: Any) -> Any:
    """The module that `torch.compile` has wrapped; anything else as it is."""
    return children(module).get("_orig_mod", module) if isinstance(module, nn.Module) else module


def may_be_compiled(module: nn.Module) -> bool:
    return uncompiled(module) is not module or any(map(vars(module).get, ("forward", "_compiled_call_impl")))
