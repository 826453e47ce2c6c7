"""Everything that a lens reports, from one tiled pass over the vocabulary. Memory is bounded by the tile."""

import math
from typing import NamedTuple

import torch
from jaxtyping import Float, Int
from torch import Tensor

from entoscope.kernels.blocks import Blocks, block_columns
from entoscope.kernels.devices import free_memory, sized_for
from entoscope.kernels.product import Product
from entoscope.kernels.ranks import MANY_TARGETS, RunningRanks, SortedRanks
from entoscope.kernels.readout import MASKED, Readout
from entoscope.kernels.sets import RunningMass, Sets, row_mass
from entoscope.kernels.softmax import RunningSoftmax, Weights, expectation
from entoscope.kernels.top_k import RunningTopK

# Rows and columns of a tile: within the cache on a CPU, and large enough to hide launches on a GPU.
TILES = {"cpu": (2048, 1024), "cuda": (32768, 16384)}
_TILES_ALIVE = 8  # at most, with ranks, entropy and KL, and a margin
_BLOCKS_PER_RANK = 4  # in a tile: fewer would open much of it, and more would take long to choose among
_FEW_RANKS = 16
_LEAST_SORTED_ROWS = 32  # fewer would be bound by reading the matrix

TARGET_ANSWERS = ("target_logit", "target_probability", "target_log_probability", "target_rank")


class Reference(NamedTuple):
    """The predictions that KL is measured from. Many rows share one."""

    readout: Readout
    states: Float[Tensor, "state d_model"]
    state_of_row: Int[Tensor, " row"]


class Query(NamedTuple):
    """What to report for each row. A negative target means that the row has none."""

    top_k: int
    targets: Int[Tensor, "row target"] | None = None
    sets: Sets | None = None
    entropy: bool = False
    reference: Reference | None = None
    row_sets: Int[Tensor, "row set member"] | None = None  # in place of `sets`; padded with -1

    @property
    def sorts(self) -> bool:
        return self.targets is not None and self.targets.shape[1] >= MANY_TARGETS

    def take(self, rows: Int[Tensor, " chosen"]) -> "Query":
        """The same query, for some of its rows."""
        return self._replace(
            targets=None if self.targets is None else self.targets[rows],
            row_sets=None if self.row_sets is None else self.row_sets[rows],
            reference=self.reference and self.reference._replace(state_of_row=self.reference.state_of_row[rows]),
        )


def reduce_vocabulary(vectors: Float[Tensor, "row width"], readout: Readout, query: Query) -> dict[str, Tensor]:
    """Answer `query` for each row. A row that is not finite costs nothing, and gets NaN and token -1."""
    (tile_rows, tile_columns), vocab = _tile_shape(vectors.device, query.top_k), readout.matrix.vocab
    if query.sorts:  # which holds the whole vocabulary, and so fewer rows
        tile_rows = min(max(tile_rows * tile_columns // vocab, _LEAST_SORTED_ROWS), tile_rows)
    (wanted,) = vectors.sum(1).isfinite().nonzero(as_tuple=True)
    if query.reference:  # so that a tile needs few references
        wanted = wanted[query.reference.state_of_row[wanted].argsort(stable=True)]
    results = _blank_results(len(vectors), query, vectors.device)
    finite = _with_finite_bias(readout)
    for rows in wanted.tensor_split(math.ceil(len(wanted) / tile_rows)) if len(wanted) else ():
        # Few rows take wider tiles, except on a GPU, where one tile of an odd width would miss the tensor cores.
        columns = tile_columns if vectors.is_cuda else tile_columns * (tile_rows // len(rows))
        spans = [slice(start, min(start + columns, vocab)) for start in range(0, vocab, columns)]
        for name, values in _reduce_tiles(finite.bind(vectors[rows]), spans, query.take(rows), rows).items():
            results[name][rows] = values.to(results[name].dtype)
    if finite is not readout:
        for name in results.keys() & {"logit", "target_logit", "target_log_probability"}:
            results[name].masked_fill_(results[name] < MASKED * readout.scale / 2, -math.inf)
    return results


def _with_finite_bias(readout: Readout) -> Readout:
    """A bias of -inf would make NaN of a tile with no other tokens, and of any entropy."""
    if readout.bias is None or not readout.bias.min() < MASKED:
        return readout
    return readout._replace(bias=readout.bias.clamp(min=MASKED))


def _tile_shape(device: torch.device, top_k: int) -> tuple[int, int]:
    rows, columns = sized_for(device, TILES)
    if device.type == "cuda":
        rows = min(rows, max(free_memory(device) // (_TILES_ALIVE * 4 * columns), 64))
    elif top_k > _FEW_RANKS:  # choosing them in each tile then outweighs a taller tile's faster product
        rows, columns = max(rows // 2, 1), 2 * columns
    return rows, columns


def _blank_results(rows: int, query: Query, device: torch.device) -> dict[str, Tensor]:
    """What `query` reports for rows that were not read."""
    shapes: dict[str, tuple[int, ...]] = dict.fromkeys(("logit", "probability"), (query.top_k,))
    if query.targets is not None:
        shapes |= dict.fromkeys(TARGET_ANSWERS, (query.targets.shape[1],))
    if query.sets is not None:
        shapes["set_probability"] = (query.sets.count,)
    if query.row_sets is not None:
        shapes["set_probability"] = (query.row_sets.shape[1],)
    if query.entropy:
        shapes["entropy"] = ()
    if query.reference:
        shapes["kl"] = ()
    blanks = {
        name: torch.full((rows, *shape), math.nan, dtype=torch.float32, device=device) for name, shape in shapes.items()
    }
    return {"token": torch.full((rows, query.top_k), -1, device=device)} | blanks


def _reduce_tiles(logits: Product, spans: list[slice], query: Query, rows: Tensor) -> dict[str, Tensor]:
    """Each tile gets a softmax of its own. Weighting the tiles by their shares then gives the whole."""
    columns = block_columns(spans[0].stop, _BLOCKS_PER_RANK * query.top_k, rows.device)
    top = RunningTopK(query.top_k, columns)
    ranks: RunningRanks | SortedRanks | None = None
    if query.targets is not None:
        targets = query.targets.clamp(min=0)
        ranks = SortedRanks(spans[-1].stop, targets) if query.sorts else RunningRanks(logits, targets)
    divergence = query.reference and _RunningDivergence(query.reference, columns)
    softmax, needs_logs = RunningSoftmax(), bool(query.entropy or divergence)
    entropies, masses = [], RunningMass()
    for span in spans:
        tile = logits(span)
        if ranks:
            ranks.update(tile, span.start)
        blocks = Blocks(tile, columns)
        top.update(blocks, span.start)
        weights = softmax.update(blocks, keep_tile=needs_logs)
        if query.sets is not None:
            masses.update(query.sets.mass(weights.values, span), weights.peak, weights.of_peak)
        if query.row_sets is not None:
            masses.update(row_mass(weights.values, query.row_sets - span.start), weights.peak, weights.of_peak)
        if divergence:
            divergence.update(weights, span)
        if query.entropy:
            entropies.append(-weights.expected_log(weights))
        del tile, blocks, weights  # before the next tile is made

    log_share, log_probability = softmax.result()
    logit, token = top.result()
    results = {"logit": logit, "probability": log_probability(logit).exp()}
    if ranks and query.targets is not None:
        target_logit, rank = ranks.result()
        log_p = log_probability(target_logit)
        answers = zip(TARGET_ANSWERS, (target_logit, log_p.exp(), log_p, rank), strict=True)
        results |= {name: x.masked_fill(query.targets < 0, math.nan) for name, x in answers}
    if query.sets is not None or query.row_sets is not None:
        results["set_probability"] = masses.result(results["probability"][:, :1])
    if query.row_sets is not None:
        results["set_probability"].masked_fill_((query.row_sets < 0).all(2), math.nan)
    if query.entropy:
        results["entropy"] = expectation(log_share, torch.stack(entropies) - log_share)[:, 0]
    if divergence:
        results["kl"] = divergence.result(log_share)[:, 0]
    broken = log_share.isnan().any(0)  # an overflow on the way
    results = {name: x.masked_fill(broken if x.ndim > 1 else broken[:, 0], math.nan) for name, x in results.items()}
    return {"token": token.masked_fill(broken, -1)} | results


class _RunningDivergence:
    """KL(reference || lens), from the reference's tile beside each of the lens's."""

    def __init__(self, reference: Reference, columns: Int[Tensor, "block member"]) -> None:
        states, self._index = reference.state_of_row.unique(return_inverse=True)
        self._logits = _with_finite_bias(reference.readout).bind(reference.states[states])
        self._softmax, self._columns = RunningSoftmax(), columns
        self._within_tiles: list[Tensor] = []

    def update(self, lens: Weights, span: slice) -> None:
        weights = self._softmax.update(Blocks(self._logits(span), self._columns), keep_tile=True)
        cross = lens.expected_log(weights, self._index)
        self._within_tiles.append(weights.expected_log(weights)[self._index] - cross)

    def result(self, lens_log_share: Float[Tensor, "tile row 1"]) -> Float[Tensor, "row 1"]:
        log_share = self._softmax.result()[0][:, self._index]
        return expectation(log_share, torch.stack(self._within_tiles) + (log_share - lens_log_share)).clamp(min=0)
