"""What stands in if a library drops a private name that we use."""

import numpy as np
import pytest
import torch
import xarray as xr
from xarray.core import indexing

import entoscope as es
from entoscope.cache import tensors
from entoscope.internals import of_torch, of_xarray
from entoscope.kernels.product import linear
from entoscope.model.internals import shown_name
from tests import tiny
from tests.oracle import assert_close


def test_without_the_onednn_operator_torchs_product_stands_in(monkeypatch):
    monkeypatch.setattr(torch.ops, "mkldnn", None)
    of_torch.has_onednn.cache_clear()
    x, weight = torch.randn(5, 3), torch.randn(4, 3)
    try:
        assert not of_torch.has_onednn()
        assert_close(linear(x, weight), x @ weight.T)
    finally:
        of_torch.has_onednn.cache_clear()


def test_a_module_with_other_private_tables_is_read_by_its_public_methods():
    class Renamed:
        def __init__(self, module):
            vars(self).update({name: getattr(module, name) for name in dir(module) if name.startswith("named_")})

    block = tiny.shared().transformer.h[0]
    assert of_torch.children(Renamed(block)) == of_torch.children(block)
    assert of_torch.own_tensors(Renamed(block.ln_1)) == of_torch.own_tensors(block.ln_1)
    with pytest.raises(ValueError, match="cannot see a model's hooks.*name or folder"):
        of_torch.hook_tables(Renamed(block))


def test_without_xarrays_lazy_wrappers_arrays_are_read_at_once(cache, monkeypatch):
    expected, table = es.activations(cache, "attn.pattern"), torch.randn(4, 3).bfloat16()
    assert tensors.tensors_of(tensors.tensor_variable(("a", "b"), table)) is table
    assert tensors.tensors_of(tensors.tensor_variable(("a", "b"), table)[::-1]) is None
    monkeypatch.delattr(indexing, "CopyOnWriteArray")
    xr.testing.assert_identical(es.activations(cache, "attn.pattern"), expected)
    variable = tensors.tensor_variable(("a", "b"), table)
    assert tensors.tensors_of(variable) is None
    assert_close(variable, table.float(), 0)


def test_without_xarrays_fast_path_labels_are_the_same(monkeypatch):
    variable, labels = xr.Variable, np.array(["2020-01-01", " a"], dtype=object)
    monkeypatch.setattr(xr, "Variable", lambda dims, values: variable(dims, values))
    assert of_xarray.text_variable(("top",), labels).values.tolist() == labels.tolist()


def test_a_path_through_a_bridge_is_shown_without_its_private_steps():
    paths = [name for name, _ in tiny.bridged(tiny.fresh()).original_model.named_modules()]
    assert "transformer.h.0.mlp.act" in map(shown_name, paths)
    assert shown_name("transformer.h.0._inner.mlp") == "transformer.h.0._inner.mlp"
