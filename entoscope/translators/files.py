"""Translators on disk, in the published tuned-lens format."""

import functools
import json
import os
import pickle
import re
from pathlib import Path
from typing import Any

import numpy as np
import torch
import xarray as xr

from entoscope.files import file_in_the_way, replacing
from entoscope.translators.hub import FIT, download, is_hub_id

WEIGHT_DIMS, BIAS_DIMS = ("state", "d_out", "d_model"), ("state", "d_out")

_FORMAT = "Give a folder with config.json and params.pt, as save_translators writes it."


def translator_dataset(weight: np.ndarray, bias: np.ndarray, states: Any, attrs: dict[str, Any]) -> xr.Dataset:
    return xr.Dataset({"weight": (WEIGHT_DIMS, weight), "bias": (BIAS_DIMS, bias)}, {"state": states}, attrs)


def checked_dataset(translators: Any) -> xr.Dataset:
    """`translators` with its dimensions in order and its states labelled."""
    dims = {name: set(translators[name].dims) for name in translators} if isinstance(translators, xr.Dataset) else {}
    if dims.get("weight") != set(WEIGHT_DIMS) or dims.get("bias") != set(BIAS_DIMS):
        raise ValueError(
            f"This {type(translators).__name__} is not a set of translators. Give a Dataset with weight over "
            f"{WEIGHT_DIMS} and bias over {BIAS_DIMS}, as load_translators returns."
        )
    return translators.transpose(*WEIGHT_DIMS, ...).assign_coords(state=translators["state"].values)


def save_translators(translators: xr.Dataset, folder: str | os.PathLike[str]) -> None:
    """Write `config.json` and `params.pt` into `folder`. Other files there are left alone."""
    translators, folder = checked_dataset(translators), Path(folder)
    require_translator_folder(folder)
    attrs, states = translators.attrs, translators["state"].values.tolist()
    config = {
        "base_model_name_or_path": attrs.get("base_model_name_or_path"),
        "d_model": translators.sizes["d_model"],
        "num_hidden_layers": attrs.get("num_hidden_layers", len(states)),
        "bias": True,
        "base_model_revision": attrs.get("base_model_revision") or None,
        "unembed_hash": None,
        "lens_type": "linear_tuned_lens",
    } | {name: attrs[name] for name in ("compatibility_mode", "base_model_fingerprint") if attrs.get(name)}
    tensors = {
        f"{state}.{name}": torch.tensor(np.array(translators[name].values[i], dtype=np.float32))
        for i, state in enumerate(states)
        for name in ("weight", "bias")
    }
    with replacing(folder / "params.pt", folder / "config.json") as (params, settings):
        with params.open("wb") as file:
            try:
                torch.save(tensors, file)
            except RuntimeError as error:  # after a failed write, torch fails again as it closes its archive
                raise (error.__context__ if isinstance(error.__context__, OSError) else error) from None
        settings.write_text(json.dumps(config, indent=2) + "\n", encoding="utf-8")


def require_translator_folder(folder: Path) -> None:
    """A model's folder has a config.json too, which must not be lost."""
    if file := file_in_the_way(folder):
        raise FileExistsError(f"{file} is a file, and translators are a folder. Choose another path.")
    config = folder / "config.json"
    if config.exists() and not ((folder / "params.pt").exists() and b"base_model_name" in config.read_bytes()):
        raise FileExistsError(f"{config} belongs to something other than translators. Choose another folder.")


def read_translators(source: str | os.PathLike[str]) -> xr.Dataset:
    """From a folder or a Jacobian lens file, or else from the hub space."""
    path = Path(source).expanduser()
    if not path.exists():
        if not isinstance(source, str) or not is_hub_id(source):
            raise FileNotFoundError(f"There are no translators at {str(source)!r}. {_FORMAT} {FIT}")
        path = download(source)
    files = [path] if path.is_file() else [path / "params.pt", path / "config.json"]
    if missing := [file.name for file in files if not file.is_file()]:
        raise FileNotFoundError(f"{path} has no {missing[0]}. {_FORMAT}")
    stamps = tuple((stat.st_ino, stat.st_mtime_ns, stat.st_size) for stat in map(Path.stat, files))
    return _read(path.resolve(), stamps).copy()


@functools.lru_cache(maxsize=2)
def _read(path: Path, stamps: tuple[Any, ...]) -> xr.Dataset:
    translators = _read_jacobians(path) if path.is_file() else _read_published(path)
    for name in ("weight", "bias"):
        if not np.isfinite(translators[name].values).all():
            raise ValueError(f"The translators in {path} have a {name} that is not finite. Fit or fetch them again.")
        translators[name].values.flags.writeable = False
    return translators


def _load_tensors(path: Path) -> dict[Any, Any]:
    try:
        content = torch.load(path, map_location="cpu", weights_only=True)
    except (pickle.UnpicklingError, RuntimeError, EOFError, KeyError, IndexError, OSError) as error:
        raise ValueError(f"{path} is damaged, or holds more than tensors, which is never loaded. {_FORMAT}") from error
    return content if isinstance(content, dict) else {}


def _read_jacobians(path: Path) -> xr.Dataset:
    """TransformerLens's Jacobian lens. Its matrix for layer l multiplies that layer's output, which is state l + 1."""
    content = _load_tensors(path)
    try:
        layers = sorted(content["J"], key=int)
        jacobians = torch.stack([content["J"][layer] for layer in layers]).detach().float()
        weight = (jacobians - torch.eye(jacobians.shape[-1], dtype=torch.float32)).numpy()
        metadata = dict(content.get("metadata") or {})
        attrs = {"base_model_name_or_path": str(metadata.get("model_name") or ""), "lens_type": "jacobian"}
        attrs |= {key: metadata[key] for key in ("target_layer",) if key in metadata}
        return translator_dataset(weight, np.zeros_like(weight[..., 0]), [int(layer) + 1 for layer in layers], attrs)
    except (RuntimeError, KeyError, TypeError, ValueError) as error:
        raise ValueError(f"{path} is not a Jacobian lens as JacobianLens.save writes it. {_FORMAT}") from error


def _read_published(folder: Path) -> xr.Dataset:
    try:
        config = dict(json.loads((folder / "config.json").read_text(encoding="utf-8-sig")))
    except (ValueError, TypeError) as error:
        raise ValueError(f"{folder / 'config.json'} is not a JSON object in UTF-8. {_FORMAT}") from error
    if config.get("lens_type", "linear_tuned_lens") != "linear_tuned_lens":
        raise ValueError(f"{folder} holds a lens of type {config['lens_type']!r}. Use a 'linear_tuned_lens'.")
    tensors = _load_tensors(folder / "params.pt")
    states = sorted(int(match[1]) for key in tensors if (match := re.fullmatch(r"(\d+)\.weight", str(key))))
    try:
        weight = torch.stack([tensors[f"{state}.weight"] for state in states]).detach().float()
        bias = weight.new_zeros(weight.shape[:2])
        if config.get("bias") or any(f"{state}.bias" in tensors for state in states):
            bias[:] = torch.stack([tensors[f"{state}.bias"] for state in states]).detach()
        attrs = {
            "base_model_name_or_path": str(config.get("base_model_name_or_path") or ""),
            "base_model_revision": str(config.get("base_model_revision") or ""),
            "num_hidden_layers": max(int(config.get("num_hidden_layers") or 0), states[-1] + 1),
            "compatibility_mode": bool(config.get("compatibility_mode")),
        } | {name: str(config[name]) for name in ("base_model_fingerprint",) if config.get(name)}
        return translator_dataset(weight.numpy(), bias.numpy(), states, attrs)
    except (RuntimeError, KeyError, TypeError, ValueError) as error:
        raise ValueError(
            f"{folder / 'params.pt'} does not hold a '0.weight', '0.bias', '1.weight' and so on of one width. {_FORMAT}"
        ) from error
