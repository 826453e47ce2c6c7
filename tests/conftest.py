import functools

import pytest
import torch
import transformers

import entoscope as es
from tests import tiny

GPT2_SITES = [site for site in tiny.USUAL_SITES if site != "mlp.pre_linear"]
TEXTS = ["the cat is at", "a", "the cat and the great"]


@functools.lru_cache(maxsize=2)
def _load(name):
    return transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32).eval()


@pytest.fixture(scope="session")
def real():
    """Loads a real model with plain `transformers`. Only gpt2 and distilgpt2 must be there."""

    def load(name):
        try:
            return _load(name)
        except OSError as error:
            if name in ("gpt2", "distilgpt2"):
                raise
            pytest.skip(f"{name} cannot be fetched: {error}")

    return load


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
