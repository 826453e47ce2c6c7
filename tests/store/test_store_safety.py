"""Damage, interruption and rivals: on a disk, and on an S3 server that these tests start on loopback."""

import errno
import json
import multiprocessing
import os
import random
import signal
import time
from pathlib import Path

import fsspec
import numpy as np
import pytest
import xarray as xr
from zarr.storage import LocalStore

import entoscope as es
from entoscope import memory
from entoscope.cli import main
from entoscope.recording import record, streaming
from tests import tiny
from tests.oracle import assert_close
from tests.store.recordings import PROMPTS, interrupt, make, shrink
from tests.store.test_store import assert_same_cache, contents


def test_an_interrupted_recording_resumes_and_a_finished_one_repeats_one_prompt(store, whole, monkeypatch, tokens_run):
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        interrupt(patch, after=6)
        make(store)
    with pytest.raises(es.StoreError, match=f"{store}.*unfinished"):
        es.open_cache(store)
    tokens_run.clear()
    assert_same_cache(make(store), whole, atol=1e-4)
    assert 0 < sum(tokens_run) < sum(map(len, PROMPTS))
    tokens_run.clear()
    assert_same_cache(make(store), whole, atol=1e-4)
    assert tokens_run == [max(map(len, PROMPTS))]


@pytest.mark.parametrize(
    ("change", "word"),
    [({"model": tiny.fresh(seed=1)}, "model"), ({"prompts": PROMPTS[::-1]}, "prompts"), ({"sites": "embed"}, "sites")],
)
def test_another_recording_cannot_join_one_in_progress_or_finished(store, whole, monkeypatch, change, word):
    def stream_with_a_rival(*arguments):
        with pytest.raises(FileExistsError, match=f"different {word}"):
            make(store, **change)
        streaming.stream(*arguments)

    monkeypatch.setattr(record, "stream", stream_with_a_rival)
    assert_same_cache(make(store), whole, atol=1e-4)
    with pytest.raises(FileExistsError, match=f"different {word}"):
        make(store, **change)


def test_of_two_writers_that_both_found_a_url_empty_one_wins(bucket, monkeypatch):
    url, claim = f"{bucket}/race.zarr", record.Location.write_root

    def claim_late(*arguments, **options):
        monkeypatch.undo()
        make(url, prompts=[7, 8])
        claim(*arguments, **options)

    monkeypatch.setattr(record.Location, "write_root", claim_late)
    with pytest.raises(FileExistsError, match="different prompts"):
        make(url)
    assert es.activations(es.open_cache(url), "embed").input_token.values.tolist() == [[7, 8]]


def test_on_a_disk_even_the_same_recording_is_locked_out(tmp_path, monkeypatch):
    def stream_with_a_rival(*arguments):
        for options in ({}, {"overwrite": True}):
            with pytest.raises(es.StoreError, match="another writer"):
                make(tmp_path / "s", **options)
        streaming.stream(*arguments)

    monkeypatch.setattr(record, "stream", stream_with_a_rival)
    make(tmp_path / "s")


def test_a_url_is_not_overwritten(bucket):
    kept = make(prompts=[3, 4])
    es.save_cache(kept, f"{bucket}/kept.zarr")
    with pytest.raises(es.StoreError, match="cannot be replaced safely"):
        make(f"{bucket}/kept.zarr", overwrite=True)
    assert_same_cache(es.open_cache(f"{bucket}/kept.zarr"), kept)


def test_a_failed_overwrite_leaves_the_old_store_whole(tmp_path, whole, monkeypatch):
    make(tmp_path / "s", prompts=[3, 4])
    before = contents(tmp_path / "s")
    with monkeypatch.context() as patch, pytest.raises(RuntimeError):
        interrupt(patch, after=2, error=RuntimeError)
        make(tmp_path / "s", overwrite=True)
    assert contents(tmp_path / "s") == before
    assert_same_cache(make(tmp_path / "s", overwrite=True), whole, atol=1e-4)
    assert [path.name for path in tmp_path.iterdir()] == ["s"]


def test_a_writer_that_died_between_its_renames_has_lost_nothing(tmp_path, whole):
    make(tmp_path / "s")
    (tmp_path / "s").rename(tmp_path / ".s.old")
    with pytest.raises(es.StoreError, match="being replaced"):
        es.open_cache(tmp_path / "s")
    with pytest.raises(FileExistsError):
        make(tmp_path / "s", prompts=[3])
    assert_same_cache(es.open_cache(tmp_path / "s"), whole, atol=1e-4)


def _record_in_child(store):
    shrink(pytest.MonkeyPatch())
    make(store)


@pytest.mark.slow
def test_a_process_killed_at_random_moments_resumes_to_the_same_store(tmp_path, whole):
    context, chance, kills = multiprocessing.get_context("forkserver"), random.Random(0), 0
    context.set_forkserver_preload([__name__, "transformer_lens"])
    for attempt in range(4):
        store = tmp_path / str(attempt)
        for _ in range(3):
            child = context.Process(target=_record_in_child, args=(store,))
            wanted = sum(1 for _ in store.glob("**/c/**/*")) + chance.randrange(110)
            child.start()
            while child.is_alive() and not (
                store.exists() and sum(len(d) + len(f) for _, d, f in os.walk(store)) >= wanted
            ):
                time.sleep(0.002)
            time.sleep(chance.random() / 50)
            child.kill()
            child.join()
            assert child.exitcode in (0, -signal.SIGKILL)
            kills += child.exitcode != 0
        assert_same_cache(make(store), whole, atol=1e-4)
        assert not list(store.rglob("*.partial"))
    assert kills >= 6


def test_a_full_disk_loses_nothing_that_was_written(tmp_path, whole, monkeypatch):
    room, write = iter(range(90)), LocalStore.set

    async def write_until_full(self, key, value):
        if next(room, None) is None:
            raise OSError(errno.ENOSPC, "No space left on device")
        await write(self, key, value)

    with monkeypatch.context() as patch, pytest.raises(OSError, match="No space left.*resume"):
        patch.setattr(LocalStore, "set", write_until_full)
        make(tmp_path / "s")
    time.sleep(0.2)  # for the writes that were already under way
    written = {file: data for file, data in contents(tmp_path).items() if "c" in file.parts}
    assert any("activation" in file.parts for file in written)
    assert_same_cache(make(tmp_path / "s"), whole, atol=1e-4)
    assert all(file.stat().st_size == len(data) for file, data in written.items())


DAMAGE = {
    "missing": lambda fs, path: fs.rm(path),
    "truncated": lambda fs, path: fs.pipe(path, fs.cat(path)[:-9]),
    "altered": lambda fs, path: fs.pipe(path, bytes([fs.cat(path)[0] ^ 1]) + fs.cat(path)[1:]),
}


@pytest.mark.parametrize("damage", DAMAGE)
def test_a_damaged_chunk_is_an_error_however_it_is_read(store, damage, tmp_path, capsys):
    make(store, sites="resid.post", prompts=PROMPTS[:3])
    DAMAGE[damage](*fsspec.url_to_fs(f"{store}/activations/resid.post/activation/c/1/0/0"))
    for chunks in (None, {}):
        cache = es.open_cache(store, chunks=chunks)
        for read in [
            lambda c: es.activations(c, "resid.post").values,
            lambda c: es.logit_lens(es.activations(c, "resid.post"), c).compute(),
            lambda c: c.load(),
            lambda c: es.save_cache(c, tmp_path / "copy"),
        ]:
            with pytest.raises(es.StoreError, match=f"{store}.*c/1/0/0 is .*{damage}"):
                read(cache)
    assert not (tmp_path / "copy").exists()
    assert main(["info", store]) == 0 and "resid.post" in capsys.readouterr().out
    assert main(["info", store, "--verify"]) == 1 and damage in capsys.readouterr().err


def test_verify_finds_the_loss_of_any_chunk(tmp_path):
    make(tmp_path / "s", prompts=PROMPTS[:1], sites=["attn.z"], layer=1, tokenizer=tiny.tokenizer())
    chunks = {file: data for file, data in contents(tmp_path).items() if file.name != "zarr.json"}
    assert len(chunks) > 12
    for file, data in chunks.items():
        file.unlink()
        with pytest.raises(es.StoreError, match="missing"):
            es.verify_store(tmp_path / "s")
        file.write_bytes(data)
    es.verify_store(tmp_path / "s")


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ('"entoscope_format": 2', '"entoscope_format": 3', "Upgrade entoscope"),
        ('"entoscope_format": 2', '"entoscope_format": 1', "altered"),
        ('"logit_scale": 1.0', '"logit_scale": 2.0', "altered"),
        ("{", "", "not valid JSON"),
    ],
)
def test_an_edited_or_newer_root_is_an_error(tmp_path, old, new, message):
    make(tmp_path, prompts=[3])
    (tmp_path / "zarr.json").write_text((tmp_path / "zarr.json").read_text().replace(old, new))
    with pytest.raises(es.StoreError, match=message):
        es.open_cache(tmp_path)


def test_unequal_lengths_and_float16_take_only_their_share_of_the_disk(tmp_path, whole):
    prompts = tiny.prompts(64, *[2] * 200)
    for dtype, size in (("float32", 4), ("float16", 2)):
        make(tmp_path / dtype, prompts=prompts, dtype=dtype)
        used = sum(map(len, contents(tmp_path / dtype / "activations/resid.post/activation/c").values()))
        assert 1 <= used / (464 * tiny.LAYERS * tiny.WIDTH * size) < 1.02
    assert_close(es.activations(make(dtype="float16"), "resid.post"), es.activations(whole, "resid.post"), 2e-2)


def test_a_value_too_large_for_float16_is_an_error_and_leaves_nothing(tmp_path):
    model = tiny.fresh()
    model.transformer.h[1].mlp.c_proj.bias[0] = 1e5
    with pytest.raises(ValueError, match="layer 1, which would overflow float16"):
        make(tmp_path / "s", model=model, dtype="float16")
    assert not list(tmp_path.iterdir())


def test_one_layer_or_prompt_reads_only_its_share(tmp_path, monkeypatch):
    cache, keys, get = make(tmp_path / "s"), [], LocalStore.get
    monkeypatch.setattr(LocalStore, "get", lambda self, key, *rest: keys.append(key) or get(self, key, *rest))

    def chunks_read(**selection):
        keys.clear()
        es.logit_lens(es.activations(cache, "resid.post", **selection), cache)
        return sum("/activation/" in key for key in keys)

    assert chunks_read(layer=1) * tiny.LAYERS == chunks_read() >= 30
    assert chunks_read(prompt=20) <= 2 * tiny.LAYERS
    assert not any("unembedding" in key for key in keys)  # it is read once


def test_a_recording_that_cannot_fit_in_memory_is_refused_before_it_starts(monkeypatch, tokens_run):
    monkeypatch.setattr(memory, "available_memory", lambda: 1000)
    with pytest.raises(MemoryError, match=r"needs 1\.\d+ MB.*store="):
        make()
    assert not tokens_run


def test_plain_xarray_opens_a_store(tmp_path, whole, recwarn):
    make(tmp_path / "s.zarr")
    plain = xr.open_datatree(tmp_path / "s.zarr")
    assert_same_cache(plain, whole, atol=1e-4)
    assert {"model", "revision", "model_dtype", "prepend_bos", "torch_version"} <= set(plain.attrs)
    assert not [warning for warning in recwarn if "zarr" in str(warning.message).lower()]


def test_the_kept_store_of_format_1_opens_whole():
    """Never write these files again: they stand for what users have stored."""
    folder = Path(__file__).parents[1] / "cache" / "formats"
    expected = json.loads((folder / "1.json").read_text())
    cache = es.open_cache(folder / "1.zarr")
    es.verify_store(folder / "1.zarr")
    for site, logits in expected["logit"].items():
        assert_close(es.logit_lens(es.activations(cache, site, prompt=0), cache, top_k=1).logit[..., 0], logits)
    assert_close(es.activations(cache, "attn.pattern", prompt=0), expected["pattern"])
    assert es.activations(cache, "embed").input_str_token.values.tolist() == [["<s>", "the", " cat"], ["<s>", "a", ""]]
    assert np.isfinite(es.parameter_lens(es.weights(cache, "attn.z"), cache).logit).all()
    assert es.logit_lens(es.activations(cache, "resid.post", layer=-1), cache, measures="kl").kl.max() < 1e-5
