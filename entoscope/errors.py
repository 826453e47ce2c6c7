"""Checks on arguments, and the wording of errors."""

import contextlib
from collections.abc import Iterable, Iterator, Mapping
from contextvars import ContextVar
from numbers import Integral
from typing import Any

_options: ContextVar[Mapping[str, str] | None] = ContextVar("options", default=None)


@contextlib.contextmanager
def spelled_as(options: Mapping[str, str]) -> Iterator[None]:
    """Within this, errors call each of these arguments by its option on the command line."""
    token = _options.set(options)
    try:
        yield
    finally:
        _options.reset(token)


def argument(name: str, value: Any = ..., *, function: str = "") -> str:
    """An argument as the caller would write it: `top_k=0` in Python, and `--top-k 0` in a command.

    `function` is its name in Python, if that differs.
    """
    option = (_options.get() or {}).get(name)
    if option is None:
        return f"{function or name}={'' if value is ... else repr(value)}"
    if value is False:
        return option.replace("--", "--no-")
    return option if value is ... or value is True else f"{option} {value}"


def is_integer(value: Any) -> bool:
    return isinstance(value, Integral) and not isinstance(value, bool)


def require_count(name: str, value: Any, low: int = 1, high: int | None = None) -> int:
    """`value` as an int from `low` to `high`."""
    if not is_integer(value) or value < low or (high is not None and value > high):
        allowed = f"of at least {low}" if high is None else f"from {low} to {high}"
        raise ValueError(f"{argument(name, value)} is out of range. Give a whole number {allowed}.")
    return int(value)


def require_flag(name: str, value: Any) -> bool:
    if value not in (True, False):
        raise ValueError(f"{argument(name, value)} is not understood. Give True or False.")
    return bool(value)


def summarise(values: Iterable[Any]) -> str:
    """A list for an error message: `0 to 11`, or its first few members."""
    items = [item.item() if hasattr(item, "item") else item for item in values]
    if len(items) > 2 and set(map(type, items)) == {int} and items == list(range(items[0], items[0] + len(items))):
        return f"{items[0]} to {items[-1]}"
    return ", ".join(map(repr, items[:20])) + (", ..." if len(items) > 20 else "") or "none"


def first_line(error: BaseException) -> str:
    """The start of another library's message, to quote in one of ours."""
    first, *rest = str(error).strip().splitlines() or [type(error).__name__]
    line = f"{first.rstrip()} {rest[0].strip()[:200]}" if first.rstrip().endswith(":") and rest else first
    return line.rstrip(".!: ") + "."
