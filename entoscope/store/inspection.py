"""Whether all of a store is sound."""

from entoscope.progress import progress_bar
from entoscope.store.location import Store
from entoscope.store.reading import open_cache
from entoscope.store.writer import pieces


def verify_store(store: Store, *, progress: bool | None = None) -> None:
    """Read every chunk of a store, and raise `StoreError` at the first that is missing or fails its checksum.

    `progress` is as in `record`.

    Example:
        >>> _ = es.record("gpt2", "Hello world", layer=0, store="hello.zarr")
        >>> es.verify_store("hello.zarr") is None  # it is whole
        True
    """
    variables = [variable for node in open_cache(store).subtree for variable in node.data_vars.variables.values()]
    with progress_bar(progress, "Verifying", sum(variable.nbytes for variable in variables), "B") as bar:
        for variable in variables:
            for key in pieces(variable, variable.encoding["preferred_chunks"]):
                bar.update(variable.isel(key).values.nbytes)
