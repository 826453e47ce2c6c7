"""Recording into a store, a window of prompts at a time."""

from collections.abc import Callable

import numpy as np

from entoscope.kernels.devices import sized_for
from entoscope.memory import release_freed_memory
from entoscope.recording.capture import Capture, Recorder
from entoscope.recording.replay import AnotherModel, require_same_behaviour
from entoscope.store.location import StoreError
from entoscope.store.writer import ArrayWriter, StoreWriter

# A window is sorted by length into batches, so it must hold a few of them.
WINDOW_BYTES = {"cpu": 2**28, "cuda": 2**30}
WINDOW_TOKENS = {"cpu": 8192, "cuda": 65536}


def stream(recorder: Recorder, store: StoreWriter, advance: Callable[[int], object]) -> None:
    """Record whatever the store still lacks."""
    try:
        writers = _take_up(recorder, store)
    except (AnotherModel, StoreError):
        if not store.start_again():
            raise
        writers = _take_up(recorder, store)
    tokens_before, count = recorder.tokens.starts, len(recorder.tokens.lengths)
    first = min(_last_up_to(recorder.starts(capture), writer.written) for capture, writer in writers.items())
    advance(int(tokens_before[first]))
    most_tokens = sized_for(recorder.model.device, WINDOW_TOKENS)
    most_bytes = sized_for(recorder.model.device, WINDOW_BYTES)
    while first < count:
        by_bytes = _last_up_to(recorder.bytes_before, recorder.bytes_before[first] + most_bytes)
        stop = max(first + 1, min(by_bytes, _last_up_to(tokens_before, tokens_before[first] + most_tokens)))
        arrays = recorder.record(first, stop, advance)
        for capture, writer in writers.items():
            writer.append(int(recorder.starts(capture)[first]), arrays.pop(capture.path))
        first = stop
        release_freed_memory()


def _take_up(recorder: Recorder, store: StoreWriter) -> dict[Capture, ArrayWriter]:
    """The store's arrays, once the model has repeated a prompt that they hold."""
    writers = {
        capture: store.array(
            capture.path, capture.dims, capture.shape(recorder.starts(capture)[-1]), recorder.dtypes[capture]
        )
        for capture in recorder.captures
    }
    written = {capture: writer.written for capture, writer in writers.items()}
    require_same_behaviour(recorder, store.name, written, lambda capture, rows: writers[capture].read(rows))
    return writers


def _last_up_to(totals: np.ndarray, limit: int) -> int:
    return int(np.searchsorted(totals, limit, side="right")) - 1
