"""Wrapping a `transformers` model in a TransformerBridge."""

import sys
from typing import Any

from torch import nn

from entoscope.errors import first_line
from entoscope.internals.of_torch import children

Bridge = Any  # a TransformerBridge; importing the class takes seconds


def is_bridge(model: Any) -> bool:
    module = sys.modules.get("transformer_lens.model_bridge")
    return module is not None and isinstance(model, module.TransformerBridge)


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


def wrap(model: Any, name: str) -> Bridge:
    """A bridge around `model`, whose modules it rewrites. It gets no tokenizer, which it would change too."""
    import transformers
    from transformer_lens.model_bridge.sources import build_bridge_from_module

    if not getattr(model.config, "scale_attn_weights", True):
        raise ValueError(
            f"{name!r} sets scale_attn_weights=False, which TransformerLens runs wrongly. Use another model."
        )
    names = [kind.__name__ for kind in type(model).__mro__]
    architecture = next((each for each in names if hasattr(transformers, each)), names[0])
    architecture = names[0] if architecture.endswith("PreTrainedModel") else architecture
    try:
        model.config._attn_implementation = "eager"  # no other kind exposes the attention pattern
        bridge = build_bridge_from_module(model, architecture, hf_config=model.config, model_name=name).eval()
    except Exception as error:
        raise ValueError(
            f"TransformerLens cannot wrap {name!r} ({architecture}): {first_line(error)} "
            "Use one of the architectures that it supports."
        ) from error
    for module in named_modules(bridge):
        if "use_native_layernorm_autograd" in vars(module):  # the model's own norm, in one step and not eight
            vars(module)["use_native_layernorm_autograd"] = True
    return bridge


def default_prepend_bos(config: Any, name: str) -> bool:
    """Whether TransformerLens starts this model's texts with a BOS."""
    from transformer_lens.factories.architecture_adapter_factory import ArchitectureAdapterFactory
    from transformer_lens.model_bridge.sources import build_bridge_config_from_hf
    from transformer_lens.model_bridge.sources.transformers import determine_architecture_from_hf_config

    settings = build_bridge_config_from_hf(config, determine_architecture_from_hf_config(config), name, config.dtype)
    return bool(ArchitectureAdapterFactory.select_architecture_adapter(settings).cfg.default_prepend_bos)
