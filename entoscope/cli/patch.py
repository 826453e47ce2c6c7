"""`entoscope patch`."""

import itertools
from pathlib import Path
from typing import Annotated, Any, Literal

from typer import Argument, Option

import entoscope as es
from entoscope.cli.options import Bos, Device, Model, ModelDtype, Revision, checkpoint, require_outputs


def patch(
    clean: Annotated[str, Argument(help="The text whose activations are taken.")],
    corrupt: Annotated[str, Argument(help="The text into whose run they are written. It has as many tokens.")],
    target: Annotated[str, Option(help="The answer to measure, by its exact text, with any leading space.")],
    versus: Annotated[str | None, Option(help="Another answer, whose value is subtracted.")] = None,
    site: Annotated[str, Option(help="What to patch. Heads or experts are patched one at a time.")] = "resid.pre",
    measure_at: Annotated[
        int | None, Option(help="The position that is measured. By default the last, or a masked model's mask token.")
    ] = None,
    method: Annotated[
        Literal["exact", "gradient"], Option(help="gradient estimates every cell from one backward pass.")
    ] = "exact",
    html: Annotated[Path | None, Option(help="Also write the grid as a page.")] = None,
    csv: Annotated[Path | None, Option(help="Also write the effects as CSV.")] = None,
    model: Model = "gpt2",
    prepend_bos: Bos = None,
    revision: Revision = None,
    model_dtype: ModelDtype = None,
    device: Device = None,
) -> None:
    """Show which of a clean run's activations restore its answer in a corrupt run."""
    require_outputs(html, csv)

    from entoscope.interventions.runs import run_of
    from entoscope.model.forms import as_model
    from entoscope.plots.style import show_spaces
    from entoscope.sites import find_site

    row = find_site(site)
    live = as_model(checkpoint(model, revision, model_dtype), device)
    run = run_of(live, [clean, corrupt], live.encoder(None), prepend_bos)
    cut = [show_spaces("|".join(run.vocabulary.labels(ids))) for ids in run.sources or run.inputs]
    lengths = run.along(row, row.axes[-1]).lengths
    if lengths[0] != lengths[1]:
        raise ValueError(
            f"The clean prompt has {lengths[0]} tokens, '{cut[0]}', and the corrupt one has {lengths[1]}, "
            f"'{cut[1]}', so their positions do not match. Reword one until both have as many; `entoscope tokens` "
            "shows how a text is cut."
        )
    answers = _common_start(run, live.vocab, target, versus) if live.kind == "encoder-decoder" else None
    cache = es.record(live, [clean], row.name, answers=answers, prepend_bos=prepend_bos)
    measure: dict[str, Any] = {"target": target, "versus": versus, "measure_at": measure_at, "prepend_bos": prepend_bos}
    unedited = es.patch(live, [clean], add=es.place(0, row.name), **measure)["baseline"].item()
    over = ["layer"] * row.layered + [row.axes[0] if row.axes[0] in ("head", "expert") else "position"]
    result = es.patch(live, [corrupt], replace=es.activations(cache, row.name), over=over, method=method, **measure)
    _show(result.isel(prompt=0), unedited, cut, html, csv)
    if method == "gradient":
        print("\nThese are first-order estimates. Confirm them with --method exact.")


def _common_start(run: Any, vocab: int, *texts: str | None) -> list[int] | None:
    """The tokens that the decoder reads on its way to either answer, which are patched along with its start."""
    spellings = [run.vocabulary.spelling(text, run.inputs[0], vocab)[:-1] for text in texts if text is not None]
    shared = itertools.takewhile(lambda tokens: len(set(tokens)) == 1, zip(*spellings, strict=False))
    return [int(tokens[0]) for tokens in shared] or None


def _show(result: Any, clean: float, cut: list[str], html: Path | None, csv: Path | None) -> None:
    from rich.console import Console

    from entoscope.configs.table import csv_text, effects_table
    from entoscope.files import write_text
    from entoscope.plots.style import printable
    from entoscope.plots.terminal import print_effects

    values, metric = {"clean": clean, "corrupt": result["baseline"].item()}, result.attrs["metric"]
    metric += "_difference" * ("versus" in result.coords)
    result = result.drop_vars("baseline")
    if html:  # a figure names its scalar coordinates
        es.save_html(es.plot_effects(result.assign_coords({k: round(v, 2) for k, v in values.items()})), html)
    if csv:
        write_text(csv, csv_text(effects_table(result).assign(**values, metric=metric, method=result.attrs["method"])))
    for (name, value), tokens in zip(values.items(), cut, strict=True):
        print(f"{name + ':':<8} {metric.replace('_', ' ')} {value:6.2f}  {printable(tokens)}")
    print()
    print_effects(result, Console())
