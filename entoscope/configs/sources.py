"""The two things that a run can read from: a model, or a cache."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import xarray as xr

from entoscope.cache import layout
from entoscope.configs.config import LensInput
from entoscope.configs.rows import Extent, Rows
from entoscope.kernels.devices import Device
from entoscope.lenses.inputs import require_ungrouped
from entoscope.model.forms import as_model
from entoscope.model.inputs import model_inputs
from entoscope.recording.record import record
from entoscope.sites import expert_rows
from entoscope.store.reading import plain
from entoscope.text.labels import TokenizerVocabulary
from entoscope.text.prompts import refuse_bos, with_bos


class ModelSource:
    def __init__(self, model: Any, run: LensInput, tokenizer: Any, device: Device) -> None:
        self._model, self._run, self._tokenizer = as_model(model, device), run, tokenizer
        live, site = self._model, run.config.site
        self.prompt, self.vocab, self.forward_passes = 0, live.vocab, int(run.prompt is not None)
        self.origin = _model_origin(live.facts())
        layers = live.layers_with(site)
        live.require(site, layers)
        sizes = dict(zip(site.axes, live.site_shape(site, layers), strict=True), layer=live.n_layers)
        if run.prompt is not None:
            encoder = live.encoder(tokenizer)
            (self._ids,) = model_inputs(live, [run.prompt], encoder, prepend_bos=run.prepend_bos, truncate=False)
            sizes["position"] = len(live.decoder_start if live.kind == "encoder-decoder" else self._ids)
        held = {axis: np.arange(size) for axis, size in sizes.items()} | {"layer": np.array(layers)}
        self.extents = {axis: Extent(sizes[axis], held[axis]) for axis in run.config.axes}
        _require_readable_heads(run, self.extents, live.n_heads)

    def cache(self, rows: Rows, progress: bool | None) -> xr.DataTree:
        """Records just the layers and positions of `rows`."""
        kept: dict[str, Any] = {axis: rows.choices.get(axis) for axis in ("layer", "position")}
        kept["layer"] = kept["layer"] or 0
        prompts = None if self._run.prompt is None else [self._ids]
        site = self._run.config.site.name
        return record(self._model, prompts, site, tokenizer=self._tokenizer, progress=progress, **kept)


class CacheSource:
    def __init__(self, cache: xr.DataTree, run: LensInput) -> None:
        self._cache = cache = plain(cache)
        self.prompt, self.vocab, self.forward_passes = 0, layout.vocab_size(cache), 0
        store = cache.attrs.get("opened_from")
        self.origin = (
            {"cache": store, "fingerprint": cache.attrs["fingerprint"]} if store else _model_origin(cache.attrs)
        )
        site, held = run.config.site, layout.recorded(cache, "weights")
        if run.config.reads_weights and site.name not in held and expert_rows(site)[0].name in held:
            raise ValueError(f"A config has no axis for experts. Read them with weights(cache, {site.name!r}).")
        node = layout.site_node(cache, "weights" if run.config.reads_weights else "activations", run.config.site.name)
        extents = {axis: Extent(node.sizes[axis], np.arange(node.sizes[axis])) for axis in run.config.site.axes}
        if run.config.site.layered:
            extents["layer"] = Extent(cache.attrs["n_layers"], node.variables["layer"].values)
        if run.prompt is not None:
            tokens = layout.Tokens.of(cache)
            self.prompt = _find_prompt(cache, tokens, run)
            kept = tokens.kept[slice(*tokens.starts[self.prompt : self.prompt + 2])]
            extents["position"] = Extent(len(kept), np.flatnonzero(kept))
        self.extents = {axis: extents[axis] for axis in run.config.axes}
        _require_readable_heads(run, self.extents, cache.attrs["n_heads"])

    def cache(self, rows: Rows, progress: bool | None) -> xr.DataTree:
        return self._cache


def _require_readable_heads(run: LensInput, extents: dict[str, Extent], query_heads: int) -> None:
    if run.config.site.shared_heads and not run.config.reads_weights:
        require_ungrouped(run.config.site, extents["head"].size, query_heads)


def _model_origin(facts: Mapping[Any, Any]) -> dict[str, str]:
    """What loads the model again. Nothing can bring back the caller's hooks, so no model has their fingerprint."""
    name = facts["model"]
    origin = {"model": str(Path(name).resolve()) if Path(name).is_dir() else name}
    if facts.get("branch", "") not in ("", "main"):
        origin["revision"] = facts["branch"]
    if facts["model_dtype"] != "float32":
        origin["model_dtype"] = facts["model_dtype"]
    return origin | {"fingerprint": facts["fingerprint"] + "-hooked" * ("hooks" in facts)}


def _find_prompt(cache: xr.DataTree, tokens: layout.Tokens, run: LensInput) -> int:
    """Which of the cache's prompts the run's is, token for token."""
    if not layout.has_token_ids(cache):
        raise ValueError(
            "This cache does not know its tokens, so no prompt can be found. Give cache_from_arrays tokens=."
        )
    vocabulary, ids = layout.vocabulary_of(cache), run.prompt
    refuse_bos(tokens.kind, run.prepend_bos)
    if isinstance(ids, str) and isinstance(vocabulary, TokenizerVocabulary):
        bos, bare = cache.attrs["bos_token"], vocabulary.encode([ids])[0].ids
        wanted = cache.attrs["prepend_bos"] if run.prepend_bos is None else run.prepend_bos
        is_framed = tokens.kind != "decoder"
        ids = vocabulary.frame.around(bare) if is_framed else with_bos(bare, bos if wanted and bos >= 0 else None)
    elif isinstance(ids, str) or any(isinstance(item, dict) for item in ids):
        raise ValueError("This cache has no means to tokenize that prompt. Give the prompt as token ids.")
    tokens = tokens.as_given
    given = np.add.reduceat(~tokens.generated, tokens.starts[:-1], dtype=np.int64)
    for prompt in np.flatnonzero(given == len(ids)).tolist():
        if tokens.ids[tokens.starts[prompt] :][: len(ids)].tolist() == ids:
            return prompt
    first = "".join(vocabulary.labels(tokens.ids[: min(given[0], 30)]))
    raise ValueError(
        f"The prompt {str(run.prompt)[:80]!r} is not among this cache's {len(given)}, of which the first starts "
        f"'{first}'. Give one of those, with the same prepend_bos, or run it on the model."
    )
