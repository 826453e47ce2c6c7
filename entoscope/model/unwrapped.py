"""A second set of modules around a decoder's weights, for the parts of a pass that no tap looks into.

A bridge spends a third of a short pass on hook points, and half of a long one on attention patterns.
"""

from collections.abc import Sequence
from typing import Any, Literal

import torch
from torch import nn

from entoscope.model import precision
from entoscope.model.anatomy import Anatomy
from entoscope.model.copying import plain_copy
from entoscope.model.families import kind_of
from entoscope.model.speedups import Forward, faster_forwards
from entoscope.model.taps import Tap
from entoscope.sites import BLOCK_INPUT, BLOCK_OUTPUT, SITES

Route = Literal["bridged", "unwrapped", "fused"]

# From this many queries on, attention is fused. It rounds differently, and would gain little on fewer.
LEAST_FUSED = 128
_BETWEEN_BLOCKS = (BLOCK_INPUT, BLOCK_OUTPUT, SITES["embed"])


class Unwrapped:
    def __init__(self, model: Any) -> None:
        """Make it before a bridge rewrites `model`."""
        twin, twins, _ = plain_copy(model)
        self._twins, self._config = {module: twins[id(module)] for module in model.modules()}, twin.config
        faster = faster_forwards(twin.modules())
        for module in (module for module in twin.modules() if id(module) in faster):
            vars(module)["forward"] = faster[id(module)]
        declared = all(getattr(model, name, False) for name in ("_supports_sdpa", "_supports_attention_backend"))
        self.may_fuse = declared and not getattr(model.config, "attn_logit_softcapping", None)

    @classmethod
    def of(cls, model: Any, dtype: torch.dtype) -> "Unwrapped | None":
        """Other kinds have no bridge; and in half precision, ours widens the attention scores."""
        return cls(model) if kind_of(model.config) == "decoder" and dtype not in precision.HALF else None

    def forwards(self, anatomy: Anatomy, taps: Sequence[Tap], *, fused: bool) -> dict[nn.Module, Forward]:
        """For one pass: each block with no tap inside, or else its attention, if that has none."""
        self._config._attn_implementation = "sdpa" if fused else "eager"
        inside = {(tap.layer, tap.site.sublayer) for tap in taps if tap.site not in _BETWEEN_BLOCKS}
        opened, found = {layer for layer, _ in inside}, {}
        for layer, block in enumerate(anatomy.blocks):
            if layer not in opened:  # its bridge stays, for the hook points on either side
                found[_wrapped(block)] = self._twins[_wrapped(block)].forward
            elif (layer, "attn") not in inside and (attention := anatomy.attention(SITES["attn.pattern"], layer)):
                found[attention] = self._twins[_wrapped(attention)].forward
        return found


def _wrapped(component: Any) -> nn.Module:
    return component.original_component
