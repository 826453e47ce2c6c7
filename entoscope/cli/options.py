"""Options that several commands share."""

import re
from pathlib import Path
from typing import Annotated, Any

from typer import Option

Model = Annotated[str, Option(help="A Hugging Face name or a local folder.")]
Revision = Annotated[str | None, Option(help="The model's branch, tag or commit on the hub.")]
ModelDtype = Annotated[
    str | None, Option(help="float32, bfloat16, float16, or auto for the checkpoint's own. [default: float32]")
]
Device = Annotated[str | None, Option(help="Where to compute. By default CUDA if there is one.")]
Bos = Annotated[
    bool | None, Option("--prepend-bos/--no-prepend-bos", help="Start with a BOS token. By default as the model does.")
]
Truncate = Annotated[bool, Option("--truncate", help="Keep the start of a prompt that is longer than the context.")]


def checkpoint(model: str | None, revision: str | None, model_dtype: str | None) -> Any:
    """The model that the options name. It is loaded only once the rest of the command has been checked."""
    from entoscope.model.loading import Checkpoint

    return Checkpoint("gpt2" if model is None else model, revision, "float32" if model_dtype is None else model_dtype)


def require_outputs(html: Path | None, csv: Path | None = None) -> None:
    """Check the files to write, before any work is done."""
    from entoscope.plots.paths import require_output

    for name, path in (("html", html), ("csv", csv)):
        if path is not None:
            require_output(name, path, name.upper())
    if html and csv and html.resolve() == csv.resolve():
        raise ValueError(f"--html and --csv both name {html}. Give each a file of its own.")


def indices(what: str) -> Any:
    return Option(metavar="INDICES", help=f"Only these {what}: 3, -1, 0,5 or 2..6. May be repeated.")


def parse_indices(name: str, texts: list[str] | None) -> list[int] | None:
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


def refuse(options: dict[str, Any], cause: str) -> None:
    if given := [name for name, value in options.items() if value is not None]:
        raise ValueError(f"{cause}, so {given[0]} has no effect. Leave it out.")
