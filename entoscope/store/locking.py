"""One writer at a time for a store on a disk."""

import contextlib
import errno
import os
from collections.abc import Callable, Iterator

from filelock import FileLock, SoftFileLease, Timeout

from entoscope.store.location import Location, StoreError

_NO_FLOCK = (errno.ENOSYS, errno.ENOLCK, errno.ENOTSUP, errno.EOPNOTSUPP, errno.EINVAL, 524)  # 524: Linux's ENOTSUPP
_LEASE_SECONDS = 30.0


@contextlib.contextmanager
def locked(location: Location) -> Iterator[Callable[[], bool]]:
    """Yields a test of whether this writer is sure to be the only one. At a URL it never is."""
    if not location.is_local:
        yield lambda: False
        return
    location.beside("lock").parent.mkdir(parents=True, exist_ok=True)
    with contextlib.ExitStack() as stack:
        try:
            is_alone = _flock(location, stack) or _lease(location, stack)
        except Timeout as error:
            raise busy(location) from error
        yield is_alone


def busy(location: Location) -> StoreError:
    return StoreError(f"Store {location.name!r} is being written by another writer. Wait for it, or use another path.")


def _flock(location: Location, stack: contextlib.ExitStack) -> Callable[[], bool] | None:
    """None on a disk that has no such locks."""
    path = location.beside("lock")

    def remove() -> None:
        with contextlib.suppress(OSError):
            path.unlink()

    with path.open("a") as before:
        try:
            stack.enter_context(FileLock(path, blocking=False, fallback_to_soft=False))
        except OSError as error:
            if error.errno not in _NO_FLOCK:
                raise
            stack.callback(remove)
            return None
        # The last writer removes its lock file, and a lock on a removed file would keep no one out.
        if not os.fstat(before.fileno()).st_nlink:
            raise busy(location)
    stack.callback(remove)
    return lambda: True


def _lease(location: Location, stack: contextlib.ExitStack) -> Callable[[], bool]:
    """A file that its holder keeps touching. One that was killed on another machine is known only by waiting."""
    lease = SoftFileLease(location.beside("lease"), lease_duration=_LEASE_SECONDS, timeout=_LEASE_SECONDS * 1.2)
    stack.enter_context(lease)
    return lambda: lease.compromise is None
