import functools
import subprocess
import sys

import numpy as np
import pytest
import torch
import transformers
import xarray as xr
from tokenizers import Tokenizer, decoders, models, normalizers, pre_tokenizers

import entoscope as es
from tests import tiny

PROMPTS = ["the cat is at the 🫖 shop", "a\\n é\ncat", "the dog and the great cat sat"]
SUBJECTS = ["🫖", "n é\nc", " the great"]
TEMPLATE = "{% for m in messages %}<s>{{ m.role }}\n{{ m.content }}\n{% endfor %}<s>bot\n"


@functools.cache
def sentencepiece(legacy=False):
    """With byte fallback. Llama 2's first files add the space in a normalizer."""
    merges = [("t", "h"), ("th", "e"), ("▁", "the"), ("a", "t"), ("c", "at"), ("▁", "cat")]
    pieces = ["<s>", "<unk>", *(f"<0x{byte:02X}>" for byte in range(256)), *"▁acdeghinoprst", *map("".join, merges)]
    backend = Tokenizer(models.BPE({piece: i for i, piece in enumerate(pieces)}, merges, byte_fallback=True))
    if legacy:
        backend.normalizer = normalizers.Sequence([normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")])
    else:
        backend.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first", split=False)
    steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", 1)]
    backend.decoder = decoders.Sequence(steps)
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=backend, bos_token="<s>", eos_token="<s>", unk_token="<unk>", chat_template=TEMPLATE
    )


each_tokenizer = pytest.mark.parametrize("make", [tiny.tokenizer, sentencepiece, lambda: sentencepiece(True)])


def recorded(prompts, tokenizer=None, sites="resid.post", **options):
    return es.record(tiny.shared(), prompts, sites, tokenizer=tokenizer or tiny.tokenizer(), **options)


def covering(tokenizer, prompt, text, bos=1):
    """By the offsets of `transformers`, for the last occurrence."""
    start = prompt.rindex(text)
    offsets = tokenizer(prompt, add_special_tokens=False, return_offsets_mapping=True)["offset_mapping"]
    return [i + bos for i, (a, b) in enumerate(offsets) if a < start + len(text) and b > start]


def ids_of(prompt, tokenizer=None):
    return torch.tensor([[0, *(tokenizer or tiny.tokenizer()).encode(prompt, add_special_tokens=False)]])


@each_tokenizer
def test_find_agrees_with_offsets(make):
    tokenizer = make()
    expected = [covering(tokenizer, *pair) for pair in zip(PROMPTS, SUBJECTS, strict=True)]
    assert len(expected[0]) == 4
    tables = [es.tokenize(tokenizer, PROMPTS, padding_side=side) for side in ("left", "right")]
    for source in (recorded(PROMPTS, tokenizer), *tables):
        assert es.find(source, SUBJECTS).values.tolist() == [each[-1] for each in expected]
        assert es.find(source, SUBJECTS, token="first").values.tolist() == [each[0] for each in expected]
        mask = es.find(source, SUBJECTS, token="all")
        assert [mask.position.values[row].tolist() for row in mask.values] == expected


@each_tokenizer
def test_occurrences_spaces_and_special_tokens(make):
    tokenizer, prompt = make(), "cat cats cat"
    for source in (recorded(prompt, tokenizer), es.tokenize(tokenizer, prompt)):
        assert [es.find(source, "cat", occurrence=i).item() for i in (0, 1, 2, -1, -3)] == [1, 2, 4, 4, 1]
        assert es.find(source, " cat", occurrence=0).item() == 2  # not by the space that SentencePiece adds
        assert es.find(source, "s").item() == 3  # not in <s>
        assert es.find(source, "<s>").item() == 0
        for text, options, message in [
            ("cat", {}, r"3 times in prompt 0.*\| cat\|s"),
            ("cat", {"occurrence": -4}, "from -3 to 2"),
            ("cat", {"occurrence": 0.5}, "whole number"),
            ("dog", {}, r"not in prompt 0.*\| cat\|s"),
            ("", {}, "not empty"),
            (["s", "s"], {}, "2 values for 1"),
            ("s", {"token": "middle"}, "unknown"),
        ]:
            with pytest.raises(ValueError, match=message):
                es.find(source, text, **options)


def test_chats_answers_and_generated_tokens():
    tokenizer, chat = sentencepiece(), [{"role": "user", "content": "the é cat"}]
    expected = covering(tokenizer, tokenizer.apply_chat_template(chat, tokenize=False), "é cat", bos=0)
    for source in (recorded([chat], tokenizer), es.tokenize(tokenizer, [chat])):
        assert np.flatnonzero(es.find(source, "é cat", token="all")).tolist() == expected
    answered = recorded("the cat is", answers=" the cat dog")
    assert es.find(answered, "cat").item() == es.find(answered, "cat", occurrence=-1).item() == 2
    assert es.find(answered, "dog").item() == covering(tiny.tokenizer(), "the cat is the cat dog", "dog")[-1]
    for cache in (answered, recorded("the cat is", generate=3)):  # the mask fits the prompts alone
        edit = es.place(0, "embed").where(es.find(cache, "cat", token="all"))
        embed = es.activations(recorded("the cat is", sites="embed", replace=edit), "embed")
        assert (embed == 0).all("neuron").values.tolist() == [[False, False, True, False, False, False]]


def test_positions_work_everywhere():
    model, cache = tiny.shared(), recorded(PROMPTS)
    at, options = es.find(cache, SUBJECTS), {"tokenizer": tiny.tokenizer()}
    runs = [model(ids_of(prompt), output_hidden_states=True) for prompt in PROMPTS]
    expected = np.stack([run.hidden_states[1][0, i] for run, i in zip(runs, at.values, strict=True)])
    select = functools.partial(es.activations, site="resid.post", layer=0)
    marks = {"subject": at, "last": -1}
    for found in (
        select(cache, position=at),
        es.at_position(select(cache), at),
        select(recorded(PROMPTS, position=at)),
        select(recorded(PROMPTS, position=marks)).sel(mark="subject"),
    ):
        np.testing.assert_allclose(found, expected, atol=1e-4)
    result = es.patch(model, PROMPTS, replace=es.place(0, "embed", position=at), target=5, measure_at=at, **options)
    logs = [run.logits[0, i].log_softmax(0)[5] for run, i in zip(runs, at.values, strict=True)]
    np.testing.assert_allclose(result.baseline, logs, atol=1e-4)
    assert (result.effect != 0).all()
    cut = recorded(PROMPTS, sites="attn.pattern", replace=es.place(0, "attn.pattern", position=-1, key_position=at))
    zeros = (es.activations(cut, "attn.pattern", position=-1) == 0).all(["layer", "head"])
    assert np.argwhere(zeros.values).tolist() == [[i, own] for i, own in enumerate(at.values)]


def test_causal_tracing_noise():
    model, noise = tiny.shared(), np.random.default_rng(0).normal(size=tiny.WIDTH).astype(np.float32)
    mask = es.find(es.tokenize(tiny.tokenizer(), PROMPTS), SUBJECTS, token="all")
    noisy = recorded(PROMPTS, add=es.place(noise, "embed").where(mask))
    for i, (prompt, subject) in enumerate(zip(PROMPTS, SUBJECTS, strict=True)):
        embeds = model.transformer.wte(ids_of(prompt))
        embeds[0, covering(tiny.tokenizer(), prompt, subject)] += torch.tensor(noise)
        expected = model(inputs_embeds=embeds, output_hidden_states=True).hidden_states[2][0]
        np.testing.assert_allclose(es.activations(noisy, "resid.post", prompt=i, layer=1), expected, atol=1e-4)
    with pytest.raises(ValueError, match="from the start"):
        recorded(PROMPTS[::-1], add=es.place(noise, "embed").where(mask))


@each_tokenizer
def test_word_starts_in_a_lens_and_in_patch(make):
    tokenizer, space = make(), "Ġ" if make is tiny.tokenizer else "▁"
    cache = recorded(PROMPTS, tokenizer)
    starts = es.word_starts(cache, ["cats", " dog", ["then", "cat"]])
    pieces = [[space + "cat", "cat"], ["d"], [space + "the", "the", space + "cat", "cat"]]
    sets = [tokenizer.convert_tokens_to_ids(each) for each in pieces]
    assert starts.dims == ("prompt", "member")
    assert starts.values.tolist() == [each + [-1] * (4 - len(each)) for each in sets]
    probabilities = [tiny.shared()(ids_of(prompt, tokenizer)).logits[0, -1].softmax(0) for prompt in PROMPTS]
    expected = np.array([p[own].sum() for p, own in zip(probabilities, sets, strict=True)])
    lens = es.logit_lens(es.activations(cache, "resid.post", layer=-1, position=-1), cache, token_sets={"w": starts})
    np.testing.assert_allclose(lens.set_probability.squeeze(), expected, rtol=1e-3)
    versus, edit = es.word_starts(cache, "cat"), es.place(0, "attn.z", layer=0)
    result = es.patch(tiny.shared(), cache, replace=edit, target=starts, versus=versus, tokenizer=tokenizer)
    np.testing.assert_allclose(result.baseline, np.log(expected / [p[sets[0]].sum() for p in probabilities]), atol=1e-4)
    for words, message in [("été", r"whole character.*\\xc3"), (" ", "not blank"), (["a", "b"], "2 values for 3")]:
        with pytest.raises(ValueError, match=message):
            es.word_starts(cache, words)


def test_word_starts_on_chats():
    tokenizer, chats = sentencepiece(), [[{"role": "user", "content": text}] for text in ("the cat", "a")]
    cache = recorded(chats, tokenizer)
    starts = es.word_starts(cache, ["cats", "then"])
    sets = [tokenizer.convert_tokens_to_ids(each) for each in (["▁cat", "cat"], ["▁the", "the"])]
    assert starts.values.tolist() == sets
    ids = [tokenizer.apply_chat_template(chat, return_dict=False, return_tensors="pt") for chat in chats]
    expected = [tiny.shared()(row).logits[0, -1].softmax(0)[own].sum() for row, own in zip(ids, sets, strict=True)]
    lens = es.logit_lens(es.activations(cache, "resid.post", layer=-1, position=-1), cache, token_sets={"w": starts})
    np.testing.assert_allclose(lens.set_probability.squeeze(), expected, rtol=1e-3)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["gpt2", "HuggingFaceTB/SmolLM2-135M-Instruct", "google-t5/t5-small"])
def test_real_tokenizers(name):
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    prompt = "At the end, the Eiffel Tower café"
    model = tiny.build("gpt2", tiny.FAMILIES["GPT-2"][1] | {"vocab_size": len(tokenizer)})
    cache = es.record(model, prompt, tokenizer=tokenizer)
    for source in (cache, es.tokenize(cache, prompt), es.tokenize(tokenizer, prompt, prepend_bos=True)):
        for text in ("end", "Eiffel Tower", " café"):
            assert np.flatnonzero(es.find(source, text, token="all")).tolist() == covering(tokenizer, prompt, text)
    assert es.vocabulary(cache)[es.word_starts(cache, "water").values[0]].values.tolist() == [" water", "water"]


@each_tokenizer
@pytest.mark.parametrize("bos", [True, False])
def test_a_cache_as_the_tokenizer(make, bos):
    tokenizer = make()
    cache = recorded("a", tokenizer, prepend_bos=bos)
    tokens = es.tokenize(cache, PROMPTS)
    rows = [ids[mask].tolist() for ids, mask in zip(tokens.token.values, tokens.attention_mask.values, strict=True)]
    assert rows == [[0] * bos + ids for ids in tokenizer(PROMPTS, add_special_tokens=False)["input_ids"]]
    assert es.decode(cache, tokens).values.tolist() == tokenizer.batch_decode(rows)
    xr.testing.assert_equal(es.tokenize(cache, PROMPTS, prepend_bos=True), es.tokenize(tokenizer, PROMPTS))
    xr.testing.assert_equal(es.vocabulary(cache), es.vocabulary(tokenizer))


def test_what_a_cache_does_not_keep(cache):
    for call in (
        lambda: es.tokenize(cache, [[{"role": "user", "content": "a"}]]),
        lambda: es.tokenize(cache, "a", append_eos=True),
        lambda: es.special_tokens(cache),
    ):
        with pytest.raises(ValueError, match="does not keep"):
            call()
    bare = es.record(tiny.shared(), [1, 2])
    for function in (es.tokenize, es.find, es.word_starts):
        with pytest.raises(ValueError, match="tokenizer="):
            function(bare, "a")


@pytest.mark.slow
def test_a_store_needs_no_transformers(tmp_path):
    recorded("the cat", store=tmp_path / "store")
    code = """import sys, entoscope as es
for cache in (es.open_cache(sys.argv[1]), es.open_cache(sys.argv[1], chunks={})):
    assert es.decode(cache, es.tokenize(cache, "the cat")).item() == "<s>the cat"
    assert es.find(cache, "cat").item() == 2 and es.word_starts(cache, "cat").size == 2
assert "transformers" not in sys.modules"""
    subprocess.run([sys.executable, "-c", code, tmp_path / "store"], check=True)
