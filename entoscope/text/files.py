"""Text files, as people save them."""

import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any


def read_lines(path: Path) -> Iterator[str]:
    """The lines of a UTF-8 file, each with its newline. A BOM is dropped and CRLF becomes LF."""
    try:
        with path.open(encoding="utf-8-sig") as lines:
            for line in lines:
                if "\0" in line:
                    raise ValueError(f"{path} holds NUL bytes, so it is not UTF-8 text. Save it again as UTF-8.")
                yield line
    except UnicodeDecodeError as error:
        byte = error.object[error.start]
        raise ValueError(f"{path} is not UTF-8 (byte 0x{byte:02x} is invalid). Save it again as UTF-8.") from error


def read_prompts(path: Path) -> Iterator[Any]:
    """One prompt for each line that is not blank: plain text, or JSON Lines if the name ends in .jsonl or .ndjson."""
    is_json = path.suffix.lower() in (".jsonl", ".ndjson", ".json")
    for number, line in enumerate(read_lines(path), start=1):
        if line.strip():
            yield _json_prompt(line, f"Line {number} of {path}") if is_json else line.removesuffix("\n")


def _json_prompt(line: str, where: str) -> Any:
    remedy = 'Write each line as a JSON string, or an object with one of "text", "prompt" and "messages".'
    try:
        value = json.loads(line)
    except (json.JSONDecodeError, RecursionError) as error:
        raise ValueError(f"{where} is not JSON ({getattr(error, 'msg', 'it nests too deeply')}). {remedy}") from error
    if isinstance(value, dict):
        found = [item for key, item in value.items() if key.strip().lower() in ("text", "prompt", "messages")]
        if len(found) != 1:
            raise ValueError(f"{where} has the keys {list(value)}. {remedy}")
        value = found[0]
    if not (isinstance(value, str) or (isinstance(value, list) and all(isinstance(x, dict | int) for x in value))):
        raise ValueError(f"{where} holds {json.dumps(value)[:60]}, which is not a prompt. {remedy}")
    return value
