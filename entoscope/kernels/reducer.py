"""Everything that a lens reports, from one tiled pass over the vocabulary. No [rows, vocab] array is built."""

import math
from collections import defaultdict
from collections.abc import Callable
from typing import NamedTuple

import torch
from einops import einsum, rearrange
from jaxtyping import Float, Int
from torch import Tensor

from entoscope.kernels.product import Product, linear
from entoscope.kernels.ranks import RunningRanks
from entoscope.kernels.readout import Readout
from entoscope.kernels.top_k import RunningTopK

# Rows and columns of a tile: within the cache on a CPU, and large enough to hide launches on a GPU.
TILES = {"cpu": (1024, 3072), "cuda": (8192, 16384)}


class Reference(NamedTuple):
    """The predictions that KL is measured from. Many rows share one."""

    readout: Readout
    states: Float[Tensor, "state d_model"]
    index: Int[Tensor, " row"]


class Query(NamedTuple):
    """What to report for each row. A negative target means that the row has none."""

    top_k: int
    targets: Int[Tensor, "row target"] | None = None
    sets: Float[Tensor, "set vocab"] | None = None  # 1 for a member, otherwise 0
    entropy: bool = False
    reference: Reference | None = None

    def take(self, rows: Int[Tensor, " chosen"]) -> "Query":
        """The same query, for some of its rows."""
        return self._replace(
            targets=None if self.targets is None else self.targets[rows],
            reference=self.reference and self.reference._replace(index=self.reference.index[rows]),
        )


def reduce_vocabulary(vectors: Float[Tensor, "row width"], readout: Readout, query: Query) -> dict[str, Tensor]:
    """Answer `query` for each row. A row that is not finite costs nothing, and gets NaN and token -1."""
    tile_rows, tile_columns = TILES.get(vectors.device.type, TILES["cpu"])
    (wanted,) = vectors.sum(1).isfinite().nonzero(as_tuple=True)
    if query.reference:
        wanted = wanted[query.reference.index[wanted].argsort(stable=True)]  # so that a tile needs few references
    results = blank_results(len(vectors), query, vectors.device)
    for rows in wanted.tensor_split(math.ceil(len(wanted) / tile_rows)) if len(wanted) else ():
        columns = tile_columns * (tile_rows // len(rows))
        spans = [slice(start, start + columns) for start in range(0, readout.matrix.vocab, columns)]
        for name, values in _reduce_tiles(readout.bind(vectors[rows]), spans, query.take(rows), rows).items():
            results[name][rows] = values.to(results[name].dtype)
    return results


def blank_results(rows: int, query: Query, device: torch.device) -> dict[str, Tensor]:
    """What `query` reports for rows that were not read."""
    shapes: dict[str, tuple[int, ...]] = dict.fromkeys(("logit", "probability"), (query.top_k,))
    if query.targets is not None:
        names = ("target_logit", "target_probability", "target_log_probability", "target_rank")
        shapes |= dict.fromkeys(names, (query.targets.shape[1],))
    if query.sets is not None:
        shapes["set_probability"] = (len(query.sets),)
    if query.entropy:
        shapes["entropy"] = ()
    if query.reference:
        shapes["kl"] = ()
    blanks = {
        name: torch.full((rows, *shape), math.nan, dtype=torch.float32, device=device) for name, shape in shapes.items()
    }
    return {"token": torch.full((rows, query.top_k), -1, device=device)} | blanks


def _reduce_tiles(logits: Product, spans: list[slice], query: Query, rows: Tensor) -> dict[str, Tensor]:
    """Each tile is summed relative to its own maximum; the tiles' sums are then combined in float64."""
    top = RunningTopK(len(rows), query.top_k, rows.device)
    ranks = None if query.targets is None else RunningRanks(logits, query.targets.clamp(min=0))
    divergence = query.reference and _RunningDivergence(query.reference)
    sums: dict[str, list[Tensor]] = defaultdict(list)
    for span in spans:
        tile = logits(span)
        if ranks:
            ranks.update(tile, span.start)
        peak = top.update(tile, span.start)
        tile.sub_(peak)
        if divergence:
            divergence.update(tile, span)
        weights = _exp_(tile.clone() if query.entropy else tile)
        sums["peak"].append(peak)
        sums["mass"].append(weights.sum(1, keepdim=True))
        if query.entropy:
            sums["weighted"].append(tile.mul_(weights).sum(1, keepdim=True))
        if query.sets is not None:
            sums["sets"].append(linear(weights, query.sets[:, span]))

    tiles = _stack(sums)
    log_peak, log_probability = _normalise(tiles["peak"], tiles["mass"])
    logit, token = top.result()
    results = {"logit": logit, "probability": log_probability(logit).exp()}
    if ranks and query.targets is not None:
        log_p = log_probability(ranks.logits)
        answers = {"logit": ranks.logits, "probability": log_p.exp(), "log_probability": log_p, "rank": ranks.ranks}
        results |= {f"target_{name}": x.masked_fill(query.targets < 0, math.nan) for name, x in answers.items()}
    if query.sets is not None:
        results["set_probability"] = (log_peak.exp() * tiles["sets"]).sum(0)
    if query.entropy:
        results["entropy"] = -_total(log_peak.exp(), tiles["weighted"] + tiles["mass"] * log_peak)
    if divergence:
        results["kl"] = divergence.result(log_peak)
    broken = log_peak.isnan().any(0)  # an overflow on the way
    results = {name: x.masked_fill(broken if x.ndim > 1 else broken[:, 0], math.nan) for name, x in results.items()}
    return {"token": token.masked_fill(broken, -1)} | results


class _RunningDivergence:
    """KL(reference || lens), from the reference's tile beside each of the lens's."""

    def __init__(self, reference: Reference) -> None:
        states, self._index = reference.index.unique(return_inverse=True)
        self._logits = reference.readout.bind(reference.states[states])
        self._sums: dict[str, list[Tensor]] = defaultdict(list)

    def update(self, shifted: Float[Tensor, "row column"], span: slice) -> None:
        tile = self._logits(span)
        peak = tile.amax(1, keepdim=True)
        weights = _exp_(tile.sub_(peak).clone())
        own = tile.mul_(weights).sum(1, keepdim=True)
        cross = weights.index_select(0, self._index).mul_(shifted).sum(1, keepdim=True)
        self._sums["peak"].append(peak[self._index])
        self._sums["mass"].append(weights.sum(1, keepdim=True)[self._index])
        self._sums["gap"].append(own[self._index] - cross)

    def result(self, lens_log_peak: Float[Tensor, "tile row 1"]) -> Float[Tensor, " row"]:
        tiles = _stack(self._sums)
        log_peak, _ = _normalise(tiles["peak"], tiles["mass"])
        return _total(log_peak.exp(), tiles["gap"] + tiles["mass"] * (log_peak - lens_log_peak)).clamp(min=0)


def _exp_(x: Tensor) -> Tensor:
    # On a CPU exp2 is four times as fast as exp, and more where the result underflows.
    return x.mul_(math.log2(math.e)).exp2_() if x.is_cpu else x.exp_()


def _stack(sums: dict[str, list[Tensor]]) -> dict[str, Tensor]:
    return {name: rearrange(parts, "tile row n -> tile row n").double() for name, parts in sums.items()}


def _normalise(
    peak: Float[Tensor, "tile row 1"], mass: Float[Tensor, "tile row 1"]
) -> tuple[Float[Tensor, "tile row 1"], Callable[[Tensor], Tensor]]:
    """The log-probability of each tile's maximum, and a function from logits to log-probabilities."""
    highest = peak.amax(0)
    log_total = ((peak - highest).exp() * mass).sum(0).log()

    def log_probability(logit: Tensor) -> Tensor:
        return (logit - highest) - log_total

    return log_probability(peak), log_probability


def _total(weight: Float[Tensor, "tile row 1"], value: Float[Tensor, "tile row 1"]) -> Float[Tensor, " row"]:
    return einsum(weight, value, "tile row one, tile row one -> row")
