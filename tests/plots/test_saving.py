import re
import shutil
import struct
import sys
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from xml.etree import ElementTree

import pytest
import xarray as xr

import entoscope as es

needs_browser = pytest.mark.skipif(
    not any(map(shutil.which, ("chromium", "chromium-browser", "google-chrome"))), reason="Chromium is not on the PATH"
)
TOKENS = ["<b>", " &amp;", "$x$", " </svg>", "東京"]


@pytest.fixture
def text():
    coords = {"position": range(5), "input_str_token": ("position", TOKENS)}
    return es.plot_text(xr.DataArray(range(5), coords, "position"))


@pytest.fixture
def line():
    return es.plot_effects(xr.DataArray([1.0, 2.0], dims="layer"))


@needs_browser
def test_an_svg_holds_the_text_as_typed_and_scales_whole(text, tmp_path):
    es.save_figure(text, tmp_path / "a.svg", width=2 * text.layout.width)
    root = ElementTree.parse(tmp_path / "a.svg").getroot()
    assert [each.text for each in root.iterfind(".//*[@class='textpoint']/*")] == TOKENS
    assert float(root.get("height")) == 2 * text.layout.height


@needs_browser
def test_a_pdf_is_one_page(text, tmp_path):
    es.save_figure(text, tmp_path / "a.pdf")
    assert len(re.findall(rb"/Type /Page\b", (tmp_path / "a.pdf").read_bytes())) == 1


@needs_browser
def test_a_png_has_its_size_and_makes_no_request_even_if_its_figure_asks(line, tmp_path):
    requests = []

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            requests.append(self.path)
            self.send_error(404)

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        line.add_layout_image(source=f"http://127.0.0.1:{server.server_port}/image", sizex=1, sizey=1)
        es.save_figure(line, tmp_path / "a.png", width=400, height=300)
        server.shutdown()
    assert not requests and line.layout.width is None
    assert struct.unpack(">II", (tmp_path / "a.png").read_bytes()[16:24]) == (1200, 900)


def test_errors_say_what_to_do_and_leave_the_old_file(line, text, tmp_path, monkeypatch):
    (path := tmp_path / "a.png").write_bytes(b"old")
    for figure, name, size, message in [
        ([line], "a.png", {}, "not a figure"),
        (line, "a.jpg", {}, "End it in .png"),
        (line, "a.png", {"width": 0}, "width=0"),
        (line, "a.png", {"width": 9000, "height": 9000}, "Use .svg"),
        (text, "a.png", {"width": 300, "height": 300}, "keeps its shape"),
    ]:
        with pytest.raises(ValueError, match=message):
            es.save_figure(figure, tmp_path / name, **size)
    monkeypatch.setenv("BROWSER_PATH", str(tmp_path / "absent"))
    with pytest.raises(RuntimeError, match="kaleido_get_chrome"):
        es.save_figure(line, path)
    monkeypatch.setitem(sys.modules, "kaleido", None)
    with pytest.raises(ImportError, match="pip install"):
        es.save_figure(line, path)
    assert list(tmp_path.iterdir()) == [path] and path.read_bytes() == b"old"
    es.save_figure(line, tmp_path / "a.html", width=432)
    assert '"width":432' in (tmp_path / "a.html").read_text(encoding="utf-8")
