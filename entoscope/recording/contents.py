"""The parts of a cache that need no forward pass: weights, tokenizer and provenance."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import xarray as xr

from entoscope.cache import layout
from entoscope.cache.tensors import tensor_variable
from entoscope.model.interface import Model
from entoscope.sites import SITES, WRITERS, Site
from entoscope.store.format import FORMAT, library_versions
from entoscope.text.encoder import Encoder


def model_nodes(
    model: Model, tokenizer_json: bytes | None, sites: Sequence[Site], layers: list[int]
) -> dict[str, xr.Dataset]:
    nodes = {
        "readout": layout.readout_node(*model.readout_numbers()),
        "vocabulary": layout.vocabulary_node(tokenizer_json),
    }
    for name in weight_sites(sites):
        site = SITES[name]
        weight = tensor_variable(("layer", *site.axes, "d_model"), model.weights(site, layers))
        variables = {"weight": weight}
        if site.space == "match":
            scales = [model.attention_scale(layer) for layer in layers]
            variables["attention_scale"] = xr.Variable("layer", scales)
        nodes[f"weights/{name}"] = xr.Dataset(variables, {"layer": layers}, layout.axis_sizes(site, weight.shape[1:]))
    for sublayer in dict.fromkeys(site.sublayer for site in sites if site.attributed and site.sublayer):
        nodes[f"sublayers/{sublayer}"] = _sublayer_node(model, WRITERS[sublayer], layers)
    return nodes


def activation_nodes(model: Model, sites: Sequence[Site], layers: list[int]) -> dict[str, xr.Dataset]:
    """Still without their activations."""
    return {
        f"activations/{site.name}": xr.Dataset(
            coords={"layer": layers} if site.layered else {},
            attrs=layout.axis_sizes(site, model.site_shape(site, layers)),
        )
        for site in sites
    }


def weight_sites(sites: Sequence[Site]) -> list[str]:
    return list(dict.fromkeys(name for site in sites for name in site.weights_needed))


def _sublayer_node(model: Model, writer: Site, layers: list[int]) -> xr.Dataset:
    """Output biases and post-norms, which attribution needs."""
    arrays, settings = zip(*(model.sublayer_numbers(writer, layer) for layer in layers), strict=True)
    variables = {name: (("layer", "d_model"), np.stack([each[name] for each in arrays])) for name in arrays[0]}
    return xr.Dataset(variables, {"layer": layers}, settings[0])


def provenance(model: Model, encoder: Encoder | None) -> dict[str, Any]:
    tokenizer = str(encoder.source.name_or_path) if encoder else ""
    text = {"tokenizer": tokenizer, "bos_token": encoder.bos if encoder and encoder.has_bos else -1}
    return {"entoscope_format": FORMAT, **model.facts(), **text, **library_versions()}
