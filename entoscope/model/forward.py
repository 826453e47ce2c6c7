"""One forward pass, handing chosen activations to the caller as they are computed."""

import contextlib
import functools
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from jaxtyping import Int
from torch import Tensor

from entoscope.model.parameters import residual_multiplier
from entoscope.model.wrapping import Bridge
from entoscope.sites import SITES

Place = tuple[str, int]  # a site and a layer
Sink = Callable[[Tensor], None]


def hook_point(hooks: Mapping[str, Any], place: Place) -> Any:
    """The hook for `place` among a bridge's `hook_dict`, or None."""
    name, layer = place
    site = SITES[name]
    point = hooks.get(f"blocks.{layer}.{site.hook}" if site.layered else site.hook)
    if point is None and name == "mlp.out_pre_norm":  # a mixture of experts has no single output matrix
        return hooks.get(f"blocks.{layer}.mlp.hook_out")
    return point


def run(bridge: Bridge, tokens: Int[Tensor, "batch position"], sinks: list[tuple[Place, Sink]], *, logits: bool) -> Any:
    """Run `tokens`, calling each sink with its place's activation: `[batch, position, ...]`, or an attention pattern.

    Call it within `LiveModel.running`. The unembedding is skipped unless `logits` is set.
    """
    hooks, multiplier = bridge.hook_dict, residual_multiplier(bridge)

    def attach(place: Place, sink: Sink) -> tuple[Any, Any]:
        factor = multiplier if place[0].endswith("out_pre_norm") else 1.0

        def deliver(value: Tensor, hook: Any) -> None:
            if value.ndim == 2:  # OPT's MLP works on flattened rows
                value = value.unflatten(0, tokens.shape)
            sink(value if factor == 1.0 else value * factor)

        point = hook_point(hooks, place)
        return point, point.add_hook(deliver)

    with contextlib.ExitStack() as stack:
        for place, sink in sinks:
            stack.callback(_detach, *attach(place, sink))
        stop = None if logits else len(bridge.blocks)
        return bridge(tokens.to(bridge.W_E.device), stop_at_layer=stop, use_cache=False)


def _detach(point: Any, handle: Any) -> None:
    handle.hook.remove()
    point.fwd_hooks.remove(handle)


def is_from_a_library(function: Any) -> bool:
    """Whether one of the libraries that run a model, and not the caller, put this function on it."""
    function = function.func if isinstance(function, functools.partial) else function
    return str(getattr(function, "__module__", "")).startswith(("transformers.", "accelerate.", "transformer_lens."))


def is_user_hook(handle: Any) -> bool:
    """TransformerLens wires some hook points together with permanent hooks of its own."""
    return not (handle.is_permanent and is_from_a_library(handle.user_hook))


@contextlib.contextmanager
def without_user_hooks(bridge: Bridge) -> Iterator[None]:
    """The caller's hooks are written for the caller's prompts, not for our checks."""
    saved = [(point, point._forward_hooks, point.fwd_hooks) for point in set(bridge.hook_dict.values())]
    try:
        for point, functions, handles in saved:
            point.fwd_hooks = [handle for handle in handles if not is_user_hook(handle)]
            point._forward_hooks = type(functions)((h.hook.id, functions[h.hook.id]) for h in point.fwd_hooks)
        yield
    finally:
        for point, *hooks in saved:
            point._forward_hooks, point.fwd_hooks = hooks
