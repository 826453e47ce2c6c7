"""Rival writers, locks, and `overwrite=True` after a kill."""

import errno
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import fsspec
import pytest
import torch

import entoscope as es
from entoscope.recording import record, streaming
from entoscope.store import locking
from entoscope.store.location import Location
from entoscope.store.transaction import write_store
from tests import tiny
from tests.store.recordings import PROMPTS, interrupt, make
from tests.store.test_store import assert_same_cache


def test_two_writers_at_once_whose_values_differ_by_rounding_make_one_whole_store(bucket):
    cache, url, together = make(prompts=PROMPTS[:6]), f"{bucket}/both.zarr", threading.Barrier(2, timeout=60)
    claim = threading.Lock()  # moto's conditional write is a test and then a write, where S3's is one step

    def write(factor):
        nodes = {node.path: node.to_dataset(inherit=False) for node in cache.subtree}
        nodes["/activations/resid.post"] = nodes["/activations/resid.post"].map(lambda x: x * factor, keep_attrs=True)
        claim.acquire()
        with write_store(Location(url), cache.attrs, {"prompts": "same"}, False) as writer:
            claim.release()
            together.wait()
            writer.write_nodes(nodes)
        es.verify_store(url)

    with ThreadPoolExecutor(2) as pool:
        list(pool.map(write, [1, 1 + 1e-6]))
    assert_same_cache(es.open_cache(url), cache, atol=1e-4)


def test_a_slower_writer_changes_nothing_in_the_finished_store(bucket, monkeypatch):
    url, fs, finished, run = f"{bucket}/slow.zarr", fsspec.filesystem("s3"), {}, record.Recorder.record

    def overtaken(recorder, *arguments):
        monkeypatch.undo()
        make(url, prompts=PROMPTS[:3])
        finished.update(fs.cat(url, recursive=True, on_error="omit"))
        return {path: values * (1 + 1e-6) for path, values in run(recorder, *arguments).items()}

    monkeypatch.setattr(record.Recorder, "record", overtaken)
    monkeypatch.setattr("entoscope.store.writer._MOST_ROWS", 256)
    make(url, prompts=PROMPTS[:3])
    assert finished and fs.cat(url, recursive=True, on_error="omit") == finished


def test_a_writer_that_fails_deletes_nothing_under_another(bucket, monkeypatch):
    url = f"{bucket}/failing.zarr"

    def fail_after_a_rival(*arguments):
        monkeypatch.undo()
        make(url, prompts=[3, 4])
        raise ValueError("stop")

    monkeypatch.setattr(record, "stream", fail_after_a_rival)
    with pytest.raises(ValueError, match="stop"):
        make(url, prompts=[3, 4])
    es.verify_store(url)


def test_a_first_recording_killed_under_overwrite_resumes(store, whole, monkeypatch, tokens_run):
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        interrupt(patch, after=6)
        make(store, overwrite=True)
    tokens_run.clear()
    assert_same_cache(make(store, overwrite=True), whole, atol=1e-4)
    assert 0 < sum(tokens_run) < sum(map(len, PROMPTS))


@pytest.mark.parametrize("replacing", [False, True])
def test_overwrite_starts_again_if_the_model_no_longer_repeats_itself(tmp_path, monkeypatch, replacing):
    if replacing:
        make(tmp_path / "s", prompts=[3])
    model = tiny.fresh("Llama")
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        interrupt(patch, after=3)
        make(tmp_path / "s", model=model, overwrite=True)
    monkeypatch.setattr(torch.nn.functional, "silu", torch.nn.functional.relu)
    assert_same_cache(make(tmp_path / "s", model=model, overwrite=True), make(model=model), atol=1e-4)


@pytest.fixture(params=[errno.ENOSYS, errno.ENOLCK, errno.EOPNOTSUPP])
def no_flock(request, monkeypatch):
    def flock(*arguments):
        raise OSError(request.param, "No locks here")

    monkeypatch.setattr(pytest.importorskip("fcntl"), "flock", flock)
    monkeypatch.setattr(locking, "_LEASE_SECONDS", 1.0)


def test_a_disk_without_flock_is_written_and_still_keeps_out_a_rival(tmp_path, no_flock, monkeypatch):
    def stream_with_a_rival(*arguments):
        with pytest.raises(es.StoreError, match="another writer"):
            make(tmp_path / "s", prompts=[5], overwrite=True)
        streaming.stream(*arguments)

    (tmp_path / ".s.lock").touch()
    make(tmp_path / "s", prompts=[3])
    monkeypatch.setattr(record, "stream", stream_with_a_rival)
    assert es.activations(make(tmp_path / "s", prompts=[4], overwrite=True), "embed").input_token.item() == 4
    assert [path.name for path in tmp_path.iterdir()] == ["s"]


@pytest.mark.parametrize("no_flock", [errno.ENOSYS], indirect=True)
def test_a_lease_that_is_no_longer_renewed_is_taken_over(tmp_path, no_flock):
    with locking.locked(Location(tmp_path / "s")):
        left = (tmp_path / ".s.lease").read_bytes()
    (tmp_path / ".s.lease").write_bytes(left)  # its process seems alive, as one on another machine does
    es.verify_store(make(tmp_path / "s", prompts=[3]).attrs["opened_from"])


@pytest.mark.parametrize("no_flock", [errno.ENOSYS], indirect=True)
def test_a_writer_that_lost_its_lease_deletes_nothing(tmp_path, no_flock):
    with pytest.raises(ValueError, match="stop"), write_store(Location(tmp_path / "s"), {}, {"prompts": "a"}, False):
        (tmp_path / ".s.lease").unlink()
        time.sleep(1.5)
        raise ValueError("stop")
    assert (tmp_path / "s" / "zarr.json").exists()
