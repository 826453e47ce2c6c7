"""The check that a write at a site reaches all that follows it.

Each row of a batch is given another row's values there. What those values decide must then be the other row's too.
"""

import functools
import warnings

import numpy as np
import torch
from torch import Tensor

from entoscope.errors import first_line
from entoscope.model import checks
from entoscope.model.checks import Place
from entoscope.model.passes import Runner
from entoscope.model.taps import Batch, Tap
from entoscope.sites import SITES, WRITERS, Site


def unreached(runner: Runner, site: Site, *, late_patterns: bool = False) -> str | None:
    """Why the site cannot be edited rightly, if so."""
    try:
        with warnings.catch_warnings():  # the bridge warns of the very thing that is looked for
            warnings.filterwarnings("ignore", "A hook on .* returned a modified tensor")
            reason = _unreached(runner, site, late_patterns)
        if (
            not reason and site.name == "resid.mid" and runner.anatomy.is_summed
        ):  # under the caller's hooks, the MLP's output carries it on
            return _unreached(runner, SITES["mlp.out"], late_patterns)
        return reason
    except Exception as error:  # a hook point of an untried architecture can fail in any way
        return f"a write there fails ({first_line(error)[:-1]})"


def _unreached(runner: Runner, site: Site, late_patterns: bool) -> str | None:
    @functools.cache
    def has(name: str, layer: int) -> bool:
        return layer < runner.n_layers and not checks.missing_reason(runner, SITES[name], layer)

    layers = [layer for layer in range(runner.n_layers if site.layered else 1) if has(site.name, layer)]
    shifts = {layer: 1 + i % 2 for i, layer in enumerate(layers)}  # so that no write repeats the one before it
    written = [(name, layer) for layer in layers for name in {site.name, *site.partners} if has(name, layer)]
    decided: dict[int, Place] = {}
    sums: list[list[Place]] = []
    alike: list[Place] = []
    for layer in layers:
        output = runner.anatomy.sites.get(f"{site.sublayer}.out")
        if site.decides:
            decided[layer] = site.decides[0], layer + site.decides[1]
        elif output and output.identity and has(output.name, layer):
            decided[layer] = output.name, layer
            sums.append([(name, layer) for name in (*output.identity.outputs, *output.identity.inputs)])
        elif site.name not in (outputs := _outputs(site)):
            decided[layer] = outputs[0], layer
        else:  # no sum to follow it by, so it must do what the same write to its heads or neurons does
            alike.append((WRITERS[site.sublayer].name, layer))
    decided = {layer: place for layer, place in decided.items() if has(*place)}
    if not all(has(*place) for place in alike):
        return "its stream is not a sum of parts, so a write there cannot be followed"

    ids = checks.probe_ids(len(runner.anatomy.embedding))
    batch = Batch.of([ids[:3], ids[3:], ids[[4, 0, 2]]])
    before = checks.probe(runner, batch, [*written, *alike, *decided.values()])[0]

    def write(name: str, layer: int) -> Tap:
        return Tap(SITES[name], layer, lambda x, _: before[name, layer].roll(shifts[layer], 0).to(x), writes=True)

    watched = [*decided.values(), *(place for terms in sums for place in terms)]
    writes = [write(*place) for place in written]
    after, final = checks.probe(runner, batch, watched, writes, late_patterns=late_patterns)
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


def first_visible_keys(runner: Runner, layers: list[int], length: int) -> dict[int, np.ndarray]:
    """For each layer and query, the first key that it may attend to. With no queries, a pattern shows only its mask."""
    found = {}

    def look(layer: int, pattern: Tensor, batch: Batch) -> None:
        found[layer] = (pattern[0].amax(0) > 0).byte().argmax(1).cpu().numpy()

    taps = [Tap(SITES["attn.q"], layer, lambda q, _: torch.zeros_like(q), writes=True) for layer in layers]
    taps += [Tap(SITES["attn.pattern"], layer, functools.partial(look, layer)) for layer in layers]
    runner.run(Batch.of([np.resize(checks.probe_ids(len(runner.anatomy.embedding)), length)]), taps, user_hooks=False)
    return found
