"""The manual's `python` and `sh` examples run, page by page, and its links lead somewhere."""

import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

import entoscope as es

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]

NOT_RUN = ("text", "console", "yaml")  # diagrams, commands that take too long, and configs


def examples(text):
    """The language and code of each. Any block that could be one, however it is fenced, must be found."""
    found = re.findall(r"^```(python|sh)\n(.*?)^```", text, re.S | re.M)
    openings = re.findall(r"^[ >]*(?:```+|~~~+)(.*)", text, re.M)[::2]
    assert len(found) == sum(language not in NOT_RUN for language in openings), "an example would not be run"
    return found


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_every_example_is_found(page):
    text = page.read_text(encoding="utf-8")
    assert examples(text) or page.stem in ("architectures", "design", "performance", "reference")


@pytest.mark.parametrize("text", ["```py\nx\n```", "```python\r\nx\r\n```", "  ```sh\n  x\n  ```", "```\nx\n```"])
def test_a_page_whose_example_would_be_missed_fails(text):
    with pytest.raises(AssertionError, match="would not be run"):
        examples(text)


@pytest.mark.slow
@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_the_examples_run(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("PATH", f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}")
    shutil.copytree(ROOT / "examples", "examples")
    namespace = {}
    for language, code in examples(page.read_text(encoding="utf-8")):
        if language == "python":
            exec(compile(code, page.name, "exec"), namespace)
        elif not code.startswith("python3 -m venv"):  # test_install.py and CI run those
            subprocess.run(["bash", "-ec", code], check=True)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    targets = re.findall(r"\]\((?!https?:)([^)#]+)", page.read_text(encoding="utf-8"))
    assert [target for target in targets if not (page.parent / target).exists()] == []


def test_the_reference_lists_exactly_the_public_names():
    page = (ROOT / "docs" / "reference.md").read_text(encoding="utf-8")
    listed = [name for cell in re.findall(r"^\| (`.*?) \|", page, re.M) for name in re.findall(r"`(\w+)", cell)]
    assert sorted(listed) == sorted(es.__all__)
    assert all(getattr(es, name).__doc__ for name in listed)
