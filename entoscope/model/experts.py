"""One layer's mixture of experts, which `transformers` calls as `experts(states, chosen, weights)`."""

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any

import torch
from einops import einsum, rearrange
from jaxtyping import Float, Int
from torch import Tensor, nn
from torch.nn import functional

from entoscope.internals.of_torch import children
from entoscope.model.taps import Deliver
from entoscope.model.user_code import forwards_replaced
from entoscope.sites import Site

Router = Float[Tensor, "token expert"]
States = Float[Tensor, "token d_model"]

_PROJECTIONS = {"W_gate": "gate_proj", "W_in": "up_proj", "W_out": "down_proj"}


class Experts:
    """Its tensors are views of the model's own."""

    def __init__(self, routed: Any, shared: Any, shared_gate: Any) -> None:
        self._routed, self._shared, self._shared_gate = routed, shared, shared_gate
        self.count = len(routed.down_proj)
        self._neurons = routed.down_proj.shape[1 if routed.is_transposed else 2]
        self._delivers: list[Deliver] = []

    @classmethod
    def of(cls, mlp: nn.Module | None) -> "Experts | None":
        """None unless they are gated, and kept as stacks of plain floats."""
        parts = {} if mlp is None else {name: _own(part) for name, part in children(_own(mlp)).items()}
        routed, shared = parts.get("experts"), parts.get("shared_experts", parts.get("shared_expert"))
        if not all(hasattr(routed, flag) for flag in ("is_transposed", "is_concatenated", "has_bias", "_apply_gate")):
            return None
        matrices = [getattr(routed, name, None) for name in ("gate_up_proj", "down_proj")]
        if shared is not None:
            matrices += [getattr(_own(children(shared).get(name)), "weight", None) for name in _PROJECTIONS.values()]
        are_plain = all(isinstance(x, Tensor) and x.is_floating_point() and x.itemsize > 1 for x in matrices)
        are_plain &= shared is None or hasattr(shared, "act_fn")
        return cls(routed, shared, parts.get("shared_expert_gate")) if are_plain else None

    @contextlib.contextmanager
    def routing(self, deliver: Deliver) -> Iterator[None]:
        """The point of `mlp.router`. What `deliver` returns may give any number of experts a weight."""
        forwards = {} if self._delivers else {self._routed: functools.partial(self._forward, self._routed.forward)}
        self._delivers.append(deliver)
        try:
            with forwards_replaced(forwards):
                yield
        finally:
            self._delivers.remove(deliver)

    def _forward(
        self,
        forward: Callable[..., States],
        states: States,
        chosen: Int[Tensor, "token slot"],
        weights: Float[Tensor, "token slot"],
    ) -> States:
        router = own = weights.new_zeros(len(weights), self.count).scatter_add(1, chosen, weights)
        for deliver in self._delivers:
            router = router if (new := deliver(router)) is None else new
        if router is own:
            return forward(states, chosen, weights)
        fixed = router.detach().to(weights.dtype)
        chosen = fixed.abs().topk(max(int(fixed.count_nonzero(1).max()), 1)).indices
        output = forward(states, chosen, fixed.gather(1, chosen))
        return _RouterSlope.apply(output, router, states, forward) if router.requires_grad else output

    def weight(self, row: Site) -> Float[Tensor, "*expert neuron d_model"] | None:
        """For a row of `EXPERT_WEIGHTS`."""
        if "expert" in row.axes:
            return self._stack(str(row.weight))
        if self._shared is None:
            return None
        matrix = self._projection(str(row.weight)).weight.detach()
        return matrix.T if row.weight == "W_out" else matrix

    def _stack(self, weight: str) -> Float[Tensor, "expert neuron d_model"]:
        writes = weight == "W_out"
        stack = (self._routed.down_proj if writes else self._routed.gate_up_proj).detach()
        stack = stack if self._routed.is_transposed == writes else stack.mT
        return stack if writes else stack[:, self._branch(weight == "W_in")]

    def _branch(self, is_linear: bool) -> slice:
        """Where the gate's neurons, or the linear ones, lie in the matrix that holds both."""
        if self._routed.is_concatenated:
            return slice(self._neurons * is_linear, self._neurons * (1 + is_linear))
        return slice(int(is_linear), None, 2)

    def _projection(self, weight: str) -> Any:
        return _own(children(self._shared)[_PROJECTIONS[weight]])

    def terms(self, states: States, router: Router) -> list[States]:
        """What each expert in use adds to the output, worked out from the weights that a cache would hold."""
        routed, terms = self._routed, []
        for expert in router.any(0).nonzero().flatten().tolist():
            gate, linear, out = (self._stack(name)[expert].to(states) for name in _PROJECTIONS)
            both = states.new_zeros(len(states), 2 * len(gate))
            both[:, self._branch(False)], both[:, self._branch(True)] = states @ gate.T, states @ linear.T
            biases = (routed.gate_up_proj_bias, routed.down_proj_bias) if routed.has_bias else ()
            before, after = [bias[expert].detach().to(states) for bias in biases] or (0, 0)
            terms.append(router[:, [expert]] * (routed._apply_gate(both + before) @ out + after))
        if self._shared is not None:
            into_gate, into_linear, out_of = map(self._projection, _PROJECTIONS)
            neurons = self._shared.act_fn(_through(into_gate, states)) * _through(into_linear, states)
            share = 1 if self._shared_gate is None else _through(self._shared_gate, states).sigmoid()
            terms.append(share * _through(out_of, neurons))
        return terms

    def has_linear_branch(self) -> bool:
        """Whether the half that is taken for the linear one is: the model's own code does the gating."""
        both = torch.ones(3, 2 * self._neurons, dtype=torch.float32)
        both[:, self._branch(True)] = rearrange(torch.tensor([-0.5, 0.0, 0.5], dtype=torch.float32), "row -> row 1")
        low, middle, high = self._routed._apply_gate(both)
        return torch.allclose(low + high, 2 * middle, atol=1e-4)


class _RouterSlope(torch.autograd.Function):
    """Gives the output its gradient by every expert's weight, for which unchosen experts must run too.

    They run in the backward pass, one at a time, so no more is held than without them.
    """

    @staticmethod
    def forward(ctx: Any, output: States, router: Router, states: States, forward: Callable[..., States]) -> States:
        ctx.save_for_backward(states.clone())  # the model may add to it
        ctx.run, ctx.count, ctx.dtype = forward, router.shape[1], router.dtype
        return output.clone()

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, slope: States) -> tuple[States, Router, None, None]:
        (states,) = ctx.saved_tensors
        ones = states.new_ones(len(states), 1)
        outputs = (ctx.run(states, torch.full_like(ones, i, dtype=torch.int64), ones) for i in range(ctx.count))
        found = [einsum(output.float(), slope.float(), "t d, t d -> t") for output in outputs]
        return slope, torch.stack(found, 1).to(ctx.dtype), None, None


def _own(module: Any) -> Any:
    """The `transformers` module, which a bridge may have wrapped."""
    return getattr(module, "original_component", module)


def _through(projection: Any, x: Tensor) -> Tensor:
    bias = None if projection.bias is None else projection.bias.detach().to(x)
    return functional.linear(x, projection.weight.detach().to(x), bias)
