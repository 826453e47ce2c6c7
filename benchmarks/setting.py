"""The model, the text and TransformerLens's code for each job."""

import functools
import itertools
from collections.abc import Callable, Sequence
from pathlib import Path
from pydoc_data.topics import topics

import torch
from torch import Tensor
from transformer_lens.model_bridge import TransformerBridge
from transformer_lens.tools.analysis import logit_lens, logit_readout
from transformers import AutoModelForCausalLM

import entoscope as es
from benchmarks.harness import Work, fastest, medians, row, show
from entoscope.kernels.product import linear

CHUNK_SIZES = (64, 256, 1024)


class Setting:
    def __init__(self, model: str, text: Path | None) -> None:
        self.name = model
        self.text = text.read_text(encoding="utf-8-sig") if text else " ".join(" ".join(topics.values()).split())

    @functools.cached_property
    def bridge(self) -> TransformerBridge:
        return TransformerBridge.boot_transformers(self.name, device="cpu").eval()

    @functools.cached_property
    def model(self) -> es.Model:
        return es.load(self.name, device="cpu")

    @functools.cached_property
    def ids(self) -> Tensor:
        return torch.tensor(self.bridge.tokenizer.backend_tokenizer.encode(self.text, add_special_tokens=False).ids)

    @property
    def layers(self) -> range:
        return range(self.bridge.cfg.n_layers)

    def tokens(self, prompts: int, length: int) -> Tensor:
        return self.ids[: prompts * length].view(prompts, length)

    @functools.cached_property
    def _layer_weights(self) -> list[Tensor]:
        model, tables = (
            AutoModelForCausalLM.from_pretrained(self.name),
            (self.bridge.cfg.d_vocab, self.bridge.cfg.n_ctx),
        )
        weights = [w.detach().float().clone() for w in model.parameters() if w.ndim == 2 and len(w) not in tables]
        return [w.T for w in weights] if model.config.model_type == "gpt2" else weights

    def bare_products(self, tokens: int, rows: int, *, read: bool = False) -> Work:
        """The floor for a pass over so many tokens and a lens on so many rows: only the products by weights.

        To `read` the logits adds the least that any probability takes: one maximum and one softmax, in place.
        """
        inputs = {width: torch.randn(tokens, width) for width in {w.shape[1] for w in self._layer_weights}}
        table, states = self.bridge.W_U.T.clone(), torch.randn(rows, self.bridge.cfg.d_model)

        def work(height: int, width: int) -> None:
            for weight in self._layer_weights if tokens else ():
                linear(inputs[weight.shape[1]], weight)
            for part, tile in itertools.product(states.split(height) if rows else (), table.split(width)):
                logits = linear(part, tile)
                if read:
                    logits.amax(1), torch.softmax(logits, 1, out=logits)

        tiles = [(1024, 2048), (1536, 1024), (3072, 1024)] if rows > 256 else [(256, 4096), (256, len(table))]
        return fastest(functools.partial(work, *tile) for tile in tiles[: 3 if rows else 1])

    def floor(self, name: str, ours: Work, *steps: tuple[int, int]) -> None:
        """A row under a race: how much of our time the bare work would take. A step is so many tokens and rows."""

        def bare(read: bool) -> Work:
            works = {step: self.bare_products(*step, read=read) for step in set(steps)}
            return lambda: [works[step]() for step in steps]

        has_rows = any(rows for _, rows in steps)
        own, *least = medians([ours, *map(bare, (False, True)[: 1 + has_rows])])
        cells = [text for time in least for text in (show(time), f"{time / own:.0%} of ours")]
        what = "its products alone" + ", and with a softmax and a maximum" * has_rows
        row(f"{name}, against {what}", show(own), *cells, *[""] * (5 - len(cells)))

    def peer_activations(self, tokens: Tensor, hook: str) -> Tensor:
        """[batch, layer, position, ...], keeping no other hook and skipping the unembedding."""
        names = [f"blocks.{layer}.{hook}" for layer in self.layers]
        _, cache = self.bridge.run_with_cache(tokens, names_filter=names, stop_at_layer=len(self.layers))
        return torch.stack([cache[name] for name in names], dim=1)

    def peer_readouts(
        self, vectors: Callable[[], Tensor], top_k: int = 5, sizes: Sequence[int] = CHUNK_SIZES, **options: object
    ) -> list[Work]:
        """`logit_readout` at each chunk size."""

        def read(size: int) -> Tensor:
            return logit_readout(
                self.bridge, vectors(), top_k=top_k, return_type="probs", chunk_size=size, **options
            ).values

        return [functools.partial(read, size) for size in sizes]

    def peer_lenses(self, tokens: Tensor) -> list[Work]:
        """`logit_lens`, and the same by hand from `run_with_cache`."""

        def lens(size: int) -> Tensor:
            layers = [layer + 1 for layer in self.layers]
            options = {"positions": None, "top_k": 5, "return_type": "probs", "chunk_size": size}
            return logit_lens(self.bridge, tokens, layers=layers, **options).values.transpose(0, 1)

        by_hand = self.peer_readouts(lambda: self.peer_activations(tokens, "hook_resid_post"))
        return [*(functools.partial(lens, size) for size in CHUNK_SIZES), *by_hand]
