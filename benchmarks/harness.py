"""Timing contenders side by side, and printing the result as a Markdown table."""

import gc
import statistics
import threading
import time
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np
import psutil

from benchmarks.product import on_our_product
from entoscope.memory import release_freed_memory

Work = Callable[[], Any]


def seconds(work: Work) -> float:
    start = time.perf_counter()
    work()
    return time.perf_counter() - start


def fastest(variants: Iterable[Work]) -> Work:
    """A peer gets the best of its ways of doing the work."""
    first, *others = variants
    if not others:
        return first
    first()  # whichever comes first would pay for warming up
    return min(first, *others, key=lambda work: time if (time := seconds(work)) > 1 else min(time, seconds(work)))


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
    columns = peer, "speed-up", "the peer on our product", "speed-up", f"peak MB, entoscope / {peer}"
    header(title, "work", "entoscope", *columns)


def race(name: str, ours: Work, peers: list[Work], **options: Any) -> None:
    races({name: ours}, peers, **options)


def races(ours: dict[str, Work], peers: list[Work], *, tolerance: float = 1e-4, rounds: int = 5) -> None:
    """Check that all give one answer, then time them. The peer is timed once, in its best way on each product."""
    best = [fastest(peers), fastest(map(on_our_product, peers))]
    first, *others = (work() for work in (*best, *ours.values()))
    for other in others:
        agree(other, first, tolerance)
    *times, plain, helped = medians([*ours.values(), *best], rounds)
    memory = peak_megabytes(best[0])
    for (name, work), own in zip(ours.items(), times, strict=True):
        row(name, show(own), *against(own, plain, helped), f"{peak_megabytes(work):.0f} / {memory:.0f}")


def against(ours: float, *peers: float) -> list[str]:
    """Each peer's time, and our speed-up."""
    return [text for time in peers for text in (show(time), f"{time / ours:.{int(time < 10 * ours)}f}x")]
