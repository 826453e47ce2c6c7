"""The anatomy of a decoder, from its TransformerBridge."""

import contextlib
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from einops import rearrange
from jaxtyping import Float
from torch import Tensor, nn

from entoscope.internals.of_torch import children
from entoscope.kernels.basis import Numbers
from entoscope.model.anatomy import Anatomy, Point, norm_numbers, token_tables
from entoscope.model.experts import Experts
from entoscope.model.shortcuts import Shortcut
from entoscope.model.taps import Batch, Deliver, Tap
from entoscope.model.unwrapped import Unwrapped
from entoscope.sites import ROUTER, SITES, WRITERS, Site, Trait

Bridge = Any  # a TransformerBridge; importing the class takes seconds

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
_POST_NORMS = {"attn": "ln1_post", "mlp": "ln2_post"}


class Bridged(Anatomy):
    def __init__(self, bridge: Bridge, unwrapped: Unwrapped | None = None) -> None:
        self._unwrapped, self.shortcuts = unwrapped, unwrapped.shortcuts if unwrapped else []
        self._bridge = self.root = bridge
        self.settings = cfg = bridge.cfg
        self.model, self.blocks, self.embedding = bridge.original_model, list(bridge.blocks), bridge.W_E
        self.n_heads, self.width, self.context = int(getattr(cfg, "n_heads", 0) or 0), int(cfg.d_model), int(cfg.n_ctx)
        self.architecture, self.default_bos = str(cfg.architecture), bool(cfg.default_prepend_bos)
        self.is_summed = bool(getattr(cfg, "do_layer_norm_before", True))
        self.compatibility_mode = bool(bridge.compatibility_mode)
        self.residual_multiplier = float(getattr(cfg, "residual_multiplier", None) or 1.0)

    @property
    def added_parameters(self) -> list[Tensor]:
        return [self._bridge.b_U.detach()]

    def lacks(self, trait: Trait, layer: int) -> bool:
        match trait:
            case "sequential":
                return bool(getattr(self.settings, "parallel_attn_mlp", False))
            case "summed":
                return not self.is_summed
            case "wide embedding":
                return self.embedding.shape[1] != self.width
            case "neurons" | "gated":
                return self.weight(SITES["mlp.pre_linear"] if trait == "gated" else WRITERS["mlp"], layer) is None
            case "experts":
                return self.experts(layer) is None
        return True

    @functools.cached_property
    def _experts(self) -> list[Experts | None]:
        return [Experts.of(self._sublayer(ROUTER, layer)) for layer in range(len(self.blocks))]

    def experts(self, layer: int) -> Experts | None:
        return self._experts[layer]

    @functools.cached_property
    def _hooks(self) -> dict[str, Any]:
        return self._bridge.hook_dict

    def point(self, site: Site, layer: int) -> Point | None:
        if site.name == ROUTER.name:
            return experts.routing if (experts := self.experts(layer)) else None
        names = (f"blocks.{layer}.{name}" if site.layered else name for name in _NAMES.get(site.name, ()))
        heads = self.n_heads * (site.writes and "head" in site.axes)
        return next((functools.partial(_hooked, self._hooks[n], heads) for n in names if n in self._hooks), None)

    def attention(self, site: Site, layer: int) -> nn.Module | None:
        return self._sublayer(site, layer)

    def weight(self, site: Site, layer: int) -> Float[Tensor, "*head neuron d_model"] | None:
        sublayer = self._sublayer(site, layer)
        matrix = _tensor(sublayer, _matrix_name(sublayer, site))
        if matrix is None or matrix.ndim != 1 + len(site.axes):
            return None
        matrix = matrix if site.writes else rearrange(matrix, "... d_model neuron -> ... neuron d_model")
        return matrix if matrix.shape[-1] == self.width else None

    def bias(self, site: Site, layer: int) -> Tensor | None:
        sublayer = self._sublayer(site, layer)
        return _tensor(sublayer, str(_matrix_name(sublayer, site)).replace("W_", "b_"))

    def attention_scale(self, layer: int) -> float | None:
        """The bridge's config does not hold it."""
        attention = self._sublayer(WRITERS["attn"], layer).original_component
        for name in ("scaling", "inv_norm_factor"):
            if hasattr(attention, name):
                return float(getattr(attention, name))
        if hasattr(attention, "scale_attn"):
            return 1 / float(attention.scale_attn)
        return 1.0 if self.model.config.model_type == "gpt_neo" else None

    def readout_numbers(self) -> Numbers:
        bridge, parts = self._bridge, children(self._bridge)
        unembedding, embedding = rearrange(bridge.W_U, "d_model vocab -> vocab d_model").detach(), bridge.W_E.detach()
        if "project_out" in parts:  # OPT-350m embeds in a narrower space
            out, into = (parts[name].original_component.weight.detach() for name in ("project_out", "project_in"))
            unembedding, embedding = unembedding.float() @ out.float(), embedding.float() @ into.float().T
        arrays, settings = self._norm(parts.get("ln_final"))
        cap = max(float(getattr(bridge.cfg, "output_logits_soft_cap", None) or 0.0), 0.0)
        settings |= {"logit_scale": float(bridge.adapter.output_logits_scale()), "soft_cap": cap}
        return arrays | token_tables(embedding, unembedding, bridge.b_U), settings

    def post_norm(self, writer: Site, layer: int) -> Numbers:
        return self._norm(children(self.blocks[layer]).get(_POST_NORMS[str(writer.sublayer)]))

    def bind(self, batch: Batch, inputs: dict[str, Any], *, is_usual: bool) -> Callable[[], Tensor]:
        return functools.partial(self._bridge, batch.tokens.to(self.embedding.device), **{"use_cache": False} | inputs)

    def taking(
        self, shortcut: Shortcut, taps: Sequence[Tap], inputs: dict[str, Any]
    ) -> contextlib.AbstractContextManager[None]:
        assert self._unwrapped
        return self._unwrapped.taken(self, taps, shortcut, is_whole=not inputs)

    def _sublayer(self, site: Site, layer: int) -> Any:
        return children(self.blocks[layer]).get(str(site.sublayer))

    def _norm(self, norm: Any) -> Numbers:
        cfg, module = self.settings, None if norm is None else norm.original_component
        is_rms, offset = str(cfg.normalization_type).startswith("RMS"), getattr(cfg, "rmsnorm_uses_offset", False)
        return norm_numbers(module, self.width, is_rms=is_rms, offset=offset, eps=cfg.eps)


@contextlib.contextmanager
def _hooked(point: Any, heads: int, deliver: Deliver) -> Iterator[None]:
    """A bridge splits `heads` by the width of a query, which under latent attention is not that of a value."""

    def shown(value: Tensor, hook: Any = None) -> Tensor | None:
        if not heads or value.shape[2] == heads:
            return deliver(value)
        new = deliver(value.flatten(2).unflatten(2, (heads, -1)))
        return None if new is None else new.reshape(value.shape)

    handle = point.add_hook(shown)
    try:
        yield
    finally:
        handle.hook.remove()
        point.fwd_hooks[:] = [other for other in point.fwd_hooks if other is not handle]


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
