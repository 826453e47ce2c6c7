"""A stand-in for the hub on loopback, and translators in the published format to put on it."""

import contextlib
import hashlib
import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import torch
from huggingface_hub import constants

PREFIX = "/spaces/AlignmentResearch/tuned-lens/resolve/main/lens/"


def write_translators(folder, width, depth, name, **config):
    """Returns the tensors written."""
    folder.mkdir(parents=True, exist_ok=True)
    generator = torch.Generator().manual_seed(0)
    shapes = {"weight": (width, width), "bias": (width,)}
    tensors = {
        f"{i}.{k}": torch.randn(s, generator=generator) / width**0.5 for i in range(depth) for k, s in shapes.items()
    }
    torch.save(tensors, folder / "params.pt")
    config = {"base_model_name_or_path": name, "d_model": width, "num_hidden_layers": depth, "bias": True} | config
    (folder / "config.json").write_text(json.dumps(config))
    return tensors


@contextlib.contextmanager
def serve(folder, monkeypatch, cut=False):
    """Serves `folder/<id>/` as the space's `lens/<id>/`, and yields the list of requests. `cut` sends no body."""
    requests = []

    class Handler(BaseHTTPRequestHandler):
        def do_HEAD(self):
            requests.append(self.path)
            file = folder / self.path.removeprefix(PREFIX)
            found = self.path.startswith(PREFIX) and file.is_file()
            body = file.read_bytes() if found else b""
            self.send_response(200 if found else 404)
            self.send_header(
                *("ETag", hashlib.sha256(body).hexdigest()) if found else ("X-Error-Code", "EntryNotFound")
            )
            self.send_header("X-Repo-Commit", "a" * 40)
            self.send_header("Content-Length", str(len(body)))
            self.end_headers()
            return body

        def do_GET(self):
            body = self.do_HEAD()
            self.wfile.write(b"" if cut else body)

        def log_message(self, *arguments):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server, monkeypatch.context() as patch:
        address = f"http://127.0.0.1:{server.server_port}"
        patch.setattr(constants, "ENDPOINT", address)
        patch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", address + "/{repo_id}/resolve/{revision}/{filename}")
        patch.setattr(constants, "HF_HUB_CACHE", str(folder / "cache"))
        patch.setattr(constants, "HF_HUB_OFFLINE", False)
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield requests
        finally:
            server.shutdown()
