"""Figures of masked models and encoder-decoders."""

import numpy as np
import pytest
import xarray as xr

import entoscope as es
from tests import other_kinds as kinds
from tests.plots.test_text import lines
from tests.tiny_tokenizers import roberta, unigram, wordpiece

TEXT = "the cats, Kowal is [MASK]."


@pytest.fixture(scope="module")
def masked():
    return es.record(kinds.shared("BERT"), [TEXT], ["resid.post", "attn.pattern"], tokenizer=wordpiece())


@pytest.fixture(scope="module")
def cross():
    prompts, options = ["the cat is", "the dog is at"], {"answers": "Paris", "tokenizer": unigram()}
    cache = es.record(kinds.shared("T5"), prompts, "cross.pattern", **options)
    return es.activations(cache, "cross.pattern", layer=1, head=2)


def test_wordpiece_is_drawn_as_words(masked):
    padded, packed = (es.activations(masked, "resid.post", layer=-1, packed=p) for p in (False, True))
    entropies = [es.logit_lens(x, masked, measures=["entropy"]).entropy for x in (padded, packed)]
    contexts = es.top_contexts(padded.sel(neuron=0), masked, top_k=1, before=20, after=20)
    keys = es.activations(masked, "attn.pattern", layer=0, head=0, position=1)
    for values in (*entropies, -entropies[0], abs(padded).sum("neuron"), contexts, keys):
        assert lines(es.plot_text(values)) == [f"[CLS] {TEXT} [SEP]"]
    assert lines(es.plot_text(es.at_position(entropies[0], [3, 4, 6, 7]))) == ["##s, … ##ow"]


def test_a_split_character_is_drawn_whole():
    cache = es.record(kinds.shared("RoBERTa"), "the 東京 \\xe6", tokenizer=roberta())
    values = es.activations(cache, "resid.post", layer=0, neuron=0, prompt=0)
    figure = es.plot_text(values)
    assert lines(figure) == ["&lt;s&gt;the 東京 \\\\xe6&lt;/s&gt;"]
    np.testing.assert_array_equal(figure.data[0].marker.color, values)
    assert lines(es.plot_text(values[:7])) == ["&lt;s&gt;the 東\\xe4"]


def test_a_row_of_a_pattern_shades_its_keys(cross):
    row = es.at_position(cross, 1)
    figure = es.plot_text(row)
    assert lines(figure) == [" the cat is&lt;/s&gt;", " the dog is at&lt;/s&gt;"]
    np.testing.assert_array_equal(figure.data[0].marker.color, row.values[row.key_str_token != ""])
    assert "position 1 (␣Paris)" in es.plot_text(row.sel(prompt=0)).layout.title.text
    assert len(es.plot_text(cross.sel(prompt=0)).layout.annotations) == 2
    assert cross.isel(key_position=cross.source_length - 2).key_str_token.values.tolist() == [" is", " at"]


def test_cross_attention_is_named(cross, masked):
    layout = es.plot_attention(cross.sel(prompt=0)).layout
    assert layout.title.text == "Cross-attention: layer 1, head 2"
    assert "encoder" in layout.xaxis.title.text and "decoder" in layout.yaxis.title.text
    own = es.activations(masked, "attn.pattern", layer=0, head=0)
    assert es.plot_attention(own).layout.title.text == "Attention: layer 0, head 0"
    assert own.sel(key_position=es.find(masked, "[MASK]")).key_str_token.item() == "[MASK]"


def test_effects_over_keys_show_the_tokens_that_prompts_share():
    dims = ("prompt", "key_position")
    tokens = np.array([[" the", " cat", ""], [" the", " dog", " is"]], dtype=object)
    effect = xr.DataArray(np.ones((2, 3)), {"key_position": range(3), "key_str_token": (dims, tokens)}, dims)
    assert list(es.plot_effects(effect).data[0].x) == ["0 ␣the", "1", "2 ␣is"]
    assert list(es.plot_effects(effect[1].expand_dims(layer=2)).data[0].x) == ["0 ␣the", "1 ␣dog", "2 ␣is"]
