"""A second set of modules around a decoder's weights, for the parts of a pass that no tap looks into.

A bridge spends a third of a short pass on hook points, and half of a long one on attention patterns.
"""

import contextlib
from collections.abc import Iterator, Sequence
from typing import Any

from torch import nn

from entoscope.model.anatomy import Anatomy
from entoscope.model.copying import plain_copy
from entoscope.model.shortcuts import Shortcut, attending_fused, may_fuse
from entoscope.model.speedups import Forward, faster_forwards
from entoscope.model.taps import Tap
from entoscope.model.user_code import forwards_replaced
from entoscope.sites import BLOCK_INPUT, BLOCK_OUTPUT, SITES

_BETWEEN_BLOCKS = (BLOCK_INPUT, BLOCK_OUTPUT, SITES["embed"])


class Unwrapped:
    def __init__(self, model: Any) -> None:
        """Make it before a bridge rewrites `model`."""
        twin, twins, _ = plain_copy(model)
        self._twins, self._config = {module: twins[id(module)] for module in model.modules()}, twin.config
        self._config._attn_implementation = "eager"
        faster = faster_forwards(twin.modules(), are_tapped=False)
        for module in (module for module in twin.modules() if id(module) in faster):
            vars(module)["forward"] = faster[id(module)]
        can_switch = getattr(model, "_supports_attention_backend", False)  # older ones choose when they are built
        self.shortcuts: list[Shortcut] = ["fused", "unwrapped"] if can_switch and may_fuse(model) else ["unwrapped"]

    @contextlib.contextmanager
    def taken(self, anatomy: Anatomy, taps: Sequence[Tap], shortcut: Shortcut, *, is_whole: bool) -> Iterator[None]:
        """A pass `is_whole` if it has no padding to mask and no kept keys."""
        fused = [self._config] if shortcut == "fused" else []
        if fused and is_whole and not any(tap.site.sublayer == "attn" for tap in taps):
            fused.append(anatomy.model.config)  # which then makes no causal mask, so half of the scores are skipped
        with attending_fused(fused), forwards_replaced(self._forwards(anatomy, taps)):
            yield

    def _forwards(self, anatomy: Anatomy, taps: Sequence[Tap]) -> dict[nn.Module, Forward]:
        """For one pass: each block with no tap inside, or else its attention, if that has none."""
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
