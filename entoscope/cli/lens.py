"""`entoscope lens`."""

import os
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option

import entoscope as es
from entoscope.cli.ablation import describe_heads, parse_heads, zeroed
from entoscope.cli.options import (
    Bos,
    Device,
    ModelDtype,
    Revision,
    Truncate,
    checkpoint,
    indices,
    parse_indices,
    refuse,
    require_outputs,
)


def lens(
    prompt: Annotated[str | None, Argument(help="The text to run. Leave it out with --cache.")] = None,
    model: Annotated[
        list[str] | None, Option(help="A Hugging Face name or a local folder. May be repeated. [default: gpt2]")
    ] = None,
    cache: Annotated[str | None, Option(help="Read this store, with no model.")] = None,
    prompt_index: Annotated[int | None, Option(help="Which of the store's prompts. [default: 0]")] = None,
    lens: Annotated[
        str, Option(help="logit, tuned, or parameter (which reads weights and takes no prompt).")
    ] = "logit",
    site: Annotated[str | None, Option(help="Where to read. [default: resid.post; mlp.post for weights]")] = None,
    layer: Annotated[list[str] | None, indices("layers")] = None,
    head: Annotated[list[str] | None, indices("heads")] = None,
    neuron: Annotated[list[str] | None, indices("neurons, each read alone")] = None,
    expert: Annotated[list[str] | None, indices("experts, or shared, for the parameter lens")] = None,
    position: Annotated[list[str] | None, indices("positions")] = None,
    translators: Annotated[str | None, Option(help="A folder or hub id, for the tuned lens.")] = None,
    top_k: Annotated[int, Option(help="How many tokens each cell keeps.")] = 5,
    target: Annotated[
        list[str] | None, Option(help="Also follow this token, by its exact text. May be repeated.")
    ] = None,
    chat: Annotated[bool, Option("--chat", help="Put the prompt through the chat template, as a user's turn.")] = False,
    generate: Annotated[int, Option(help="Continue greedily for up to this many tokens, and read those too.")] = 0,
    ablate: Annotated[
        list[str] | None,
        Option(metavar="HEADS", help="Zero these self-attention heads, each as LAYER.HEAD: 9.8,10.0. May be repeated."),
    ] = None,
    html: Annotated[Path | None, Option(help="Also write the grid as a page.")] = None,
    csv: Annotated[Path | None, Option(help="Also write the top tokens as CSV.")] = None,
    prepend_bos: Bos = None,
    truncate: Truncate = False,
    revision: Revision = None,
    model_dtype: ModelDtype = None,
    device: Device = None,
) -> None:
    """Show what a model predicts at every layer and position."""
    require_outputs(html, csv)

    from entoscope.errors import require_count
    from entoscope.sites import find_site, require_readable

    require_count("top_k", top_k)
    method = lens.lower().replace("-", "_").removesuffix("_lens") + "_lens"
    if method not in ("logit_lens", "tuned_lens", "parameter_lens"):
        raise ValueError(
            f"--lens {lens!r} is unknown. Use logit, parameter, or tuned, which also takes a Jacobian lens."
        )
    reads_weights = method == "parameter_lens"
    site = site or ("mlp.post" if reads_weights else "resid.post")
    require_readable(find_site(site), method)
    axes = {"layer": layer, "head": head, "neuron": neuron, "position": position}
    chosen: dict[str, Any] = {axis: parse_indices(axis, texts) for axis, texts in axes.items() if texts}
    if expert:
        chosen["expert"] = (
            "shared" if [text.lower() for text in expert] == ["shared"] else parse_indices("expert", expert)
        )
    heads = parse_heads(ablate)
    running: dict[str, Any] = {"a prompt": prompt, "--prepend-bos": prepend_bos, "--truncate": truncate or None}
    running |= {"--chat": chat or None, "--generate": generate or None, "--ablate": ablate or None}
    if method != "tuned_lens":
        refuse({"--translators": translators}, "Only --lens tuned translates")
    if reads_weights:
        refuse(running | {"--position": position, "--prompt-index": prompt_index}, "The parameter lens reads weights")
    else:
        refuse({"--expert": expert or None}, "Only --lens parameter reads an expert")

    if cache is not None:
        refuse(
            running | {"--model": model or None, "--revision": revision, "--model-dtype": model_dtype},
            "--cache reads a run that is already recorded",
        )
    elif prompt is None and not reads_weights:
        raise ValueError("There is nothing to read. Give a prompt, or a store with --cache.")
    elif prompt and os.path.isfile(f"{prompt}/zarr.json"):  # noqa: PTH113 - a prompt need not be a valid path
        raise ValueError(f"{prompt!r} is a store, and would be read as a few words. Write --cache {prompt}.")
    else:
        refuse({"--prompt-index": prompt_index}, "There is no --cache to choose a prompt from")

    def record(name: str) -> Any:
        kept: dict[str, Any] = {axis: chosen.get(axis) for axis in ("layer", "position")} | {"generate": generate}
        named = checkpoint(name, revision, model_dtype)
        return es.record(
            named,
            [{"role": "user", "content": prompt}] if chat else None if prompt is None else [prompt],
            site,
            replace=zeroed(heads, named, device) if heads else None,
            prepend_bos=prepend_bos,
            truncate=truncate,
            device=device,
            **kept,
        )

    def read(source: Any) -> Any:
        options: dict[str, Any] = {"top_k": top_k, "targets": target or None, "sum_over": () if neuron else None}
        options |= {"translators": translators} if translators else {}
        if reads_weights:
            x = es.weights(source, site, **chosen)
        else:
            x = es.activations(source, site, prompt=prompt_index or 0, per_query_head=True, **chosen)
        result = getattr(es, method)(x, source, device=device, **options).compute()
        if "edits" in source.attrs and not reads_weights:
            result.attrs["edit_title"] = describe_heads(heads, source.attrs["kind"]) if heads else "edited run"
        return result

    if cache is not None:
        _show({cache: read(es.open_cache(cache))}, html, csv)
        return
    results, names = {}, dict.fromkeys(model or ["gpt2"])
    for name in names:
        try:
            results[name] = read(record(name))
        except ValueError as error:
            if len(names) == 1:
                raise
            raise ValueError(f"With --model {name}: {error}") from error
    _show(results, html, csv)


def _show(results: dict[str, Any], html: Path | None, csv: Path | None) -> None:
    """Several models are named as they were given, since the last parts of two paths may be the same."""
    import pandas as pd
    from rich.console import Console

    from entoscope.configs.table import csv_text, result_table
    from entoscope.files import write_text
    from entoscope.plots.style import printable
    from entoscope.plots.terminal import print_lens

    several = len(results) > 1
    if several:
        results = {name: result.assign_attrs(model_title=name) for name, result in results.items()}
    if html:
        es.save_html([es.plot_lens(result) for result in results.values()], html)
    if csv:
        table = pd.concat(map(result_table, results.values()), keys=map(printable, results), names=["model"])
        write_text(csv, csv_text(table.reset_index("model", drop=not several)))
    console = Console()
    for i, result in enumerate(results.values()):
        console.line(min(i, 1))
        print_lens(result, console)
