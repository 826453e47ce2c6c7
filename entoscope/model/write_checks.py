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
from entoscope.sites import SITES, Site


def unreached(runner: Runner, site: Site, *, late_patterns: bool = False) -> str | None:
    """Why the site cannot be edited rightly, if so."""
    try:
        with warnings.catch_warnings():  # the bridge warns of the very thing that is looked for
            warnings.filterwarnings("ignore", "A hook on .* returned a modified tensor")
            reason = _unreached(runner, site, late_patterns)
        if not reason and site.name == "resid.mid":  # under the caller's hooks, the MLP's output carries it on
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
    for layer in layers:
        output = SITES.get(f"{site.sublayer}.out")
        if site.decides:
            decided[layer] = site.decides[0], layer + site.decides[1]
        elif output and output.identity and has(output.name, layer):
            decided[layer] = output.name, layer
            sums.append([(name, layer) for name in (*output.identity.outputs, *output.identity.inputs)])
        elif site.name != (before_norm := f"{site.sublayer}.out_pre_norm"):
            decided[layer] = before_norm, layer
        else:
            return "its stream is not a sum of parts, so a write there cannot be followed"
    decided = {layer: place for layer, place in decided.items() if has(*place)}

    ids = checks.probe_ids(len(runner.bridge.W_E))
    batch = Batch.of([ids[:3], ids[3:], ids[[4, 0, 2]]])
    before = checks.probe(runner, batch, [*written, *decided.values()])[0]

    def write(name: str, layer: int) -> Tap:
        return Tap(SITES[name], layer, lambda x, _: before[name, layer].roll(shifts[layer], 0).to(x), writes=True)

    watched = [*decided.values(), *(place for terms in sums for place in terms)]
    after = checks.probe(runner, batch, watched, [write(*place) for place in written], late_patterns=late_patterns)[0]
    for layer, place in decided.items():
        if not checks.gap(after[place], before[place].roll(shifts[layer], 0)) <= 10 * checks.tolerance():
            return f"in layer {layer}, a write there does not wholly reach {place[0]}"
    for total, *terms in sums:
        if not checks.gap(torch.stack([after[term] for term in terms]).sum(0), after[total]) <= 10 * checks.tolerance():
            return f"in layer {total[1]}, a write there does not reach the stream"
    return None


def first_visible_keys(runner: Runner, layers: list[int], length: int) -> dict[int, np.ndarray]:
    """For each layer and query, the first key that it may attend to. With no queries, a pattern shows only its mask."""
    found = {}

    def look(layer: int, pattern: Tensor, batch: Batch) -> None:
        found[layer] = (pattern[0].amax(0) > 0).byte().argmax(1).cpu().numpy()

    taps = [Tap(SITES["attn.q"], layer, lambda q, _: torch.zeros_like(q), writes=True) for layer in layers]
    taps += [Tap(SITES["attn.pattern"], layer, functools.partial(look, layer)) for layer in layers]
    runner.run(Batch.of([np.resize(checks.probe_ids(len(runner.bridge.W_E)), length)]), taps, user_hooks=False)
    return found
