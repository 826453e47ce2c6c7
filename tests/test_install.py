"""The main job, from a wheel and from a git URL, outside the checkout."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]


def call(*command, **options):
    return subprocess.run(list(map(str, command)), check=True, stdout=subprocess.PIPE, text=True, **options).stdout


@pytest.mark.slow
@pytest.mark.parametrize("source", ["wheel", "git"])
def test_the_main_job_runs_once_installed(source, tmp_path):
    pip, site = [sys.executable, "-m", "pip", "--quiet"], tmp_path / "site"
    if source == "wheel":
        call(*pip, "wheel", "--no-deps", "--wheel-dir", tmp_path, ROOT)
        (package,) = tmp_path.glob("*.whl")
    elif shutil.which("git") and (ROOT / ".git").exists():
        package = f"git+{ROOT.as_uri()}"
    else:
        pytest.skip("this is not a git checkout")
    call(*pip, "install", "--no-deps", "--target", site, package)
    outside = {"cwd": tmp_path, "env": os.environ | {"PYTHONPATH": str(site), "PYTHONUTF8": "1"}}
    assert str(site) in call(sys.executable, "-c", "import entoscope; print(entoscope.__file__)", **outside)
    assert (site / "entoscope" / "py.typed").exists()
    out = call(site / "bin" / "entoscope", "lens", "Japan has Tokyo, and France has", "--html", "lens.html", **outside)
    assert out.rstrip().endswith("␣Paris") and (tmp_path / "lens.html").exists()
