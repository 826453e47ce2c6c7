"""What must be known of a model to run it, whoever supplies that: a bridge, or our own table of families."""

import abc
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from typing import Any

import torch
from jaxtyping import Float
from torch import Tensor, nn

from entoscope.kernels.basis import Numbers
from entoscope.kernels.devices import as_array
from entoscope.model.experts import Experts
from entoscope.model.shortcuts import Shortcut
from entoscope.model.taps import Batch, Deliver, Tap
from entoscope.sites import Kind, Site, Trait, sites_of

Point = Callable[[Deliver], AbstractContextManager[Any]]  # shows it a site's activation for as long as it is open


class Anatomy(abc.ABC):
    """Where a model's sites and weights lie, and how it is called. The tensors are its own, not copies."""

    kind: Kind = "decoder"
    model: Any  # of `transformers`
    root: nn.Module  # what is called, and holds every module
    blocks: Sequence[nn.Module]
    embedding: Float[Tensor, "vocab width"]
    architecture: str
    n_heads: int
    width: int
    context: int
    is_summed: bool  # or else the stream itself is normalised after each sublayer
    shortcuts: Sequence[Shortcut]  # the fastest first
    default_bos = False
    compatibility_mode = False
    residual_multiplier = 1.0
    patterns_at_softmax = False  # no module shows them
    settings: Any = None  # an object with any that are not in `model`

    @property
    def sites(self) -> dict[str, Site]:
        """With the identities that hold in this model."""
        return sites_of(self.kind, is_summed=self.is_summed)

    @property
    def added_parameters(self) -> list[Tensor]:
        """Those that may not be in `model`."""
        return []

    @abc.abstractmethod
    def lacks(self, trait: Trait, layer: int) -> bool: ...

    @abc.abstractmethod
    def point(self, site: Site, layer: int) -> Point | None: ...

    @abc.abstractmethod
    def attention(self, site: Site, layer: int) -> nn.Module | None:
        """The module that computes this pattern."""

    @abc.abstractmethod
    def weight(self, site: Site, layer: int) -> Float[Tensor, "*head neuron d_model"] | None:
        """The vectors that `site` names, or None if this block has no such matrix."""

    @abc.abstractmethod
    def bias(self, site: Site, layer: int) -> Tensor | None:
        """The bias that goes with `weight`."""

    @abc.abstractmethod
    def attention_scale(self, layer: int) -> float | None:
        """The factor on q·k."""

    @abc.abstractmethod
    def readout_numbers(self) -> Numbers:
        """All between the last state and the logits; and the embedding, unless it is the unembedding."""

    @abc.abstractmethod
    def bind(self, batch: Batch, inputs: dict[str, Any], *, is_usual: bool) -> Callable[[], Tensor]:
        """A call that gives the logits. What does not depend on taps is run now, and if `is_usual`, may be kept."""

    @abc.abstractmethod
    def taking(self, shortcut: Shortcut, taps: Sequence[Tap], inputs: dict[str, Any]) -> AbstractContextManager[Any]:
        """While it is open, a pass takes this one of `shortcuts` wherever `taps` allow."""

    def experts(self, layer: int) -> Experts | None:
        return None

    def post_norm(self, writer: Site, layer: int) -> Numbers:
        return norm_numbers(None, self.width)

    def sublayer_numbers(self, writer: Site, layer: int) -> Numbers:
        """The output bias of the sublayer that `writer` belongs to, and the norm after it."""
        arrays, settings = self.post_norm(writer, layer)
        return arrays | {"bias": small(self.bias(writer, layer), self.width)}, settings


def small(tensor: Tensor | None, size: int = 0) -> Any:
    """A read-only copy, in float32 or, if that would lose precision, float64. None is `size` zeros."""
    tensor = torch.zeros(size, dtype=torch.float32) if tensor is None else tensor
    copy = as_array(tensor.detach().to(torch.promote_types(tensor.dtype, torch.float32))).copy()
    copy.flags.writeable = False
    return copy


def norm_numbers(module: Any, width: int, *, is_rms: bool = False, offset: bool = False, eps: Any = None) -> Numbers:
    """With an `offset`, the gain is one more than the weight."""
    if module is None:
        return {}, {"norm": "none", "norm_eps": 0.0}
    gain, bias = (getattr(module, name, None) for name in ("weight", "bias"))
    if gain is None:
        gain = torch.ones(width, dtype=torch.float32)
    elif offset:
        gain = gain.to(torch.promote_types(gain.dtype, torch.float32)) + 1
    eps = getattr(module, "eps", None) or getattr(module, "variance_epsilon", None) or eps
    arrays = {"norm_gain": small(gain), "norm_bias": small(bias, width)}
    return arrays, {"norm": "rms" if is_rms else "layer", "norm_eps": float(eps)}


def token_tables(embedding: Tensor, unembedding: Tensor, bias: Tensor | None) -> dict[str, Any]:
    embedding, unembedding = embedding.detach(), unembedding.detach()
    is_tied = embedding.is_set_to(unembedding) or torch.equal(embedding.to(unembedding.device), unembedding)
    tables = {"unembedding": unembedding, "unembedding_bias": small(bias, len(unembedding))}
    return tables if is_tied else tables | {"embedding": embedding}
