"""The parts of a cache that need no forward pass: weights, tokenizer and provenance."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import xarray as xr

from entoscope.cache import layout
from entoscope.model import parameters
from entoscope.model.live import LiveModel
from entoscope.sites import SITES, Site
from entoscope.store.format import FORMAT, library_versions
from entoscope.text.encoder import Encoder


def model_nodes(
    model: LiveModel, encoder: Encoder | None, sites: Sequence[Site], layers: list[int]
) -> dict[str, xr.Dataset]:
    nodes = {
        "readout": layout.readout_node(*model.readout),
        "vocabulary": layout.vocabulary_node(encoder.json if encoder else None),
    }
    for name in weight_sites(sites):
        site = SITES[name]
        weight = model.weight(site, layers)
        variables = {"weight": (("layer", *site.axes, "d_model"), weight)}
        if site.space == "match":
            scales = [parameters.attention_scale(model.bridge, layer) for layer in layers]
            variables["attention_scale"] = ("layer",), np.array(scales)
        nodes[f"weights/{name}"] = xr.Dataset(variables, {"layer": layers}, layout.axis_sizes(site, weight.shape[1:]))
    names = {site.name for site in sites}
    for sublayer, writer, askers in (("attn", "attn.z", {"attn.z"}), ("mlp", "mlp.post", {"mlp.post", "mlp.out"})):
        if names & askers:
            nodes[f"sublayers/{sublayer}"] = _sublayer_node(model, SITES[writer], layers)
    return nodes


def activation_nodes(model: LiveModel, sites: Sequence[Site], layers: list[int]) -> dict[str, xr.Dataset]:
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


def _sublayer_node(model: LiveModel, writer: Site, layers: list[int]) -> xr.Dataset:
    """Output biases and post-norms, which attribution needs."""
    arrays, settings = zip(*(parameters.sublayer_numbers(model.bridge, writer, layer) for layer in layers), strict=True)
    variables = {name: (("layer", "d_model"), np.stack([each[name] for each in arrays])) for name in arrays[0]}
    return xr.Dataset(variables, {"layer": layers}, settings[0])


def provenance(model: LiveModel, encoder: Encoder | None) -> dict[str, Any]:
    tokenizer = str(encoder.source.name_or_path) if encoder else ""
    text = {"tokenizer": tokenizer, "bos_token": encoder.bos if encoder and encoder.has_bos else -1}
    return {"entoscope_format": FORMAT, **model.describe(), **text, **library_versions()}
