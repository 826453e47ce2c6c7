"""Where a store lies, and its root document: the one file that says what the store is and whether it is whole."""

import contextlib
import glob
import json
import os
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import fsspec
from fsspec.implementations.local import LocalFileSystem

from entoscope.errors import argument, first_line
from entoscope.files import write_text
from entoscope.hashing import digest
from entoscope.store.format import FORMAT, is_ours

Store = str | os.PathLike[str]
Root = dict[str, Any]

ROOT = "zarr.json"


class StoreError(ValueError):
    """A store is damaged, unfinished, too new, or not what the call needs."""


class Location:
    def __init__(self, store: Store) -> None:
        if not isinstance(store, str | os.PathLike) or not os.fspath(store):
            raise ValueError(f"{store!r} is not a store. Give a path or an fsspec URL.")
        self.name = os.fspath(store)
        with self.reaching():
            self.fs, self.path = fsspec.url_to_fs(self.name)
        self.is_local = isinstance(self.fs, LocalFileSystem)
        # fsspec lists files with forward slashes, on Windows too.
        self.path = Path(self.path).resolve().as_posix() if self.is_local else self.path.rstrip("/")
        self.url = self.path if self.is_local else self.name
        if not self.is_local and glob.has_magic(self.path):  # fsspec would take it for a pattern when deleting
            raise ValueError(f"Store {self.name!r} has *, ? or [ in its path. Choose a name without them.")

    def zarr_store(self, *, read_only: bool) -> Any:
        from zarr.storage import FsspecStore, LocalStore

        if self.is_local:
            return LocalStore(self.path, read_only=read_only)
        return FsspecStore.from_url(self.url, read_only=read_only)

    def exists(self) -> bool:
        self.fs.invalidate_cache()
        with self.reaching():
            return self.fs.exists(self.path)

    @contextlib.contextmanager
    def reaching(self) -> Iterator[None]:
        """Each backend has errors of its own for a missing package, credential or connection."""
        try:
            yield
        except (FileNotFoundError, NotADirectoryError):
            raise
        except Exception as error:
            remedy = "Check the path, and any credentials."
            raise StoreError(f"Store {self.name!r} cannot be reached: {first_line(error)} {remedy}") from error

    def files(self, *, top_level: bool = False) -> dict[str, int]:
        """The size of each file by its path within the store; or only of what lies at the top, folders too."""
        self.fs.invalidate_cache()
        with self.reaching():
            found = self.fs.find(self.path, detail=True, **({"maxdepth": 1, "withdirs": True} if top_level else {}))
        # A bucket's console marks a folder with an empty object whose name ends with a slash.
        return {
            name.removeprefix(self.path).lstrip("/"): entry["size"]
            for name, entry in found.items()
            if not name.endswith("/") and (name != self.path or entry["type"] == "file")
        }

    def read_root(self) -> Root | None:
        """None if no entoscope store is here."""
        try:
            with self.reaching():
                text = self.fs.cat_file(f"{self.path}/{ROOT}")
            root = json.loads(text)
        except (FileNotFoundError, NotADirectoryError):
            return None
        except (json.JSONDecodeError, UnicodeDecodeError) as error:
            remedy = "Copy it again; or delete the folder, and record it again."
            raise self.damaged(f"its {ROOT} is not valid JSON", remedy) from error
        attrs = root.get("attributes") if isinstance(root, dict) else None
        if not isinstance(attrs, dict) or "entoscope_format" not in attrs:
            return None
        if attrs["entoscope_format"] not in range(1, FORMAT + 1):
            raise StoreError(
                f"Store {self.name!r} has format {attrs['entoscope_format']!r}, and this entoscope reads up to "
                f"format {FORMAT}. Upgrade entoscope."
            )
        return root

    def write_root(self, root: Root, *, exclusive: bool = False) -> None:
        self.write(ROOT, json.dumps(root), exclusive=exclusive)

    def write(self, key: str, text: str, *, exclusive: bool = False) -> None:
        """With `exclusive`, a file that another writer got there first is left as it is."""
        if self.is_local:  # under a lock, so there is no other
            return write_text(Path(self.path, key), text)
        mode = "create" if exclusive else "overwrite"
        for pause in (0.2, 1, 0):
            try:
                return self.fs.pipe_file(f"{self.path}/{key}", text.encode(), mode=mode)
            except FileExistsError:
                return None
            except OSError as error:  # S3 asks for another try when two conditional writes overlap
                if not pause or "ConditionalRequestConflict" not in str(error.__cause__):
                    raise
                time.sleep(pause)

    def beside(self, role: str) -> Path:
        """A hidden neighbour of a local store."""
        return Path(self.path).with_name(f".{Path(self.path).name}.{role}")

    def damaged(self, cause: str, remedy: str = "") -> StoreError:
        remedy = remedy or f"Copy it again, or record it with {argument('overwrite', True)}."
        return StoreError(f"Store {self.name!r} is damaged: {cause}. {remedy}")


def root_checksum(root: Root) -> str:
    """It leaves out any groups that a user has added, which xarray lists in the root too."""
    attrs = {key: value for key, value in root["attributes"].items() if key != "store_checksum"}
    listed = (root.get("consolidated_metadata") or {}).get("metadata", {})
    ours = {path: node for path, node in listed.items() if is_ours(path, root)}
    return digest(json.dumps([attrs, ours], sort_keys=True))


def is_finished(root: Root) -> bool:
    return "store_checksum" in root["attributes"]
