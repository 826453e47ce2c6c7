"""A pass that gives the gradient of its result at any sites."""

import contextlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import NamedTuple

import torch
from jaxtyping import Float
from torch import Tensor

from entoscope.errors import first_line
from entoscope.model.checks import Place
from entoscope.model.interface import Model
from entoscope.model.taps import Batch, Tap
from entoscope.sites import SITES


class Slopes(NamedTuple):
    result: Float[Tensor, " row"]
    activations: dict[Place, Tensor]
    gradients: dict[Place, Tensor]  # of each row's own result


def slopes(
    model: Model,
    batch: Batch,
    writes: Sequence[Tap],
    places: Iterable[Place],
    measure: Callable[[Float[Tensor, "row position d_model"]], Float[Tensor, " row"]],
) -> Slopes:
    """`measure` is given the final state. No weight gets a gradient."""
    seen: dict[Place, Tensor] = {}
    with differentiating(model):
        batch = batch._replace(tokens=batch.tokens.clone())
        result = measure(model.run(batch, [*writes, *tracking(places, seen)], gradients=True))
        if not result.requires_grad:
            raise RuntimeError("The final state has no gradient.")
        found = torch.autograd.grad(result.sum(), list(seen.values()), materialize_grads=True)
    return Slopes(
        result.detach(), {place: x.detach() for place, x in seen.items()}, dict(zip(seen, found, strict=True))
    )


def tracking(places: Iterable[Place], seen: dict[Place, Tensor]) -> list[Tap]:
    """Taps that put each place's activation into `seen`, as a tensor that a gradient can be taken by."""

    def tap(place: Place) -> Tap:
        def track(x: Tensor, batch: Batch) -> Tensor:
            # A node of its own, since the tensor may feed other sites too; and a copy, which the model may add to.
            seen[place] = x.view_as(x) if x.requires_grad else x.clone().requires_grad_()
            return seen[place].clone()

        return Tap(SITES[place[0]], place[1], track, writes=True)

    return list(map(tap, dict.fromkeys(places)))


@contextlib.contextmanager
def differentiating(model: Model) -> Iterator[None]:
    """The setting for a forward and a backward pass, whatever the caller's is."""
    with torch.inference_mode(False), torch.enable_grad():
        try:
            yield
        except RuntimeError as error:
            if isinstance(error, torch.OutOfMemoryError):
                raise
            raise ValueError(
                f"No gradient can be taken through {model.name!r}: {first_line(error)} Load it outside "
                "torch.inference_mode, and keep any hook of your own differentiable."
            ) from error
