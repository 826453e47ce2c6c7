"""The one way to run a model: a pass over a batch, with taps."""

import contextlib
import threading
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any

import torch
from jaxtyping import Float
from torch import Tensor, nn

from entoscope.internals.of_torch import own_tensors
from entoscope.kernels.devices import plain_arithmetic
from entoscope.memory import keep_freed_memory
from entoscope.model import precision
from entoscope.model.anatomy import Anatomy
from entoscope.model.families import kind_of
from entoscope.model.reaching import Prepared, at_softmax, in_order, until_read
from entoscope.model.shortcuts import Shortcut
from entoscope.model.sources import plain_inputs
from entoscope.model.taps import Batch, Deliver, Start, Tap
from entoscope.model.user_code import Hook, UserCode, forwards_replaced, lent, muted
from entoscope.sites import BLOCK_OUTPUT, SITES


class _Finished(Exception):
    """Ends a pass before the unembedding."""


class Runner:
    """A model with all that is put on it for a pass, and taken off again afterwards.

    `twins` is None where the bridge is the caller's. Otherwise it holds our copy of each of the caller's modules.
    """

    def __init__(
        self,
        anatomy: Anatomy,
        dtype: torch.dtype,
        modules: Iterable[nn.Module],
        forwards: Mapping[nn.Module, Callable[..., Any]],
        lock: Any,
        user_code: UserCode,
        twins: Mapping[int, nn.Module] | None,
    ) -> None:
        self.anatomy, self.user_code, self.twins, self.dtype = anatomy, user_code, twins, dtype
        self.device, self.n_layers = anatomy.embedding.device, len(anatomy.blocks)
        self._modules, self._forwards, self.lock = list(modules), forwards, lock

    def run(
        self,
        batch: Batch,
        taps: Sequence[Tap] = (),
        *,
        logits: bool = False,
        in_float32: bool = False,
        user_hooks: bool = True,
        gradients: bool = False,
        start: Start | None = None,
        late_patterns: bool = False,
        stop_early: bool = False,
        shortcut: Shortcut | None = None,
        **inputs: Any,
    ) -> Float[Tensor, "batch position width"]:
        """The final state, or with `logits` the model's own logits. `inputs` go to the model.

        With a `start`, earlier blocks and their taps are left out. `late_patterns` taps attention at its softmax.
        With `stop_early` it ends once each tap that reads has read, and its result means nothing.
        """
        anatomy, final = self.anatomy, list[Tensor]()
        keep_freed_memory()

        def finish(state: Tensor, batch: Batch) -> None:
            final.append(state)
            raise _Finished

        skipped = {}
        if start and start.layer:
            stream = start.stream
            for tap in (tap for tap in taps if (tap.site, tap.layer) == (BLOCK_OUTPUT, start.layer - 1)):
                stream = stream if (new := tap.act(stream, batch)) is None else new
            if start.layer == self.n_layers:
                return stream
            taps, output = [tap for tap in taps if tap.layer >= start.layer], start.as_output(stream)
            skipped = dict.fromkeys(anatomy.blocks[: start.layer], lambda *_, **__: output)
        taps = until_read(taps, finish) if stop_early else taps
        reading = {tap.act for tap in taps}
        taps = taps if logits else [*taps, Tap(BLOCK_OUTPUT, self.n_layers - 1, finish)]
        under_hooks = user_hooks and bool(self.user_code.places)
        taps = in_order(taps, under_hooks=under_hooks, is_summed=anatomy.is_summed)
        for act in (tap.act for tap in taps if isinstance(tap.act, Prepared)):
            act.prepare(batch)
        calls, late = [0] * len(taps), dict[Any, list[Deliver]]()
        with self.prepared(in_float32=in_float32, user_hooks=user_hooks), contextlib.ExitStack() as stack:
            if shortcut:
                stack.enter_context(anatomy.taking(shortcut, taps, inputs))
            forward = anatomy.bind(batch, inputs, is_usual=not (under_hooks or in_float32))
            for index, tap in enumerate(taps):
                deliver = self._deliverer(tap, batch, calls, index)
                if (late_patterns or anatomy.patterns_at_softmax) and tap.site.is_pattern:
                    late.setdefault(anatomy.attention(tap.site, tap.layer), []).append(deliver)
                elif point := anatomy.point(tap.site, tap.layer):
                    stack.enter_context(point(deliver))
            stack.enter_context(forwards_replaced(skipped | {each: at_softmax(each, late[each]) for each in late}))
            with contextlib.suppress(_Finished), torch.set_grad_enabled(gradients):
                final.append(forward())
        for tap, count in zip(taps, calls, strict=True):
            if count != 1 and not (stop_early and not count and (tap.writes or tap.act not in reading)):
                raise UnreachedSite(tap, count)
        return final[0]

    def block_form(self, batch: Batch) -> Callable[[Tensor], Any]:
        """How to give a stream as a block would. Some return it first in a tuple."""
        seen: list[Any] = []
        with self.lock, self.anatomy.blocks[0].register_forward_hook(lambda *call: seen.append(call[-1])):
            self.run(batch, logits=self.n_layers == 1, user_hooks=False)
        others = None if isinstance(seen[0], Tensor) else len(seen[0]) - 1
        return lambda stream: stream if others is None else (stream, *[None] * others)

    @contextlib.contextmanager
    def prepared(self, *, in_float32: bool, user_hooks: bool) -> Iterator[None]:
        """The setting for any pass. Hook points are shared, so threads take turns."""
        hooks = self.user_code.hooks
        with self.lock, evaluating(self._modules), plain_arithmetic(), contextlib.ExitStack() as stack:
            stack.enter_context(forwards_replaced(self._forwards))
            if not user_hooks:
                stack.enter_context(muted(hooks))
            elif self.twins is not None:
                stack.enter_context(lent(hooks, self.twins))
            if in_float32 and self.dtype in precision.HALF:
                stack.enter_context(precision.InFloat32())
            yield

    def _deliverer(self, tap: Tap, batch: Batch, calls: list[int], index: int) -> Deliver:
        factor = self.anatomy.residual_multiplier if tap.site.scaled else 1.0
        thread = threading.current_thread()

        def deliver(value: Tensor, hook: Any = None) -> Tensor | None:
            if threading.current_thread() is not thread:  # the caller is running their bridge too
                return None
            calls[index] += 1
            shown = value.unflatten(0, (len(batch.tokens), -1)) if value.ndim == 2 else value  # as in OPT's MLP
            new = tap.act(shown if factor == 1.0 else shown * factor, batch)
            if new is None:
                return None
            new = new if factor == 1.0 else new / factor
            return new.flatten(0, 1) if value.ndim == 2 else new

        return deliver


class UnreachedSite(ValueError):
    def __init__(self, tap: Tap, count: int) -> None:
        self.reason = f"a pass reaches it {count} times in layer {tap.layer}, and not once"
        super().__init__(
            f"Site {tap.site.name!r} cannot be read: {self.reason}. Choose another site, or remove any patched forward "
            "around it."
        )


@contextlib.contextmanager
def evaluating(modules: Iterable[nn.Module]) -> Iterator[None]:
    """No dropout."""
    training = [vars(module) for module in modules if module.training]
    try:
        for attributes in training:
            attributes["training"] = False
        yield
    finally:
        for attributes in training:
            attributes["training"] = True


def our_forwards(
    anatomy: Anatomy,
    dtype: torch.dtype,
    modules: Iterable[nn.Module],
    faster: Mapping[int, Any],
    *,
    wide_weights: bool = False,
) -> dict[nn.Module, Callable[..., Any]]:
    """What stands in for some modules' forwards during a pass: faster ones, or in half precision, truer ones."""
    forwards = {m: faster[id(m)] for m in modules if id(m) in faster and "forward" not in vars(m)}
    if dtype in precision.HALF:
        wide = (m for m in modules if getattr(own_tensors(m)[0].get("weight"), "dtype", None) == torch.float32)
        forwards = {module: precision.with_wide_weights(module, dtype) for module in wide if wide_weights}
        patterns = [site for site in SITES.values() if site.is_pattern]
        attentions = (anatomy.attention(site, layer) for site in patterns for layer in range(len(anatomy.blocks)))
        forwards |= {m: precision.with_wide_scores(m) for m in attentions if m is not None and "forward" not in vars(m)}
    return forwards


def caller_logits(model: Any, modules: Iterable[nn.Module], silenced: Sequence[Hook], batch: Batch) -> Tensor:
    """What a model that no bridge has wrapped gives for `batch`, in float32."""
    is_half = any(parameter.dtype in precision.HALF for parameter in model.parameters())
    arithmetic = precision.InFloat32() if is_half else contextlib.nullcontext()
    with evaluating(modules), muted(silenced), plain_arithmetic(), arithmetic:
        return model(**plain_inputs(kind_of(model.config), batch, model.device))[0]
