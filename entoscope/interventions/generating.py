"""`generate`: what a model goes on to say under an edit, for each cell of a sweep."""

import collections
import functools
import math
from collections.abc import Iterator, Sequence
from numbers import Real
from typing import Any

import numpy as np
import torch
import xarray as xr
from jaxtyping import Float
from torch import Tensor

from entoscope.errors import argument, require_count
from entoscope.hashing import digest
from entoscope.internals.of_xarray import text_variable
from entoscope.interventions.edits import Cells, Edit
from entoscope.interventions.engine import Resumed, Whole, some
from entoscope.interventions.grid import Grid
from entoscope.interventions.reading import Arrays, read_edits
from entoscope.interventions.runs import Run, run_of
from entoscope.kernels.devices import Device, plain_arithmetic, sized_for
from entoscope.memory import require_memory
from entoscope.model import generation
from entoscope.model.batching import most_growing_tokens, most_tokens_for
from entoscope.model.forms import as_model
from entoscope.model.generation import Steps
from entoscope.model.interface import Model
from entoscope.model.resuming import can_resume
from entoscope.progress import progress_bar

_CACHE_BYTES = {"cpu": 2**29, "cuda": 2**32}  # of keys and values, in one batch
_MOST_ROWS = 256  # since each has its logits


def generate(
    model: Any,
    prompts: Any,
    max_tokens: int,
    *,
    replace: Arrays = None,
    add: Arrays = None,
    remove: Arrays = None,
    over: str | Sequence[str] = (),
    temperature: float = 0,
    seed: int = 0,
    tokenizer: Any = None,
    prepend_bos: bool | None = None,
    batch_size: int | None = None,
    device: Device = None,
    progress: bool | None = None,
) -> xr.Dataset:
    """Continue each prompt by up to `max_tokens` tokens, once for each combination of the names in `over`.

    Returns the continuation's `text` over `prompt` and `over`; and `token` and `str_token` with a further `step`, which
    hold -1 and "" after an end token or a full context. At a `temperature` of 0 it takes the best token. Above it,
    each prompt has its own random numbers, the same in all its cells. The other arguments are `patch`'s.

    Example:
        >>> es.generate("gpt2", "One, two, three,", max_tokens=3).text.item()
        ' four, five'
    """
    max_tokens, seed = require_count("max_tokens", max_tokens), require_count("seed", seed, 0)
    if isinstance(temperature, bool) or not isinstance(temperature, Real) or not 0 <= float(temperature) < math.inf:
        raise ValueError(f"{argument('temperature', temperature)} is out of range. Give 0, or a positive number.")
    batch_size = None if batch_size is None else require_count("batch_size", batch_size)
    live = as_model(model, device)
    live.verify()
    run = run_of(live, prompts, live.encoder(tokenizer), prepend_bos)
    live = live.reading(run.sources)
    edits, grid = read_edits(live, run, {"replace": replace, "add": add, "remove": remove}, over, max_tokens)
    if "step" in grid.sizes:
        raise ValueError("The edit has a dimension 'step', which the result needs. Rename it first.")
    require_memory(32 * math.prod(grid.shape) * max_tokens, "This result", "Generate fewer tokens, or for fewer cells.")

    tokens, texts = np.full((*grid.shape, max_tokens), -1), np.full(grid.shape, "", dtype=object)
    vocabulary, streams, ends = run.vocabulary, _streams(run.sources or run.inputs, seed), live.end_tokens
    with progress_bar(progress, "Generating", grid.n_wanted(), " cells") as bar, plain_arithmetic():
        for own, cells, room, steps in _batches(live, run, edits, grid, max_tokens, batch_size):
            choose = functools.partial(_sample, streams[own], float(temperature)) if temperature else generation.best
            found = generation.continued(live, [run.inputs[i] for i in own], room, steps, choose)
            for *index, ids in zip(*grid.key(own, cells), found, strict=True):
                given = run.inputs[index[0]]
                new = ids[len(given) :]
                tokens[(*index, slice(len(new)))] = new
                texts[tuple(index)] = vocabulary.text_after(given, new[~np.isin(new, ends)])
            bar.update(len(own))
    dims = (*grid.sizes, "step")
    variables = {"text": text_variable(dims[:-1], texts), "token": xr.Variable(dims, tokens)}
    variables["str_token"] = text_variable(dims, vocabulary.labels(tokens))
    return xr.Dataset(
        variables, grid.coords | {"step": xr.Variable("step", np.arange(max_tokens))}, {"model_name": live.name}
    )


def _batches(
    model: Model, run: Run, edits: list[Edit], grid: Grid, max_tokens: int, batch_size: int | None
) -> Iterator[tuple[np.ndarray, Cells, int, Steps]]:
    """Cells that grow together: their prompts, their indices, how many tokens they may take, and how to run them."""
    for prompts, room, alone in generation.groups(model, run.lengths, max_tokens, batch_size):
        sequences, cached = [run.inputs[i] for i in prompts], not alone and generation.can_cache(model)
        length = max(map(len, sequences)) + (model.sources.lengths[prompts].max() if model.sources else 0)
        per_row = 2 * model.n_layers * model.d_model * model.dtype.itemsize * (length + room)
        most = (
            1 if alone else min(batch_size or _MOST_ROWS, _MOST_ROWS, sized_for(model.device, _CACHE_BYTES) // per_row)
        )
        if not (cached and len(grid.sizes) > 1 and can_resume(model, length)):
            whole = Whole(model, prompts, sequences, run.lengths[prompts], run.edits, edits)
            tokens = most_growing_tokens(model) if cached else most_tokens_for(model)
            for rows, cells in grid.cells(prompts, max(min(most, tokens // length), 1)):
                steps = Steps(model, whole.taps(rows, cells), cached=cached, prompts=prompts[rows])
                yield prompts[rows], cells, room, steps.reserve(length + room)
            continue
        engine = Resumed(model, prompts, sequences, run.edits, edits)
        for rows, cells in grid.cells(prompts, max(most, 1)):
            blocks, widths = engine.starts(rows, cells)
            passes = min(math.ceil(len(rows) * max(widths.max(), 1) / most_growing_tokens(model)), len(rows))
            for part in np.array_split(np.arange(len(rows)), passes):
                taps, start = (
                    engine.taps(rows[part], some(cells, part)),
                    (int(blocks[part].min()), int(max(widths[part].max(), 1))),
                )
                first = engine.baseline.resume(rows[part], *start, taps, 1, lasting=True)
                yield prompts[rows[part]], some(cells, part), room, Steps(model, taps, cached=True).resumed(*first)


def _streams(inputs: list[np.ndarray], seed: int) -> np.ndarray:
    """A seed for each prompt, which other prompts do not change. One that is given again gets another."""
    counts: collections.Counter[str] = collections.Counter()
    seeds = []
    for key in map(digest, inputs):
        seeds.append(int(digest(key, str(counts[key]), str(seed)), 16))
        counts[key] += 1
    return np.array(seeds, np.uint64)


def _sample(streams: np.ndarray, temperature: float, logits: Float[Tensor, "row vocab"], step: int) -> Tensor:
    """By the largest logit under Gumbel noise, which rounding hardly ever changes."""
    distinct, which = np.unique(streams, return_inverse=True)
    draws = [np.random.default_rng([int(each), step]).standard_exponential(logits.shape[1]) for each in distinct]
    noise = torch.tensor(np.array(draws, np.float32), device=logits.device).log_()
    return ((logits - logits.amax(1, keepdim=True)) / temperature - noise[which]).argmax(1)
