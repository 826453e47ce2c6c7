"""The process behind the `entoscope` command."""

import gc

from entoscope.cli import main


def program() -> int:
    """A command owns its process, so unlike the library it may tune the garbage collector."""
    gc.set_threshold(200_000)  # or a fifth of the time to import torch goes on searching it for garbage
    status = main()
    gc.freeze()  # and a third of a second more, on exit
    return status


if __name__ == "__main__":
    raise SystemExit(program())
