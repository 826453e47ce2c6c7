"""Telling models apart, and noticing when one has changed."""

from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

import torch
from torch import Tensor, nn

from entoscope.model.wrapping import all_modules
from entoscope.plumbing import digest

Parameter = TypeVar("Parameter", bound=Tensor)


def fingerprint(model: nn.Module, *others: Tensor) -> str:
    """A hash of the parameters' values, and these others', that does not depend on their names or device."""
    with ThreadPoolExecutor(torch.get_num_threads()) as pool:
        return digest(*sorted(set(pool.map(_exact_hash, [*_parameters(all_modules(model)), *others]))))


def state_of(model: nn.Module, *, hooks: bool = True) -> str:
    """A hash that changes whenever the model's behaviour may have.

    It reads every value, because an edit through `parameter.data` leaves no other trace.
    """
    modules = all_modules(model)
    parameters, threads = _parameters(modules), torch.get_num_threads()
    # A bridge keeps the unembedding's bias in a buffer.
    parameters += [
        b for m in modules for b in m._buffers.values() if b is not None and b.is_floating_point() and b.numel()
    ]
    structure = [(id(m), *m._forward_hooks, *m._forward_pre_hooks) for m in modules] if hooks else []
    places = [(p.data_ptr(), p.dtype, p.stride()) for p in parameters]
    pieces = [piece for p in memory_owners(parameters) for piece in p.as_strided((_extent(p),), (1,)).split(2**22)]
    with ThreadPoolExecutor(threads) as pool:
        hashes = pool.map(lambda i: digest(*map(_summary, pieces[i::threads])), range(threads))
        return digest(repr((structure, places, vars(model.config))), *hashes)


def _parameters(modules: list[nn.Module]) -> list[Tensor]:
    found = {id(p): p.detach() for module in modules for p in module._parameters.values() if p is not None}
    if any(parameter.is_meta for parameter in found.values()):
        raise ValueError("Some of this model's weights are offloaded or not loaded. Load all of it into memory.")
    return [parameter for parameter in found.values() if parameter.numel()]


def memory_owners(parameters: Sequence[Parameter]) -> list[Parameter]:
    """The parameters that do not lie within another. A bridge adds such views of a fused matrix."""
    extents = [(str(p.device), p.data_ptr(), -_extent(p) * p.element_size(), i) for i, p in enumerate(parameters)]
    owners, covered = [], ("", 0)
    for device, start, negative_size, i in sorted(extents):
        if not start or (device, start - negative_size) > covered:  # a meta or empty tensor lies nowhere
            owners.append(i)
            covered = max(covered, (device, start - negative_size))
    return [parameters[i] for i in sorted(owners)]


def _extent(tensor: Tensor) -> int:
    return 1 + sum((size - 1) * step for size, step in zip(tensor.shape, tensor.stride(), strict=True))


def _exact_hash(parameter: Tensor) -> str:
    return digest(parameter.contiguous().view(-1).cpu().view(torch.uint8).numpy())


def _summary(piece: Tensor) -> object:
    """The bytes to hash. From an accelerator, only the row and column sums of the bits come back."""
    data = piece.view(torch.uint8)
    if not data.is_cpu and not len(data) % 4096 and not data.storage_offset() % 4:
        words = data.view(torch.int32).view(-1, 1024).long()  # in 32 bits, flipped signs would cancel in pairs
        data = torch.cat([words.sum(0), words.sum(1)])
    return data.cpu().numpy()
