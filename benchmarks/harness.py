"""Timing contenders side by side, and printing the result as a Markdown table."""

import gc
import statistics
import threading
import time
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np
import psutil

from entoscope.memory import release_freed_memory

Work = Callable[[], Any]


def seconds(work: Work) -> float:
    start = time.perf_counter()
    work()
    return time.perf_counter() - start


def fastest(variants: Iterable[Work]) -> Work:
    """A peer gets the best of its ways of doing the work."""
    return min(variants, key=lambda work: min(seconds(work), seconds(work)))


def medians(works: list[Work], rounds: int = 5, at_least: float = 2) -> list[float]:
    """The contenders take turns, so that a busy moment falls on all of them. Quick work gets more rounds."""
    gc.collect()
    gc.freeze()  # a search of every imported object takes 0.2 s, and can fall on one contender in each round
    times = [[seconds(work) for work in works] for _ in range(rounds)]
    while len(times) < 25 and np.sum(times) < at_least:
        times.append([seconds(work) for work in works])
    gc.unfreeze()
    return [statistics.median(column) for column in zip(*times, strict=True)]


def peak_megabytes(work: Work) -> float:
    """How far resident memory rises during `work`, its result included."""
    gc.collect()
    release_freed_memory()  # or memory that was freed earlier would hide the rise
    process, done = psutil.Process(), threading.Event()
    samples = [process.memory_info().rss]

    def watch() -> None:
        while not done.wait(0.001):
            samples.append(process.memory_info().rss)

    watcher = threading.Thread(target=watch)
    watcher.start()
    try:
        work()
    finally:
        done.set()
        watcher.join()
    return (max(samples) - samples[0]) / 1e6


def agree(ours: Any, theirs: Any, tolerance: float = 1e-4) -> None:
    np.testing.assert_allclose(np.ravel(ours), np.ravel(np.asarray(theirs)), atol=tolerance, rtol=0)


def show(time: float) -> str:
    return f"{time:.2f} s" if time >= 1 else f"{time * 1000:.3g} ms"


def header(title: str, *columns: str) -> None:
    print(f"\n### {title}\n")
    row(*columns)
    print("|---" * len(columns) + "|")


def row(*cells: object) -> None:
    print("| " + " | ".join(map(str, cells)) + " |", flush=True)


def race_header(title: str, peer: str = "TransformerLens") -> None:
    header(title, "work", "entoscope", peer, "speed-up", f"peak MB, entoscope / {peer}")


def race(name: str, ours: Work, peers: list[Work], *, tolerance: float = 1e-4, rounds: int = 5) -> list[float]:
    """Check that both give one answer, then time them."""
    peer = fastest(peers) if len(peers) > 1 else peers[0]
    agree(ours(), peer(), tolerance)
    times = medians([ours, peer], rounds)
    memory = f"{peak_megabytes(ours):.0f} / {peak_megabytes(peer):.0f}"
    row(name, *map(show, times), f"{times[1] / times[0]:.1f}x", memory)
    return times
