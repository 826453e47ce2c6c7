import os
import subprocess
import sys

import pytest
import xarray as xr

import entoscope as es
from entoscope.cache.layout import token_matrix
from entoscope.store.numbering import numbered_axes
from tests import tiny
from tests.conftest import GPT2_SITES, TEXTS


def contents(path):
    return {file: file.read_bytes() for file in path.rglob("*") if file.is_file()}


def assert_same_cache(actual, expected, **tolerance):
    assert {node.path for node in actual.subtree} == {node.path for node in expected.subtree}
    for node in expected.subtree:
        pair = (each.to_dataset().drop_vars(numbered_axes(each)) for each in (actual[node.path], node))
        xr.testing.assert_allclose(*pair, **tolerance)
        assert node.attrs.items() <= actual[node.path].attrs.items()


def test_a_saved_cache_opens_whole(cache, tmp_path):
    es.save_cache(cache, tmp_path / "a")
    es.save_cache(es.open_cache(tmp_path / "a"), tmp_path / "b")
    assert_same_cache(es.open_cache(tmp_path / "b"), cache, rtol=0, atol=0)
    assert sorted(path.name for path in tmp_path.iterdir()) == ["a", "b"]


def test_a_stores_unembedding_stays_one_object_so_that_it_moves_to_a_device_once(cache, tmp_path):
    es.save_cache(cache, tmp_path)
    stored = es.open_cache(tmp_path)
    assert token_matrix(stored, "unembedding") is token_matrix(stored, "unembedding")


def test_recording_to_a_store_gives_the_cache_in_memory(cache, tmp_path):
    stored = es.record(tiny.shared(), iter(TEXTS), GPT2_SITES, tokenizer=tiny.tokenizer(), store=tmp_path / "s")
    assert_same_cache(stored, cache, atol=1e-5)


@pytest.mark.slow
def test_a_second_process_reads_a_store_with_no_model_library(tmp_path):
    cache = es.record("distilgpt2", "The capital of France is", store=tmp_path / "run")
    script = """if True:
        import sys, entoscope as es
        cache = es.open_cache(sys.argv[1])
        result = es.logit_lens(es.activations(cache, "resid.post"), cache, targets=" Paris")
        es.plot_lens(result)
        result.to_zarr(sys.argv[2], consolidated=False)
        assert not {"transformers", "transformer_lens"} & set(sys.modules)
    """
    offline = os.environ | {"HF_HUB_OFFLINE": "1", "HF_HOME": str(tmp_path / "empty")}
    subprocess.run([sys.executable, "-c", script, tmp_path / "run", tmp_path / "result"], env=offline, check=True)
    expected = es.logit_lens(es.activations(cache, "resid.post"), cache, targets=" Paris")
    xr.testing.assert_identical(xr.load_dataset(tmp_path / "result", engine="zarr", consolidated=False), expected)


@pytest.mark.parametrize("overwrite", [False, True])
@pytest.mark.parametrize("kind", ["file", "folder", "other zarr", "store with notes"])
def test_a_path_that_holds_anything_else_is_left_untouched(cache, tmp_path, kind, overwrite):
    path = tmp_path / "path"
    if kind == "other zarr":
        xr.Dataset({"a": ("b", [1])}).to_zarr(path, consolidated=False)
    elif kind == "store with notes":
        es.save_cache(cache, path)
    if kind != "other zarr":
        notes = path if kind == "file" else path / "notes" / "thesis.txt"
        notes.parent.mkdir(exist_ok=True, parents=True)
        notes.write_text("years of work")
    before = contents(tmp_path)
    with pytest.raises(FileExistsError, match="Choose another path"):
        es.save_cache(cache, path, overwrite=overwrite)
    with pytest.raises(FileExistsError, match="Choose another path"):
        es.record(tiny.shared(), [3], store=path, overwrite=overwrite)
    assert contents(tmp_path) == before


def test_overwrite_replaces_a_store_and_an_old_handle_notices(tmp_path):
    old = es.record(tiny.shared(), [3, 4], store=tmp_path / "s")
    new = es.record(tiny.shared(), [5, 6], store=tmp_path / "s", overwrite=True)
    assert es.activations(new, "resid.post").input_token.values.tolist() == [[5, 6]]
    assert [path.name for path in tmp_path.iterdir()] == ["s"]
    with pytest.raises(es.StoreError, match="replaced"):
        es.activations(old, "resid.post").load()


def test_a_store_can_be_saved_over_itself(cache, tmp_path):
    es.save_cache(cache, tmp_path / "s")
    es.save_cache(es.open_cache(tmp_path / "s"), tmp_path / "s", overwrite=True)
    assert_same_cache(es.open_cache(tmp_path / "s"), cache)


def test_opening_what_is_not_a_store_says_so(tmp_path):
    with pytest.raises(FileNotFoundError, match="no store at"):
        es.open_cache(tmp_path / "nothing")
    with pytest.raises(es.StoreError, match="cannot be reached"):
        es.open_cache("nosuchprotocol://a")
    with pytest.raises(ValueError, match="in its path"):
        es.open_cache("memory://runs/*")
    with pytest.raises(es.StoreError, match="not an entoscope store"):
        es.open_cache(tmp_path)


def test_a_bfloat16_model_is_stored_as_float32_with_its_dtype_noted(tmp_path):
    model = tiny.fresh("Llama").bfloat16()
    es.record(model, [3, 4], store=tmp_path)
    cache = es.open_cache(tmp_path)
    assert cache.attrs["model_dtype"] == "bfloat16" and cache["activations/resid.post/activation"].dtype == "float32"
    assert (cache["readout/unembedding"].values == model.lm_head.weight.float().numpy()).all()


@pytest.mark.filterwarnings("ignore:Consolidated metadata")
def test_a_result_saved_inside_a_store_does_not_spoil_it(cache, tmp_path):
    es.save_cache(cache, tmp_path)
    es.logit_lens(es.activations(cache, "embed"), cache).to_zarr(tmp_path, group="mine", mode="a")
    assert_same_cache(es.open_cache(tmp_path), cache)
