"""Checks on a few tokens that a model computes what the lenses assume. What fails is refused, never misread."""

from collections.abc import Callable, Iterable
from typing import Any

import torch
from einops import einsum, rearrange
from torch import Tensor

from entoscope.kernels.norms import build_norm
from entoscope.kernels.readout import build_readout
from entoscope.model import parameters
from entoscope.model.forward import Place, hook_point, run, without_user_hooks
from entoscope.model.wrapping import Bridge
from entoscope.sites import SITES, Site

_STREAM = ("resid.pre", "attn.out", "mlp.out", "resid.post")


def probe_tokens(vocab: int) -> Tensor:
    return torch.tensor([[vocab // 7, vocab // 50, vocab // 3, vocab // 20]])


def check_readout(bridge: Bridge, numbers: parameters.Numbers, unwrapped_logits: Tensor | None, name: str) -> None:
    """Our readout of the final state must give the bridge's logits, and those must be the plain model's."""
    last = "resid.post", len(bridge.blocks) - 1
    seen, logits = _probe(bridge, [last], logits=True)
    state, precision = seen[last][0], torch.finfo(bridge.W_U.dtype).eps
    if state.shape[1:] != numbers[0]["unembedding"].shape[1:]:
        raise ValueError(f"{name!r} does not unembed a single residual stream, so entoscope cannot read it.")
    ours = build_readout(*numbers, torch.device("cpu")).bind(state)(slice(None))
    pairs = [("entoscope's readout of its final state", ours, max(2e-4, 4 * precision))]
    if unwrapped_logits is not None:
        pairs.append(("TransformerLens's run of it", unwrapped_logits[0], max(2e-3, 32 * precision)))
    theirs = logits[0].float().cpu()
    spread = (theirs - theirs.mean(1, keepdim=True)).abs().max()
    for what, other, tolerance in pairs:
        gap = (other.float().cpu() - theirs).abs().max()
        if not gap <= tolerance * spread + max(2 * precision, 1e-5) * theirs.abs().max():
            raise ValueError(
                f"{name!r} is refused: {what} differs from the model's own logits by {gap:.3g}, so a lens would "
                "be wrong. Check that its weights are finite, or use a supported architecture."
            )


def missing_reason(bridge: Bridge, hooks: dict[str, Any], site: Site, layer: int) -> str | None:
    """Why this architecture has no such site, if it has none. Runs nothing."""
    if site.name == "resid.mid" and getattr(bridge.cfg, "parallel_attn_mlp", False):
        return "its attention and MLP run in parallel, so no state lies between them"
    if site.name in ("resid.mid", "attn.out", "mlp.out") and not getattr(bridge.cfg, "do_layer_norm_before", True):
        return "it normalises the residual stream itself after each sublayer, so the stream is not a sum of parts"
    if site.name == "embed" and bridge.W_E.shape[1] != parameters.width(bridge):
        return "its embedding is narrower than its residual stream"
    if site.weight and site.name.startswith("mlp") and parameters.site_weight(bridge, SITES["mlp.post"], layer) is None:
        return "its MLP is not one set of neurons (a mixture of experts, say)"
    if site.name == "mlp.pre_linear" and parameters.site_weight(bridge, site, layer) is None:
        return "its MLP is not gated, so it has no linear branch"
    if any(hook_point(hooks, (name, layer)) is None for name in _needed(site)):
        return f"TransformerLens has no hook for it in layer {layer}"
    if site.weight and parameters.site_weight(bridge, site, layer) is None:
        return f"layer {layer} has no {site.weight} matrix"
    if site.space == "match" and parameters.attention_scale(bridge, layer) is None:
        return "its attention scale is not known"
    return None


def mismatch_reason(bridge: Bridge, site: Site, layers: Iterable[int]) -> str | None:
    """Why what this model computes at `site` is not what the lenses assume, if it is not."""
    layers = list(layers)
    seen, _ = _probe(bridge, [(name, layer) for name in _needed(site) for layer in layers], logits=False)
    tolerance = max(1e-3, 8 * torch.finfo(bridge.W_U.dtype).eps)
    for layer in layers:
        if any((name, layer) not in seen for name in _needed(site)):
            return f"its hook does not fire in layer {layer}"
        values = {name: seen[name, layer] for name in _needed(site)}
        shape = values[site.name].shape
        if len(shape) != 2 + len(site.axes) or (site.space == "stream" and shape[-1] != parameters.width(bridge)):
            return f"it has the unexpected shape {tuple(shape)}"
        for claim, terms, total in _identities(bridge, site, layer, values):
            size = max(term.norm() for term in terms)
            if any(term.shape != total.shape for term in terms) or not (sum(terms) - total).norm() <= tolerance * size:
                return f"in layer {layer}, {claim} does not hold"
    return None


def _needed(site: Site) -> list[str]:
    """The sites that take part in the check of `site`."""
    sublayer = site.name.partition(".")[0]
    if site.name in ("attn.out", "mlp.out"):
        return list(_STREAM)
    if site.name == "resid.mid":
        return [site.name, "resid.pre", "attn.out"]
    if site.through == site.name:
        return [site.name, f"{sublayer}.out_pre_norm", f"{sublayer}.out"]
    return [site.name, f"{sublayer}.in"] if site.weight else [site.name]


def _identities(
    bridge: Bridge, site: Site, layer: int, values: dict[str, Tensor]
) -> Iterable[tuple[str, list[Tensor], Tensor]]:
    """Claims, each with terms that must add up to a total."""
    sublayer, value = site.name.partition(".")[0], values[site.name]
    if site.name in ("attn.out", "mlp.out"):
        yield "resid.pre + attn.out + mlp.out == resid.post", [values[n] for n in _STREAM[:3]], values["resid.post"]
    if site.name == "resid.mid":
        yield "resid.pre + attn.out == resid.mid", [values["resid.pre"], values["attn.out"]], value
    matrix = parameters.site_weight(bridge, site, layer) if site.weight else None
    if matrix is None:
        return
    bias = parameters.site_bias(bridge, site, layer)
    offset = 0.0 if bias is None else bias.detach().float().cpu().flatten()
    weight = rearrange(matrix.detach().float().cpu(), "... d_model -> (...) d_model")
    flat = rearrange(value, "batch position ... -> batch position (...)")
    if flat.shape[-1] != len(weight):
        yield f"a width of {len(weight)}", [weight], flat
    elif site.through == site.name:
        before, after = values[f"{sublayer}.out_pre_norm"], values[f"{sublayer}.out"]
        write = einsum(flat, weight, "... unit, unit d_model -> ... d_model") + offset
        yield f"{site.name} @ {site.weight} + bias == output", [write * parameters.residual_multiplier(bridge)], before
        norm = build_norm(*parameters.sublayer_numbers(bridge, site, layer))
        yield f"{sublayer}.out == its output, after any norm", [norm(before) if norm else before], after
    else:
        read = einsum(values[f"{sublayer}.in"], weight, "... d_model, unit d_model -> ... unit") + offset
        yield f"{sublayer}.in @ weight + bias == {site.name}", [read], flat


def _probe(bridge: Bridge, places: list[Place], *, logits: bool) -> tuple[dict[Place, Tensor], Tensor]:
    seen: dict[Place, Tensor] = {}

    def keep(place: Place) -> Callable[[Tensor], None]:
        return lambda value: seen.update({place: value.to("cpu", torch.float32, copy=True)})

    with without_user_hooks(bridge):
        output = run(bridge, probe_tokens(len(bridge.W_E)), [(place, keep(place)) for place in places], logits=logits)
    return seen, output
