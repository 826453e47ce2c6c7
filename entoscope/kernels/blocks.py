"""A tile seen as small blocks with their maxima, so that a search need open only a few of them."""

import math

import torch
from einops import rearrange
from jaxtyping import Float, Int
from torch import Tensor
from torch.nn import functional

# A block's members lie this far apart, so that neighbouring blocks are reduced together in vector registers. With
# more lanes, torch would share each row between threads.
_LANES = 64
_MOST_MEMBERS = 32


def block_columns(width: int, at_least: int, device: torch.device) -> Int[Tensor, "block member"]:
    """Those of each block in tiles of up to this width. There are `at_least` that many blocks, if there can be."""
    members = min(2 ** int(math.log2(max(width // max(at_least, _LANES), 1))), _MOST_MEMBERS)
    columns = torch.arange(width + -width % (members * _LANES), device=device)
    return rearrange(columns, "(stretch member lane) -> (stretch lane) member", member=members, lane=_LANES)


class Blocks:
    def __init__(self, tile: Float[Tensor, "row column"], columns: Int[Tensor, "block member"]) -> None:
        self.tile, members = tile, columns.shape[1]
        if missing := -tile.shape[1] % (members * _LANES):
            tile = functional.pad(tile, (0, missing), value=-math.inf)
        self._values = tile.view(len(tile), -1, members, _LANES)
        self.peaks = self._values.amax(2).flatten(1)

    def open(self, row: Int[Tensor, " n"], block: Int[Tensor, " n"]) -> Float[Tensor, "n member"]:
        return self._values[row, block // _LANES, :, block % _LANES]
