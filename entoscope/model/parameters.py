"""A bridge's weights and constants. The tensors are its own, not copies."""

from typing import Any

import torch
from einops import rearrange
from jaxtyping import Float
from torch import Tensor

from entoscope.internals.of_torch import children
from entoscope.kernels.basis import Numbers
from entoscope.kernels.devices import as_array
from entoscope.model.wrapping import Bridge
from entoscope.sites import Site

_POST_NORMS = {"attn": "ln1_post", "mlp": "ln2_post"}


def site_weight(bridge: Bridge, site: Site, layer: int) -> Float[Tensor, "*head neuron d_model"] | None:
    """The vectors that `site` names, or None if this block has no such matrix."""
    sublayer = sublayer_of(bridge, site, layer)
    matrix = _tensor(sublayer, _matrix_name(sublayer, site))
    if matrix is None or matrix.ndim != 1 + len(site.axes):
        return None
    matrix = matrix if site.writes else rearrange(matrix, "... d_model neuron -> ... neuron d_model")
    return matrix if matrix.shape[-1] == width(bridge) else None


def site_bias(bridge: Bridge, site: Site, layer: int) -> Tensor | None:
    """The bias that goes with `site_weight`."""
    sublayer = sublayer_of(bridge, site, layer)
    return _tensor(sublayer, str(_matrix_name(sublayer, site)).replace("W_", "b_"))


def sublayer_of(bridge: Bridge, site: Site, layer: int) -> Any:
    return children(bridge.blocks[layer]).get(str(site.sublayer))


def _tensor(sublayer: Any, name: str | None) -> Tensor | None:
    try:
        found = getattr(sublayer, str(name), None)
    except Exception:  # TransformerLens raises several kinds for a matrix that it cannot lay out
        return None
    return found.detach() if isinstance(found, Tensor) else None


def _matrix_name(sublayer: Any, site: Site) -> str | None:
    if site.sublayer != "mlp" or _tensor(sublayer, "W_gate") is not None:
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
    parts = children(bridge)
    if "project_out" in parts:  # OPT-350m embeds in a narrower space
        unembedding = unembedding.float() @ parts["project_out"].original_component.weight.detach().float()
        embedding = embedding.float() @ parts["project_in"].original_component.weight.detach().float().T
    arrays, settings = _norm_numbers(bridge, parts.get("ln_final"))
    arrays |= {"unembedding": unembedding, "unembedding_bias": _small(bridge.b_U)}
    if not embedding.is_set_to(unembedding) and not torch.equal(embedding.to(unembedding.device), unembedding):
        arrays["embedding"] = embedding
    cap = max(float(getattr(bridge.cfg, "output_logits_soft_cap", None) or 0.0), 0.0)
    return arrays, settings | {"logit_scale": float(bridge.adapter.output_logits_scale()), "soft_cap": cap}


def sublayer_numbers(bridge: Bridge, writer: Site, layer: int) -> Numbers:
    """The output bias of the sublayer that `writer` belongs to, and the norm after it."""
    arrays, settings = _norm_numbers(bridge, children(bridge.blocks[layer]).get(_POST_NORMS[str(writer.sublayer)]))
    bias = site_bias(bridge, writer, layer)
    return arrays | {
        "bias": _small(torch.zeros(width(bridge), dtype=torch.float32) if bias is None else bias)
    }, settings


def _small(tensor: Tensor) -> Any:
    """A read-only copy, in float32 or, if that would lose precision, float64."""
    copy = as_array(tensor.detach().to(torch.promote_types(tensor.dtype, torch.float32))).copy()
    copy.flags.writeable = False
    return copy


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
    arrays = {"norm_gain": _small(gain), "norm_bias": _small(zeros if bias is None else bias)}
    return arrays, {"norm": kind, "norm_eps": float(eps)}
