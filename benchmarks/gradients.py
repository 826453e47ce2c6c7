"""Gradient estimates of patching."""

import itertools

import numpy as np
import torch
import xarray as xr
from transformer_lens.tools.analysis.attribution_patching import Node, attribution_patch

import entoscope as es
from benchmarks.harness import against, agree, header, medians, row, show
from benchmarks.patching import indirect_objects
from benchmarks.product import on_our_product
from benchmarks.setting import Setting


def main(setting: Setting) -> None:
    model, (clean, corrupt, right, wrong) = setting.model, indirect_objects(setting)

    def ours(site: str, *over: str) -> xr.DataArray:
        x = es.activations(es.record(model, clean, site), site)
        return es.patch(model, corrupt, replace=x, over=over, target=right, versus=wrong, method="gradient").effect

    def heads() -> xr.DataArray:
        return ours("attn.z", "layer", "head", "position").mean("prompt")

    def theirs() -> dict[Node, float]:
        pairs = iter(torch.stack([right, wrong], 1).repeat_interleave(2, 0))  # for each prompt, clean and then corrupt
        with torch.enable_grad():
            result = attribution_patch(setting.bridge, clean, corrupt, lambda x: -x[0, -1, next(pairs)].diff()[0])
        return result.node_scores

    found, scores = heads(), theirs()
    cells = itertools.product(*map(range, found.shape))
    agree(found, np.array([scores[Node("attn_head_out", at, layer, head)] for layer, head, at in cells]), 1e-3)
    works = [heads, lambda: ours("mlp.post", "layer", "neuron").mean("prompt"), theirs, on_our_product(theirs)]
    own, neurons, *peers = medians(works, 3)
    header(
        "8 prompts, the clean run included",
        "work",
        "entoscope",
        "`attribution_patch`",
        "speed-up",
        "on our product",
        "speed-up",
    )
    row("every head and position", show(own), *against(own, *peers))
    row("every neuron", show(neurons), *[""] * 4)
