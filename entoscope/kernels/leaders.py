"""The largest values of each column in a stream of rows."""

import numpy as np
from jaxtyping import Bool, Float, Int

Indices = Int[np.ndarray, " n"]


class Leaders:
    """Each column has `k` slots, in no order. NaN never takes one, and of equal values the earliest does."""

    def __init__(self, columns: int, k: int, dtype: np.dtype) -> None:
        self.values = np.full((columns, k), np.nan, dtype)
        self.rows = np.full((columns, k), -1)  # counted over the whole stream
        self._floor = np.full(columns, np.nan, dtype)  # what a value must beat; NaN while a slot is free
        self._k, self._seen = k, 0

    def add(self, block: Float[np.ndarray, "row column"]) -> tuple[Indices, Indices, Indices]:
        """The column, slot and row in `block` of each value that took a slot."""
        row, column = self._candidates(block)
        counts = np.bincount(column)
        touched, counts = np.flatnonzero(counts), counts[counts > 0]
        first = np.cumsum(counts) - counts
        cells = np.repeat(np.arange(len(touched)), counts), np.arange(len(row)) - np.repeat(first, counts)
        shape = len(touched), counts.max(initial=0)
        values, rows = np.full(shape, np.nan, self.values.dtype), np.full(shape, self._seen + len(block))
        values[cells], rows[cells] = block[row, column], row + self._seen

        order = np.lexsort((np.hstack([self.rows[touched], rows]), -np.hstack([self.values[touched], values])))
        stays = np.zeros(order.shape, bool)
        np.put_along_axis(stays, order[:, : self._k], True, axis=1)
        # In each column as many enter as leave, so the two lists pair up.
        (which, slot), enters = np.nonzero(~stays[:, : self._k]), stays[:, self._k :]
        column, row = touched[which], rows[enters] - self._seen
        self.values[column, slot], self.rows[column, slot] = values[enters], rows[enters]
        self._floor[touched] = self.values[touched].min(1)
        self._seen += len(block)
        return column, slot, row

    def order(self) -> Int[np.ndarray, "column k"]:
        """Each column's slots, from the largest value to the free ones."""
        return np.lexsort((self.rows, -self.values))

    def _candidates(self, block: Float[np.ndarray, "row column"]) -> tuple[Indices, Indices]:
        """Rows and columns, column by column: at most 2k for each, and soon hardly any."""
        hits = block > self._floor
        if (free := np.flatnonzero(np.isnan(self._floor))).size:
            hits[:, free] = self._best(block.take(free, 1))
        row, column = np.divmod(np.flatnonzero(hits), block.shape[1])
        if (crowded := np.flatnonzero(np.bincount(column) > 2 * self._k)).size:
            hits[:, crowded] = self._best(block.take(crowded, 1))
            row, column = np.divmod(np.flatnonzero(hits), block.shape[1])
        order = np.argsort(column.astype(np.min_scalar_type(block.shape[1])), kind="stable")  # short ones sort by radix
        return row[order], column[order]

    def _best(self, block: Float[np.ndarray, "row column"]) -> Bool[np.ndarray, "row column"]:
        """The k largest of each column, and fewer than k more that tie with the last of them."""
        if len(block) <= self._k:
            return ~np.isnan(block)
        last = -np.partition(np.negative(block.T, order="C"), self._k - 1)[:, self._k - 1]
        last[np.isnan(last)] = -np.inf
        ties = block == last
        many = np.flatnonzero(ties.sum(0, dtype=np.int32) > self._k)
        ties[:, many] &= ties[:, many].cumsum(0, dtype=np.int32) <= self._k
        return (block > last) | ties
