"""Who may write to a path, and how a store gets there whole.

A writer first claims the path with a root document that holds its recipe. Only a writer with the same recipe may
add to it, and that one writes the same chunks, but for rounding. On a disk a lock keeps out even that one, and a
replacement is built beside the old store and then renamed into place. No writer deletes what another may be writing.
"""

import contextlib
import errno
import re
import shutil
import uuid
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

import xarray as xr

from entoscope.errors import argument
from entoscope.files import cause_of, file_in_the_way
from entoscope.store.format import FORMAT, is_ours, require_cache
from entoscope.store.location import ROOT, Location, Root, Store, StoreError, is_finished
from entoscope.store.locking import busy, locked
from entoscope.store.numbering import require_whole
from entoscope.store.reading import plain
from entoscope.store.recipes import Recipe, differences
from entoscope.store.writer import StoreWriter

_ZARR_FILE = re.compile(r".+/(zarr\.json|c(/\d+)+)")
_PARTIAL = r"[^/]*\.[0-9a-f]{32}\.partial"
_LITTER = re.compile(rf"(.*/)?({_PARTIAL}|\._[^/]+|\.DS_Store|Thumbs\.db|desktop\.ini|[^/]*_\$folder\$)")


def save_cache(cache: xr.DataTree, store: Store, *, overwrite: bool = False) -> None:
    """Write `cache` to a zarr path or URL. With `overwrite`, it replaces the store there once it is whole.

    Example:
        >>> es.save_cache(es.record("gpt2", "Hello world", layer=0), "saved.zarr", overwrite=True)
        >>> es.open_cache("saved.zarr").attrs["model"]
        'gpt2'
    """
    require_cache(cache)
    cache, location = plain(cache), Location(store)
    for node in cache.subtree:
        require_whole(node)
    attrs = {str(key): value for key, value in cache.attrs.items() if not str(key).startswith(("opened_", "store_"))}
    with write_store(location, attrs, {"saved": uuid.uuid4().hex}, overwrite, resumable=False) as writer:
        writer.write_nodes({node.path: node.to_dataset(inherit=False) for node in cache.subtree})


def check_destination(location: Location, overwrite: bool, recipe: Recipe | None = None) -> bool:
    """Refuse a path that this write would harm. Returns whether it holds the finished store of `recipe`."""
    if "http" in location.fs.protocol:
        if overwrite or (root := location.read_root()) is None or not is_finished(root):
            raise StoreError(f"Store {location.name!r} cannot be written over HTTP. Write to a folder or a bucket.")
    elif location.is_local and (file := file_in_the_way(Path(location.path).parent)):
        raise FileExistsError(f"Store {location.name!r} would lie inside the file {file}. Choose another path.")
    elif not location.exists():
        return False
    elif (root := location.read_root()) is None:
        names = location.files(top_level=True)
        if (root := location.read_root()) is None:  # or else another writer has just claimed it
            _require_only_ours(location, names, None)
            return False
    if overwrite:
        _require_only_ours(location, location.files(), root)
        if not location.is_local and not _may_resume(root, recipe):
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
        remedy = f"pass {argument('overwrite', True)} to replace it" if location.is_local else "delete this one"
        raise FileExistsError(f"Store {location.name!r} already holds {cause}. Choose another path, or {remedy}.")
    return is_finished(root)


def _require_only_ours(location: Location, names: Mapping[str, int], root: Root | None) -> None:
    for name in names:
        is_known = root and (name == ROOT or (is_ours(name, root) and _ZARR_FILE.fullmatch(name)))
        if not is_known and not _LITTER.fullmatch(name):
            what = f"holds {name!r}, which is not part of an entoscope store" if name else "is a file"
            raise FileExistsError(f"{location.name!r} {what}, so it was left untouched. Choose another path.")


def _may_resume(root: Root, recipe: Recipe | None) -> bool:
    """A recipe that is not yet known may turn out to be the store's."""
    return not is_finished(root) and not (recipe and _is_another(root, recipe))


def _is_another(root: Root, recipe: Recipe) -> bool:
    return bool(differences(root["attributes"].get("store_recipe", {}), recipe))


@contextlib.contextmanager
def write_store(
    location: Location, attrs: Mapping[str, Any], recipe: Recipe, overwrite: bool, *, resumable: bool = True
) -> Iterator[StoreWriter]:
    """A writer for `location`. What it wrote is sealed on success, and otherwise kept for a later call to resume."""
    check_destination(location, overwrite, recipe)
    with _naming_failures(location, resumable), locked(location) as is_alone:
        _finish_swap(location)
        check_destination(location, overwrite, recipe)
        root = location.read_root() if overwrite and location.is_local else None
        draft = _draft_for(location, recipe) if root and not _may_resume(root, recipe) else location
        is_new = _claim(draft, attrs, recipe)

        def claim_afresh() -> None:
            _require_alone(location, is_alone)
            _remove(draft)
            _claim(draft, attrs, recipe)

        try:
            writer = StoreWriter(draft, location.name, claim_afresh if overwrite and draft.is_local else None)
            yield writer
            writer.finish()
        except BaseException as error:
            # No one can join a write that is not resumable. After a ValueError, the same call would fail again.
            is_private = is_alone() if draft.is_local else not resumable
            if is_new and is_private and (not resumable or isinstance(error, ValueError)):
                _remove(draft)
            raise
        if is_alone():
            for name in filter(re.compile(f"(.*/)?{_PARTIAL}").fullmatch, draft.files()):
                Path(draft.path, name).unlink(missing_ok=True)
        if draft is not location:
            _require_alone(location, is_alone)
            check_destination(location, overwrite)
            Path(location.path).rename(location.beside("old"))
            Path(draft.path).rename(location.path)
            _remove(Location(location.beside("old")))


@contextlib.contextmanager
def _naming_failures(location: Location, resumable: bool) -> Iterator[None]:
    """The system would name a lock, a draft or a chunk, and the caller knows none of them."""
    try:
        yield
    except FileExistsError:
        raise
    except OSError as error:
        remedy = "Mend the cause, and make the same call again" + " to resume from what was written" * resumable
        if location.is_local and error.errno in (errno.EACCES, errno.EPERM, errno.EROFS):
            remedy = "It and the folder that it lies in must be writable. Choose another path, or make them so"
        message = f"Store {location.name!r} could not be written: {cause_of(error)} {remedy}."
        raise OSError(error.errno, message) from error


def _require_alone(location: Location, is_alone: Callable[[], bool]) -> None:
    if not is_alone():
        raise busy(location)


def _claim(location: Location, attrs: Mapping[str, Any], recipe: Recipe) -> bool:
    """Returns whether the store is new. One that was begun in an older format is finished in that format."""
    store_id = uuid.uuid4().hex
    if location.read_root() is None:
        attributes = {**attrs, "entoscope_format": FORMAT, "store_id": store_id, "store_recipe": recipe}
        location.write_root({"zarr_format": 3, "node_type": "group", "attributes": attributes}, exclusive=True)
    check_destination(location, False, recipe)
    return (location.read_root() or {})["attributes"]["store_id"] == store_id


def _draft_for(location: Location, recipe: Recipe) -> Location:
    draft = Location(location.beside("new"))
    draft.name = location.name
    if (root := draft.read_root()) and _is_another(root, recipe):
        _remove(draft)
    return draft


def _remove(location: Location) -> None:
    """The root goes last, so that what a kill leaves is still known for a store, and no one claims it meanwhile."""
    if not location.is_local:
        if paths := [f"{location.path}/{name}" for name in location.files() if name != ROOT]:
            location.fs.rm(paths)
        return location.fs.rm(f"{location.path}/{ROOT}")
    for folder in filter(Path.is_dir, list(Path(location.path).iterdir())):
        shutil.rmtree(folder, ignore_errors=True)  # macOS removes a `._` file along with its own, under rmtree's feet
    Path(location.path, ROOT).unlink(missing_ok=True)
    shutil.rmtree(location.path)


def _finish_swap(location: Location) -> None:
    """Put back the old store if a writer died between its two renames."""
    if location.is_local and (old := location.beside("old")).exists():
        if location.exists():
            _remove(Location(old))
        else:
            old.rename(location.path)
