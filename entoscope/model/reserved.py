"""A layer's keys and values in room that is set aside, so that a step copies only what is new."""

from typing import Any

from torch import Tensor
from transformers.cache_utils import DynamicLayer


class ReservedLayer(DynamicLayer):
    def __init__(self, positions: int, rooms: list[Tensor]) -> None:
        super().__init__()
        self._positions, self._rooms = positions, rooms

    def update(self, key_states: Tensor, value_states: Tensor, *args: Any, **kwargs: Any) -> tuple[Tensor, Tensor]:
        start, new = self.get_seq_length(), (key_states, value_states)
        if not self.is_initialized:
            self.lazy_initialization(*new)
            if not self._rooms or len(self._rooms[0]) < len(key_states):
                self._rooms[:] = [x.new_empty(*x.shape[:-2], self._positions, x.shape[-1]) for x in new]
            self._rooms = [room[: len(key_states)] for room in self._rooms]
        for room, x in zip(self._rooms, new, strict=True):
            room.narrow(-2, start, x.shape[-2]).copy_(x)
        self.keys, self.values = (room.narrow(-2, 0, start + key_states.shape[-2]) for room in self._rooms)
        return self.keys, self.values
