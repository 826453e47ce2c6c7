"""A small encoder-decoder, to train and to look inside."""

import warnings
from typing import Any

import numpy as np
import torch
from einops import rearrange, repeat
from jaxtyping import Bool, Float, Int
from torch import Tensor, nn

from entoscope.errors import require_count
from entoscope.kernels.devices import as_array
from entoscope.primer.embeddings import sinusoidal_positions

Ids = Int[Tensor, "batch position"]
Mask = Bool[Tensor, "batch position"]


class TransformerModel(nn.Transformer):
    """An encoder-decoder with sinusoidal positions, and one matrix that both embeds and unembeds.

    Args:
        ntoken: The size of the vocabulary.
        ninp: The width of the stream.
        nhead: The attention heads in a layer.
        nhid: The neurons in an MLP.
        nlayers: The layers of the encoder, and of the decoder.
        dropout: The rate in training.
        pad_token: The id that marks padding, where no mask is given.

    Example:
        >>> import torch
        >>> model = es.TransformerModel(ntoken=128, ninp=32, nhead=2, nhid=64, nlayers=2).eval()
        >>> model(source=torch.tensor([[5, 6, 7, 8]]), target=torch.tensor([[1, 2, 3]])).shape
        torch.Size([1, 3, 128])
    """

    def __init__(
        self,
        ntoken: int,
        ninp: int,
        nhead: int,
        nhid: int,
        nlayers: int,
        dropout: float = 0.5,
        pad_token: int | None = None,
    ) -> None:
        for name, size in {"ntoken": ntoken, "ninp": ninp, "nhead": nhead, "nhid": nhid, "nlayers": nlayers}.items():
            require_count(name, size)
        if pad_token is not None:
            require_count("pad_token", pad_token, 0, ntoken - 1)
        if ninp % nhead:
            raise ValueError(f"ninp={ninp} cannot be split among nhead={nhead} heads. Make it a multiple.")
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "enable_nested_tensor")
            super().__init__(ninp, nhead, nlayers, nlayers, nhid, dropout, batch_first=True)
        self.encoder.use_nested_tensor = False  # which would need the padding on the right
        self.pad_token, self.input_dropout, self.input_emb = pad_token, nn.Dropout(dropout), nn.Embedding(ntoken, ninp)
        nn.init.normal_(self.input_emb.weight, std=ninp**-0.5)

    def forward(  # type: ignore[override]
        self, source: Ids, target: Ids, source_mask: Mask | None = None, target_mask: Mask | None = None
    ) -> Float[Tensor, "batch position vocab"]:
        """The logits of the token after each of `target`'s. A mask is true at real tokens."""
        final = self.decoder_states(source, target, source_mask, target_mask)[-1]
        return self.decoder.norm(final) @ self.input_emb.weight.T

    def decoder_states(
        self, source: Ids, target: Ids, source_mask: Mask | None = None, target_mask: Mask | None = None
    ) -> Float[Tensor, "layer batch position d_model"]:
        """The output of each decoder layer, which a lens reads as `resid.post`."""
        (source, source_real), (x, real) = self._embed(source, source_mask), self._embed(target, target_mask)
        if len(source) != len(x) or not source_real.any(1).all():
            raise ValueError(
                f"There are {int(source_real.any(1).sum())} sources that are not all padding, and {len(x)} targets. "
                "Give a source for each."
            )
        memory = self.encoder(source, src_key_padding_mask=~source_real)
        itself = torch.eye(x.shape[1], dtype=torch.bool, device=x.device)  # so that a pad has something to attend to
        allowed = (torch.ones_like(itself).tril() & rearrange(real, "batch key -> batch 1 key")) | itself
        hidden, states = repeat(~allowed, "batch query key -> (batch head) query key", head=self.nhead), []
        for layer in self.decoder.layers:
            states.append(x := layer(x, memory, tgt_mask=hidden, memory_key_padding_mask=~source_real))
        return torch.stack(states)

    def _embed(self, ids: Ids, mask: Any) -> tuple[Float[Tensor, "batch position d_model"], Mask]:
        if not isinstance(ids, Tensor) or ids.ndim != 2 or ids.is_floating_point():
            raise ValueError(f"{repr(ids)[:60]} is not a batch of ids. Give an integer tensor of [batch, position].")
        if ids.min() < 0 or ids.max() >= self.input_emb.num_embeddings:
            raise ValueError(
                f"The ids run from {ids.min()} to {ids.max()}. Use 0 to {self.input_emb.num_embeddings - 1}."
            )
        real = ids != (-1 if self.pad_token is None else self.pad_token)
        if mask is not None:
            given = as_array(mask)
            if given.shape != ids.shape or not np.isin(given, (0, 1)).all():
                raise ValueError(
                    f"A mask of shape {given.shape} does not suit ids of {tuple(ids.shape)}. Give one of that shape, "
                    "true at real tokens. The causal mask is added for you."
                )
            real = torch.tensor(given, device=ids.device).bool()
        table = torch.from_numpy(sinusoidal_positions(ids.shape[1], self.d_model).values).to(self.input_emb.weight)
        vectors = self.input_emb(ids) * self.d_model**0.5 + table[(real.cumsum(1) - 1).clamp(min=0)]
        return self.input_dropout(vectors), real
