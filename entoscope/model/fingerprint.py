"""Telling models apart, and noticing when one has changed."""

from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor

import torch
from torch import Tensor, nn

from entoscope.plumbing import digest

_PIECE = 2**24  # bytes hashed by one thread at a time


def fingerprint(model: nn.Module) -> str:
    """A hash of the parameters' values that does not depend on their names or device."""
    return digest(*sorted(set(_hash_parameters(model, _exact))))


def state_of(model: nn.Module, *, hooks: bool = True) -> str:
    """A hash that changes whenever the model's behaviour may have.

    It reads every value, because an edit through `parameter.data` leaves no other trace.
    """
    modules = [(id(m), *m._forward_hooks, *m._forward_pre_hooks) for m in model.modules()] if hooks else []
    places = [(p.data_ptr(), p.dtype) for p in model.parameters()]
    return digest(repr((modules, places, vars(model.config))), *_hash_parameters(model, _quick))


def _hash_parameters(model: nn.Module, hash_piece: Callable[[Tensor], str]) -> list[str]:
    if any(parameter.is_meta for parameter in model.parameters()):
        raise ValueError("Some of this model's weights are offloaded or not loaded. Load all of it into memory.")
    pieces = [piece for parameter in model.parameters() for piece in _bytes(parameter).split(_PIECE)]
    with ThreadPoolExecutor(torch.get_num_threads()) as pool:
        return list(pool.map(hash_piece, pieces))


def _bytes(parameter: Tensor) -> Tensor:
    values = parameter.detach()
    if values.ndim == 2 and values.T.is_contiguous():
        values = values.T
    return values.contiguous().view(-1).view(torch.uint8)


def _exact(piece: Tensor) -> str:
    return digest(piece.cpu().numpy())


def _quick(piece: Tensor) -> str:
    """On an accelerator, only the sums of the rows and columns of the bits come back to be hashed."""
    if piece.is_cpu or len(piece) % 4096 or piece.storage_offset() % 4:
        return _exact(piece)
    words = piece.view(torch.int32).view(-1, 1024)
    return _exact(torch.cat([words.sum(0, dtype=torch.int32), words.sum(1, dtype=torch.int32)]))
