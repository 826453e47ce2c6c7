"""`entoscope record`."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

import entoscope as es
from entoscope.cli.options import Bos, Device, Model, ModelDtype, Revision, Truncate, checkpoint, indices, parse_indices

Column = Annotated[str | None, Option(help="The column that holds the text. [default: text, prompt or messages]")]


def record(
    prompts: Annotated[Path, Argument(help="Text with one prompt a line, or .jsonl, .json, .csv, .tsv or .parquet.")],
    store: Annotated[str, Argument(help="The zarr path or URL to write.")],
    model: Model = "gpt2",
    column: Column = None,
    site: Annotated[list[str] | None, Option(help="What to keep. May be repeated. [default: resid.post]")] = None,
    layer: Annotated[list[str] | None, indices("layers")] = None,
    position: Annotated[list[str] | None, indices("positions")] = None,
    dtype: Annotated[str, Option(help="float32, or float16 for half the size.")] = "float32",
    overwrite: Annotated[bool, Option("--overwrite", help="Replace the store, once the new one is whole.")] = False,
    batch_size: Annotated[int | None, Option(help="The most prompts in a forward pass.")] = None,
    prepend_bos: Bos = None,
    truncate: Truncate = False,
    generate: Annotated[int, Option(help="Continue each prompt greedily for up to this many tokens.")] = 0,
    revision: Revision = None,
    model_dtype: ModelDtype = None,
    device: Device = None,
) -> None:
    """Record a file of prompts into a store. Run it again to resume."""
    if prompts.is_dir():
        raise ValueError(f"{prompts} is a folder, not a file of prompts. Give the prompts first, then the store.")
    texts = list(es.read_prompts(prompts, column))  # so that a faulty file is reported before the model loads
    cache = es.record(
        checkpoint(model, revision, model_dtype),
        texts,
        site,
        layer=parse_indices("layer", layer),
        position=parse_indices("position", position),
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
    counts = {"prompt": sizes["prompt_index"]}
    if "source_index" in sizes:
        counts |= {"encoder token": sizes["source_index"], "decoder position": sizes["token_index"]}
    else:
        counts["token"] = sizes["token_index"]
    print(f"{store} holds " + ", ".join(f"{n:,} {noun}{'s' * (n != 1)}" for noun, n in counts.items()) + ".")
