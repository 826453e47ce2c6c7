"""`entoscope tokens`."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

import entoscope as es
from entoscope.cli.options import require_outputs


def tokens(
    text: Annotated[str, Argument(help="The text to cut.")],
    model: Annotated[list[str] | None, Option(help="Whose tokenizer. May be repeated. [default: gpt2]")] = None,
    html: Annotated[Path | None, Option(help="Also write the figure as a page.")] = None,
    prepend_bos: Annotated[bool, Option("--prepend-bos", help="Start with a BOS token.")] = False,
) -> None:
    """Show how tokenizers cut a text."""
    require_outputs(html)

    from rich.console import Console

    from entoscope.plots.terminal import print_tokens
    from entoscope.plots.tokens import tokenizations, tokens_figure

    tables = tokenizations(model or "gpt2", text, prepend_bos)
    print_tokens(tables, Console())
    if html:
        es.save_html(tokens_figure(tables), html)
