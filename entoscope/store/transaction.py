"""Who may write to a path, and how a store gets there whole.

A writer first claims the path with a root document that holds its recipe. Only a writer with the same recipe may
add to it, and that one writes the same chunks. On a disk a lock keeps out even that one, and a replacement is built
beside the old store and then renamed into place.
"""

import contextlib
import os
import re
import shutil
import uuid
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import xarray as xr
from filelock import FileLock, Timeout

from entoscope.errors import argument
from entoscope.store.format import NODES, require_cache
from entoscope.store.location import Location, Store, StoreError
from entoscope.store.reading import plain
from entoscope.store.recipes import Recipe, differences
from entoscope.store.writer import StoreWriter

_NODES = "|".join(NODES)
_OUR_FILE = re.compile(rf"(({_NODES})/(.+/)?)?zarr\.json|({_NODES})/.+/c(/\d+)+")
_LITTER = re.compile(r"(.*/)?([^/]*\.[0-9a-f]{32}\.partial|\.DS_Store|Thumbs\.db)")


def save_cache(cache: xr.DataTree, store: Store, *, overwrite: bool = False) -> None:
    """Write `cache` to a zarr path or URL. With `overwrite`, it replaces the store there once it is whole."""
    require_cache(cache)
    cache, location = plain(cache), Location(store)
    attrs = {str(key): value for key, value in cache.attrs.items() if not str(key).startswith(("opened_", "store_"))}
    with write_store(location, attrs, {"saved": uuid.uuid4().hex}, overwrite, resumable=False) as writer:
        writer.write_nodes({node.path: node.to_dataset(inherit=False) for node in cache.subtree})


def check_destination(location: Location, overwrite: bool, recipe: Recipe | None = None) -> bool:
    """Refuse a path that this write would harm. Returns whether it holds the finished store of `recipe`."""
    if not location.exists():
        return False
    root = location.read_root()
    if root is None or overwrite:
        names = location.files(top_level=root is None)
        foreign = [name for name in names if not ((root and _OUR_FILE.fullmatch(name)) or _LITTER.fullmatch(name))]
        if foreign:
            what = f"holds {foreign[0]!r}, which is not part of an entoscope store" if foreign[0] else "is a file"
            raise FileExistsError(f"{location.name!r} {what}, so it was left untouched. Choose another path.")
    if root is None:
        return False
    if overwrite and not location.is_local:
        raise StoreError(
            f"Store {location.name!r} cannot be replaced safely, since its backend cannot rename a folder at once. "
            f"Write to a new path instead of passing {argument('overwrite', True)}."
        )
    if overwrite or recipe is None:
        return False
    held = root["attributes"].get("store_recipe", {})
    if differing := differences(held, recipe):
        cause = "a cache" if "saved" in (*held, *recipe) else f"a recording with different {', '.join(differing)}"
        if "model" in differing and "saved" not in (*held, *recipe):
            cause += " (other weights or another dtype; and a run with your own hooks never counts as the same)"
        remedy = f", or pass {argument('overwrite', True)} to replace it" if location.is_local else ""
        raise FileExistsError(f"Store {location.name!r} already holds {cause}. Choose another path{remedy}.")
    return "store_checksum" in root["attributes"]


@contextlib.contextmanager
def write_store(
    location: Location, attrs: Mapping[str, Any], recipe: Recipe, overwrite: bool, *, resumable: bool = True
) -> Iterator[StoreWriter]:
    """A writer for `location`. What it wrote is sealed on success, and otherwise kept for a later call to resume."""
    check_destination(location, overwrite, recipe)
    with _locked(location):
        check_destination(location, overwrite, recipe)
        draft = _draft_for(location, recipe) if overwrite and location.read_root() else location
        is_new = _claim(draft, attrs, recipe)
        try:
            writer = StoreWriter(draft, location.name)
            yield writer
            writer.finish()
        except BaseException as error:
            if is_new and (not resumable or isinstance(error, ValueError)):  # the same call would fail again
                draft.fs.rm(draft.path, recursive=True)
            elif isinstance(error, OSError) and not isinstance(error, FileExistsError):
                raise OSError(
                    error.errno,
                    f"Writing store {location.name!r} stopped: {error.strerror or error}. What was written is kept: "
                    "mend the cause, and make the same call again to resume",
                ) from error
            raise
        if draft.is_local:
            for name in filter(_LITTER.fullmatch, draft.files()):
                Path(draft.path, name).unlink()
        if draft is not location:
            check_destination(location, overwrite)
            Path(location.path).rename(location.beside("old"))
            Path(draft.path).rename(location.path)
            shutil.rmtree(location.beside("old"))


def _claim(location: Location, attrs: Mapping[str, Any], recipe: Recipe) -> bool:
    """Returns whether the store is new."""
    store_id = uuid.uuid4().hex
    if location.read_root() is None:
        attributes = {**attrs, "store_id": store_id, "store_recipe": recipe}
        with contextlib.suppress(FileExistsError):
            location.write_root({"zarr_format": 3, "node_type": "group", "attributes": attributes}, exclusive=True)
    check_destination(location, False, recipe)
    return (location.read_root() or {})["attributes"]["store_id"] == store_id


def _draft_for(location: Location, recipe: Recipe) -> Location:
    draft = Location(location.beside("new"))
    root = draft.read_root()
    if root and root["attributes"]["store_recipe"] != recipe:
        shutil.rmtree(draft.path)
    return draft


@contextlib.contextmanager
def _locked(location: Location) -> Iterator[None]:
    if not location.is_local:
        yield
        return
    path = location.beside("lock")
    busy = StoreError(f"Store {location.name!r} is being written by another writer. Wait for it, or use another path.")
    path.parent.mkdir(parents=True, exist_ok=True)
    try:
        with path.open("a") as before, FileLock(path, blocking=False):
            # The last writer removes its lock file, and a lock on a removed file would keep no one out.
            if not os.fstat(before.fileno()).st_nlink:
                raise busy
            try:
                _finish_swap(location)
                yield
            finally:
                with contextlib.suppress(OSError):
                    path.unlink()
    except Timeout as error:
        raise busy from error


def _finish_swap(location: Location) -> None:
    """Put back the old store if a writer died between its two renames."""
    old = location.beside("old")
    if old.exists() and location.exists():
        shutil.rmtree(old)
    elif old.exists():
        old.rename(location.path)
