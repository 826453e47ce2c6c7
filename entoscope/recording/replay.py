"""Inspecting a model will never find everything, so before a store is taken for its own, it must repeat a prompt."""

from collections.abc import Callable, Mapping

import numpy as np

from entoscope.errors import argument
from entoscope.recording.capture import Capture, Recorder


class AnotherModel(FileExistsError):
    def __init__(self, store: str, capture: Capture, prompt: int, gap: float) -> None:
        super().__init__(
            f"Store {store!r} already holds a recording with a different model: this one's {capture.site.name} on "
            f"prompt {prompt} is {gap:.1%} from it. Choose another path, or pass {argument('overwrite', True)}."
        )


def require_same_behaviour(
    recorder: Recorder, store: str, written: Mapping[Capture, int], read: Callable[[Capture, slice], np.ndarray]
) -> None:
    """Run the longest prompt that the store holds. `written` counts the rows of each array, which `read` gives."""
    written = {capture: count for capture, count in written.items() if not capture.is_gradient}
    held = np.max([np.diff(np.minimum(recorder.starts(c), count)) for c, count in written.items()], axis=0)
    if not held.any():
        return
    prompt = int(np.argmax((held > 0) * recorder.tokens.lengths))
    again = Recorder(recorder.model, recorder.tokens, list(written), "float32", edits=recorder.edits)
    now = truer = again.record(prompt, prompt + 1, lambda _: None)
    if recorder.model.dtype.itemsize < 4:  # another batch rounds otherwise, by about as much as rounding costs at all
        truer = again.record(prompt, prompt + 1, lambda _: None, in_float32=True)
    for capture, count in written.items():
        start, stop = np.minimum(recorder.starts(capture)[prompt : prompt + 2], count).tolist()
        if stop > start:
            stored, ours, exact = (
                _rows(capture, values)[:, : stop - start]
                for values in (read(capture, slice(start, stop)), now[capture.path], truer[capture.path])
            )
            if not (gap := _gap(stored, ours)) <= 1e-3 + 3 * _gap(ours, exact):
                raise AnotherModel(store, capture, prompt, gap)


def _rows(capture: Capture, values: np.ndarray) -> np.ndarray:
    """`[layer, row, number]`."""
    values = values if "layer" in capture.dims else values[None]
    return np.nan_to_num(values.reshape(*values.shape[:2], int(np.prod(capture.inner_shape))).astype(np.float32))


def _gap(a: np.ndarray, b: np.ndarray) -> float:
    """The mean relative distance of rows, in the worst layer. No row counts as far smaller than is usual."""
    sizes = np.linalg.norm(b, axis=-1)
    floor = np.median(sizes, axis=1, keepdims=True) + 1e-4
    return float((np.linalg.norm(a - b, axis=-1) / np.maximum(sizes, floor)).mean(1).max())
