"""How an array reaches the vocabulary: through which weights, translators and readout."""

from typing import NamedTuple

import numpy as np
import torch
import xarray as xr
from jaxtyping import Float
from torch import Tensor
from torch.nn import functional

from entoscope.cache import layout
from entoscope.cache.bases import basis_of
from entoscope.cache.selectors import as_slice
from entoscope.kernels.basis import Basis
from entoscope.kernels.devices import to_tensor
from entoscope.kernels.projections import Parts, sum_parts, translate_vectors, writes
from entoscope.kernels.readout import Readout, build_readout, shared_matrix
from entoscope.lenses.engine.cells import Slab
from entoscope.sites import SITES


class Route(NamedTuple):
    """Plain data, so that it can be sent to a dask worker."""

    site: str | None = None  # whose weights and translators apply
    norm: bool = True  # the model's own readout, or else the bare product
    projection: str = "unembedding"
    scale: float = 1.0
    translators: xr.Dataset | None = None
    trusts_labels: bool = True  # or else a head's or neuron's values must be shown to be its own


def model_readout(cache: xr.DataTree, device: torch.device) -> Readout:
    return build_readout(layout.readout_arrays(cache), cache["readout"].attrs, device)


def route_readout(route: Route, cache: xr.DataTree, device: torch.device) -> Readout:
    if route.norm and route.projection == "unembedding":
        return model_readout(cache, device)
    matrix = shared_matrix(layout.token_matrix(cache, route.projection), device)
    if not route.norm:
        return Readout(matrix, scale=route.scale)
    own = model_readout(cache, device)  # whose bias, logit scale and cap belong to the unembedding
    return Readout(matrix, own.norm, scale=route.scale, head=own.head)


class Projector:
    """Turns slabs into residual-stream vectors, fetching each layer's weights as it is reached."""

    def __init__(self, route: Route, cache: xr.DataTree, device: torch.device, heads: Parts, neurons: Parts) -> None:
        self._route, self._cache, self._device = route, cache, device
        self._site = SITES[route.site] if route.site else None
        self._heads, self._neurons = heads, neurons
        self._held: tuple[int, Basis] | None = None

    def vectors(self, slab: Slab) -> Float[Tensor, "row head_part neuron_part d_model"]:
        if slab.values.ndim == 4:
            vectors = sum_parts(slab.values, self._heads, self._neurons)
        else:
            basis = self._basis(slab.labels)
            vectors = writes(slab.values, basis.weight, self._heads, self._neurons)
            vectors = vectors if basis.multiplier == 1.0 else vectors * basis.multiplier
        return self._translated(vectors, slab.labels)

    def subspaces(
        self, slab: Slab
    ) -> list[tuple[np.ndarray, Float[Tensor, "row rank"], Float[Tensor, "rank d_model"]]]:
        """For each head part and neuron part: its wanted cells, and their vectors as coefficients and a basis."""
        weight, multiplier, *_ = self._basis(slab.labels)
        heads = self._heads or [slice(i, i + 1) for i in range(weight.shape[0])]
        neurons = self._neurons or [slice(i, i + 1) for i in range(weight.shape[1])]
        found = []
        for i, j in np.argwhere((slab.cells >= 0).any(0)):
            wanted = slab.cells[:, i, j] >= 0
            coefficients = slab.values[:, heads[i]][:, :, neurons[j]].flatten(1)[torch.from_numpy(wanted)]
            directions = self._translated(weight[heads[i]][:, neurons[j]].flatten(0, 1) * multiplier, slab.labels)
            found.append((slab.cells[wanted, i, j], coefficients, directions))
        return found

    def _basis(self, labels: dict[str, np.ndarray]) -> Basis:
        """What each labelled neuron writes for each unit of its activation."""
        attrs, neurons = self._cache.attrs, labels["neuron"]
        if not (self._site and self._site.through):
            coordinates = functional.one_hot(torch.tensor(neurons[None]), attrs["d_model"])
            return Basis(coordinates.to(self._device, torch.float32))
        layer = int(labels["layer"][0])
        if not self._held or self._held[0] != layer:
            self._held = layer, basis_of(self._cache, self._site, layer, self._device)
        basis = self._held[1]
        weight = basis.weight
        if "head" in self._site.axes:
            weight = weight[
                as_slice(labels["head"] // (attrs["n_heads"] // len(weight)))
            ]  # a query head's own key head
        return basis._replace(weight=weight[:, as_slice(neurons)])

    def _translated(self, vectors: Tensor, labels: dict[str, np.ndarray]) -> Tensor:
        translators, site = self._route.translators, self._site
        if translators is None or site is None:
            return vectors
        state = int(labels["layer"][0]) + site.state_offset if site.layered else 0
        if state == self._cache.attrs["n_layers"]:  # the model reads this state out itself
            return vectors
        place = translators.indexes["state"].get_loc(state)
        weight, bias = (to_tensor(translators.variables[n][place].values, self._device) for n in ("weight", "bias"))
        return translate_vectors(vectors, weight, bias if site.tuned == "state" else None)
