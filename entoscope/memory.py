"""How much memory is free, and giving it back."""

import ctypes
import functools
import platform
from pathlib import Path

import numpy as np
import psutil
from rich import filesize


def available_memory() -> int:
    """Free memory in bytes, within a container's limit if there is one."""
    free = psutil.virtual_memory().available
    limit = Path("/sys/fs/cgroup/memory.max")
    if limit.is_file() and (text := limit.read_text().strip()).isdigit():
        return min(free, int(text) - psutil.Process().memory_info().rss)
    return free


def require_memory(needed: float, what: str, remedy: str) -> None:
    """Refuse work that needs more bytes than are free."""
    if needed > (free := available_memory()):
        raise MemoryError(f"{what} needs {in_bytes(needed)}, and {in_bytes(free)} of memory is free. {remedy}")


@functools.cache
def keep_freed_memory() -> None:
    """Stop glibc from giving each tile or activation back to the system, only to page in the next.

    It keeps up to twice the largest block that it has freed (see M_MMAP_THRESHOLD in `man mallopt`).
    """
    np.empty(31 * 2**20, np.uint8)  # just under the most that counts; it is never touched


def release_freed_memory() -> None:
    """glibc keeps what is freed, and over many arrays of differing sizes its heap creeps up."""
    if platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).malloc_trim(0)


def in_bytes(count: float) -> str:
    return filesize.decimal(int(count))
