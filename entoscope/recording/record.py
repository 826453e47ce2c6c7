"""Running a model once, and keeping what it computed."""

import uuid
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np
import xarray as xr
from tqdm import tqdm

from entoscope.cache import selectors
from entoscope.cache.layout import Tokens
from entoscope.cache.selectors import Position, Selector
from entoscope.errors import argument, require_count
from entoscope.hashing import digest
from entoscope.interventions.editor import Editor
from entoscope.interventions.edits import Edit, edit_nodes, edits_digest
from entoscope.interventions.reading import Arrays, read_edits
from entoscope.interventions.runs import run_of
from entoscope.kernels.devices import Device
from entoscope.memory import require_memory
from entoscope.model.forms import as_model
from entoscope.model.generation import Seen, extend
from entoscope.model.interface import Model
from entoscope.progress import progress_bar
from entoscope.recording import contents
from entoscope.recording.capture import Capture, Recorder, plan_captures
from entoscope.recording.replay import require_same_behaviour
from entoscope.recording.streaming import stream
from entoscope.sites import SITES, Site, find_site
from entoscope.store.format import library_versions
from entoscope.store.location import Location, Store
from entoscope.store.numbering import numbered_tree
from entoscope.store.reading import open_cache
from entoscope.store.transaction import check_destination, write_store
from entoscope.text.encoder import vocabulary_hash


def record(
    model: Any,
    prompts: Any = None,
    sites: str | Sequence[str] | None = None,
    *,
    layer: Selector = None,
    position: Position = None,
    replace: Arrays = None,
    add: Arrays = None,
    remove: Arrays = None,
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
        model: A hub name, a folder, the result of `load`, a `transformers` causal LM or a `TransformerBridge`.
        prompts: A string, token ids or a chat, or any iterable of those; a table; the `Path` of a file; or a cache,
            which stands for its prompts with its edits. None records weights alone.
        sites: By default `resid.post`, or with no prompts every site that names a weight.
        layer: Keep only these layers, of the weights too.
        position: Keep only these positions.
        replace: Values to write into the run, labelled by `activations` or `place`; or a list of them.
        add: Values to add, after any others.
        remove: Directions whose span is projected out, after `replace`.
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
        raise ValueError(
            f"{argument('position')} and {argument('generate')} need prompts, and there are none. "
            "Give prompts, or leave them out."
        )
    given = {"replace": replace, "add": add, "remove": remove}
    if prompts is None and any(each is not None for each in given.values()):
        raise ValueError("An edit changes a run, not the weights, and there are no prompts. Give prompts.")
    location = None if store is None else Location(store)
    if location:
        check_destination(location, overwrite)

    live = as_model(model, device)
    layers = np.unique(selectors.resolve("layer", layer, live.n_layers)).tolist()
    if not asked:
        live.verify()
    chosen = asked or [site for site in SITES.values() if site.weight and live.has(site, layers)]
    for site in chosen:
        live.require(site, layers)
    encoder = live.encoder(tokenizer)
    run = run_of(live, prompts, encoder, prepend_bos, truncate)
    inputs, edits = run.inputs, run.edits
    if edits or any(each is not None for each in given.values()):
        live.verify()
        edits = [*edits, *read_edits(live, run, given, room=generate)[0]]

    kept_positions = _position_attrs(position, len(inputs))
    if location:
        recipe = _model_recipe(live) | {
            "prompts": digest(*inputs),
            "sites": sorted(site.name for site in chosen),
            "layers": layers,
            "positions": digest(repr(kept_positions)),
            "dtype": dtype,
            "generate": generate,
            "end tokens": live.end_tokens if generate else [],
            "tokenizer": vocabulary_hash(run.tokenizer_json) if run.tokenizer_json else "",
            "edits": edits_digest(edits),
        }
    is_there = location is not None and not overwrite and check_destination(location, overwrite, recipe)
    live.verify(chosen, layers, inputs[0] if inputs else None)
    captures = plan_captures(live, chosen, layers) if inputs else []
    if location and is_there:
        return _finished(location, live, captures, edits)

    attrs = contents.provenance(live, encoder) | kept_positions | {"dtype": dtype, "generate": generate}
    attrs["prepend_bos"] = run.prepend_bos
    attrs |= {"edits": [edit.description for edit in edits]} if edits else {}
    nodes = contents.model_nodes(live, run.tokenizer_json, chosen, layers) | edit_nodes(edits, copy=location is None)
    recorder, all_tokens = None, ""
    if inputs:
        places = [(capture.site.name, layer) for capture in captures for layer in capture.layers]
        extended, seen = inputs, dict[int, Seen]()
        if generate:
            extended, seen = extend(
                live, inputs, generate, places, lambda batch: Editor(live, edits, batch).taps(), batch_size, progress
            )
        tokens = _tokens(inputs, extended, position)
        all_tokens = digest(live.identity.weights, tokens.ids, tokens.lengths)
        attrs["run"] = digest(all_tokens, live.identity.fingerprint, _hook_mark(live) + (edits_digest(edits) or ""))
        nodes["tokens"] = tokens.node()
        nodes |= contents.activation_nodes(live, chosen, layers)
        recorder = Recorder(live, tokens, captures, dtype, batch_size, seen, edits)
    nodes["/"] = xr.Dataset(attrs=attrs)

    with progress_bar(progress, "Recording", len(recorder.tokens.ids) if recorder else 0, " tokens") as bar:
        if location is None:
            return _in_memory(nodes, recorder, bar)
        with write_store(location, attrs, recipe | {"tokens": all_tokens}, overwrite) as writer:
            writer.write_nodes(nodes)
            if recorder:
                stream(recorder, writer, bar.update)
    return open_cache(location.url)


def _in_memory(nodes: dict[str, xr.Dataset], recorder: Recorder | None, bar: tqdm) -> xr.DataTree:
    if recorder:
        remedy = "Pass store= to stream it to disk, or record fewer sites, layers or positions."
        require_memory(recorder.bytes_before[-1], "This recording", remedy)
        arrays = recorder.record(0, len(recorder.tokens.lengths), bar.update)
        for capture in recorder.captures:
            path, _, name = capture.path.rpartition("/")
            arrays[capture.path].flags.writeable = False
            nodes.setdefault(path, xr.Dataset())[name] = capture.dims, arrays[capture.path]
    return numbered_tree(nodes)


def _checked_dtype(dtype: Any) -> str:
    name = getattr(dtype, "__name__", str(dtype)).removeprefix("torch.")
    if name not in ("float32", "float16"):
        raise ValueError(f"Activations cannot be kept as {argument('dtype', dtype)}. Use 'float32' or 'float16'.")
    return name


def _asked_sites(sites: str | Sequence[str] | None, *, has_prompts: bool) -> list[Site]:
    if sites is None:
        return [SITES["resid.post"]] * has_prompts
    if isinstance(sites, Mapping) or not isinstance(sites, Iterable):
        raise ValueError(f"sites={sites!r} is not a name or a list of names. Choose layers with {argument('layer')}.")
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


def _hook_mark(model: Model) -> str:
    """What a hook does cannot be compared, so a run with the caller's hooks never counts as the same as another."""
    return uuid.uuid4().hex if model.hooks else ""


def _model_recipe(model: Model) -> dict[str, Any]:
    versions = library_versions()
    return {
        "model": model.identity.weights + _hook_mark(model),
        "settings": model.identity.settings,
        "libraries": [
            versions[f"{name}_version"] for name in ("entoscope", "torch", "transformers", "transformer_lens")
        ],
    }


def _finished(location: Location, model: Model, captures: list[Capture], edits: list[Edit]) -> xr.DataTree:
    """The store that is there, once the model has repeated one of its prompts."""
    cache = open_cache(location.url)
    if captures:
        recorder = Recorder(model, Tokens.of(cache), captures, "float32", edits=edits)
        written = {capture: int(recorder.starts(capture)[-1]) for capture in captures}
        require_same_behaviour(
            recorder,
            location.name,
            written,
            lambda capture, rows: cache[capture.path].variable.isel(row=rows, pair=rows, missing_dims="ignore").values,
        )
    return cache
