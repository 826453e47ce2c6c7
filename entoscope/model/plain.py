"""The anatomy of a `transformers` model that the table of families describes."""

import contextlib
import functools
import operator
from collections.abc import Callable, Sequence
from typing import Any

import torch
from einops import rearrange
from jaxtyping import Float
from torch import Tensor, nn

from entoscope.kernels.basis import Numbers
from entoscope.kernels.heads import ACTIVATIONS
from entoscope.model.anatomy import Anatomy, Point, norm_numbers, small, token_tables
from entoscope.model.families import FAMILIES, At
from entoscope.model.shortcuts import Shortcut, attending_fused, is_wide, may_fuse
from entoscope.model.sources import plain_inputs, sources_of
from entoscope.model.taps import Batch, Deliver, Tap
from entoscope.sites import SITES, Site, Trait


class Plain(Anatomy):
    patterns_at_softmax = True

    def __init__(self, model: Any) -> None:
        self._family = family = FAMILIES[model.config.model_type](model.config)
        self.model = self.root = model.eval()
        self.kind, self.context, self.is_summed = family.kind, family.context, family.is_summed
        self.blocks, self.embedding = list(self._part(family.blocks)), self._part(family.embedding).weight
        self.n_heads = int(getattr(model.config, "decoder_attention_heads", 0) or model.config.num_attention_heads)
        self.architecture, self.width = type(model).__name__, self.embedding.shape[1]
        configs = (vars(module).get("config") for module in model.modules())  # T5's stacks each have one
        self._configs = list({id(each): each for each in configs if hasattr(each, "_attn_implementation")}.values())
        for config in self._configs:
            config._attn_implementation = "eager"  # no other kind computes the attention pattern
        self.shortcuts = ["fused"] if is_wide(model) and may_fuse(model) else []
        if family.head and family.head[1] not in ACTIVATIONS:
            raise ValueError(f"Its head has the activation {family.head[1]!r}, not one of {', '.join(ACTIVATIONS)}.")

    def lacks(self, trait: Trait, layer: int) -> bool:
        shown_by = {"gated": "mlp.pre_linear", "encoder": "cross.z", "experts": "mlp.router"}
        return trait in shown_by and shown_by[trait] not in self._family.sites

    def point(self, site: Site, layer: int) -> Point | None:
        if not site.layered:
            return functools.partial(_hooked, self._part(self._family.embedding), At(""), 0)
        if (at := self._family.sites.get(site.name)) is None:
            return None
        return functools.partial(_hooked, self._module(site, layer), at, self.n_heads * ("head" in site.axes))

    def attention(self, site: Site, layer: int) -> nn.Module | None:
        return self._module(site, layer)

    def weight(self, site: Site, layer: int) -> Float[Tensor, "*head neuron d_model"] | None:
        if (matrix := self._own(site, layer, "weight")) is None:
            return None
        matrix = rearrange(matrix, "d_model neuron -> neuron d_model") if site.writes else matrix
        return matrix.unflatten(0, (self.n_heads, -1)) if "head" in site.axes else matrix

    def bias(self, site: Site, layer: int) -> Tensor | None:
        return self._own(site, layer, "bias")

    def attention_scale(self, layer: int) -> float | None:
        attention = self._module(SITES["attn.pattern"], layer)
        return float(attention.scaling if hasattr(attention, "scaling") else attention.head_dim**-0.5)

    def readout_numbers(self) -> Numbers:
        family, output = self._family, self.model.get_output_embeddings()
        arrays, settings = self._norm(family.final_norm)
        bias = self._part(family.logit_bias).flatten() if family.logit_bias else output.bias
        arrays |= token_tables(self.embedding, output.weight, bias)
        settings |= {"logit_scale": family.logit_scale, "soft_cap": 0.0}
        if family.head:
            dense, (numbers, options) = self._part(family.head[0]), self._norm(family.head[2])
            numbers |= {"weight": small(dense.weight), "bias": small(dense.bias, self.width)}
            arrays |= {f"head_{name}": value for name, value in numbers.items()}
            settings |= {f"head_{name}": value for name, value in (options | {"activation": family.head[1]}).items()}
        return arrays, settings

    def bind(self, batch: Batch, inputs: dict[str, Any], *, is_usual: bool) -> Callable[[], Tensor]:
        given = plain_inputs(self.kind, batch, self.embedding.device)
        if self.kind == "encoder-decoder":
            sources, prompts = sources_of(batch)
            states = sources.encoded(self.model.get_encoder(), prompts, keep=is_usual)
            given |= {"input_ids": None, "encoder_outputs": (states,)}
            inputs = {"decoder_attention_mask" if name == "attention_mask" else name: x for name, x in inputs.items()}
        return lambda: self.model(**given | inputs)[0]

    def taking(
        self, shortcut: Shortcut, taps: Sequence[Tap], inputs: dict[str, Any]
    ) -> contextlib.AbstractContextManager[None]:
        return attending_fused([] if any(tap.site.is_pattern for tap in taps) else self._configs)

    def _part(self, path: str) -> Any:
        return operator.attrgetter(path)(self.model)

    def _module(self, site: Site, layer: int) -> Any:
        at = self._family.sites.get(site.name)
        return None if at is None else self.blocks[layer].get_submodule(at.path)

    def _own(self, site: Site, layer: int, name: str) -> Tensor | None:
        """The site's part of a tensor of its linear layer."""
        if (tensor := getattr(self._module(site, layer), name, None)) is None:
            return None
        at = self._family.sites[site.name]
        return tensor.detach().chunk(at.parts)[at.part]

    def _norm(self, path: str) -> Numbers:
        module = self._part(path) if path else None
        return norm_numbers(module, self.width, is_rms=not isinstance(module, nn.LayerNorm))


def _hooked(module: nn.Module, at: At, heads: int, deliver: Deliver) -> Any:
    def changed(values: Any) -> Any:
        is_bare = isinstance(values, Tensor)
        parts = list((values if is_bare else values[0]).chunk(at.parts, -1))
        new = deliver(parts[at.part].unflatten(-1, (heads, -1)) if heads else parts[at.part])
        if new is None:
            return None
        parts[at.part] = new.flatten(-2) if heads else new
        whole = torch.cat(parts, -1) if at.parts > 1 else parts[0]
        return whole if is_bare else (whole, *values[1:])

    if at.is_input:
        return module.register_forward_pre_hook(lambda _, inputs: changed(inputs))
    return module.register_forward_hook(lambda _, inputs, output: changed(output))
