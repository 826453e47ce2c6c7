"""From a `transformers` model to its anatomy, which for a decoder takes a TransformerBridge."""

import sys
from typing import Any

from entoscope.errors import first_line
from entoscope.internals.of_torch import named_modules
from entoscope.model.anatomy import Anatomy
from entoscope.model.bridged import Bridge, Bridged
from entoscope.model.families import auto_class, kind_of
from entoscope.model.plain import Plain
from entoscope.model.shortcuts import is_wide
from entoscope.model.unwrapped import Unwrapped


def is_bridge(model: Any) -> bool:
    module = sys.modules.get("transformer_lens.model_bridge")
    return module is not None and isinstance(model, module.TransformerBridge)


def anatomy_of(model: Any, name: str) -> Anatomy:
    """For a model that is ours to change."""
    if kind_of(model.config) == "decoder":
        unwrapped = Unwrapped(model) if is_wide(model) else None
        return Bridged(_wrap(model, name), unwrapped)
    try:
        return Plain(model)
    except (AttributeError, ValueError) as error:
        raise ValueError(
            f"{name!r} ({type(model).__name__}) cannot be read: {first_line(error)} Use one that loads whole with "
            f"{auto_class(model.config, name).__name__}."
        ) from error


def _wrap(model: Any, name: str) -> Bridge:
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
