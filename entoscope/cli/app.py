"""The list of commands, and how a mistake is reported."""

import io
import os
import sys
from typing import Annotated, Any

import typer
from typer import Option
from typer.core import TyperCommand

import entoscope as es
from entoscope.cli.fit import fit
from entoscope.cli.info import info
from entoscope.cli.lens import lens
from entoscope.cli.patch import patch
from entoscope.cli.record import record
from entoscope.cli.run import run
from entoscope.cli.tokens import tokens
from entoscope.errors import spelled_as

app = typer.Typer(
    help="See what a transformer language model is thinking, in its own vocabulary.",
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)


def _show_version(asked: bool) -> None:
    if asked:
        print(f"entoscope {es.__version__}")
        raise typer.Exit


@app.callback()
def _options(
    version: Annotated[bool, Option("--version", callback=_show_version, help="Show the version.")] = False,
) -> None: ...


class _Command(TyperCommand):
    """Refuses a second value for an option that takes one, where typer would keep the last."""

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        *_, given = self.make_parser(ctx).parse_args(list(args))
        for option in given:
            if not option.multiple and given.count(option) > 1:
                ctx.fail(f"{' or '.join([*option.opts, *option.secondary_opts])} is given more than once. Keep one")
        return super().parse_args(ctx, args)


for command in (lens, patch, record, info, run, tokens, fit):
    app.command(cls=_Command)(command)


def _option_names() -> dict[str, str]:
    """The option that stands for each of the library's arguments."""
    commands = typer.main.get_group(app).commands.values()
    options = {p.name: p.opts[0] for command in commands for p in command.params if p.name and p.opts[0][0] == "-"}
    return options | {"sites": "--site"}


def _one_line(message: str) -> str:
    return "".join(c if c.isprintable() else repr(c)[1:-1] for c in " ".join(message.split()))


def main(arguments: list[str] | None = None) -> int:
    """Run a command. A user's mistake is one line on standard error."""
    os.environ.setdefault("TRANSFORMERS_VERBOSITY", "error")
    os.environ.setdefault("HF_HUB_VERBOSITY", "error")
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # not every terminal's encoding has every token
    arguments = sys.argv[1:] if arguments is None else arguments
    try:
        with spelled_as(_option_names()):
            return app(arguments or ["--help"], prog_name="entoscope", standalone_mode=False) or 0
    except typer.TyperException as error:
        message, status = f"{error.format_message().rstrip('.')}. See --help.", 2
    except OSError as error:
        message, status = f"{error.filename}: {error.strerror}." if error.filename else error.strerror or str(error), 1
    except (ValueError, MemoryError) as error:
        message, status = str(error), 1
    print(f"entoscope: {_one_line(message)}", file=sys.stderr)
    return status
