"""Faster ways for a pass through the parts of a model that no tap looks into."""

import contextlib
from collections.abc import Iterator, Sequence
from typing import Any, Literal

from entoscope.model.precision import HALF

# Past a bridge's hook points; or that, with attention that never holds its whole pattern.
Shortcut = Literal["unwrapped", "fused"]

LEAST_FUSED = 128  # tokens in a sequence. Fused attention rounds differently, and would gain little on fewer.


def is_wide(model: Any) -> bool:
    """In half precision, the attention scores must be widened, which no shortcut does."""
    return not any(parameter.dtype in HALF for parameter in model.parameters())


def may_fuse(model: Any) -> bool:
    """Whether `transformers` has fused attention for it. A check on a few tokens would not show a lost cap."""
    is_capped = getattr(model.config.get_text_config(), "attn_logit_softcapping", None)
    return bool(getattr(model, "_supports_sdpa", False) and not is_capped)


@contextlib.contextmanager
def attending_fused(configs: Sequence[Any]) -> Iterator[None]:
    try:
        for config in configs:
            config._attn_implementation = "sdpa"
        yield
    finally:
        for config in configs:
            config._attn_implementation = "eager"
