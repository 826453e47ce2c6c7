"""Where each site lies in a bridge."""

from collections.abc import Mapping
from typing import Any

from entoscope.sites import Site

# TransformerLens's names, after "blocks.{layer}.". The first that a model has is used.
_NAMES = {
    "embed": ("hook_embed",),
    "resid.pre": ("hook_resid_pre",),
    "resid.mid": ("hook_resid_mid",),
    "resid.post": ("hook_resid_post",),
    "attn.in": ("attn.hook_in",),
    "attn.q": ("attn.hook_q",),
    "attn.k": ("attn.hook_k",),
    "attn.v": ("attn.hook_v",),
    "attn.pattern": ("attn.hook_pattern",),
    "attn.z": ("attn.hook_z",),
    "attn.out_pre_norm": ("attn.o.hook_out",),
    "attn.out": ("hook_attn_out",),
    "mlp.in": ("mlp.hook_in",),
    "mlp.pre": ("mlp.hook_pre",),
    "mlp.pre_linear": ("mlp.hook_pre_linear",),
    "mlp.post": ("mlp.hook_post",),
    "mlp.out_pre_norm": ("mlp.out.hook_out", "mlp.hook_out"),  # a mixture of experts has no single output matrix
    "mlp.out": ("hook_mlp_out",),
}


def hook_point(hooks: Mapping[str, Any], site: Site, layer: int) -> Any:
    """The site's hook point among a bridge's `hook_dict`, or None."""
    names = (f"blocks.{layer}.{name}" if site.layered else name for name in _NAMES[site.name])
    return next((hooks[name] for name in names if name in hooks), None)
