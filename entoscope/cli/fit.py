"""`entoscope fit`."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

import entoscope as es
from entoscope.cli.options import Device, Model, ModelDtype, Revision, checkpoint
from entoscope.cli.record import Column


def fit(
    corpus: Annotated[Path, Argument(help="Running text, or .jsonl, .json, .csv, .tsv or .parquet.")],
    folder: Annotated[Path, Argument(help="Where to write the translators.")],
    model: Model = "gpt2",
    column: Column = None,
    max_tokens: Annotated[int, Option(help="How many tokens to use: at least 16 times the model's width.")] = 160_000,
    window: Annotated[int, Option(help="The tokens in a window.")] = 128,
    seed: Annotated[int, Option(help="Decides which windows are drawn.")] = 0,
    overwrite: Annotated[bool, Option("--overwrite", help="Replace translators that are in the folder.")] = False,
    revision: Revision = None,
    model_dtype: ModelDtype = None,
    device: Device = None,
) -> None:
    """Fit a tuned lens, and show its held-out KL beside the logit lens's."""
    from entoscope.text.reader import each_prompt
    from entoscope.translators.files import require_translator_folder

    texts = each_prompt(corpus, column, running=True)  # reads the start, so a fault shows before the model loads
    require_translator_folder(folder)
    if (folder / "params.pt").exists() and not overwrite:
        raise FileExistsError(f"{folder} already holds translators. Choose another folder, or pass --overwrite.")
    source = checkpoint(model, revision, model_dtype)
    fitted = es.fit_translators(source, texts, max_tokens=max_tokens, window=window, seed=seed, device=device)
    es.save_translators(fitted, folder)
    print(f"KL in nats on {fitted.attrs['held_out_tokens']:,} held-out tokens\n\nstate  logit lens  tuned lens")
    for state, (logit, tuned) in enumerate(fitted["kl"].transpose("state", "lens").values):
        print(f"{state:5}  {logit:10.3f}  {tuned:10.3f}")
    same = f"--model {model}" + f" --revision {revision}" * bool(revision)
    print(f"\nSaved in {folder}. Use them with: entoscope lens --lens tuned --translators {folder} {same} TEXT")
