"""`entoscope run`."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from entoscope.cli.options import Bos, Device, ModelDtype, Revision, refuse


def run(
    config: Annotated[Path, Argument(help="A YAML or JSON file of named runs, or a run's own config.json.")],
    entry: Annotated[str | None, Argument(help="The run to do. By default all of them.")] = None,
    out: Annotated[Path, Option(help="Each run writes OUT/ENTRY/.")] = Path("runs"),
    model: Annotated[str | None, Option(help="A name or folder. By default the entry's, or else gpt2.")] = None,
    cache: Annotated[str | None, Option(help="Read this store, with no model.")] = None,
    prepend_bos: Bos = None,
    revision: Revision = None,
    model_dtype: ModelDtype = None,
    device: Device = None,
) -> None:
    """Do the runs in a config file."""
    from entoscope.configs.batch import run_file

    if cache is not None:
        refuse(
            {"--model": model, "--revision": revision, "--model-dtype": model_dtype},
            "--cache reads a run that is already recorded",
        )
    given = {"model": model, "revision": revision, "model_dtype": model_dtype, "cache": cache}
    origin = {name: value for name, value in given.items() if value is not None}
    run_file(config, entry, out, origin, prepend_bos, device)
