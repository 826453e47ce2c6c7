"""A store's recipe says how it was made, so that only the same call may finish it or take it for its result."""

from collections.abc import Mapping
from typing import Any

Recipe = Mapping[str, Any]

# Format 1 kept none of these, and their absence is no difference.
_ADDED_LATER = ("settings", "libraries", "end tokens")


def differences(held: Recipe, wanted: Recipe) -> list[str]:
    """The names of what differs."""
    found = [key for key in wanted if key not in _ADDED_LATER and held.get(key) != wanted[key]]
    if "end tokens" in held and held["end tokens"] != wanted.get("end tokens"):
        found.append("end tokens")
    old, new = held.get("settings", {}), wanted.get("settings", {})
    # Other versions of a model's libraries add and drop settings, so then only those that both have can be compared.
    names = old.keys() | new.keys() if held.get("libraries") == wanted.get("libraries") else old.keys() & new.keys()
    changed = sorted(name for name in names if old.get(name) != new.get(name))
    if changed and "model" not in found:
        found.insert(0, f"model settings or weights ({', '.join(changed[:3])})")
    return found
