"""Other systems' paths and litter, web servers, and places that cannot be written."""

import errno
import functools
import io
import os
import threading
import time
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path, PureWindowsPath

import fsspec
import pytest

import entoscope as es
from entoscope.cli import main
from entoscope.files import write_text
from entoscope.store import location
from entoscope.translators.files import read_translators
from tests import hub
from tests.store.recordings import make
from tests.store.test_store import assert_same_cache, contents


def test_files_are_found_where_a_resolved_path_has_backslashes(tmp_path, monkeypatch):
    make(tmp_path, prompts=[3])
    expected = location.Location(tmp_path).files()

    class WindowsLike(type(tmp_path)):
        def resolve(self):
            return PureWindowsPath(self)

    monkeypatch.setattr(location, "Path", WindowsLike)
    assert "tokens/token/c/0" in expected and location.Location(tmp_path).files() == expected


def test_what_file_managers_leave_is_not_foreign(cache, tmp_path):
    for name in ("._.DS_Store", "desktop.ini"):
        (tmp_path / name).write_bytes(b"\0\5\26\7")
    es.save_cache(cache, tmp_path)
    for path in list(tmp_path.rglob("*")):
        path.with_name(f"._{path.name}").write_bytes(b"\0\5\26\7")
    es.verify_store(tmp_path)
    assert make(tmp_path, prompts=[3], overwrite=True)["tokens"].sizes["token_index"] == 1


def test_a_buckets_folder_markers_are_not_foreign(bucket):
    url, fs = f"{bucket}/marked", fsspec.filesystem("s3")
    fs.call_s3("put_object", Bucket="runs", Key="marked/", Body=b"")
    first = make(url, prompts=[3], overwrite=True)
    fs.call_s3("put_object", Bucket="runs", Key="marked/tokens/", Body=b"")
    assert make(url, prompts=[3]).attrs["store_id"] == first.attrs["store_id"]
    es.verify_store(url)


@pytest.fixture
def web(tmp_path):
    """Serves `tmp_path` with no listings, and fails on whatever is in a folder `broken/.../readout`."""

    class Handler(SimpleHTTPRequestHandler):
        def list_directory(self, path):
            self.send_error(403)

        def do_GET(self):
            self.send_error(500) if self.path.startswith("/broken/readout") else super().do_GET()

        def log_message(self, *arguments):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), functools.partial(Handler, directory=tmp_path)) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield f"http://127.0.0.1:{server.server_port}"
        server.shutdown()


def test_a_store_on_a_web_server_is_read_and_not_written(cache, tmp_path, web, capsys):
    es.save_cache(cache, tmp_path / "s")
    assert main(["info", str(tmp_path / "s")]) == 0
    local = capsys.readouterr().out
    assert main(["info", f"{web}/s", "--verify"]) == 0 and capsys.readouterr().out.startswith(local)
    on_disk = sum(len(data) for path, data in contents(tmp_path).items() if path.name != "zarr.json")
    size, unit = local.splitlines()[1].split()[1:]
    assert float(size) * {"kb": 1e3, "mb": 1e6}[unit.lower()] == pytest.approx(on_disk, rel=0.02)
    assert_same_cache(es.open_cache(f"{web}/s"), cache)
    with pytest.raises(es.StoreError, match=f"{web}/new.*cannot be written over HTTP"):
        es.save_cache(cache, f"{web}/new")
    (tmp_path / "s").rename(tmp_path / "broken")
    for name, cause in (("s", "no store at"), ("broken", "cannot be reached: 500")):
        assert main(["info", f"{web}/{name}", "--verify"]) == 1
        error = capsys.readouterr().err
        assert cause in error and f"{web}/{name}" in error


@pytest.fixture(params=[errno.EACCES, errno.EROFS])
def read_only(request, tmp_path, monkeypatch):
    """A folder and the cause. It is simulated, since permissions do not bind root."""
    folder, cause = tmp_path / "shut", os.strerror(request.param)
    folder.mkdir()

    def refusing(call):
        def refuse(path, *arguments, **options):
            if str(path).startswith(f"{folder}{os.sep}") and arguments[:1] not in (("r",), ("rb",)):
                raise OSError(request.param, cause, str(path))
            return call(path, *arguments, **options)

        return refuse

    for module, name in ((io, "open"), (os, "open"), (os, "mkdir"), (os, "unlink")):
        monkeypatch.setattr(module, name, refusing(getattr(module, name)))
    return folder, cause


@pytest.mark.parametrize("name", ["mine", "below/mine"])
def test_a_read_only_folder_is_named_with_the_cause(cache, tmp_path, read_only, name):
    folder, cause = read_only
    hub.write_translators(tmp_path / "lens", 4, 1, "a")
    for write in (
        lambda path: es.save_cache(cache, path),
        lambda path: make(path, prompts=[3]),
        lambda path: write_text(path, "text"),
        lambda path: es.save_translators(read_translators(tmp_path / "lens"), path),
    ):
        with pytest.raises(OSError, match=cause) as caught:
            write(folder / name)
        assert str(folder / name) in str(caught.value) and "/." not in str(caught.value)


def test_a_path_through_a_file_names_the_file(cache, tmp_path):
    (tmp_path / "file").touch()
    for write in (functools.partial(es.save_cache, cache), lambda path: write_text(path, "")):
        with pytest.raises(FileExistsError, match=f"{tmp_path}/file/a/b.* {tmp_path}/file"):
            write(tmp_path / "file/a/b")


def test_translators_on_a_full_disk_name_their_file(tmp_path, monkeypatch):
    class Full(io.BytesIO):
        def write(self, data):
            if self.tell() + len(data) > 2000:
                raise OSError(errno.ENOSPC, "No space left on device")
            return super().write(data)

    hub.write_translators(tmp_path / "lens", 64, 1, "a")
    translators = read_translators(tmp_path / "lens")
    monkeypatch.setattr(Path, "open", lambda *_: Full())
    with pytest.raises(OSError, match="No space left.*out/params.pt"):
        es.save_translators(translators, tmp_path / "out")


def test_a_cut_download_is_named_and_the_next_try_works(tmp_path, monkeypatch):
    tensors = hub.write_translators(tmp_path / "org/model", 4, 1, "org/model")
    monkeypatch.setattr(time, "sleep", lambda _: None)
    with hub.serve(tmp_path, monkeypatch, cut=True), pytest.raises(ValueError, match="org/model.*fetched.*peer closed"):
        read_translators("org/model")
    with hub.serve(tmp_path, monkeypatch):
        assert (read_translators("org/model").weight.values == tensors["0.weight"].numpy()).all()
