"""Whether a model object is the checkpoint that its name gives. It does not remember its revision, or its training."""

import json
from pathlib import Path

import torch
from torch import Tensor, nn

_SAMPLE = 64  # numbers from the start of each matrix


def published_as(name: str, model: nn.Module, *, named_by_hand: bool) -> tuple[str, str]:
    """Its commit and "main", if every matrix in the folder or the hub's cached main branch starts as one of its own."""
    folder = checkpoint_folder(name, None)
    if folder is None:
        return "", "main" if named_by_hand else ""
    from safetensors import SafetensorError, safe_open

    matrices = [parameter.detach() for parameter in model.parameters() if parameter.ndim == 2]
    own, dtypes = set(map(_start, matrices)), {matrix.dtype for matrix in matrices}
    try:
        files = safetensors_files(folder)
        for file in files:
            with safe_open(file, "pt") as tensors:
                for piece in map(tensors.get_slice, tensors.keys()):
                    if len(piece.get_shape()) == 2 and not own & {_start(piece[:1].to(kind)) for kind in dtypes}:
                        return "", ""
    except (OSError, ValueError, KeyError, SafetensorError):
        return "", ""
    return ("" if Path(name).is_dir() else folder.name, "main") if files else ("", "")


def checkpoint_folder(name: str, revision: str | None, file: str = "config.json") -> Path | None:
    """The folder of that name, or the hub's snapshot if it has been downloaded. Nothing is fetched."""
    from huggingface_hub import try_to_load_from_cache

    if name and Path(name).is_dir():
        return Path(name)
    try:
        path = try_to_load_from_cache(name, file, revision=revision)
    except ValueError:  # not a name that the hub could have
        return None
    return Path(path).parent if isinstance(path, str) else None


def safetensors_files(folder: Path) -> list[Path]:
    if (whole := folder / "model.safetensors").is_file():
        return [whole]
    if (index := folder / "model.safetensors.index.json").is_file():
        return sorted({folder / name for name in json.loads(index.read_bytes())["weight_map"].values()})
    return []


def _start(matrix: Tensor) -> bytes:
    return matrix[0, :_SAMPLE].to("cpu", torch.float32).numpy().tobytes()
