"""Loading a `transformers` model, and wrapping a copy of its modules in a TransformerBridge."""

import contextlib
import copy
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from torch import nn

from entoscope.errors import first_line

Bridge = Any  # a TransformerBridge; importing the class takes seconds

_KINDS = "Give a hub name, a folder, a TransformerBridge or a `transformers` causal language model."


def is_bridge(model: Any) -> bool:
    module = sys.modules.get("transformer_lens.model_bridge")
    return module is not None and isinstance(model, module.TransformerBridge)


def all_modules(*roots: nn.Module) -> list[nn.Module]:
    """`Module.modules`, which spends milliseconds on a bridge building names that it then drops."""
    found = {id(root): root for root in roots}
    queue = list(roots)
    for module in queue:
        for child in module._modules.values():
            if child is not None and id(child) not in found:
                found[id(child)] = child
                queue.append(child)
    return queue


def load_config(name: str) -> Any:
    from transformers import AutoConfig

    with _loading(name):
        return AutoConfig.from_pretrained(name, trust_remote_code=False)


def load_pretrained(name: str) -> nn.Module:
    """The causal language model at a hub name or in a folder, in float32."""
    from transformers import AutoModelForCausalLM

    config = load_config(name)
    require_decoder(config, name)
    with _loading(name):
        model, report = AutoModelForCausalLM.from_pretrained(
            name, dtype=torch.float32, trust_remote_code=False, output_loading_info=True
        )
    if missing := sorted(report["missing_keys"]):
        raise ValueError(
            f"The checkpoint {name!r} lacks {len(missing)} of a language model's weights, such as {missing[0]!r}, "
            "which would be left random. Use a checkpoint of the whole causal language model."
        )
    return model


def downloaded_revision(name: str) -> str:
    """The commit that a hub name has just been loaded from."""
    from huggingface_hub import try_to_load_from_cache

    path = try_to_load_from_cache(name, "config.json")
    return Path(path).parent.name if isinstance(path, str) else ""


@contextlib.contextmanager
def _loading(name: str) -> Iterator[None]:
    from safetensors import SafetensorError
    from transformers.utils import logging

    shows_bars = logging.is_progress_bar_enabled()
    if not sys.stderr.isatty():
        logging.disable_progress_bar()
    try:
        yield
    except (OSError, ValueError, RuntimeError, SafetensorError) as error:
        raise ValueError(
            f"Model {name!r} could not be loaded: {first_line(error)} "
            "Check the name on huggingface.co and your connection, or give a folder that holds the model."
        ) from error
    finally:
        if shows_bars:
            logging.enable_progress_bar()


def require_decoder(config: Any, name: str) -> None:
    from transformers.models.auto import modeling_auto as auto

    kind = None
    if getattr(config, "is_encoder_decoder", False):
        kind = "an encoder-decoder"
    elif config.model_type in auto.MODEL_FOR_MASKED_LM_MAPPING_NAMES and not getattr(config, "is_decoder", False):
        kind = "an encoder-only"
    if kind:
        raise ValueError(
            f"{name!r} is {kind} model ({config.model_type}), and entoscope reads decoder-only causal language "
            "models. Use one such as 'gpt2'."
        )


def require_causal_lm(model: Any) -> None:
    if not all(hasattr(model, name) for name in ("config", "get_output_embeddings", "modules")):
        raise ValueError(f"A {type(model).__name__} is not a model that entoscope can run. {_KINDS}")
    require_decoder(model.config, type(model).__name__)
    if model.get_output_embeddings() is None:
        raise ValueError(f"{type(model).__name__} has no language-model head. Load it with AutoModelForCausalLM.")
    if any(type(module).__module__.startswith("transformer_lens.") for module in all_modules(model)):
        raise ValueError(f"This {type(model).__name__} has been rewritten by a TransformerBridge. Pass that bridge.")


def copy_modules(model: nn.Module) -> nn.Module:
    """New modules in eval mode around the same parameter storage, and the same hook functions."""
    memo: dict[int, Any] = {id(p): nn.Parameter(p.detach(), requires_grad=False) for p in model.parameters()}
    for module in model.modules():
        memo |= {id(hook): hook for hook in (*module._forward_hooks.values(), *module._forward_pre_hooks.values())}
    return copy.deepcopy(model, memo).eval()


def wrap(model: Any, name: str) -> Bridge:
    """A bridge around `model`, whose modules it rewrites. It gets no tokenizer, which it would change too."""
    from transformer_lens.model_bridge.sources import build_bridge_from_module

    architecture = next(
        (c for c in type(model).__mro__ if c.__module__.startswith("transformers")), type(model)
    ).__name__
    model.config._attn_implementation = "eager"  # no other kind exposes the attention pattern
    try:
        return build_bridge_from_module(model, architecture, hf_config=model.config, model_name=name)
    except Exception as error:
        raise ValueError(
            f"TransformerLens cannot wrap {name!r} ({architecture}): {first_line(error)} "
            "Use one of the architectures that it supports."
        ) from error
