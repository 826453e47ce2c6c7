"""The parts of a cache that need no forward pass: weights, tokenizer and provenance."""

from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
import xarray as xr

from entoscope.cache import layout
from entoscope.cache.tensors import tensor_variable
from entoscope.model.interface import Model
from entoscope.recording.capture import Recorder
from entoscope.recording.selection import Kept
from entoscope.sites import EXPERT_WEIGHTS, SITES, WRITERS, Site
from entoscope.store.format import FORMAT, library_versions
from entoscope.text.encoder import Encoder


def model_nodes(model: Model, tokenizer_json: bytes | None, kept: Sequence[Kept]) -> dict[str, xr.Dataset]:
    nodes = {
        "readout": layout.readout_node(*model.readout_numbers()),
        "vocabulary": layout.vocabulary_node(tokenizer_json),
    }
    for name in dict.fromkeys(name for each in kept for name in each.site.weights_needed):
        site, layers = (
            (SITES | EXPERT_WEIGHTS)[name],
            _layers(each for each in kept if name in each.site.weights_needed),
        )
        model.site_shape(site, layers)
        weight = tensor_variable(("layer", *site.axes, "d_model"), model.weights(site, layers))
        variables = {"weight": weight}
        if site.space == "match":
            scales = [model.attention_scale(layer) for layer in layers]
            variables["attention_scale"] = xr.Variable("layer", scales)
        nodes[f"weights/{name}"] = xr.Dataset(variables, {"layer": layers}, layout.axis_sizes(site, weight.shape[1:]))
    for sublayer in dict.fromkeys(each.site.sublayer for each in kept if each.site.attributed and each.site.sublayer):
        layers = _layers(each for each in kept if each.site.sublayer == sublayer)
        nodes[f"sublayers/{sublayer}"] = _sublayer_node(model, WRITERS[sublayer], layers)
    return nodes


def _layers(kept: Iterable[Kept]) -> list[int]:
    return sorted({layer for each in kept for layer in each.layers})


def activation_nodes(recorder: Recorder) -> dict[str, xr.Dataset]:
    """Still without their activations."""
    nodes = {}
    for capture in (capture for capture in recorder.captures if not capture.path.startswith("states/")):
        site = capture.site
        whole = layout.axis_sizes(site, recorder.model.site_shape(site, capture.layers))
        nodes[capture.path.rpartition("/")[0]] = xr.Dataset(
            {} if capture.positions is None else {"kept": ("token_index", recorder.kept[capture])},
            ({"layer": capture.layers} if site.layered else {}) | dict(capture.units),
            layout.axis_sizes(site, capture.inner_shape)
            | {f"whole_{axis}": whole[axis] for axis in capture.units}
            | dict(capture.positions or {}),
        )
    return nodes


def _sublayer_node(model: Model, writer: Site, layers: list[int]) -> xr.Dataset:
    """Output biases and post-norms, which attribution needs."""
    arrays, settings = zip(*(model.sublayer_numbers(writer, layer) for layer in layers), strict=True)
    variables = {name: (("layer", "d_model"), np.stack([each[name] for each in arrays])) for name in arrays[0]}
    return xr.Dataset(variables, {"layer": layers}, settings[0])


def provenance(model: Model, encoder: Encoder | None) -> dict[str, Any]:
    tokenizer = str(encoder.source.name_or_path) if encoder else ""
    text = {"tokenizer": tokenizer, "bos_token": encoder.bos if encoder and encoder.has_bos else -1}
    return {"entoscope_format": FORMAT, **model.facts(), **text, **library_versions()}
