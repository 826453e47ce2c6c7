"""The check that a write at a site reaches all that follows it.

Each row of a batch is given another row's values there. What those values decide must then be the other row's too.
"""

import functools
import warnings
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from entoscope.errors import first_line
from entoscope.model import checks
from entoscope.model.checks import Place
from entoscope.model.passes import Runner
from entoscope.model.taps import Batch, Tap
from entoscope.sites import BLOCK_INPUT, BLOCK_OUTPUT, SITES, WRITERS, Kind, Site

_MASKED = -1e8  # no true score is so low


def unreached(runner: Runner, site: Site, *, late_patterns: bool = False) -> str | None:
    """Why the site cannot be edited rightly, if so."""
    try:
        with warnings.catch_warnings():  # the bridge warns of the very thing that is looked for
            warnings.filterwarnings("ignore", "A hook on .* returned a modified tensor")
            if site.is_pattern:
                return _unweighted(runner, site, late_patterns) or _unreached(runner, WRITERS[site.sublayer])
            reason = _unreached(runner, site)
        if not reason and site.name == "resid.mid" and runner.anatomy.is_summed:
            return _unreached(runner, SITES["mlp.out"])  # which carries it on under the caller's hooks
        return None if reason and site == BLOCK_INPUT and _is_last_output(runner) else reason
    except Exception as error:  # a hook point of an untried architecture can fail in any way
        return f"a write there fails ({first_line(error)[:-1]})"


def _batch(runner: Runner) -> Batch:
    ids = checks.probe_ids(len(runner.anatomy.embedding))
    return Batch.of([ids[:3], ids[3:], ids[[4, 0, 2]]])


def _unweighted(runner: Runner, site: Site, late_patterns: bool) -> str | None:
    """Heads that attend to nothing must give nothing, however their values are made or gated."""
    heads = WRITERS[site.sublayer]
    layers = [layer for layer in range(runner.n_layers) if not checks.missing_reason(runner, site, layer)]
    writes = [Tap(site, layer, lambda x, _: torch.zeros_like(x), writes=True) for layer in layers]
    places = [(heads.name, layer) for layer in layers]
    seen = checks.probe(runner, _batch(runner), places, writes, late_patterns=late_patterns)[0]
    left = [layer for (_, layer), x in seen.items() if x.any()]
    return f"in layer {left[0]}, a write there does not wholly reach {heads.name}" if left else None


def _is_last_output(runner: Runner) -> bool:
    """Gemma-4's blocks also read the tokens. A write to their input must then do what one to the last output does."""

    def final(site: Site, layers: range) -> Tensor:
        writes = [Tap(site, layer, lambda x, _: x.roll(1, 0), writes=True) for layer in layers]
        return checks.probe(runner, _batch(runner), (), writes)[1]

    count = runner.n_layers
    gap = checks.gap(final(BLOCK_INPUT, range(1, count)), final(BLOCK_OUTPUT, range(count - 1)))
    return count > 1 and gap <= checks.tolerance() and not _unreached(runner, BLOCK_OUTPUT)


def _unreached(runner: Runner, site: Site) -> str | None:
    @functools.cache
    def has(name: str, layer: int) -> bool:
        return layer < runner.n_layers and not checks.missing_reason(runner, SITES[name], layer)

    batch, output = _batch(runner), runner.anatomy.sites.get(f"{site.sublayer}.out")
    layers = [layer for layer in range(runner.n_layers if site.layered else 1) if has(site.name, layer)]
    shifts = {layer: 1 + i % 2 for i, layer in enumerate(layers)}  # so that no write repeats the one before it
    written = [(name, layer) for layer in layers for name in {site.name, *site.partners} if has(name, layer)]
    decided: dict[int, Place] = {}
    sums: list[list[Place]] = []
    alike: list[Place] = []
    summands = [(output.name, layer) for layer in layers if output and output.identity and has(output.name, layer)]
    verdicts = checks.mismatches(runner, batch, summands)[0] if summands else {}  # a block may add more than we know
    for layer in layers:
        if site.decides:
            decided[layer] = site.decides[0], layer + site.decides[1]
        elif output and output.identity and verdicts.get((output.name, layer), "") is None:
            decided[layer] = output.name, layer
            sums.append([(name, layer) for name in (*output.identity.outputs, *output.identity.inputs)])
        elif site.name not in (outputs := _outputs(site)):
            decided[layer] = outputs[0], layer
        else:  # no sum to follow it by, so it must do what the same write to its heads, neurons or input does
            writer = WRITERS[site.sublayer].name
            alike.append((writer if has(writer, layer) else f"{site.sublayer}.in", layer))
    decided = {layer: place for layer, place in decided.items() if has(*place)}
    if not all(has(*place) for place in alike):
        return "its stream is not a sum of parts, so a write there cannot be followed"

    before = checks.probe(runner, batch, [*written, *alike, *decided.values()])[0]

    def write(name: str, layer: int) -> Tap:
        return Tap(SITES[name], layer, lambda x, _: before[name, layer].roll(shifts[layer], 0).to(x), writes=True)

    watched = [*decided.values(), *(place for terms in sums for place in terms)]
    writes = [write(*place) for place in written]
    after, final = checks.probe(runner, batch, watched, writes)
    if alike:
        others = [place for place in written if place[1] not in {layer for _, layer in alike}]
        same = checks.probe(runner, batch, (), [write(*place) for place in (*alike, *others)])[1]
        if not checks.gap(final, same) <= 10 * checks.tolerance():
            return "a write there does not reach the stream"
    for layer, place in decided.items():
        if not checks.gap(after[place], before[place].roll(shifts[layer], 0)) <= 10 * checks.tolerance():
            return f"in layer {layer}, a write there does not wholly reach {place[0]}"
    for total, *terms in sums:
        if not checks.gap(torch.stack([after[term] for term in terms]).sum(0), after[total]) <= 10 * checks.tolerance():
            return f"in layer {total[1]}, a write there does not reach the stream"
    return None


def _outputs(site: Site) -> tuple[str, ...]:
    """Those of its sublayer, before and after any norm."""
    identity = WRITERS[site.sublayer].identity
    return identity.outputs if identity else ()


class _OnlyMasks(TorchFunctionMode):
    """Every softmax is even over what is not masked, so no weight underflows to look like a masked one."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if getattr(func, "__name__", "") == "softmax":
            args = args[0].where(args[0] < _MASKED, 0), *args[1:]
        return func(*args, **kwargs or {})


def first_visible_keys(runner: Runner, layers: list[int], length: int) -> dict[int, np.ndarray]:
    """For each layer and query, the first key that it may attend to."""
    found, positions = {}, np.arange(length)

    def look(layer: int, pattern: Tensor, batch: Batch) -> None:
        visible = (pattern[0].amax(0) > 0).cpu().numpy()
        found[layer] = first = visible.argmax(1)
        if not np.array_equal(visible, visible_keys(first, positions[:, None], positions, runner.anatomy.kind)):
            raise ValueError(
                f"Site 'attn.pattern' cannot be edited: the mask of layer {layer} is not a window of keys. Choose "
                "another site."
            )

    taps = [Tap(SITES["attn.pattern"], layer, functools.partial(look, layer)) for layer in layers]
    batch = Batch.of([np.resize(checks.probe_ids(len(runner.anatomy.embedding)), length)])
    with _OnlyMasks():
        runner.run(batch, taps, in_float32=True, user_hooks=False)
    return found


def visible_keys(first: np.ndarray, queries: np.ndarray, keys: np.ndarray, kind: Kind) -> np.ndarray:
    """Given each query's `first` key. In a masked model, a query sees the later keys that see it."""
    earlier = (keys >= first[queries]) & (keys <= queries)
    return earlier | ((keys > queries) & (first.take(keys, mode="clip") <= queries)) if kind == "masked" else earlier
