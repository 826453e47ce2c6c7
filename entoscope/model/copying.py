"""A plain copy of a caller's model, for a bridge to rewrite: no wrappers, hooks, adapters or masks."""

import copy
import inspect
import sys
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.utils import parametrize, prune

from entoscope.errors import first_line
from entoscope.internals.of_torch import children, hook_tables, named_modules, own_tensors, uncompiled
from entoscope.model.families import auto_class, is_lone_encoder
from entoscope.model.user_code import find_user_code

_KINDS = "Give a hub name, a folder, the result of load, a TransformerBridge or a `transformers` language model."


def inner_model(model: Any) -> Any:
    """The `transformers` language model that `model` is, or that `torch.compile` or PEFT has wrapped."""
    from transformers import PreTrainedModel

    inner, peft = uncompiled(model), sys.modules.get("peft")
    if peft and isinstance(inner, peft.PeftModel):
        if inner.active_peft_config.is_prompt_learning:
            raise ValueError(
                f"This {type(inner).__name__} adds virtual tokens to each prompt, "
                "which have no place among a cache's tokens. Use an adapter that changes weights, such as LoRA."
            )
        inner = uncompiled(inner.get_base_model())
    if not isinstance(inner, PreTrainedModel):
        raise ValueError(f"A {type(inner).__name__} is not a model that entoscope can run. {_KINDS}")
    loader = auto_class(inner.config, type(inner).__name__)
    if inner.get_output_embeddings() is None:
        if is_lone_encoder(inner.config):
            raise ValueError(
                f"{type(inner).__name__} is an encoder alone, with no language-model head. Load the whole model with "
                "AutoModelForSeq2SeqLM, and entoscope reads its decoder."
            )
        raise ValueError(f"{type(inner).__name__} has no language-model head. Load it with {loader.__name__}.")
    if hasattr(inner.get_output_embeddings(), "original_component"):
        raise ValueError(f"This {type(inner).__name__} has been rewritten by a TransformerBridge. Pass that bridge.")
    return inner


def plain_copy(model: nn.Module) -> tuple[Any, dict[int, nn.Module], bool]:
    """New modules around the same parameter storage. Only a weight that an adapter or a mask changes is new.

    Also returns the copy of each module by the original's id, and whether any adapter was merged, in float32.
    """
    modules = named_modules(model)
    if any(parameter.is_meta for parameter in model.parameters()):
        raise ValueError("Some of this model's weights are offloaded or not loaded. Load all of it into memory.")
    memo: dict[int, Any] = {id(p): nn.Parameter(p.detach(), requires_grad=False) for p in model.parameters()}
    for module in modules:
        memo |= {id(value): value.detach() for value in vars(module).values() if isinstance(value, Tensor)}
    movable = [code for code in find_user_code(modules).hooks if code.module is not None]
    memo |= {id(code.function): code.function for code in movable}
    twin = copy.deepcopy(model, memo).eval()
    twins = {id(module): memo[id(module)] for module in modules}
    for code in movable:
        table = vars(twins[id(code.module)]) if code.side is None else hook_tables(twins[id(code.module)])[code.side]
        del table[code.key]
    for module in twins.values():
        _bake_masks(module)
        if inspect.isfunction(vars(module).get("forward")):  # a library's wrapper, still bound to the original
            del module.forward
    replaced = _unwrap_children(twin)
    inner = {id(new) for new in replaced.values()}  # a hook on it saw the weight before the adapter
    return twin, {key: replaced.get(m, m) for key, m in twins.items() if id(m) not in inner}, _has_adapters(replaced)


def _has_adapters(replaced: dict[nn.Module, nn.Module]) -> bool:
    return any(uncompiled(old) is not new for old, new in replaced.items())


def _bake_masks(module: Any) -> None:
    """Weights that torch recomputes for each pass, after pruning or a parametrization, become parameters."""
    for name in [name.removesuffix("_mask") for name in own_tensors(module)[1] if name.endswith("_mask")]:
        if f"{name}_orig" in own_tensors(module)[0]:
            prune.remove(module, name)
    if parametrize.is_parametrized(module):  # torch's own removal would change the class that the original shares
        weights = {name: getattr(module, name).detach() for name in module.parametrizations}
        module.__class__ = parametrize.type_before_parametrizations(module)
        del module.parametrizations
        for name, weight in weights.items():
            setattr(module, name, nn.Parameter(weight, requires_grad=False))


def _unwrap_children(parent: nn.Module) -> dict[nn.Module, nn.Module]:
    replaced = {}
    for name, child in list(children(parent).items()):
        if child is not None:
            plain = _merged(uncompiled(child))
            if plain is not child:
                setattr(parent, name, plain)
                replaced[child] = plain
            replaced |= _unwrap_children(plain)
    return replaced


def _merged(module: Any) -> nn.Module:
    """A PEFT layer as the plain one that computes the same, with its adapters as they are now."""
    if "peft" not in sys.modules:
        return module
    from peft.tuners.tuners_utils import BaseTunerLayer
    from peft.utils.other import AuxiliaryTrainingWrapper

    if not isinstance(module, BaseTunerLayer | AuxiliaryTrainingWrapper):
        return module
    active, merged = not module.disable_adapters, bool(getattr(module, "merged", False))
    if active != merged:
        for holder in module.modules():
            for name, parameter in list(holder.named_parameters(recurse=False)):
                # PEFT merges in place; and in half precision, rounding would swallow a small adapter.
                dtype = torch.promote_types(parameter.dtype, torch.float32)
                setattr(holder, name, nn.Parameter(parameter.to(dtype, copy=True), requires_grad=False))
    try:
        if isinstance(module, AuxiliaryTrainingWrapper):
            plain = module.unload_and_optionally_merge_module(merge=active, safe_merge=False, adapter_names=None)
        else:
            if active != merged:
                module.merge() if active else module.unmerge()
            plain = _merged(module.get_base_layer())
    except Exception as error:  # each kind of adapter has its own
        raise ValueError(
            f"The adapter in a {type(module).__name__} cannot be merged into its weights: {first_line(error)} "
            "Use one that merge_and_unload() can merge."
        ) from error
    return plain
