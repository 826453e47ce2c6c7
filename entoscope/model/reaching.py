"""Making a write reach all that follows it, where a bridge's hook point does not."""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any

from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from entoscope.model.taps import Batch, Deliver, Tap
from entoscope.sites import BLOCK_OUTPUT, SITES

_ORDER = {name: i for i, name in enumerate(SITES)}
_MIDDLE, _LAST_PART = SITES["resid.mid"], SITES["mlp.out"]


@dataclasses.dataclass(frozen=True)
class Prepared:
    """A tap's `act` that needs a pass of its own. One pass cannot run inside another, so `prepare` is called first."""

    act: Callable[[Tensor, Batch], Tensor | None]
    prepare: Callable[[Batch], object]

    def __call__(self, value: Tensor, batch: Batch) -> Tensor | None:
        return self.act(value, batch)


def in_order(taps: Sequence[Tap], *, under_hooks: bool, is_summed: bool) -> list[Tap]:
    """`taps` as a pass meets them, since two sites may share a hook point; with what carries their writes on."""
    for layer in {tap.layer for tap in taps if tap.writes and tap.site == _MIDDLE and is_summed}:
        taps = (_through_last_part if under_hooks else _through_skip_connection)(taps, layer)
    return sorted(taps, key=lambda tap: _ORDER[tap.site.name])


def _through_skip_connection(taps: Sequence[Tap], layer: int) -> list[Tap]:
    """The middle of a block is hooked on its way into the MLP, so the block's output is added up again."""
    parts: list[Tensor] = []

    def total(state: Tensor, batch: Batch) -> Tensor:
        return parts.pop() + parts.pop()

    keep = [Tap(site, layer, lambda value, _: parts.append(value)) for site in (_MIDDLE, _LAST_PART)]
    return [Tap(BLOCK_OUTPUT, layer, total, writes=True), *taps, *keep]


def _through_last_part(taps: Sequence[Tap], layer: int) -> list[Tap]:
    """That sum would undo a caller's hook on the block's output. So the MLP brings the change, with more rounding."""
    states: list[Tensor] = []

    def with_change(part: Tensor, batch: Batch) -> Tensor:
        return part + (states.pop() - states.pop())

    keep = Tap(_MIDDLE, layer, lambda value, _: states.append(value))
    return [keep, *taps, keep, Tap(_LAST_PART, layer, with_change, writes=True)]


def until_read(taps: Sequence[Tap], finish: Callable[[Tensor, Batch], None]) -> list[Tap]:
    """`taps`, of which the last to read calls `finish`."""
    waiting = {i for i, tap in enumerate(taps) if not tap.writes}

    def read(index: int, value: Tensor, batch: Batch) -> None:
        taps[index].act(value, batch)
        waiting.discard(index)
        if not waiting:
            finish(value, batch)

    return [tap if tap.writes else tap._replace(act=functools.partial(read, i)) for i, tap in enumerate(taps)]


class _AtSoftmax(TorchFunctionMode):
    def __init__(self, delivers: Sequence[Deliver]) -> None:
        super().__init__()
        self._delivers = delivers

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **kwargs or {})
        for deliver in self._delivers if getattr(func, "__name__", "") == "softmax" else ():
            result = result if (new := deliver(result)) is None else new
        return result


def at_softmax(attention: nn.Module, delivers: Sequence[Deliver]) -> Callable[..., Any]:
    """A forward for an attention whose hook point shows the pattern only after it has been used."""
    forward = attention.forward

    def run(*args: Any, **kwargs: Any) -> Any:
        with _AtSoftmax(delivers):
            return forward(*args, **kwargs)

    return run
