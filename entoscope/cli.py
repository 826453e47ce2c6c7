"""The `entoscope` command. Heavy libraries load inside each command, so that `--help` is quick."""

import atexit
import gc
import io
import os
import re
import sys
from pathlib import Path
from typing import Annotated, Any

import typer
from typer import Argument, Option

import entoscope as es

app = typer.Typer(
    help="See what a transformer language model is thinking, in its own vocabulary.",
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)

Model = Annotated[str, Option(help="A Hugging Face name or a local folder.")]
Device = Annotated[str | None, Option(help="Where to compute. By default CUDA if there is one.")]
Bos = Annotated[
    bool | None, Option("--prepend-bos/--no-prepend-bos", help="Start with a BOS token. By default as the model does.")
]
Truncate = Annotated[bool, Option("--truncate", help="Keep the start of a prompt that is longer than the context.")]


def _indices(what: str) -> Any:
    return Option(metavar="INDICES", help=f"Only these {what}: 3, -1, 0,5 or 2..6. May be repeated.")


def _show_version(asked: bool) -> None:
    if asked:
        print(f"entoscope {es.__version__}")
        raise typer.Exit


@app.callback()
def _options(
    version: Annotated[bool, Option("--version", callback=_show_version, help="Show the version.")] = False,
) -> None: ...


@app.command("lens")
def read_lens(
    prompt: Annotated[str | None, Argument(help="The text to run. Leave it out with --cache.")] = None,
    model: Annotated[str | None, Option(help="A Hugging Face name or a local folder. [default: gpt2]")] = None,
    cache: Annotated[str | None, Option(help="Read this store, with no model.")] = None,
    prompt_index: Annotated[int | None, Option(help="Which of the store's prompts. [default: 0]")] = None,
    lens: Annotated[
        str, Option(help="logit, tuned, or parameter (which reads weights and takes no prompt).")
    ] = "logit",
    site: Annotated[str | None, Option(help="Where to read. [default: resid.post; mlp.post for weights]")] = None,
    layer: Annotated[list[str] | None, _indices("layers")] = None,
    head: Annotated[list[str] | None, _indices("heads")] = None,
    neuron: Annotated[list[str] | None, _indices("neurons, each read alone")] = None,
    position: Annotated[list[str] | None, _indices("positions")] = None,
    translators: Annotated[str | None, Option(help="A folder or hub id, for the tuned lens.")] = None,
    top_k: Annotated[int, Option(help="How many tokens each cell keeps.")] = 5,
    target: Annotated[
        list[str] | None, Option(help="Also follow this token, by its exact text. May be repeated.")
    ] = None,
    chat: Annotated[bool, Option("--chat", help="Put the prompt through the chat template, as a user's turn.")] = False,
    generate: Annotated[int, Option(help="Continue greedily for up to this many tokens, and read those too.")] = 0,
    html: Annotated[Path | None, Option(help="Also write the grid as a page.")] = None,
    csv: Annotated[Path | None, Option(help="Also write the top tokens as CSV.")] = None,
    prepend_bos: Bos = None,
    truncate: Truncate = False,
    device: Device = None,
) -> None:
    """Show what a model predicts at every layer and position."""
    from entoscope.errors import require_count
    from entoscope.files import write_text
    from entoscope.sites import find_site, require_readable

    require_count("top_k", top_k)
    method = lens.lower().replace("-", "_").removesuffix("_lens") + "_lens"
    if method not in ("logit_lens", "tuned_lens", "parameter_lens"):
        raise ValueError(f"--lens {lens!r} is unknown. Use logit, tuned or parameter.")
    reads_weights = method == "parameter_lens"
    site = site or ("mlp.post" if reads_weights else "resid.post")
    require_readable(find_site(site), method)
    axes = {"layer": layer, "head": head, "neuron": neuron, "position": position}
    chosen: dict[str, Any] = {axis: _parse_indices(axis, texts) for axis, texts in axes.items() if texts}
    running: dict[str, Any] = {"a prompt": prompt, "--prepend-bos": prepend_bos, "--truncate": truncate or None}
    running |= {"--chat": chat or None, "--generate": generate or None}
    if method != "tuned_lens":
        _refuse({"--translators": translators}, "Only --lens tuned translates")
    if reads_weights:
        _refuse(running | {"--position": position, "--prompt-index": prompt_index}, "The parameter lens reads weights")

    if cache is not None:
        _refuse(running | {"--model": model}, "--cache reads a run that is already recorded")
        source = es.open_cache(cache)
    elif prompt is None and not reads_weights:
        raise ValueError("There is nothing to read. Give a prompt, or a store with --cache.")
    elif prompt and os.path.isfile(f"{prompt}/zarr.json"):  # noqa: PTH113 - a prompt need not be a valid path
        raise ValueError(f"{prompt!r} is a store, and would be read as a few words. Write --cache {prompt}.")
    else:
        _refuse({"--prompt-index": prompt_index}, "There is no --cache to choose a prompt from")
        kept: dict[str, Any] = {axis: chosen.get(axis) for axis in ("layer", "position")} | {"generate": generate}
        text = [{"role": "user", "content": prompt}] if chat else prompt
        source = es.record(
            model or "gpt2", text, site, prepend_bos=prepend_bos, truncate=truncate, device=device, **kept
        )

    options: dict[str, Any] = {
        "top_k": top_k,
        "targets": target or None,
        "device": device,
        "sum_over": () if neuron else None,
    }
    if reads_weights:
        x = es.weights(source, site, **chosen)
    else:
        x = es.activations(source, site, prompt=prompt_index or 0, per_query_head=True, **chosen)
    result = getattr(es, method)(x, source, **options, **({"translators": translators} if translators else {}))

    from rich.console import Console

    from entoscope.configs.table import csv_text, result_table
    from entoscope.plots.terminal import print_lens

    if html:
        es.save_html(es.plot_lens(result), html)
    if csv:
        write_text(csv, csv_text(result_table(result)))
    print_lens(result, Console())


@app.command()
def record(
    prompts: Annotated[Path, Argument(help="A UTF-8 file with one prompt a line, or JSON Lines (.jsonl).")],
    store: Annotated[str, Argument(help="The zarr path or URL to write.")],
    model: Model = "gpt2",
    site: Annotated[list[str] | None, Option(help="What to keep. May be repeated. [default: resid.post]")] = None,
    layer: Annotated[list[str] | None, _indices("layers")] = None,
    position: Annotated[list[str] | None, _indices("positions")] = None,
    dtype: Annotated[str, Option(help="float32, or float16 for half the size.")] = "float32",
    overwrite: Annotated[bool, Option("--overwrite", help="Replace the store, once the new one is whole.")] = False,
    batch_size: Annotated[int | None, Option(help="The most prompts in a forward pass.")] = None,
    prepend_bos: Bos = None,
    truncate: Truncate = False,
    generate: Annotated[int, Option(help="Continue each prompt greedily for up to this many tokens.")] = 0,
    device: Device = None,
) -> None:
    """Record a file of prompts into a store. Run it again to resume."""
    from entoscope.text.files import read_prompts

    if prompts.is_dir():
        raise ValueError(f"{prompts} is a folder, not a file of prompts. Give the prompts first, then the store.")
    texts = list(read_prompts(prompts))  # so that a faulty file is reported before the model loads
    if not texts:
        raise ValueError(f"{prompts} holds no prompts. Write one on each line.")
    cache = es.record(
        model,
        texts,
        site,
        layer=_parse_indices("layer", layer),
        position=_parse_indices("position", position),
        store=store,
        overwrite=overwrite,
        prepend_bos=prepend_bos,
        truncate=truncate,
        generate=generate,
        batch_size=batch_size,
        dtype=dtype,
        device=device,
    )
    sizes = cache["tokens"].sizes
    print(f"{store} holds {sizes['prompt_index']:,} prompts, {sizes['token_index']:,} tokens.")


@app.command()
def info(
    store: Annotated[str, Argument(help="A zarr path or URL.")],
    verify: Annotated[bool, Option("--verify", help="Also check every chunk against its checksum.")] = False,
) -> None:
    """Say what a store holds."""
    from entoscope.cache.summary import describe_store

    print(describe_store(store))
    if verify:
        es.verify_store(store)
        print("Every chunk is present and passes its checksum.")


@app.command()
def run(
    config: Annotated[Path, Argument(help="A YAML or JSON file of named runs, or a run's own config.json.")],
    entry: Annotated[str | None, Argument(help="The run to do. By default all of them.")] = None,
    out: Annotated[Path, Option(help="Each run writes OUT/ENTRY/.")] = Path("runs"),
    model: Annotated[str | None, Option(help="A name or folder. By default the entry's, or else gpt2.")] = None,
    cache: Annotated[str | None, Option(help="Read this store, with no model.")] = None,
    prepend_bos: Bos = None,
    device: Device = None,
) -> None:
    """Do the runs in a config file."""
    from entoscope.configs.batch import run_file

    if cache is not None:
        _refuse({"--model": model}, "--cache reads a run that is already recorded")
    origin = {name: value for name, value in (("model", model), ("cache", cache)) if value is not None}
    run_file(config, entry, out, origin, prepend_bos, device)


@app.command()
def tokens(
    text: Annotated[str, Argument(help="The text to cut.")],
    model: Annotated[list[str] | None, Option(help="Whose tokenizer. May be repeated. [default: gpt2]")] = None,
    html: Annotated[Path | None, Option(help="Also write the figure as a page.")] = None,
    prepend_bos: Annotated[bool, Option("--prepend-bos", help="Start with a BOS token.")] = False,
) -> None:
    """Show how tokenizers cut a text."""
    from rich.console import Console

    from entoscope.plots.terminal import print_tokens
    from entoscope.plots.tokens import tokenizations, tokens_figure

    tables = tokenizations(model or "gpt2", text, prepend_bos)
    print_tokens(tables, Console())
    if html:
        es.save_html(tokens_figure(tables), html)


@app.command()
def fit(
    corpus: Annotated[Path, Argument(help="A UTF-8 file of running text.")],
    folder: Annotated[Path, Argument(help="Where to write the translators.")],
    model: Model = "gpt2",
    max_tokens: Annotated[int, Option(help="How many tokens to use: at least 16 times the model's width.")] = 160_000,
    window: Annotated[int, Option(help="The tokens in a window.")] = 128,
    seed: Annotated[int, Option(help="Decides which windows are drawn.")] = 0,
    overwrite: Annotated[bool, Option("--overwrite", help="Replace translators that are in the folder.")] = False,
    device: Device = None,
) -> None:
    """Fit a tuned lens, and show its held-out KL beside the logit lens's."""
    from entoscope.translators.files import require_translator_folder

    corpus.open().close()
    require_translator_folder(folder)
    if (folder / "params.pt").exists() and not overwrite:
        raise FileExistsError(f"{folder} already holds translators. Choose another folder, or pass --overwrite.")
    fitted = es.fit_translators(model, corpus, max_tokens=max_tokens, window=window, seed=seed, device=device)
    es.save_translators(fitted, folder)
    print(f"KL in nats on {fitted.attrs['held_out_tokens']:,} held-out tokens\n\nstate  logit lens  tuned lens")
    for state, (logit, tuned) in enumerate(fitted["kl"].transpose("state", "lens").values):
        print(f"{state:5}  {logit:10.3f}  {tuned:10.3f}")
    print(
        f"\nSaved in {folder}. Use them with: entoscope lens --lens tuned --translators {folder} --model {model} TEXT"
    )


def _parse_indices(name: str, texts: list[str] | None) -> list[int] | None:
    indices: list[int] = []
    for part in ",".join(texts).split(",") if texts else ():
        match = re.fullmatch(r"\s*(-?\d{1,6})(?:\.\.(-?\d{1,6}))?\s*", part)
        if not match or int(match[2] or match[1]) < int(match[1]):
            raise ValueError(
                f"--{name} {part!r} is not an index. Write 3, -1, a list such as 0,5, or a rising range of one sign: "
                "2..6, -3..-1."
            )
        indices += range(int(match[1]), int(match[2] or match[1]) + 1)
    return list(dict.fromkeys(indices)) or None


def _refuse(options: dict[str, Any], cause: str) -> None:
    if given := [name for name, value in options.items() if value is not None]:
        raise ValueError(f"{cause}, so {given[0]} has no effect. Leave it out.")


def _in_command_words(message: str) -> str:
    """One printable line that names options where the library's message names arguments."""
    message = re.sub(r"\b(overwrite|truncate)=True", r"--\1", message)
    names = "top_k|batch_size|dtype|device|layer|head|neuron|position|generate|translators|max_tokens|window"
    message = re.sub(rf"\b({names})=", lambda match: f"--{match[1].replace('_', '-')} ", message)
    message = message.replace("sites=", "--site").replace("prepend_bos=False", "--no-prepend-bos")
    return "".join(c if c.isprintable() else repr(c)[1:-1] for c in " ".join(message.split()))


def main(arguments: list[str] | None = None) -> int:
    """Run a command. A user's mistake is one line on standard error."""
    os.environ.setdefault("TRANSFORMERS_VERBOSITY", "error")
    os.environ.setdefault("HF_HUB_VERBOSITY", "error")
    atexit.register(gc.freeze)  # or Python spends a third of a second on torch's objects as it exits
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # not every terminal's encoding has every token
    arguments = sys.argv[1:] if arguments is None else arguments
    try:
        return app(arguments or ["--help"], prog_name="entoscope", standalone_mode=False) or 0
    except typer.TyperException as error:
        message, status = f"{error.format_message().rstrip('.')}. See --help.", 2
    except OSError as error:
        message, status = f"{error.filename}: {error.strerror}." if error.filename else error.strerror or str(error), 1
    except (ValueError, MemoryError) as error:
        message, status = str(error), 1
    print(f"entoscope: {_in_command_words(message)}", file=sys.stderr)
    return status
