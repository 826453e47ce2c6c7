"""The prompts of a call, which may be a cache that stands for its prompts and edits."""

from typing import Any, NamedTuple

import numpy as np
import xarray as xr

from entoscope.cache import layout
from entoscope.cache.layout import Tokens
from entoscope.errors import argument
from entoscope.interventions.edits import Edit, kept_edits
from entoscope.model.inputs import model_inputs
from entoscope.model.interface import Model
from entoscope.sites import Kind, Site
from entoscope.store.format import same_model
from entoscope.store.reading import plain
from entoscope.text.encoder import CacheEncoder, Encoder, vocabulary_hash
from entoscope.text.labels import Vocabulary, vocabulary_from_json


class Run(NamedTuple):
    inputs: list[np.ndarray]  # as they were given
    edits: list[Edit]
    tokenizer_json: bytes | None
    prepend_bos: bool
    kind: Kind = "decoder"
    sources: list[np.ndarray] | None = None  # an encoder-decoder's prompts; `inputs` are then its decoder's start
    mask_token: int | None = None  # a masked model's
    room: int | np.ndarray = 0  # how many tokens may follow each prompt

    @property
    def lengths(self) -> np.ndarray:
        return np.fromiter(map(len, self.inputs), np.int64, len(self.inputs))

    @property
    def reach(self) -> np.ndarray:
        return self.lengths + self.room

    def along(self, site: Site, axis: str) -> "Run":
        """With the tokens that this axis counts as its `inputs`: the keys of cross-attention are the encoder's."""
        if self.sources and axis == "key_position" and site.keys(self.kind) == "source":
            return self._replace(inputs=self.sources, room=0)
        return self

    @property
    def vocabulary(self) -> Vocabulary:
        return vocabulary_from_json(self.tokenizer_json) if self.tokenizer_json else Vocabulary()


def run_of(
    model: Model, prompts: Any, encoder: Encoder | None, prepend_bos: bool | None, truncate: bool = False
) -> Run:
    if not isinstance(prompts, xr.DataTree):
        inputs = (
            [] if prompts is None else model_inputs(model, prompts, encoder, prepend_bos=prepend_bos, truncate=truncate)
        )
        return _run(model, inputs, [], encoder, model.default_bos if prepend_bos is None else bool(prepend_bos))
    cache = plain(prompts)
    tokens, held = Tokens.of(cache), layout.tokenizer_json_of(cache)
    _require_repeatable(cache, model, held, encoder.json if encoder else None)
    if prepend_bos not in (None, cache.attrs["prepend_bos"]):
        raise ValueError(f"A cache's prompts are already tokens. Leave {argument('prepend_bos', prepend_bos)} out.")
    given = tokens.sources or [tokens.of_prompt(i)[:length] for i, length in enumerate(tokens.given_lengths)]
    edits = kept_edits(cache)
    is_alike = all(cache.attrs.get(size) == getattr(model, size) for size in ("n_layers", "n_heads", "d_model"))
    if not all(is_alike and edit.fits(axis_sizes(model, edit.site, edit.layers.tolist())) for edit in edits):
        raise ValueError(
            f"This cache has edits for {cache.attrs['model']!r}, whose sizes are not those of {model.name!r}. "
            "Give the prompts themselves."
        )
    inputs = model_inputs(model, given, encoder, prepend_bos=None, truncate=truncate)
    encoder = encoder or (CacheEncoder(cache) if held else None)
    return _run(model, inputs, edits, encoder, cache.attrs["prepend_bos"])


def _run(model: Model, inputs: list[np.ndarray], edits: list[Edit], encoder: Encoder | None, prepend_bos: bool) -> Run:
    json = encoder.json if encoder else None
    if model.kind == "encoder-decoder" and inputs:
        return Run([model.decoder_start] * len(inputs), edits, json, prepend_bos, model.kind, inputs)
    mask_token = encoder.mask if encoder and model.kind == "masked" else None
    return Run(inputs, edits, json, prepend_bos, model.kind, mask_token=mask_token)


def axis_sizes(model: Model, site: Site, layers: list[int]) -> dict[str, int]:
    model.require(site, layers)
    return layout.axis_sizes(site, model.site_shape(site, layers))


def _require_repeatable(cache: xr.DataTree, model: Model, held: bytes | None, own: bytes | None) -> None:
    cause = ""
    if "hooks" in cache.attrs:
        cause = "was made under your own hooks, which it does not keep"
    elif layout.kind_of(cache) != model.kind:
        cause = f"is of another kind of model ({layout.kind_of(cache)})"
    elif not layout.has_token_ids(cache):
        cause = "does not know its tokens"
    elif held and own:
        cause = "was made with another tokenizer" * (held != own and vocabulary_hash(held) != vocabulary_hash(own))
    elif (held or own) and not same_model(cache.attrs["fingerprint"], model.identity.fingerprint):
        cause = "is of another model, and only one of the two has a tokenizer to compare"
    if cause:
        raise ValueError(f"This cache {cause}, so it cannot stand for its prompts. Give the prompts themselves.")
