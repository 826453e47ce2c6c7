"""Checks on a few tokens that a model computes what the lenses assume. What fails is refused, never misread.

They run in float32 whatever the model's dtype, so one tight tolerance serves all.
"""

import contextlib
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, cast

import numpy as np
import torch
from einops import rearrange
from jaxtyping import Float
from torch import Tensor

from entoscope.errors import first_line
from entoscope.kernels.basis import build_basis
from entoscope.kernels.devices import plain_arithmetic, to_tensor
from entoscope.kernels.product import linear
from entoscope.kernels.readout import Readout
from entoscope.model.passes import Runner, UnreachedSite
from entoscope.model.shortcuts import Shortcut
from entoscope.model.sources import sources_of
from entoscope.model.taps import Batch, Tap
from entoscope.sites import BLOCK_OUTPUT, ROUTER, SITES, Kind, Site, Trait

Place = tuple[str, int]  # a site and a layer

_LACKS: dict[Trait, str] = {
    "sequential": "its attention and MLP run in parallel, so no state lies between them",
    "summed": "it normalises the residual stream itself after each sublayer, so the stream is not a sum of parts",
    "wide embedding": "its embedding is narrower than its residual stream",
    "neurons": "its MLP is not one set of neurons",
    "gated": "its MLP is not gated, so it has no linear branch",
    "encoder": "it is not an encoder-decoder, so it has no cross-attention",
    "experts": "its MLP is not a weighted sum of the outputs of gated, unquantised experts",
}


def tolerance() -> float:
    """Relative. Rounding in float32 comes to about 5e-6, unless the caller has allowed torch coarser products."""
    return 1e-4 if torch.get_float32_matmul_precision() == "highest" else 2e-2


def gap(a: Float[Tensor, "*row width"], b: Float[Tensor, "*row width"]) -> float:
    """The largest distance between two rows, relative to the second."""
    a, b = to_tensor(a), to_tensor(b)
    return float(((a - b).norm(dim=-1) / b.norm(dim=-1).clamp(min=1e-30)).max())


def probe_ids(vocab: int) -> np.ndarray:
    return vocab // np.array([7, 50, 3, 20, 11, 5])


def probe_batch(vocab: int) -> Batch:
    """The start of `probe_ids`, beside other tokens."""
    return Batch.of([probe_ids(vocab)[:3], probe_ids(vocab)[3:]])


def forked_batch(vocab: int, kind: Kind) -> Batch:
    """`probe_ids`, beside the same start with what must not affect it: another end, or for a masked model padding."""
    return Batch.of([probe_ids(vocab), probe_ids(vocab)[[0, 1, 2] if kind == "masked" else [0, 1, 2, 0, 0, 1]]])


@contextlib.contextmanager
def refusing_failure(name: str) -> Iterator[None]:
    """Around a model's first pass, where a bridge may turn out not to fit its config."""
    try:
        yield
    except torch.OutOfMemoryError:
        raise
    except RuntimeError as error:
        raise ValueError(
            f"{name!r} is refused: a pass over a few tokens fails. {first_line(error)} Check that its config has only "
            "the settings of its architecture."
        ) from error


def require_causal(name: str, kind: Kind, *outputs: Float[Tensor, "position width"]) -> None:
    """Two outputs for sequences that start as `probe_ids` does must start alike."""
    first, second = (output[:3].nan_to_num(0.0, 0.0, 0.0) for output in outputs)
    if gap(first, second) <= tolerance():
        return
    if kind == "masked":
        raise ValueError(f"{name!r} is refused: its states depend on padding. Undo any change to its attention mask.")
    raise ValueError(
        f"{name!r} is not causal: its state at a token depends on the tokens after it, or on the rest of the batch. "
        "A decoder must be, so turn off any bidirectional attention."
    )


@plain_arithmetic()
def require_readout(name: str, readout: Readout, final: Tensor, logits: Tensor, remedy: str) -> None:
    """Our readout of the final state must give the model's own logits."""
    if final.ndim != 3 or final.shape[-1] != readout.matrix.width:
        raise ValueError(f"{name!r} does not unembed a single residual stream, so entoscope cannot read it.")
    for states, theirs in zip(final[0].split(64), logits[0].split(64), strict=True):
        ours, theirs = to_tensor(readout.bind(to_tensor(states, readout.matrix.device))(slice(None))), to_tensor(theirs)
        masked = (ours == -torch.inf) & (theirs == -torch.inf)
        ours, theirs = ours.masked_fill(masked, 0), theirs.masked_fill(masked, 0)
        if not (ours.isfinite().all() and theirs.isfinite().all()):
            raise ValueError(f"{name!r} computes logits that are not finite. Check its weights.")
        # A shift that all logits share changes no probability, and may dwarf their spread, so it excuses little.
        spread = (theirs - theirs.mean(1, keepdim=True)).norm(dim=1)
        if not ((ours - theirs).norm(dim=1) <= tolerance() * (spread + 0.02 * theirs.norm(dim=1))).all():
            raise ValueError(
                f"{name!r} is refused: entoscope's reading of it differs from the model's own logits by "
                f"{(ours - theirs).abs().max():.3g}, so a lens would be wrong. {remedy}"
            )


def missing_reason(runner: Runner, site: Site, layer: int) -> str | None:
    """Why this architecture has no such site, if it has none. Runs nothing."""
    anatomy = runner.anatomy
    for trait in site.needs:
        if anatomy.lacks(trait, layer):
            if trait == "neurons" and anatomy.experts(layer):
                return (
                    f"in layer {layer} it is not one set of neurons but a mixture of experts, each of which sees only "
                    "some tokens. 'mlp.router' says which, and weights() gives their vectors if you record with no "
                    "prompts"
                )
            return _LACKS[trait]
    if any(anatomy.point(SITES[name], layer) is None for name in anatomy.sites[site.name].checked_with):
        return f"TransformerLens has no hook for it in layer {layer}"
    if site.weight and anatomy.weight(site, layer) is None:
        return f"layer {layer} has no single {site.weight} matrix"
    if site.space == "match" and anatomy.attention_scale(layer) is None:
        return "its attention scale is not known"
    return None


def probe(
    runner: Runner, batch: Batch, places: Iterable[Place], writes: Sequence[Tap] = (), **options: bool
) -> tuple[dict[Place, Tensor], Tensor]:
    """The activations at `places`, and the pass's result."""
    seen: dict[Place, Tensor] = {}

    def tap(name: str, layer: int) -> Tap:
        return Tap(SITES[name], layer, lambda x, _: seen.update({(name, layer): x.to("cpu", torch.float32, copy=True)}))

    taps = [*writes, *(tap(*place) for place in dict.fromkeys(places))]
    return seen, runner.run(batch, taps, **cast(Any, {"in_float32": True, "user_hooks": False} | options))


def final_and_logits(runner: Runner, batch: Batch, *, user_hooks: bool) -> tuple[Tensor, Tensor]:
    last = BLOCK_OUTPUT.name, runner.n_layers - 1
    seen, logits = probe(runner, batch, [last], logits=True, user_hooks=user_hooks)
    return seen[last], logits


def mismatches(
    runner: Runner, batch: Batch, places: Sequence[Place], *, user_hooks: bool = False
) -> tuple[dict[Place, str | None], Tensor | None]:
    """For each place, why what the model computes there is not what the lenses assume, if so; and the final state."""
    rows = runner.anatomy.sites
    needed = [(other, layer) for name, layer in places for other in rows[name].checked_with]
    try:
        seen, final = probe(runner, batch, needed, user_hooks=user_hooks)
    except Exception as error:  # a hook point of an untried architecture can fail in any way
        if user_hooks and not isinstance(error, UnreachedSite):
            raise
        if len(names := {name for name, _ in places}) == 1:
            reason = error.reason if isinstance(error, UnreachedSite) else f"its hook fails ({first_line(error)[:-1]})"
            return dict.fromkeys(places, reason), None
        found: dict[Place, str | None] = {}
        for name in names:
            found |= mismatches(runner, batch, [p for p in places if p[0] == name], user_hooks=user_hooks)[0]
        return found, None
    with plain_arithmetic():
        return {(name, layer): _mismatch(runner, batch, rows[name], layer, seen) for name, layer in places}, final


def _mismatch(runner: Runner, batch: Batch, site: Site, layer: int, seen: dict[Place, Tensor]) -> str | None:
    anatomy, value, (rows, length) = runner.anatomy, seen[site.name, layer], batch.tokens.shape
    weight = anatomy.weight(site, layer) if site.weight else None
    if site.is_pattern:
        sources, prompts = sources_of(batch)
        keys = sources.lengths[prompts].max() if site.keys(anatomy.kind) == "source" else length
        expected: tuple[int, ...] = rows, anatomy.n_heads, length, keys
    elif site.name == ROUTER.name and (experts := anatomy.experts(layer)):
        expected = rows, length, experts.count
    else:
        expected = rows, length, *((anatomy.width,) if weight is None else weight.shape[:-1])
    if value.shape != expected:
        return f"it has the unexpected shape {tuple(value.shape)}"
    if site.identity is None:
        return None
    inputs, outputs = (
        [rearrange(seen[name, layer], "batch position ... -> (batch position) (...)") for name in names]
        for names in site.identity[1:]
    )
    first, total = site.identity.inputs[0], site.identity.outputs[0]
    if site.identity.kind == "routes":
        if not (experts := anatomy.experts(layer)) or not experts.has_linear_branch():
            return f"in layer {layer}, its experts have no linear branch"
        terms = [anatomy.residual_multiplier * x for x in experts.terms(*inputs)]
        claims = {f"{first} through the experts' weights, times {site.name} == {total}": terms or [0 * outputs[0]]}
    elif weight is None:
        claims = {f"{' + '.join(site.identity.inputs)} == {total}": inputs}
    elif site.writes:
        numbers = anatomy.sublayer_numbers(site, layer)
        basis = build_basis(weight, anatomy.residual_multiplier, numbers)
        x = inputs[0].view(-1, *basis.weight.shape[:2])
        claims = {f"{first} @ {site.weight} + bias == {total}": [basis.output(x)]}
        claims[f"{site.identity.outputs[1]} == {total}, after any norm"] = [basis.added(x)]
    else:
        bias, matrix = anatomy.bias(site, layer), rearrange(weight, "... d_model -> (...) d_model").cpu()
        if inputs[0].shape[1] != matrix.shape[1] or (bias is not None and bias.numel() != len(matrix)):
            return f"in layer {layer}, its weight does not fit {first}"
        claims = {f"{first} @ weight + bias == {total}": [linear(inputs[0], matrix)]}
        claims[next(iter(claims))] += [] if bias is None else [to_tensor(bias).flatten().expand_as(outputs[0])]
    for (claim, terms), output in zip(claims.items(), outputs, strict=True):
        if any(term.shape != output.shape for term in terms):
            return f"in layer {layer}, {claim} does not hold"
        sizes = torch.stack(terms).norm(dim=-1).amax(0)
        if not ((sum(terms) - output).norm(dim=-1) <= 10 * tolerance() * sizes).all():
            return f"in layer {layer}, {claim} does not hold"
    return None


def all_reached(runner: Runner, modules: Sequence[Any]) -> bool:
    """Whether each module runs before the final state. A bridge replaces some, such as attention, with its own."""
    reached = set()
    with contextlib.ExitStack() as stack:
        stack.enter_context(runner.lock)
        for module in modules:
            stack.enter_context(module.register_forward_hook(lambda module, *_: reached.add(module)))
        probe(runner, probe_batch(len(runner.anatomy.embedding)), ())
    return reached == set(modules)


def shortcut_agrees(runner: Runner, shortcut: Shortcut) -> bool:
    """Whether it gives the states of a pass with none: with no tap, and with taps in an attention and in the MLPs."""
    anatomy = runner.anatomy
    places = [("attn.out", 0), *(("mlp.in", layer) for layer in range(runner.n_layers))]
    inside = [Tap(SITES[name], i, lambda *_: None) for name, i in places if anatomy.point(SITES[name], i)]
    batch = probe_batch(len(anatomy.embedding))
    try:
        usual = runner.run(batch)
        return all(gap(runner.run(batch, taps, shortcut=shortcut), usual) <= tolerance() for taps in ((), inside))
    except Exception:  # a bridge may call its parts in a way of its own
        return False
