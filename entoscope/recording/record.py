"""Running a model once, and keeping what it computed."""

import uuid
from collections.abc import Sequence
from typing import Any

import numpy as np
import xarray as xr
from tqdm import tqdm

from entoscope.cache import selectors
from entoscope.cache.layout import Tokens
from entoscope.cache.selectors import Position, Selector
from entoscope.errors import require_count
from entoscope.hashing import digest
from entoscope.kernels.devices import Device
from entoscope.memory import available_memory, in_bytes
from entoscope.model.fingerprint import settings_hash
from entoscope.model.generation import extend
from entoscope.model.inputs import model_inputs
from entoscope.model.live import LiveModel, live_model
from entoscope.progress import progress_bar
from entoscope.recording import contents
from entoscope.recording.capture import Recorder, plan_captures
from entoscope.recording.streaming import stream
from entoscope.sites import SITES, Site, find_site
from entoscope.store.location import Location, Store
from entoscope.store.reading import open_cache
from entoscope.store.transaction import SETTINGS, check_destination, write_store


def record(
    model: Any,
    prompts: Any = None,
    sites: str | Sequence[str] | None = None,
    *,
    layer: Selector = None,
    position: Position = None,
    store: Store | None = None,
    overwrite: bool = False,
    tokenizer: Any = None,
    prepend_bos: bool | None = None,
    truncate: bool = False,
    generate: int = 0,
    batch_size: int | None = None,
    dtype: str = "float32",
    device: Device = None,
    progress: bool | None = None,
) -> xr.DataTree:
    """Run `model` on `prompts`, and keep the activations at `sites` with all that reading them needs.

    Args:
        model: A hub name, a folder, a `TransformerBridge` or a `transformers` causal LM. It is left as it was.
        prompts: A string, token ids or a chat, or any iterable of those. None records weights alone.
        sites: By default `resid.post`, or with no prompts every site that names a weight.
        layer: Keep only these layers, of the weights too.
        position: Keep only these positions.
        store: Stream to this zarr path or URL. The same call resumes an interrupted store, and opens a finished one.
        overwrite: Replace the store at that path, once the new one is whole.
        tokenizer: Needed where the model's own cannot be found.
        prepend_bos: Whether text starts with a BOS token; by default as in TransformerLens. It is never doubled.
        truncate: Keep the start of a prompt that is longer than the context, instead of refusing it.
        generate: Extend each prompt greedily by up to this many tokens, and record those too.
        batch_size: The most prompts in a forward pass; by default chosen from their lengths.
        dtype: How activations are kept: "float32" or "float16".
        device: Where to run. By default a name loads onto CUDA if there is one, and an object stays where it is.
        progress: Show a progress bar; by default on long work in a terminal or notebook.
    """
    dtype = _checked_dtype(dtype)
    generate = require_count("generate", generate, 0)
    batch_size = None if batch_size is None else require_count("batch_size", batch_size)
    asked = _asked_sites(sites, has_prompts=prompts is not None)
    if prompts is None and (position is not None or generate):
        raise ValueError("position= and generate= need prompts, and there are none. Give prompts, or leave them out.")
    location = None if store is None else Location(store)
    if location:
        check_destination(location, overwrite)

    live = live_model(model, device)
    layers = np.unique(selectors.resolve("layer", layer, live.n_layers)).tolist()
    chosen = asked or [site for site in SITES.values() if site.weight and live.has(site, layers)]
    for name in (*(site.name for site in chosen), *contents.weight_sites(chosen)):
        live.require(SITES[name], layers)
    encoder = live.encoder(tokenizer)
    inputs = [] if prompts is None else model_inputs(live, prompts, encoder, prepend_bos=prepend_bos, truncate=truncate)

    kept_positions = _position_attrs(position, len(inputs))
    if location:
        recipe = _model_recipe(live) | {
            "prompts": digest(*inputs),
            "sites": sorted(site.name for site in chosen),
            "layers": layers,
            "positions": digest(repr(kept_positions)),
            "dtype": dtype,
            "generate": generate,
            "tokenizer": encoder.vocabulary_hash() if encoder else "",
        }
        if not overwrite and check_destination(location, overwrite, recipe):
            return open_cache(location.url)

    live.verify(chosen, layers)
    attrs = contents.provenance(live, encoder) | kept_positions | {"dtype": dtype, "generate": generate}
    attrs["prepend_bos"] = live.default_bos if prepend_bos is None else bool(prepend_bos)
    nodes = contents.model_nodes(live, encoder, chosen, layers)
    recorder = None
    if inputs:
        tokens = _tokens(inputs, extend(live, inputs, generate, batch_size, progress) if generate else inputs, position)
        attrs["run"] = digest(live.fingerprint, tokens.ids, tokens.lengths)
        nodes["tokens"] = tokens.node()
        nodes |= contents.activation_nodes(live, chosen, layers)
        recorder = Recorder(live, tokens, plan_captures(live, chosen, layers), dtype, batch_size)
    nodes["/"] = xr.Dataset(attrs=attrs)

    with progress_bar(progress, "Recording", len(recorder.tokens.ids) if recorder else 0, " tokens") as bar:
        if location is None:
            return _in_memory(nodes, recorder, bar)
        with write_store(location, attrs, recipe | {"tokens": attrs.get("run", "")}, overwrite) as writer:
            writer.write_nodes(nodes)
            if recorder:
                stream(recorder, writer, bar.update)
    return open_cache(location.url)


def _in_memory(nodes: dict[str, xr.Dataset], recorder: Recorder | None, bar: tqdm) -> xr.DataTree:
    if recorder:
        needed, free = recorder.bytes_before[-1], available_memory()
        if needed > free:
            raise MemoryError(
                f"This recording needs {in_bytes(needed)}, and {in_bytes(free)} of memory is free. "
                "Pass store= to stream it to disk, or record fewer sites, layers or positions."
            )
        arrays = recorder.record(0, len(recorder.tokens.lengths), bar.update)
        for capture in recorder.captures:
            path, _, name = capture.path.rpartition("/")
            arrays[capture.path].flags.writeable = False
            nodes.setdefault(path, xr.Dataset())[name] = capture.dims, arrays[capture.path]
    return xr.DataTree.from_dict(nodes)


def _checked_dtype(dtype: Any) -> str:
    name = getattr(dtype, "__name__", str(dtype)).removeprefix("torch.")
    if name not in ("float32", "float16"):
        raise ValueError(f"Activations cannot be kept as dtype={dtype!r}. Use 'float32' or 'float16'.")
    return name


def _asked_sites(sites: str | Sequence[str] | None, *, has_prompts: bool) -> list[Site]:
    if sites is None:
        return [SITES["resid.post"]] * has_prompts
    chosen = list(dict.fromkeys(map(find_site, [sites] if isinstance(sites, str) else sites)))
    if not chosen:
        raise ValueError("sites is empty. Name at least one site, such as 'resid.post'.")
    if not has_prompts and (bare := [site.name for site in chosen if not site.weight]):
        raise ValueError(f"Site {bare[0]!r} names no weight, and there are no prompts to run. Give prompts.")
    return chosen


def _position_labels(position: Position, n_prompts: int) -> xr.Variable:
    return selectors.position_labels(position, xr.DataArray(np.arange(n_prompts), dims="prompt"))


def _position_attrs(position: Position, n_prompts: int) -> dict[str, list[int]]:
    if position is None:
        return {}
    labels = _position_labels(position, n_prompts)
    if "prompt" in labels.dims:
        return {"prompt_positions": labels.values.tolist()}
    return {"positions": list(dict.fromkeys(labels.values.ravel().tolist()))}


def _tokens(prompts: list[np.ndarray], extended: list[np.ndarray], position: Position) -> Tokens:
    ids, lengths = np.concatenate(extended), np.array([len(prompt) for prompt in extended])
    generated = np.concatenate([np.arange(len(b)) >= len(a) for a, b in zip(prompts, extended, strict=True)])
    tokens = Tokens(ids, lengths, np.full(len(ids), position is None), generated)
    if position is not None:
        positions = selectors.checked_positions(
            _position_labels(position, len(lengths)), xr.Variable("prompt", lengths)
        )
        index = tokens.index(np.arange(len(lengths))[:, None], positions.values.reshape(len(lengths), -1))
        tokens.kept[index[index >= 0]] = True
    return tokens


def _model_recipe(model: LiveModel) -> dict[str, Any]:
    """What a hook does cannot be compared, so a run with the caller's hooks never counts as the same as another."""
    versions = contents.library_versions()
    libraries = ", ".join(f"{name} {versions[f'{name}_version']}" for name in ("transformers", "transformer_lens"))
    return {
        "model": model.fingerprint + (uuid.uuid4().hex if model.has_user_hooks() else ""),
        f"{SETTINGS} ({libraries})": settings_hash(model.bridge),
    }
