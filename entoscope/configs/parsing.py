"""A YAML or JSON file as plain values, within limits on its size."""

import json
from pathlib import Path
from typing import Any

import yaml

from entoscope.text.files import read_lines

MOST_BYTES = 1_000_000
MOST_VALUES = 1_000_000


class _TextLoader(yaml.SafeLoader):
    """Leaves every scalar but null as the text that was typed, so that `prompt: 1.50` and `prompt: no` survive."""

    yaml_implicit_resolvers = {  # noqa: RUF012
        first: [(tag, pattern) for tag, pattern in resolvers if tag.endswith((":null", ":merge"))]
        for first, resolvers in yaml.SafeLoader.yaml_implicit_resolvers.items()
    }


def parse_file(path: Path) -> Any:
    if (size := path.stat().st_size) > MOST_BYTES:
        raise ValueError(f"{path} has {size:,} bytes, and a config file may have 1 MB. Split it, or use ranges.")
    lines = list(read_lines(path))
    try:
        return _parse("".join(lines), path)
    except (yaml.YAMLError, json.JSONDecodeError) as error:
        mark = getattr(error, "problem_mark", None)
        cause = f"{getattr(error, 'problem', '')} in line {mark.line + 1}" if mark else error
        if any("\xa0" in line for line in lines):
            cause = f"{cause}; it has no-break spaces, which YAML takes for letters"
        raise ValueError(f"{path} cannot be parsed: {cause}. Indent with spaces, and quote the prompt.") from error
    except RecursionError as error:
        raise ValueError(f"{path} nests without end, or far too deeply. Remove any alias to itself.") from error


def _parse(text: str, path: Path) -> Any:
    if path.suffix.lower() == ".json":
        return json.loads(text, object_pairs_hook=_without_repeats)
    loader = _TextLoader(text)
    root = loader.get_single_node()
    if root and _expanded_size(root, {}) > MOST_VALUES:
        raise ValueError(f"{path} expands through its aliases to over {MOST_VALUES:,} values. Use fewer aliases.")
    return root and loader.construct_document(root)


def _expanded_size(node: yaml.Node, known: dict[int, int]) -> int:
    """How many values `node` stands for, found without expanding it."""
    if id(node) not in known:
        children = [] if isinstance(node, yaml.ScalarNode) else node.value
        if isinstance(node, yaml.MappingNode):
            _without_repeats([(key.value, value) for key, value in children if isinstance(key, yaml.ScalarNode)])
            children = [child for pair in children for child in pair]
        known[id(node)] = 1 + sum(_expanded_size(child, known) for child in children)
    return known[id(node)]


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    mapping: dict[str, Any] = {}
    for key, value in pairs:
        if key in mapping:
            raise ValueError(f"The key {key!r} appears twice in one mapping, and one would be lost. Keep one.")
        mapping[key] = value
    return mapping
