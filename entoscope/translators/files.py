"""Translators on disk, in the published tuned-lens format or as a Jacobian lens file."""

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
from entoscope.translators.hub import download, how_to_fit, is_hub_id

WEIGHT_DIMS, BIAS_DIMS = ("state", "d_out", "d_model"), ("state", "d_out")

_FORMAT = "Give a folder with config.json and params.pt, or a Jacobian lens's file, as save_translators writes them."
_FIT = how_to_fit("MODEL")
# What a Jacobian lens file's metadata calls each attribute.
_METADATA = {
    "base_model_name_or_path": "model_name",
    "base_model_revision": "model_commit",  # a bridge may not know its commit, and would refuse a "model_revision"
    "base_model_fingerprint": "model_fingerprint",
} | {name: name for name in ("model_revision", "target_layer", "estimator", "corpus")}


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
    """Write `config.json` and `params.pt` into `folder`. Other files there are left alone.

    A Jacobian lens is written as one file of that name, which TransformerLens loads, unless a folder is there already.

    Example:
        >>> import os, transformers as hf
        >>> model = hf.GPT2LMHeadModel(hf.GPT2Config(vocab_size=32, n_embd=8, n_layer=2, n_head=2)).eval()
        >>> es.save_translators(es.fit_translators(model, max_tokens=1024), "tiny-lens")
        >>> sorted(os.listdir("tiny-lens"))
        ['config.json', 'params.pt']
    """
    is_folder = str(folder).endswith(("/", os.sep)) or Path(folder).is_dir()
    translators, folder = checked_dataset(translators), Path(folder)
    if translators.attrs.get("lens_type") == "jacobian" and not is_folder:
        return _save_jacobians(translators, folder)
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
        _save_tensors(tensors, params)
        settings.write_text(json.dumps(config, indent=2) + "\n", encoding="utf-8")


def _save_tensors(content: dict[str, Any], path: Path) -> None:
    with path.open("wb") as file:
        try:
            torch.save(content, file)
        except RuntimeError as error:  # after a failed write, torch fails again as it closes its archive
            raise (error.__context__ if isinstance(error.__context__, OSError) else error) from None


def _save_jacobians(translators: xr.Dataset, path: Path) -> None:
    attrs, width = translators.attrs, translators.sizes["d_model"]
    layers = [state - 1 for state in translators["state"].values.tolist()]
    if translators["bias"].any() or min(layers) < 0:
        raise ValueError(
            "These translators have a bias or a state 0, which a Jacobian lens file cannot hold. Remove their "
            "attribute 'lens_type' to save them as a folder."
        )
    require_jacobian_file(path)
    metadata = {key: np.asarray(attrs[name]).item() for name, key in _METADATA.items() if attrs.get(name)}
    metadata["processing"] = {"compatibility_mode": bool(attrs.get("compatibility_mode"))}
    if "num_hidden_layers" in attrs:
        metadata.setdefault("target_layer", int(attrs["num_hidden_layers"]) - 1)
    matrices = (torch.from_numpy((x + np.eye(width)).astype(np.float32)) for x in translators["weight"].values)
    content = {"J": dict(zip(layers, matrices, strict=True)), "source_layers": sorted(layers), "d_model": width}
    with replacing(path) as (draft,):
        _save_tensors(content | {"n_prompts": int(attrs.get("n_prompts", 0)), "metadata": metadata}, draft)


def require_jacobian_file(path: Path) -> None:
    """Only a Jacobian lens may be replaced by one."""
    if file := file_in_the_way(path.parent):
        raise FileExistsError(f"{path} cannot be written, since {file} is a file. Choose another path.")
    if path.is_file() and path.stat().st_size:
        try:
            _read_jacobians(path)
        except ValueError as error:
            raise FileExistsError(f"{path} holds something other than a Jacobian lens. Choose another path.") from error


def require_translator_folder(folder: Path) -> None:
    """A model's folder has a config.json too, which must not be lost."""
    if file := file_in_the_way(folder):
        raise FileExistsError(f"{file} is a file, and translators are a folder. Choose another path.")
    config = folder / "config.json"
    if config.exists() and not ((folder / "params.pt").exists() and b"base_model_name" in config.read_bytes()):
        raise FileExistsError(f"{config} belongs to something other than translators. Choose another folder.")


def read_translators(source: str | os.PathLike[str], remedy: str = _FIT) -> xr.Dataset:
    """From a folder or a Jacobian lens file, or else from the hub space. `remedy` is for when there are none."""
    path = Path(source).expanduser()
    if not path.exists():
        if not isinstance(source, str) or not is_hub_id(source):
            raise FileNotFoundError(f"There are no translators at {str(source)!r}. {_FORMAT} {remedy}")
        path = download(source, remedy)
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
        metadata = dict(content.get("metadata") or {})
        is_checkpoint = "J" not in content  # of a fit under way, which holds sums, and its metadata at the top
        matrices = content["jacobian_sum" if is_checkpoint else "J"]
        count = int(content.get("n_done", content.get("n_prompts", 0)))
        layers = sorted(matrices, key=int)
        jacobians = torch.stack([matrices[layer] for layer in layers]).detach().float()
        if is_checkpoint:
            if count < 1:
                raise ValueError("The checkpoint has no prompts.")
            jacobians, metadata = jacobians / count, content | metadata
        weight = (jacobians - torch.eye(jacobians.shape[-1], dtype=torch.float32)).numpy()
        attrs = {"base_model_name_or_path": "", "lens_type": "jacobian", "n_prompts": count}
        attrs |= {name: metadata[key] for name, key in _METADATA.items() if isinstance(metadata.get(key), str | int)}
        attrs["compatibility_mode"] = bool(dict(metadata.get("processing") or {}).get("compatibility_mode"))
        return translator_dataset(weight, np.zeros_like(weight[..., 0]), [int(layer) + 1 for layer in layers], attrs)
    except (RuntimeError, KeyError, TypeError, ValueError) as error:
        raise ValueError(
            f"{path} is not a Jacobian lens as JacobianLens.save writes it, nor a fit checkpoint of at least one "
            f"prompt. {_FORMAT}"
        ) from error


def _read_published(folder: Path) -> xr.Dataset:
    try:
        config = dict(json.loads((folder / "config.json").read_text(encoding="utf-8-sig")))
    except (ValueError, TypeError) as error:
        raise ValueError(f"{folder / 'config.json'} is not a JSON object in UTF-8. {_FORMAT}") from error
    if config.get("lens_type", "linear_tuned_lens") != "linear_tuned_lens":
        raise ValueError(f"{folder} holds a lens of type {config['lens_type']!r}. Use a 'linear_tuned_lens'.")
    tensors = _load_tensors(folder / "params.pt")
    if "include_input" in config or any(
        str(key).startswith(("input_translator.", "input_adapter.")) for key in tensors
    ):
        raise ValueError(
            f"{folder} is in the format of tuned-lens 0.0.5 or earlier, which can hold layers and an unembedding of "
            "its own, and is not read. Use a lens from tuned-lens 0.1 or later, or fit one with `entoscope fit`."
        )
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
