"""`patch`: what an edit does to a prediction, for each cell of a sweep."""

import math
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import numpy as np
import torch
import xarray as xr

from entoscope.cache import layout
from entoscope.errors import argument, require_count
from entoscope.internals.of_xarray import text_variable
from entoscope.interventions.branches import Branch, branches, require_slope
from entoscope.interventions.edits import Edit
from entoscope.interventions.engine import Resumed, States, Whole, some
from entoscope.interventions.estimates import estimate
from entoscope.interventions.grid import Grid
from entoscope.interventions.labels import resolved
from entoscope.interventions.metrics import Scorer, read_metric
from entoscope.interventions.reading import Arrays, read_edits
from entoscope.interventions.runs import Run, run_of
from entoscope.kernels.devices import Device, plain_arithmetic
from entoscope.memory import require_memory
from entoscope.model.batching import batches
from entoscope.model.forms import as_model
from entoscope.model.interface import Model
from entoscope.model.resuming import can_resume
from entoscope.progress import progress_bar

_PLANNED_TOKENS = 2**18  # cells are sorted into passes so many of their tokens at a time
_MOST_PROMPTS = 256  # in a baseline, since KL holds all their predictions


def patch(
    model: Any,
    prompts: Any,
    *,
    replace: Arrays = None,
    add: Arrays = None,
    remove: Arrays = None,
    over: str | Sequence[str] = (),
    target: Any = None,
    versus: Any = None,
    metric: str | None = None,
    measure_at: int | xr.DataArray | None = None,
    where: xr.DataArray | None = None,
    method: str = "exact",
    tokenizer: Any = None,
    prepend_bos: bool | None = None,
    batch_size: int | None = None,
    device: Device = None,
    progress: bool | None = None,
) -> xr.Dataset:
    """Make an edit once for each combination of the names in `over`, and measure what it does to the prediction.

    Returns `baseline` over `prompt`; and `patched` and `effect`, which is their difference, over `prompt` and `over`.

    Args:
        model: Anything that `record` takes.
        prompts: Anything that `record` takes, or a cache, which stands for its prompts with its edits.
        replace: Values to write, labelled by `activations` or `place`; or a list of them. NaN leaves a place alone.
        add: Values to add, after any others.
        remove: Directions whose span is projected out, after `replace`.
        over: Dimensions of the edit, or axes that `place` marked as all. Other places are written together.
        target: A token, or a list or DataArray with one for each prompt. A list of lists is a set for each prompt.
            A string of several tokens is scored whole.
        versus: The same; its value is subtracted.
        metric: "logit", "log_probability", "probability", or "kl", which is KL(baseline || patched) and has no target.
            By default "logit" for single tokens with a `versus`, and otherwise "log_probability".
        measure_at: The position whose prediction is measured, or a DataArray with one for each prompt. By default
            the last, or for a masked model each prompt's one mask token.
        where: A boolean DataArray over the result's dimensions. Cells where it is false cost nothing and hold NaN.
        method: "exact"; or "gradient", a first-order estimate of every cell from one forward and one backward pass.

    The other arguments are `record`'s.

    Example:
        >>> ablation = es.place(0, "attn.z", layer=9)
        >>> result = es.patch("gpt2", "Japan has Tokyo, and France has", replace=ablation, over="head", target=" Paris")
        >>> result.effect.idxmin("head").item()  # the head that " Paris" needs most
        8.0
    """
    if method not in ("exact", "gradient"):
        raise ValueError(f"{argument('method', method)} is unknown. Use 'exact' or 'gradient'.")
    if method == "gradient":
        require_slope(metric)
    if replace is None and add is None and remove is None:
        raise ValueError("There is no edit to make. Give replace=, add= or remove=.")
    batch_size = None if batch_size is None else require_count("batch_size", batch_size)
    live = as_model(model, device)
    live.verify()
    run = run_of(live, prompts, live.encoder(tokenizer), prepend_bos)
    live = live.reading(run.sources)
    asked = read_metric(live, run, target, versus, metric)
    passes = branches(live, run, asked, measure_at)
    if run.kind == "encoder-decoder":  # whose positions, but for its start, are those of the target
        run = run._replace(room=np.max([branch.lengths for branch in passes], axis=0) - run.lengths)
    edits, grid = read_edits(live, run, {"replace": replace, "add": add, "remove": remove}, over, run.room)
    grid = grid.where(where)
    require_memory(
        13 * math.prod(grid.shape), "This sweep's result", "Name fewer dimensions in over, or give fewer prompts."
    )

    baseline, effect = np.zeros(len(run.inputs), np.float32), None
    with (
        progress_bar(progress, "Patching", grid.n_wanted() * len(passes), " cells") as bar,
        plain_arithmetic(),
    ):
        for branch in passes:
            sweep = _sweep if method == "exact" else estimate
            before, change = sweep(live, run, edits, grid, branch, batch_size, bar.update)
            baseline, effect = baseline + before, change if effect is None else effect + change

    coords: dict[Hashable, Any] = {name: ("prompt", each.texts) for name, each in asked.targets.items()}
    coords |= grid.coords | _token_coords(run, grid, passes[0].sequences, edits)
    coords["model_name"] = layout.scalar(live.name)
    coords["site"] = layout.scalar(" + ".join(dict.fromkeys(edit.site.name for edit in edits)))
    variables = {"baseline": xr.Variable("prompt", baseline), "effect": xr.Variable(tuple(grid.sizes), effect)}
    variables["patched"] = variables["effect"] + variables["baseline"]
    attrs = {"model_name": live.name, "metric": asked.name, "method": method, "measure_of": " − ".join(asked.targets)}
    variables["effect"].attrs = attrs
    return xr.Dataset({name: variables[name] for name in ("baseline", "patched", "effect")}, coords, attrs)


def _token_coords(run: Run, grid: Grid, sequences: list[np.ndarray], edits: list[Edit]) -> dict[Hashable, xr.Variable]:
    """The text at each position or key of a sweep over them."""
    coords: dict[Hashable, xr.Variable] = {}
    for axis, name in (("position", "input_str_token"), ("key_position", "key_str_token")):
        for edit in [edit for edit in edits if axis in grid.sizes and axis in edit.site.places][:1]:
            counted = run.along(edit.site, axis)
            pairs = zip(
                sequences if counted is run else counted.inputs,
                resolved(grid.coords[axis], counted).values,
                strict=True,
            )
            ids = np.array([np.append(tokens, -1)[own.clip(max=len(tokens))] for tokens, own in pairs])
            coords[name] = text_variable(("prompt", axis), run.vocabulary.labels(ids))
    return coords


def _sweep(
    model: Model,
    run: Run,
    edits: list[Edit],
    grid: Grid,
    branch: Branch,
    batch_size: int | None,
    advance: Callable[[int], object],
) -> tuple[np.ndarray, np.ndarray]:
    """The baseline and the effects of one branch of the metric."""
    (sequences, ends, steps, score), lengths, metric = branch, branch.lengths, branch.score.name
    baseline, effect = np.zeros(len(ends), np.float32), np.full(grid.shape, np.nan, np.float32)
    for prompts in map(np.array, batches(model, lengths, min(batch_size or _MOST_PROMPTS, _MOST_PROMPTS))):
        count = int(steps[prompts].max())
        engine: Resumed | Whole
        if can_resume(model, lengths[prompts].max()):
            engine = Resumed(model, prompts, [sequences[i][: ends[i]] for i in prompts], run.edits, edits)
        else:
            engine = Whole(model, prompts, [sequences[i] for i in prompts], ends[prompts], run.edits, edits)
        unedited = engine.unedited(count)
        logs = score.log_probabilities(unedited) if metric == "kl" else None
        baseline[prompts] = 0 if metric == "kl" else _scored(score, unedited, np.arange(len(prompts)), prompts, None)
        for rows, cells in grid.cells(prompts, max(_PLANNED_TOKENS // engine.length, 64)):
            for chosen, states in engine.edited(rows, cells, count, batch_size):
                own = prompts[rows[chosen]]
                change = 0 if states is None else _scored(score, states, rows[chosen], prompts, logs) - baseline[own]
                effect[grid.key(own, some(cells, chosen))] = change
                advance(len(chosen))
    return baseline, effect


def _scored(
    score: Scorer, states: States, rows: np.ndarray, prompts: np.ndarray, logs: torch.Tensor | None
) -> np.ndarray:
    step = score.most_rows(states.shape[1])
    parts = [slice(start, start + step) for start in range(0, len(rows), step)]
    values = [score(states[part], prompts[rows[part]], None if logs is None else logs[rows[part]]) for part in parts]
    return torch.cat(values).cpu().numpy()
