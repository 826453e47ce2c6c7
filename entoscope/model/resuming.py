"""Passes that repeat only the end of another: from some layer on, and for the last few positions.

Sequences are padded on the left, so that their ends lie in the same columns.
"""

import functools
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from jaxtyping import Float
from torch import Tensor
from torch.nn import functional

from entoscope.model import checks
from entoscope.model.interface import Model
from entoscope.model.taps import Batch, Tap
from entoscope.sites import BLOCK_OUTPUT, SITES


class Baseline:
    """One pass, with what it takes to resume it: each block's output, keys and values."""

    def __init__(self, model: Model, batch: Batch, taps: Sequence[Tap] = (), **options: Any) -> None:
        from transformers import DynamicCache

        self._model, self.batch, self._options = model, batch, options
        self._streams: list[Tensor] = []
        self._mask, cache = batch.mask(model.device), DynamicCache()
        keep = [Tap(BLOCK_OUTPUT, layer, lambda x, _: self._streams.append(x)) for layer in range(model.n_layers)]
        self.final = model.run(batch, [*keep, *taps], past_key_values=cache, attention_mask=self._mask, **options)
        self._memories = [(layer.keys.contiguous(), layer.values.contiguous()) for layer in cache.layers]

    def end(self, rows: np.ndarray, width: int) -> Batch:
        """The last `width` columns of these rows, which may repeat."""
        return Batch(self.batch.tokens[rows, -width:], self.batch.prompts[rows], self.batch.positions[rows, -width:])

    def resume(
        self, rows: np.ndarray, layer: int, width: int, taps: Sequence[Tap], kept: int, *, lasting: bool = False
    ) -> tuple[Float[Tensor, "row kept d_model"], Any]:
        """The last `kept` final states of a pass over `end(rows, width)` from block `layer` on; and its cache.

        A `lasting` cache can be given to passes over further tokens.
        """
        from transformers import Cache

        model, last = self._model, self._model.n_layers - 1
        index = torch.tensor(rows, device=model.device)
        layers = [_resumed_layer()(*pair, index, width, lasting) for pair in self._memories]
        for skipped in layers[:layer] if lasting else ():
            skipped.update(*(x[index, :, -width:] for x in skipped.whole))
        cache = Cache(layers=layers)
        start = model.start_at(layer, self._streams[layer - 1][rows, -width:]) if layer else None
        in_last_mlp = any(tap.layer == last and tap.site in _SEEING_THE_MLP for tap in taps)
        if kept < width and not in_last_mlp:
            taps = [*taps, *_only_last(last, kept, width)]
        inputs = {"past_key_values": cache, "attention_mask": self._mask[rows]}
        final = model.run(self.end(rows, width), taps, start=start, **inputs, **self._options)
        for each in layers:
            each.hidden = 0
        return final[:, -kept:], cache


class Prefix:
    """A pass over the tokens that several sequences start with, from which passes over their ends go on."""

    def __init__(self, model: Model, ids: np.ndarray, taps: Sequence[Tap] = (), **options: Any) -> None:
        from transformers import DynamicCache

        self._model, self._length, self._options, cache = model, len(ids), options, DynamicCache()
        model.run(Batch.of([ids]), taps, past_key_values=cache, **options)
        self._memories = [(layer.keys, layer.values) for layer in cache.layers]

    def rest(self, sequences: Sequence[np.ndarray], prompts: Any = None) -> Batch:
        batch = Batch.of([ids[self._length :] for ids in sequences], prompts)
        return batch._replace(positions=np.where(batch.positions < 0, -1, batch.positions + self._length))

    def run(self, rest: Batch, taps: Sequence[Tap] = (), **options: Any) -> Float[Tensor, "batch position d_model"]:
        from transformers import Cache

        rows = torch.zeros(len(rest.tokens), dtype=torch.int64, device=self._model.device)
        cache = Cache(layers=[_resumed_layer()(*pair, rows, 0, False) for pair in self._memories])
        mask = rows.new_ones(len(rows), self._length + rest.tokens.shape[1])
        return self._model.run(rest, taps, past_key_values=cache, attention_mask=mask, **self._options | options)


def can_share(model: Model, length: int) -> bool:
    """Whether a `Prefix` gives what whole passes do, on sequences of up to this length."""

    def agrees() -> bool:
        ids = checks.probe_ids(model.vocab)
        sequences = [ids, ids[[0, 1, 2, 3, 0, 1]]]
        try:
            prefix = Prefix(model, ids[:4], in_float32=True)
            whole = model.run(Batch.of(sequences), in_float32=True)[:, 4:]
            return checks.gap(prefix.run(prefix.rest(sequences)), whole) <= checks.tolerance()
        except Exception:  # a model with another kind of cache can fail in any way
            return False

    return not model.needs_whole_passes(length) and model.once("shares", agrees)


_SEEING_THE_MLP = {site for site in SITES.values() if site.sublayer == "mlp"} | {SITES["resid.mid"]}
# A write to one of these changes no key or value of its own block.
AFTER_THE_KEYS = {site.name for site in _SEEING_THE_MLP} | {
    "attn.q",
    "attn.pattern",
    "attn.z",
    "attn.out_pre_norm",
    "attn.out",
    "resid.post",
}


def _only_last(layer: int, kept: int, width: int) -> list[Tap]:
    """Nothing reads what the last MLP gives at other positions."""
    return [
        Tap(SITES["mlp.in"], layer, lambda x, _: x[:, -kept:].contiguous(), writes=True),
        Tap(SITES["mlp.out_pre_norm"], layer, lambda x, _: functional.pad(x, (0, 0, width - kept, 0)), writes=True),
    ]


@functools.cache
def _resumed_layer() -> Any:
    from transformers import DynamicLayer

    class ResumedLayer(DynamicLayer):
        """A baseline's keys and values, whose last `hidden` columns the next pass gives again."""

        def __init__(self, keys: Tensor, values: Tensor, rows: Tensor, hidden: int, lasting: bool) -> None:
            super().__init__()
            self.whole, self.hidden, self._rows, self._lasting = (keys, values), hidden, rows, lasting

        def get_seq_length(self) -> int:
            return (self.keys if self.is_initialized else self.whole[0]).shape[-2] - self.hidden

        def update(self, keys: Tensor, values: Tensor, *args: Any, **kwargs: Any) -> tuple[Tensor, Tensor]:
            if self.is_initialized:
                return super().update(keys, values, *args, **kwargs)
            if not self.hidden:
                pairs = zip(self.whole, (keys, values), strict=True)
                all_keys, all_values = (torch.cat([old.expand(len(new), -1, -1, -1), new], 2) for old, new in pairs)
                return all_keys, all_values
            all_keys, all_values = (x.index_select(0, self._rows) for x in self.whole)
            all_keys[:, :, -self.hidden :], all_values[:, :, -self.hidden :] = keys, values
            if self._lasting:
                self.lazy_initialization(keys, values)
                self.keys, self.values = all_keys, all_values
            return all_keys, all_values

    return ResumedLayer


def can_resume(model: Model, length: int) -> bool:
    """Whether resumed passes give what whole ones do, on sequences of up to this length."""
    return not model.needs_whole_passes(length) and model.once("resumes", lambda: _agrees(model))


def _agrees(model: Model) -> bool:
    ids = checks.probe_ids(model.vocab)
    sequences, rows, layers = [ids, ids[2:]], np.array([1, 0, 1]), sorted({1, model.n_layers - 1} - {0})

    def disturb(layer: int, chosen: slice) -> Tap:
        def act(x: Tensor, batch: Batch) -> Tensor:
            where = np.zeros(batch.positions.shape, bool)
            where[chosen] = (batch.positions == batch.positions.max(1, keepdims=True) - 1)[chosen]
            return torch.where(torch.tensor(where[..., None], device=x.device), x.flip(-1), x)

        return Tap(BLOCK_OUTPUT, layer - 1, act, writes=True)

    try:
        baseline = Baseline(model, Batch.of(sequences, on_left=True), in_float32=True)
        resumed = [baseline.resume(rows, layer, 2, [disturb(layer, slice(None))], 1)[0] for layer in layers]
        again = [sequences[row] for row in rows] * len(layers) + sequences
        taps = [disturb(layer, slice(3 * i, 3 * i + 3)) for i, layer in enumerate(layers)]
        whole = model.run(Batch.of(again), taps, in_float32=True)[range(len(again)), [len(x) - 1 for x in again]]
        return checks.gap(torch.cat([*resumed, baseline.final[:, -1:]])[:, 0], whole) <= checks.tolerance()
    except Exception:  # a model with another kind of cache can fail in any way
        return False
