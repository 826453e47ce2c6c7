"""Every public function and class has an example in its docstring, which prints what it says."""

import doctest
import enum
import shutil

import pytest
import torch

import entoscope as es

HAS_BROWSER = any(map(shutil.which, ("chromium", "chromium-browser", "google-chrome")))


def needs_example(value):
    return callable(value) and not (isinstance(value, type) and issubclass(value, enum.Enum | Exception))


NAMES = [name for name in es.__all__ if needs_example(getattr(es, name))]


def example(name):
    """What stands under the heading, with nothing in scope but `es`."""
    text = (getattr(es, name).__doc__ or "").partition("Example:\n")[2]
    return doctest.DocTestParser().get_doctest(text, {"es": es}, name, None, 0)


@pytest.mark.parametrize("name", NAMES)
def test_it_has_an_example_that_shows_an_output(name):
    steps = example(name).examples
    assert steps and steps[-1].want, f"End the docstring of {name} with 'Example:' and a doctest that has an output."
    assert not any(step.options.get(doctest.SKIP) for step in steps)


@pytest.mark.slow
@pytest.mark.parametrize("name", NAMES)
def test_the_example_runs(name, tmp_path, monkeypatch):
    if name == "save_figure" and not HAS_BROWSER:
        pytest.skip("Chromium is not on the PATH")
    monkeypatch.chdir(tmp_path)
    torch.manual_seed(0)
    report = []
    with torch.enable_grad():  # as it is for a reader
        failed, attempted = doctest.DocTestRunner(verbose=False).run(example(name), out=report.append)
    assert attempted and not failed, "".join(report)
