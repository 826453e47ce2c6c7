"""Running the cells of a few prompts: from where each first differs from the baseline, or else by whole passes."""

import itertools
from collections.abc import Iterator, Sequence

import numpy as np
from jaxtyping import Float
from torch import Tensor

from entoscope.interventions.editor import Editor
from entoscope.interventions.edits import Cells, Edit
from entoscope.model.batching import batches, most_resumed_rows, most_tokens_for
from entoscope.model.checks import Place
from entoscope.model.interface import Model
from entoscope.model.resuming import AFTER_THE_KEYS, Baseline
from entoscope.model.taps import Batch, Tap, first_block
from entoscope.sites import BLOCK_OUTPUT, SITES

States = Float[Tensor, "row kept d_model"]  # the final states of each row's last few positions

_PASS_COST = 48  # a pass reads every weight once, which takes as long as this many tokens do


def some(cells: Cells, chosen: np.ndarray) -> Cells:
    return {name: indices[chosen] for name, indices in cells.items()}


class Resumed:
    """The baseline of `sequences`, which are those of `prompts`, and passes that repeat as little of it as they can."""

    def __init__(
        self, model: Model, prompts: np.ndarray, sequences: list[np.ndarray], kept: Sequence[Edit], own: Sequence[Edit]
    ) -> None:
        self._model, self._own = model, Editor(model, own, prompts)
        self._kept, self._seen = Editor(model, kept, prompts), dict[Place, Tensor]()

        def watch(name: str, layer: int) -> Tap:
            return Tap(SITES[name], layer, lambda x, _: self._seen.update({(name, layer): x}))

        taps = [*self._kept.taps(), *(watch(*place) for place in self._own.places)]
        self.baseline = Baseline(model, Batch.of(sequences, prompts, on_left=True), taps)
        self.length = self.baseline.batch.tokens.shape[1]

    def taps(self, rows: np.ndarray, cells: Cells) -> list[Tap]:
        return [*self._kept.taps(rows), *self._own.taps(rows, cells)]

    def starts(self, rows: np.ndarray, cells: Cells) -> tuple[np.ndarray, np.ndarray]:
        """For each row, the first block that must run, and how many of the last positions; none if nothing changes."""
        blocks, columns = self._own.first_changes(rows, cells, self.baseline.batch.positions[rows], self._seen)
        return blocks, self.length - columns

    def unedited(self, count: int) -> States:
        return self.baseline.final[:, -count:]

    def edited(
        self, rows: np.ndarray, cells: Cells, count: int, batch_size: int | None
    ) -> Iterator[tuple[np.ndarray, States | None]]:
        """Some of the rows, with their last `count` states; or with None if they are the baseline's."""
        blocks, widths = self.starts(rows, cells)
        last = self._model.n_layers - 1
        late = [
            layer == last and name in AFTER_THE_KEYS
            for name, layer in self._own.places
            if first_block(SITES[name], layer) >= last
        ]
        if all(late):  # then no position of the last block can affect another
            widths = np.where(blocks < last, widths, widths.clip(max=count))
        yield np.flatnonzero(widths == 0), None
        changed, widths = np.flatnonzero(widths), widths.clip(min=count)
        changed = changed[np.lexsort((-widths[changed], blocks[changed]))]
        tokens = most_tokens_for(self._model)
        most = min(batch_size or tokens, most_resumed_rows(self._model, self.length))
        while len(changed):
            block, width = int(blocks[changed[0]]), int(widths[changed[0]])
            near = changed[: max(min(most, tokens // width), 1)]
            chosen = near[: self._worth_joining(blocks[near], widths[near])]
            taps = self.taps(rows[chosen], some(cells, chosen))
            yield chosen, self.baseline.resume(rows[chosen], block, width, taps, count)[0]
            changed = changed[len(chosen) :]

    def _worth_joining(self, blocks: np.ndarray, widths: np.ndarray) -> int:
        """How many of these rows to run as the first does, since a pass of their own would cost more."""
        edges = [*(np.flatnonzero(np.diff(blocks) | np.diff(widths)) + 1).tolist(), len(blocks)]
        depths = self._model.n_layers - blocks
        for start, stop in itertools.pairwise(edges):
            alone = (_PASS_COST + (stop - start) * widths[start]) * depths[start]
            if widths[start] > widths[0] or (stop - start) * widths[0] * depths[0] > alone:
                return start
        return len(blocks)


class Whole:
    """The same by a whole pass for each cell, over sequences that may go on past their `ends`.

    A masked model's passes start at the first edited block.
    """

    def __init__(
        self,
        model: Model,
        prompts: np.ndarray,
        sequences: list[np.ndarray],
        ends: np.ndarray,
        kept: Sequence[Edit],
        own: Sequence[Edit],
    ) -> None:
        self._model, self._prompts, self._sequences, self._ends = model, prompts, sequences, ends
        self._kept, self._own = Editor(model, kept, prompts), Editor(model, own, prompts)
        self.length, self._streams = max(map(len, sequences)), list[Tensor]()

    def taps(self, rows: np.ndarray, cells: Cells) -> list[Tap]:
        return [*self._kept.taps(rows), *self._own.taps(rows, cells)]

    def unedited(self, count: int) -> States:
        layers = range(self._model.n_layers if self._model.kind == "masked" and not self._model.hooks else 0)
        keep = [Tap(BLOCK_OUTPUT, layer, lambda x, _: self._streams.append(x)) for layer in layers]
        return self._run(np.arange(len(self._prompts)), [*keep, *self._kept.taps()], count)

    def edited(
        self, rows: np.ndarray, cells: Cells, count: int, batch_size: int | None
    ) -> Iterator[tuple[np.ndarray, States | None]]:
        lengths = np.array(list(map(len, self._sequences)))
        blocks = np.full(len(rows), len(self._streams))
        for (name, layer), edits in self._own.places.items():
            edited = np.any([edit.applies(layer, cells, len(rows)) for edit in edits], axis=0)
            blocks[edited] = blocks[edited].clip(max=first_block(SITES[name], layer))
        for block in np.unique(blocks).tolist():
            alike = np.flatnonzero(blocks == block)
            for part in batches(self._model, lengths[rows[alike]], batch_size, prompts=self._prompts[rows[alike]]):
                chosen = alike[part]
                yield chosen, self._run(rows[chosen], self.taps(rows[chosen], some(cells, chosen)), count, block)

    def _run(self, rows: np.ndarray, taps: list[Tap], count: int, block: int = 0) -> States:
        batch = Batch.of([self._sequences[row] for row in rows], self._prompts[rows])
        start = self._model.start_at(block, self._streams[block - 1][rows, : batch.tokens.shape[1]]) if block else None
        return last_states(self._model.run(batch, taps, start=start), self._ends[rows], count)


def last_states(final: Float[Tensor, "row position d_model"], ends: np.ndarray, count: int) -> States:
    return final[np.arange(len(ends))[:, None], (ends[:, None] + np.arange(-count, 0)).clip(min=0)]
