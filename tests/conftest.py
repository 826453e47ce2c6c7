import functools
import gc
import os

import pytest
import torch
import transformers

import entoscope as es
from entoscope.memory import available_memory, release_freed_memory
from tests import tiny

GPT2_SITES = [site for site in tiny.USUAL_SITES if site != "mlp.pre_linear"]
TEXTS = ["the cat is at", "a", "the cat and the great"]
MOST_WORKERS, WORKER_BYTES = 4, 7 * 2**29


@pytest.hookimpl(wrapper=True)
def pytest_xdist_auto_num_workers(config):
    """One for each core that there is memory for. A single file or test starts sooner with none."""
    cores = yield
    if len(config.args) == 1 and config.args[0].partition("::")[0].endswith(".py"):
        return 0
    workers = min(cores, MOST_WORKERS, available_memory() // WORKER_BYTES)
    return workers if workers > 1 else 0


def pytest_xdist_setupnodes():
    os.environ["OMP_NUM_THREADS"] = "1"  # for the workers, and the processes that they start


@pytest.hookimpl(wrapper=True)
def pytest_collection():
    """Imports make millions of lasting objects, which the garbage collector would search again and again."""
    gc.disable()
    try:
        return (yield)
    finally:
        gc.freeze()
        gc.enable()


@functools.lru_cache(maxsize=1)
def _load(name):
    return transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32).eval()


@pytest.fixture(scope="module")
def real():
    """Loads a real model with plain `transformers`. Only gpt2 and distilgpt2 must be there."""

    def load(name):
        try:
            return _load(name)
        except OSError as error:
            if name in ("gpt2", "distilgpt2"):
                raise
            pytest.skip(f"{name} cannot be fetched: {error}")

    yield load
    _load.cache_clear()
    gc.collect()
    release_freed_memory()


@pytest.fixture(scope="session")
def cache():
    """Every site of a tiny GPT-2, on prompts of 8, 2 and 13 tokens."""
    return es.record(tiny.shared(), TEXTS, GPT2_SITES, tokenizer=tiny.tokenizer())


@pytest.fixture(scope="session")
def folder(tmp_path_factory):
    """A tiny GPT-2 and its tokenizer, saved."""
    path = tmp_path_factory.mktemp("models") / "tiny"
    tiny.shared().save_pretrained(path)
    tiny.tokenizer().save_pretrained(path)
    return path


@pytest.fixture(autouse=True)
def no_gradients():
    with torch.no_grad():
        yield
