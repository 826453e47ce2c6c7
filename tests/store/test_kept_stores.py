"""Stores of format 2, which between them use all that is new in it. Never write them again: users have the like."""

import json
from pathlib import Path

import numpy as np
import pytest

import entoscope as es
from entoscope.interventions.edits import kept_edits

FOLDER = Path(__file__).parents[1] / "cache" / "formats"


def best(cache, site, **chosen):
    return es.logit_lens(es.activations(cache, site, **chosen), cache, top_k=1).logit


READINGS = {
    "2": lambda cache: {
        "marks": best(cache, "resid.post"),
        "some heads": best(cache, "attn.z"),
        "router": es.activations(cache, "mlp.router"),
        "gradients": es.gradients(cache, "mlp.router"),
        "answers": es.answer_tokens(cache),
        "edits": np.concatenate([[*edit.layers, *np.ravel(edit.values)] for edit in kept_edits(cache)]),
    },
    "2-experts": lambda cache: {
        name: es.parameter_lens(es.weights(cache, "mlp.post", expert=expert, neuron=[0, 3]), cache, top_k=1).logit
        for name, expert in (("routed", None), ("shared", "shared"))
    },
    "2-encoder-decoder": lambda cache: {
        "heads": best(cache, "cross.z"),
        "pattern": es.activations(cache, "cross.pattern", head=1),
    },
    "2-masked": lambda cache: {
        "mask": best(cache, "resid.post", position=es.find(cache, "[MASK]")),
        "pattern": es.activations(cache, "attn.pattern", head=1),
    },
}


@pytest.mark.parametrize("name", READINGS)
def test_a_kept_store_opens_whole(name):
    es.verify_store(FOLDER / f"{name}.zarr")
    cache, expected = es.open_cache(FOLDER / f"{name}.zarr"), json.loads((FOLDER / "2.json").read_text())[name]
    found = READINGS[name](cache)
    assert cache.attrs["entoscope_format"] == 2 and found.keys() == expected.keys()
    for key, values in found.items():
        np.testing.assert_allclose(values, np.array(expected[key], float), atol=1e-4)
