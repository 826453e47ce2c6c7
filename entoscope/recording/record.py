"""Running a model once, and keeping what it computed."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import xarray as xr
from tqdm import tqdm

from entoscope.cache.layout import Tokens
from entoscope.cache.selectors import Position, Selector
from entoscope.errors import argument, require_count, require_flag
from entoscope.hashing import digest
from entoscope.interventions.editor import Editor
from entoscope.interventions.edits import Edit, edit_nodes, edits_digest
from entoscope.interventions.reading import Arrays, read_edits
from entoscope.interventions.runs import Run, run_of
from entoscope.kernels.devices import Device
from entoscope.memory import require_memory
from entoscope.model.forms import as_model
from entoscope.model.generation import Seen, extend
from entoscope.model.interface import Model
from entoscope.progress import progress_bar
from entoscope.recording import contents
from entoscope.recording.answers import answer_ids
from entoscope.recording.capture import Capture, Recorder, plan_captures
from entoscope.recording.gradients import read_objective, require_gradients
from entoscope.recording.recipe import hook_mark, recipe_of
from entoscope.recording.replay import require_same_behaviour
from entoscope.recording.selection import (
    Kept,
    Sites,
    asked_sites,
    kept_tokens,
    selection,
    shared_positions,
    weight_selections,
)
from entoscope.recording.streaming import stream
from entoscope.store.location import Location, Store
from entoscope.store.numbering import numbered_tree
from entoscope.store.reading import open_cache
from entoscope.store.transaction import check_destination, write_store


def record(
    model: Any,
    prompts: Any = None,
    sites: Sites = None,
    *,
    layer: Selector = None,
    position: Position = None,
    answers: Any = None,
    gradients_of: Mapping[str, Any] | None = None,
    replace: Arrays = None,
    add: Arrays = None,
    remove: Arrays = None,
    store: Store | None = None,
    overwrite: bool = False,
    tokenizer: Any = None,
    prepend_bos: bool | None = None,
    truncate: bool = False,
    generate: int = 0,
    final_state: bool = True,
    batch_size: int | None = None,
    dtype: str = "float32",
    device: Device = None,
    progress: bool | None = None,
) -> xr.DataTree:
    """Run `model` on `prompts`, and keep the activations at `sites` with all that reading them needs.

    Args:
        model: A hub name, a folder, the result of `load`, a `transformers` language model or a `TransformerBridge`.
        prompts: A string, token ids or a chat, or any iterable of those; a table; the `Path` of a file; or a cache,
            which stands for its prompts with its edits. None records weights alone.
        sites: By default `resid.post`, or with no prompts every site that names a weight. A dict gives each its own
            selection, such as `{"resid.post": {}, "mlp.post": {"layer": 9, "neuron": [7]}}`.
        layer: Keep only these layers, of the weights too. By default, all that have the site.
        position: Keep only these positions.
        answers: Text or token ids to record after each prompt. They do not count towards its length.
        gradients_of: `patch`'s `target`, `versus`, `metric` and `measure_at`, as a dict. Each site's gradient of that
            metric is kept too, for `gradients`.
        replace: Values to write into the run, labelled by `activations` or `place`; or a list of them.
        add: Values to add, after any others.
        remove: Directions whose span is projected out, after `replace`.
        store: Stream to this zarr path or URL. The same call resumes an interrupted store, and opens a finished one.
        overwrite: Replace the store at that path, once the new one is whole.
        tokenizer: Needed where the model's own cannot be found.
        prepend_bos: Whether text starts with a BOS token; by default as in TransformerLens. It is never doubled.
        truncate: Keep the start of a prompt that is longer than the context, instead of refusing it.
        generate: Extend each prompt greedily by up to this many tokens, and record those too.
        final_state: False stops each pass after the last layer that is kept. `kl`, `top1` and `attribute` need it.
        batch_size: The most prompts in a forward pass; by default chosen from their lengths.
        dtype: How activations are kept: "float32" or "float16".
        device: Where to run. By default a name loads onto CUDA if there is one, and an object stays where it is.
        progress: Show a progress bar; by default on long work in a terminal or notebook.

    Example:
        >>> cache = es.record("gpt2", "Hello world", ["resid.post", "mlp.post"], layer=[0, 1])
        >>> dict(es.activations(cache, "mlp.post").sizes)  # a BOS token comes first
        {'prompt': 1, 'layer': 2, 'position': 3, 'neuron': 3072}
    """
    dtype, generate = _checked_dtype(dtype), require_count("generate", generate, 0)
    batch_size = None if batch_size is None else require_count("batch_size", batch_size)
    asked, final_state = asked_sites(sites, has_prompts=prompts is not None), require_flag("final_state", final_state)
    given = {"replace": replace, "add": add, "remove": remove}
    if prompts is None:
        _require_unused(
            **given, position=position, answers=answers, gradients_of=gradients_of, generate=generate or None
        )
    if generate and answers is not None:
        raise ValueError(
            f"A prompt is followed by its answer or by what is generated. Leave out {argument('generate')}."
        )
    location = None if store is None else Location(store)
    if location:
        check_destination(location, overwrite)

    live = as_model(model, device)
    encoder = live.encoder(tokenizer)
    run = run_of(live, prompts, encoder, prepend_bos, truncate)
    live, inputs, edits = live.reading(run.sources), run.inputs, run.edits
    if prompts is None:
        kept = weight_selections(live, asked, layer)
    else:
        kept = [selection(live, site, own, len(inputs), layer=layer, position=position) for site, own in asked.items()]
    tails = None if answers is None else answer_ids(live, run, answers)
    room = generate if tails is None else np.array(list(map(len, tails)))
    if edits or any(each is not None for each in given.values()):
        live.verify()
        edits = [*edits, *read_edits(live, run, given, room=room)[0]]
    objective = None if gradients_of is None else read_objective(live, run, gradients_of)
    if objective:
        require_gradients(live, kept, max(run.lengths + room) if tails else 0, generate)

    if location:
        recipe = recipe_of(live, run, kept, edits, tails, dtype, generate, final_state)
        recipe["gradients"] = objective and objective.mark
    is_there = location is not None and not overwrite and check_destination(location, overwrite, recipe)
    for layers in {tuple(each.layers): each.layers for each in kept}.values() or [[]]:
        live.verify([each.site for each in kept if each.layers == layers], layers, inputs[0] if inputs else None)
    captures = plan_captures(live, kept, final_state, objective is not None) if inputs else []
    if location and is_there:
        return _finished(location, live, captures, edits)

    attrs = contents.provenance(live, encoder) | {"dtype": dtype, "generate": generate, "prepend_bos": run.prepend_bos}
    attrs |= {"edits": [edit.description for edit in edits]} if edits else {}
    attrs |= {"gradients_of": objective.description} if objective else {}
    nodes = contents.model_nodes(live, run.tokenizer_json, kept) | edit_nodes(edits, copy=location is None)
    recorder, all_tokens = None, ""
    if inputs:
        extended, seen = _extended(live, run, tails, generate, captures, edits, batch_size, progress)
        tokens = _tokens(run, extended, kept, are_answers=tails is not None)
        all_tokens = digest(
            live.identity.weights, tokens.ids, tokens.lengths, *([run.lengths] if tails else []), *run.sources or ()
        )
        attrs["run"] = digest(all_tokens, live.identity.fingerprint, hook_mark(live) + (edits_digest(edits) or ""))
        attrs |= shared_positions(kept) or {}
        recorder = Recorder(live, tokens, captures, dtype, batch_size, seen, edits, objective)
        nodes |= {"tokens": tokens.node()} | contents.activation_nodes(recorder)
    nodes["/"] = xr.Dataset(attrs=attrs)

    with progress_bar(progress, "Recording", len(recorder.tokens.ids) if recorder else 0, " tokens") as bar:
        if location is None:
            return _in_memory(nodes, recorder, bar)
        with write_store(location, attrs, recipe | {"tokens": all_tokens}, overwrite) as writer:
            writer.write_nodes(nodes)
            if recorder:
                stream(recorder, writer, bar.update)
    return open_cache(location.url)


def _require_unused(**of_runs: Any) -> None:
    if named := [name for name, value in of_runs.items() if value is not None]:
        raise ValueError(
            f"{argument(named[0])} and its like need prompts, and there are none. Give prompts, or leave it out."
        )


def _extended(
    model: Model,
    run: Run,
    tails: list[np.ndarray] | None,
    generate: int,
    captures: list[Capture],
    edits: list[Edit],
    batch_size: int | None,
    progress: bool | None,
) -> tuple[list[np.ndarray], dict[int, Seen]]:
    """Each prompt with its answer, or with what the model says next; and any activations that this showed."""
    if not generate:
        return run.inputs if tails is None else list(map(np.concatenate, zip(run.inputs, tails, strict=True))), {}
    places = [place for capture in captures for place in capture.places]
    return extend(
        model, run.inputs, generate, places, lambda batch: Editor(model, edits, batch).taps(), batch_size, progress
    )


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


def _tokens(run: Run, extended: list[np.ndarray], kept: list[Kept], *, are_answers: bool) -> Tokens:
    ids, lengths = np.concatenate(extended), np.array([len(prompt) for prompt in extended])
    added = np.concatenate([np.arange(len(b)) >= len(a) for a, b in zip(run.inputs, extended, strict=True)])
    source = (np.concatenate(run.sources), np.array(list(map(len, run.sources)))) if run.sources else None
    flags = added & (not are_answers), added if are_answers else None
    tokens = Tokens(ids, lengths, added, *flags, kind=run.kind, source=source)
    distinct = kept[:1] if shared_positions(kept) is not None else kept
    return tokens.keeping(np.any([kept_tokens(tokens, each.positions) for each in distinct], axis=0))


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
