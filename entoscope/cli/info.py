"""`entoscope info`."""

from typing import Annotated

from typer import Argument, Option

import entoscope as es


def info(
    store: Annotated[str, Argument(help="A zarr path or URL.")],
    verify: Annotated[bool, Option("--verify", help="Also check every chunk for damage.")] = False,
) -> None:
    """Say what a store holds."""
    from entoscope.cache.summary import describe_store

    print(describe_store(store))
    if verify:
        es.verify_store(store)
        print("Every chunk is present and passes its checksum.")
