"""What format 2 adds, and that format 1 goes on working."""

import json
import shutil
from pathlib import Path

import fsspec
import pytest
import xarray as xr
from zarr.storage import LocalStore

import entoscope as es
from entoscope.store import transaction
from entoscope.store.location import Location, root_checksum
from tests.store.recordings import PROMPTS, interrupt, make
from tests.store.test_store import assert_same_cache, contents

KEPT = Path(__file__).parents[1] / "cache" / "formats" / "1.zarr"
CHUNK = "activations/resid.post/activation/c/1/0/0"


@pytest.mark.parametrize("source", [f"-twin/{CHUNK}", f"/{CHUNK[:-5]}0/0/0", "/states/final/c/0/0"])
def test_a_chunk_from_another_store_or_place_is_an_error(store, source):
    for path in (store, f"{store}-twin"):
        make(path, sites="resid.post", prompts=PROMPTS[:1])
    fs, path = fsspec.url_to_fs(store)
    assert fs.size(path + source) == fs.size(f"{path}/{CHUNK}")
    fs.pipe(f"{path}/{CHUNK}", fs.cat(path + source))
    for read in (
        lambda: es.activations(es.open_cache(store), "resid.post", position=0).values,
        lambda: es.open_cache(store, chunks={}).compute(),
        lambda: es.verify_store(store),
    ):
        with pytest.raises(es.StoreError, match=f"{CHUNK} belongs to another store or another place"):
            read()


@pytest.mark.parametrize("overwrite", [False, True])
def test_format_1_resumes_as_format_1_and_is_reopened(tmp_path, whole, monkeypatch, tokens_run, overwrite):
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(transaction, "FORMAT", 1)
        interrupt(patch, after=6)
        make(tmp_path)
    tokens_run.clear()
    cache = make(tmp_path, overwrite=overwrite)
    assert cache.attrs["entoscope_format"] == 1 and sum(tokens_run) < sum(map(len, PROMPTS))
    expected = whole.copy()
    expected.attrs = {}
    assert_same_cache(cache, expected, atol=1e-4)
    assert_same_cache(xr.open_datatree(tmp_path, engine="zarr"), expected, atol=1e-4)
    codecs = [json.loads((path / "tokens/token/zarr.json").read_text())["codecs"] for path in (tmp_path, KEPT)]
    assert codecs[0] == codecs[1]
    before = contents(tmp_path)
    assert make(tmp_path).attrs["store_id"] == cache.attrs["store_id"] and contents(tmp_path) == before


def test_a_copy_of_format_1_is_format_2_and_its_old_handle_notices(tmp_path):
    old = es.open_cache(shutil.copytree(KEPT, tmp_path / "s"))
    es.save_cache(es.open_cache(KEPT), tmp_path / "s", overwrite=True)
    new = es.open_cache(tmp_path / "s")
    assert new.attrs["entoscope_format"] == 2
    xr.testing.assert_equal(new, es.open_cache(KEPT))
    with pytest.raises(es.StoreError, match="replaced"):
        old.load()


def test_a_node_and_an_attribute_that_are_new_are_kept_and_guarded(cache, tmp_path):
    more = cache.copy()
    more["edits/0"], more.attrs["edited"] = xr.Dataset({"value": ("n", [1.0, 2.0])}), True
    for _ in range(2):
        es.save_cache(more, tmp_path / "s", overwrite=True)
    assert_same_cache(es.open_cache(tmp_path / "s"), more)
    (tmp_path / "s/edits/0/value/c/0").unlink()
    with pytest.raises(es.StoreError, match="missing"):
        es.verify_store(tmp_path / "s")


def test_opening_costs_the_same_with_millions_of_chunks(tmp_path, monkeypatch):
    make(tmp_path, prompts=PROMPTS[:1], sites="resid.post")
    root = Location(tmp_path).read_root()
    root["consolidated_metadata"]["metadata"]["activations/resid.post/activation"]["shape"][1] = 10**11
    root["attributes"]["store_checksum"] = root_checksum(root)
    Location(tmp_path).write_root(root)
    keys, get = [], LocalStore.get
    monkeypatch.setattr(LocalStore, "get", lambda self, key, *rest: keys.append(key) or get(self, key, *rest))
    assert es.open_cache(tmp_path)["activations/resid.post"].sizes["row"] == 10**11
    assert keys and all("/layer/c/" in key or key.startswith(".z") for key in keys)
