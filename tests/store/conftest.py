import uuid

import fsspec
import pytest
from moto.server import ThreadedMotoServer

import entoscope as es
from tests.sampling import sample
from tests.store.recordings import make, shrink


@pytest.fixture(autouse=True)
def small_windows_and_chunks(monkeypatch):
    shrink(monkeypatch)


@pytest.fixture(scope="module")
def whole():
    return make()


@pytest.fixture
def tokens_run(monkeypatch):
    counts, run = [], es.Model.run
    monkeypatch.setattr(es.Model, "run", lambda m, b, *a, **k: counts.append(b.tokens.numel()) or run(m, b, *a, **k))
    return counts


@pytest.fixture(scope="module")
def bucket():
    server = ThreadedMotoServer("127.0.0.1", 0, verbose=False)
    server.start()
    settings = {"endpoint_url": f"http://127.0.0.1:{server.get_host_and_port()[1]}", "key": "test", "secret": "test"}
    with pytest.MonkeyPatch.context() as patch:
        patch.setitem(fsspec.config.conf, "s3", settings | {"client_kwargs": {"region_name": "eu-west-1"}})
        fsspec.filesystem("s3").mkdir("runs")
        yield "s3://runs"
        fsspec.filesystem("s3").rm("runs", recursive=True)  # moto's servers in one process share their buckets
    server.stop()


@pytest.fixture(params=sample(["disk", "s3"], ["disk"]))
def store(request, tmp_path):
    return f"{request.getfixturevalue('bucket') if request.param == 's3' else tmp_path}/{uuid.uuid4().hex}.zarr"
