"""`entoscope fit`."""

from pathlib import Path
from typing import Annotated, Literal

from typer import Argument, BadParameter, Option

import entoscope as es
from entoscope.cli.options import Device, Model, ModelDtype, Revision, checkpoint
from entoscope.cli.record import Column

_TEXT_SUFFIXES = (".txt", ".jsonl", ".json", ".csv", ".tsv", ".parquet")


def fit(
    paths: Annotated[
        list[Path],
        Argument(
            metavar="[CORPUS] DESTINATION",
            help="Running text, or .jsonl, .json, .csv, .tsv or .parquet; without it, a decoder's own text is sampled. "
            "Then where to write: a folder for a tuned lens, or a file for a Jacobian lens.",
        ),
    ],
    model: Model = "gpt2",
    method: Annotated[Literal["tuned", "jacobian"], Option(help="Which lens to fit.")] = "tuned",
    column: Column = None,
    max_tokens: Annotated[
        int | None, Option(help="How many tokens to use. A tuned lens takes 160,000, and a Jacobian lens 256.")
    ] = None,
    window: Annotated[int, Option(help="The tokens in a window.")] = 128,
    seed: Annotated[int | None, Option(help="Decides which windows are drawn or sampled.  [default: 0]")] = None,
    overwrite: Annotated[bool, Option("--overwrite", help="Replace translators that are there.")] = False,
    revision: Revision = None,
    model_dtype: ModelDtype = None,
    device: Device = None,
) -> None:
    """Fit a tuned lens, and show its held-out KL beside the logit lens's. Or fit a Jacobian lens."""
    from entoscope.text.reader import each_prompt

    *corpus, destination = paths
    if len(corpus) > 1:
        raise BadParameter(f"{len(paths)} paths were given. Give at most one file of text, and then where to write")
    if not corpus and column is not None:
        raise ValueError(f"--column {column} is for a table, and none was given. Give one, or leave it out.")
    if not corpus and _looks_like_text(destination):
        raise ValueError(
            f"{destination} looks like text, and a lone path is where to write. Add a destination after it, or give "
            "only a destination to fit on the model's own text."
        )
    # This reads the start, so a fault shows before the model loads.
    texts = each_prompt(corpus[0], column, running=True) if corpus else None
    _require_destination(destination, method, overwrite)
    source = checkpoint(model, revision, model_dtype)
    fitted = es.fit_translators(
        source, texts, method=method, max_tokens=max_tokens, window=window, seed=seed, device=device
    )
    es.save_translators(fitted, destination)
    if method == "tuned":
        unit = "masks" if "held_out_masks" in fitted.attrs else "tokens"
        print(f"KL in nats on {fitted.attrs[f'held_out_{unit}']:,} held-out {unit}\n\nstate  logit lens  tuned lens")
        for state, (logit, tuned) in enumerate(fitted["kl"].transpose("state", "lens").values):
            print(f"{state:5}  {logit:10.3f}  {tuned:10.3f}")
        print()
    same = f"--model {model}" + f" --revision {revision}" * bool(revision)
    print(f"Saved in {destination}. Use them with: entoscope lens --lens tuned --translators {destination} {same} TEXT")


def _require_destination(path: Path, method: str, overwrite: bool) -> None:
    from entoscope.translators.files import require_jacobian_file, require_translator_folder

    if method == "tuned":
        require_translator_folder(path)
    elif path.is_dir():
        raise IsADirectoryError(f"{path} is a folder, and a Jacobian lens is one file. Give a name such as lens.pt.")
    else:
        require_jacobian_file(path)
    if (path / "params.pt" if method == "tuned" else path).exists() and not overwrite:
        raise FileExistsError(f"{path} already holds translators. Choose another path, or pass --overwrite.")


def _looks_like_text(path: Path) -> bool:
    """A file that is no lens, or else a name that a corpus would have."""
    from entoscope.translators.files import require_jacobian_file

    if not path.is_file():
        return not path.is_dir() and path.suffix.lower() in _TEXT_SUFFIXES
    try:
        require_jacobian_file(path)
    except FileExistsError:
        return True
    return False
