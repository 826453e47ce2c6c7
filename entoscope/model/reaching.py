"""Making a write reach all that follows it, where a bridge's hook point does not."""

from collections.abc import Callable, Sequence
from typing import Any

from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from entoscope.model.taps import Batch, Tap
from entoscope.sites import BLOCK_OUTPUT, SITES

_ORDER = {name: i for i, name in enumerate(SITES)}
_MIDDLE, _LAST_PART = SITES["resid.mid"], SITES["mlp.out"]


def in_order(taps: Sequence[Tap]) -> list[Tap]:
    """`taps` as a pass meets them, since two sites may share a hook point; with what carries their writes on."""
    for layer in {tap.layer for tap in taps if tap.writes and tap.site == _MIDDLE}:
        taps = _through_skip_connection(taps, layer)
    return sorted(taps, key=lambda tap: _ORDER[tap.site.name])


def _through_skip_connection(taps: Sequence[Tap], layer: int) -> list[Tap]:
    """The middle of a block is hooked on its way into the MLP, so the block's output is added up again."""
    parts: list[Tensor] = []

    def total(state: Tensor, batch: Batch) -> Tensor:
        return parts.pop() + parts.pop()

    keep = [Tap(site, layer, lambda value, _: parts.append(value)) for site in (_MIDDLE, _LAST_PART)]
    return [Tap(BLOCK_OUTPUT, layer, total, writes=True), *taps, *keep]


class _AtSoftmax(TorchFunctionMode):
    def __init__(self, deliver: Callable[[Tensor], Tensor | None]) -> None:
        super().__init__()
        self._deliver = deliver

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **kwargs or {})
        new = self._deliver(result) if getattr(func, "__name__", "") == "softmax" else None
        return result if new is None else new


def at_softmax(attention: nn.Module, deliver: Callable[[Tensor], Tensor | None]) -> Callable[..., Any]:
    """A forward for an attention whose hook point shows the pattern only after it has been used."""
    forward = attention.forward

    def run(*args: Any, **kwargs: Any) -> Any:
        with _AtSoftmax(deliver):
            return forward(*args, **kwargs)

    return run
