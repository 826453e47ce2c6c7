"""A bridge's weights and constants, as plain numbers."""

from typing import Any

import numpy as np
import torch
from einops import rearrange
from jaxtyping import Float
from torch import Tensor

from entoscope.model.wrapping import Bridge
from entoscope.sites import Site

Numbers = tuple[dict[str, np.ndarray], dict[str, Any]]  # arrays, and the settings that go with them


def snapshot(tensors: list[Tensor]) -> np.ndarray:
    """A read-only stack of copies, in float32 or, if that would lose precision, float64."""
    copy = np.empty((len(tensors), *tensors[0].shape), "float64" if tensors[0].dtype == torch.float64 else "float32")
    for place, tensor in zip(torch.from_numpy(copy), tensors, strict=True):
        place.copy_(tensor.detach())
    copy.flags.writeable = False
    return copy


def site_weight(bridge: Bridge, site: Site, layer: int) -> Float[Tensor, "*head neuron d_model"] | None:
    """The vectors that `site` names, or None if this block has no such matrix."""
    sublayer = _sublayer(bridge, site.name, layer)
    name = _matrix_name(sublayer, site)
    matrix = None if name is None else getattr(sublayer, name, None)
    if matrix is None or name in ("W_O", "W_out"):
        return matrix
    return rearrange(matrix, "... d_model neuron -> ... neuron d_model")


def site_bias(bridge: Bridge, site: Site, layer: int) -> Tensor | None:
    """The bias that goes with `site_weight`."""
    sublayer = _sublayer(bridge, site.name, layer)
    return getattr(sublayer, str(_matrix_name(sublayer, site)).replace("W_", "b_"), None)


def _sublayer(bridge: Bridge, name: str, layer: int) -> Any:
    return getattr(bridge.blocks[layer], name.partition(".")[0], None)


def _matrix_name(sublayer: Any, site: Site) -> str | None:
    if getattr(sublayer, "W_gate", None) is not None:
        return site.weight
    return {"W_gate": "W_in", "W_in": None}.get(str(site.weight), site.weight)


def attention_scale(bridge: Bridge, layer: int) -> float | None:
    """The factor on q·k. The bridge's config does not hold it."""
    attention = bridge.blocks[layer].attn.original_component
    for name in ("scaling", "inv_norm_factor"):
        if hasattr(attention, name):
            return float(getattr(attention, name))
    if hasattr(attention, "scale_attn"):
        return 1 / float(attention.scale_attn)
    return 1.0 if bridge.original_model.config.model_type == "gpt_neo" else None


def residual_multiplier(bridge: Bridge) -> float:
    return float(getattr(bridge.cfg, "residual_multiplier", None) or 1.0)


def width(bridge: Bridge) -> int:
    return int(bridge.cfg.d_model)


def readout_numbers(bridge: Bridge) -> Numbers:
    """Final norm, unembedding, bias, scale and cap; and the embedding, unless it is the same matrix."""
    unembedding, embedding = rearrange(bridge.W_U, "d_model vocab -> vocab d_model").detach(), bridge.W_E.detach()
    if "project_out" in bridge._modules:  # OPT-350m embeds in a narrower space
        unembedding = unembedding.float() @ bridge.project_out.original_component.weight.float()
        embedding = embedding.float() @ bridge.project_in.original_component.weight.float().T
    arrays, settings = _norm_numbers(bridge, bridge._modules.get("ln_final"))
    arrays |= {"unembedding": snapshot([unembedding])[0], "unembedding_bias": snapshot([bridge.b_U])[0]}
    if not embedding.is_set_to(unembedding) and not torch.equal(embedding.to(unembedding.device), unembedding):
        arrays["embedding"] = snapshot([embedding])[0]
    cap = max(float(getattr(bridge.cfg, "output_logits_soft_cap", None) or 0.0), 0.0)
    return arrays, settings | {"logit_scale": float(bridge.adapter.output_logits_scale()), "soft_cap": cap}


def sublayer_numbers(bridge: Bridge, writer: Site, layer: int) -> Numbers:
    """The output bias of the sublayer that `writer` belongs to, and the norm after it."""
    norm = bridge.blocks[layer]._modules.get("ln1_post" if writer.name.startswith("attn") else "ln2_post")
    arrays, settings = _norm_numbers(bridge, norm)
    bias = site_bias(bridge, writer, layer)
    bias = torch.zeros(width(bridge), dtype=torch.float32) if bias is None else bias
    return arrays | {"bias": snapshot([bias])[0]}, settings


def _norm_numbers(bridge: Bridge, norm: Any) -> Numbers:
    if norm is None:
        return {}, {"norm": "none", "norm_eps": 0.0}
    module, zeros = norm.original_component, torch.zeros(width(bridge), dtype=torch.float32)
    gain, bias = (getattr(module, name, None) for name in ("weight", "bias"))
    if gain is None:
        gain = zeros + 1
    elif getattr(bridge.cfg, "rmsnorm_uses_offset", False):
        gain = gain.to(torch.promote_types(gain.dtype, torch.float32)) + 1
    eps = getattr(module, "eps", None) or getattr(module, "variance_epsilon", None) or bridge.cfg.eps
    kind = "rms" if str(bridge.cfg.normalization_type).startswith("RMS") else "layer"
    arrays = {"norm_gain": snapshot([gain])[0], "norm_bias": snapshot([zeros if bias is None else bias])[0]}
    return arrays, {"norm": kind, "norm_eps": float(eps)}
