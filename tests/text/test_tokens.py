import copy
import random
from pydoc_data.topics import topics

import numpy as np
import pytest
import transformers
import xarray as xr

import entoscope as es
from entoscope.cli import main
from tests import tiny
from tests.oracle import ids_of

TEXTS = ["the quick fox and the dog", "Hi", "東京 😊<|endoftext|>"]


@pytest.fixture(scope="module")
def gpt2():
    return transformers.AutoTokenizer.from_pretrained("gpt2")


@pytest.mark.parametrize("side", ["left", "right"])
def test_tokenize_matches_the_tokenizers_own_padding_and_leaves_it_unchanged(gpt2, side):
    before, theirs = (gpt2.backend_tokenizer.to_str(), gpt2.pad_token, gpt2.padding_side), copy.deepcopy(gpt2)
    theirs.pad_token = theirs.eos_token
    expected = theirs(TEXTS, padding=True, padding_side=side, return_offsets_mapping=True, return_tensors="np")
    tokens = es.tokenize(gpt2, TEXTS, padding_side=side, prepend_bos=False)
    np.testing.assert_array_equal(tokens.token, expected["input_ids"])
    np.testing.assert_array_equal(tokens.attention_mask, expected["attention_mask"])
    np.testing.assert_array_equal(np.dstack([tokens.start, tokens.end]), expected["offset_mapping"])
    np.testing.assert_array_equal(tokens.special, tokens.token == 50256)
    assert tokens.position[-1 if side == "left" else 0] == (-1 if side == "left" else 0)
    assert es.decode(gpt2, tokens).values.tolist() == es.decode(gpt2, tokens.token).values.tolist() == TEXTS
    assert (gpt2.backend_tokenizer.to_str(), gpt2.pad_token, gpt2.padding_side) == before


def test_decode_takes_one_position_or_one_id(gpt2):
    last = es.tokenize(gpt2, ["a b", "Hi"]).sel(position=-1)
    assert es.decode(gpt2, last).values.tolist() == es.decode(gpt2, last.token).values.tolist() == [" b", "Hi"]
    assert es.decode(gpt2, 17250).item() == "Hi"


def test_bos_and_eos_are_added_once(gpt2):
    tokens = es.tokenize("gpt2", ["Hi", "<|endoftext|>Hi<|endoftext|>"], append_eos=True)
    assert tokens.token.values.tolist() == [[50256, 17250, 50256]] * 2
    assert es.decode(gpt2, tokens, skip_special=True).values.tolist() == ["Hi", "Hi"]


@pytest.mark.parametrize("family", list(tiny.FAMILIES))
def test_the_bos_rule_is_records(family, tmp_path):
    tiny.shared(family).save_pretrained(tmp_path)
    tokenizer = copy.deepcopy(tiny.tokenizer())
    tokenizer.name_or_path = str(tmp_path)
    expected = ids_of(es.record(tiny.shared(family), "the cat", tokenizer=tokenizer))
    assert es.tokenize(tokenizer, "the cat").token.values.tolist() == [expected]


@pytest.mark.parametrize("side", ["left", "right"])
def test_record_takes_padded_tokens_as_the_unpadded_prompts(folder, side):
    tokens = es.tokenize(folder, TEXTS, padding_side=side)
    expected = es.activations(es.record(folder, TEXTS), "resid.post")
    for form in (tokens, tokens.token):
        xr.testing.assert_identical(es.activations(es.record(folder, form), "resid.post"), expected)


def test_facts_about_gpt2s_vocabulary(gpt2):
    labels, tokens = es.vocabulary("gpt2"), es.tokenize(gpt2, TEXTS[0], prepend_bos=False).isel(prompt=0)
    assert labels.size == 50257 and labels.sel(vocab=tokens.token).values.tolist() == tokens.str_token.values.tolist()
    assert tokens.str_token.values[[0, 4]].tolist() == ["the", " the"] and tokens.token[0] != tokens.token[4]
    assert es.special_tokens(gpt2).token.to_series().to_dict() == {"bos": 50256, "eos": 50256, "unk": 50256}


def test_chat_markers_are_special_tokens():
    tokenizer = es.train_bpe("a", 300, special_tokens=["</s>", "<|turn|>", "<|tool|>"])
    tokenizer.chat_template = "<|turn|>{{ messages[0].content }}"
    assert es.special_tokens(tokenizer).token.to_series().to_dict() == {
        "eos": 0,
        "chat <|turn|>": 1,
        "other <|tool|>": 2,
    }
    assert es.tokenize(tokenizer, [{"role": "user", "content": "a"}]).str_token.values.tolist() == [["<|turn|>", "a"]]


def test_a_trained_tokenizer_keeps_any_text_and_saves_as_a_transformers_one(tmp_path):
    es.train_bpe(iter(topics.values()), 600).save_pretrained(tmp_path)
    tokenizer, chance = transformers.AutoTokenizer.from_pretrained(tmp_path), random.Random(0)
    assert len(tokenizer) == 600 and (tokenizer.bos_token, tokenizer.pad_token) == ("<bos>", "<pad>")
    assert len(tokenizer.encode(" the object")) == 2
    alphabet = " \t\r\n\0aZ.,'e\u0301é東😊\u00a0\ufeff\U0010ffff"
    texts = ["".join(chance.choices(alphabet, k=chance.randrange(30))) for _ in range(200)]
    assert [tokenizer.decode(tokenizer.encode(text)) for text in texts] == texts
    assert es.decode(tokenizer, es.tokenize(tokenizer, texts, prepend_bos=False)).values.tolist() == texts
    assert es.bpe_steps(es.train_bpe("Aa aa", 270, lowercase=True), "AA") == [["a", "a"], ["aa"]]


@pytest.mark.parametrize("word", [" tokenization", "aaaaaaa", "a", " 東京", "two words!", "<|endoftext|>"])
def test_bpe_steps_go_from_bytes_to_the_tokenization(gpt2, word):
    steps = es.bpe_steps(gpt2, word)
    assert len(steps[0]) == len(word.encode())
    assert steps[-1] == es.vocabulary(gpt2).values[gpt2.encode(word)].tolist()
    assert [len(step) for step in steps] == sorted({len(step) for step in steps}, reverse=True)


def test_each_step_is_one_merge_in_the_tokenizers_order():
    assert es.bpe_steps(tiny.tokenizer(), " the") == [[" ", "t", "h", "e"], [" ", "th", "e"], [" ", "the"], [" the"]]


def test_the_causal_mask_is_joined_with_the_padding():
    tokens = es.tokenize(tiny.tokenizer(), ["ab", "a"])
    mask = es.causal_mask(tokens)
    assert mask.dims == ("prompt", "position", "key_position")
    assert mask.astype(int).values.tolist() == [[[1, 0, 0], [1, 1, 0], [1, 1, 1]], [[0, 0, 0], [0, 1, 0], [0, 1, 1]]]
    for form in (tokens.attention_mask, [[1, 1, 1], [0, 1, 1]]):
        np.testing.assert_array_equal(es.causal_mask(form), mask)
    np.testing.assert_array_equal(es.plot_attention(mask.sel(prompt=1)).data[0].z, mask[1])


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda t: es.tokenize(t, []), "not text"),
        (lambda t: es.tokenize(t, [1, 2]), "not text"),
        (lambda t: es.tokenize(t, "a", padding_side="top"), "'top'"),
        (lambda t: es.tokenize("./no/such/folder", "a"), "No tokenizer loads"),
        (lambda t: es.record("distilgpt2", es.tokenize(t, "the cat")), "another tokenizer"),
        (lambda t: es.decode(t, [5, 999]), "999 is outside"),
        (lambda t: es.train_bpe("a", 258), "vocab_size=258.*259"),
        (lambda t: es.train_bpe([], 300), "no text"),
        (lambda t: es.train_bpe(["a", 3], 300), "3 is not text"),
        (lambda t: es.bpe_steps(t, ""), "not a word"),
        (lambda t: es.causal_mask([[0, 2]]), "not an attention mask"),
    ],
)
def test_bad_input_is_named(call, message):
    with pytest.raises(ValueError, match=message):
        call(tiny.tokenizer())


def test_the_command_shows_each_tokenizer(folder, capsys):
    assert main(["tokens", "the cat\x1b", "--model", "gpt2", "--model", str(folder)]) == 0
    lines = [line.split() for line in capsys.readouterr().out.splitlines()]
    assert lines[:3] == [["gpt2:", "3", "tokens"], ["the", "␣cat", r"\u001b"], ["1169", "3797", "215"]]
    assert lines[4][0] == f"{folder}:"
