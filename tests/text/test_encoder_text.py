"""Text for masked encoders and encoder-decoders, against plain `transformers`."""

import copy
import functools
import tempfile

import numpy as np
import pytest
import torch
import transformers
import xarray as xr

import entoscope as es
from entoscope.cache.layout import Tokens
from entoscope.cli import main
from entoscope.text.encoder import Encoder, encoder_of
from tests import tiny
from tests.tiny_tokenizers import roberta, unigram, wordpiece

TEXTS = ["the cats at Paris", "dog", "Café 🫖 is.", ""]
_BERT = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 16}
_T5 = {"d_model": 16, "d_kv": 8, "d_ff": 16, "num_layers": 1, "num_heads": 2, "decoder_start_token_id": 0}
_SIDE = {"layers": 1, "attention_heads": 2, "ffn_dim": 16}
_BART = {f"{side}_{key}": size for side in ("encoder", "decoder") for key, size in _SIDE.items()} | {"d_model": 16}
SETUPS = {
    "cased": ("bert", _BERT | {"max_position_embeddings": 24}, wordpiece),
    "uncased": ("bert", _BERT | {"max_position_embeddings": 24}, lambda: wordpiece(lowercase=True)),
    "roberta": ("roberta", _BERT | {"max_position_embeddings": 26}, roberta),
    "t5": ("t5", _T5, unigram),
    "bart": ("bart", _BART | {"max_position_embeddings": 24}, roberta),
}
each_setup = pytest.mark.parametrize("name", list(SETUPS))


@functools.cache
def setup(name):
    """A model as `transformers` has it, the same as entoscope has it, and their tokenizer."""
    model_type, settings, make = SETUPS[name]
    config = transformers.AutoConfig.for_model(model_type, vocab_size=tiny.VOCAB, **settings)
    torch.manual_seed(0)
    auto = transformers.AutoModelForSeq2SeqLM if config.is_encoder_decoder else transformers.AutoModelForMaskedLM
    plain = auto.from_config(config, attn_implementation="eager").eval()
    for parameter in plain.parameters():
        parameter.data += 0.2 * torch.randn_like(parameter)
    if name == "bart":
        plain.generation_config.forced_bos_token_id = 0
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
        plain.save_pretrained(folder)
        return plain, es.load(folder, tokenizer=make()), make()


def read_ids(cache):
    tokens = Tokens.of(cache)
    return [ids.tolist() for ids in tokens.sources or map(tokens.of_prompt, range(len(tokens.lengths)))]


def rows(tokens):
    return [ids[mask].tolist() for ids, mask in zip(tokens.token.values, tokens.attention_mask.values, strict=True)]


def patched(model, prompt, **options):
    return es.patch(model, prompt, replace=es.place(0, "mlp.post", layer=0), **options).baseline.item()


@each_setup
def test_prompts_get_the_tokenizers_own_special_tokens_once(name):
    _, model, tokenizer = setup(name)
    expected = tokenizer(TEXTS)["input_ids"]
    for prompts in (TEXTS, tokenizer(TEXTS, padding=True, return_tensors="pt"), es.tokenize(model, TEXTS)):
        assert read_ids(es.record(model, prompts)) == expected
    typed = tokenizer.decode(expected[0])
    halves = [typed, typed.removeprefix(tokenizer.cls_token or "").strip(), tokenizer.decode(expected[0][:-1])]
    assert read_ids(es.record(model, halves)) == rows(es.tokenize(model, halves)) == [expected[0]] * 3
    assert read_ids(es.record(model, [7, 8])) == [[7, 8]]


@pytest.mark.parametrize("name", ["cased", "roberta", "bart"])
def test_truncation_keeps_the_closing_token(name):
    _, model, tokenizer = setup(name)
    text, ids = "the cat" + " is at" * 20, list(range(10, 50))
    expected = copy.deepcopy(tokenizer)(text, truncation=True, max_length=24)["input_ids"]
    cache = es.record(model, [text, tokenizer(text)["input_ids"], ids], truncate=True)
    assert read_ids(cache) == [expected, expected, ids[:24]]


@each_setup
def test_what_would_be_half_read_is_refused(name):
    _, model, tokenizer = setup(name)
    labelled, pair = tokenizer("the cat", text_target="dog"), wordpiece()(["the", "a"], ["cat", "at the"])
    for prompts, options, message in [
        ("a", {"prepend_bos": True}, "prepend_bos=True has no meaning.*Leave it out"),
        ("a", {"prepend_bos": False}, "prepend_bos=False has no meaning"),
        ([{"role": "user", "content": "a"}], {}, "no chat template"),
        (labelled, {}, "'labels'.*Take it out"),
        (es.read_prompts(labelled), {}, "'labels'"),
        (dict(tokenizer("a"), decoder_input_ids=[0]), {}, "'decoder_input_ids'"),
        (pair, {}, "'token_type_ids' other than 0"),
        (wordpiece()("the", "cat"), {}, "'token_type_ids' other than 0"),
    ]:
        with pytest.raises(ValueError, match=message):
            es.record(model, prompts, **options)
    with pytest.raises(ValueError, match="no meaning"):
        es.tokenize(model, "a", prepend_bos=True)


def test_a_chat_is_what_its_template_writes():
    tokenizer, chat = copy.deepcopy(unigram()), [{"role": "user", "content": "the cat"}]
    tokenizer.chat_template = "{{ messages[0].role }}: {{ messages[0].content }}"
    expected = [tokenizer.apply_chat_template(chat, return_dict=False)]
    assert read_ids(es.record(setup("t5")[1], chat, tokenizer=tokenizer)) == expected
    assert rows(es.tokenize(tokenizer, chat)) == expected


def assert_tokenizes_as(source, tokenizer, side="right"):
    texts = [*TEXTS, f"the {tokenizer.mask_token or '<extra_id_0>'} is"]
    options = {"padding": True, "padding_side": side, "return_offsets_mapping": True, "return_tensors": "np"}
    expected, tokens = copy.deepcopy(tokenizer)(texts, **options), es.tokenize(source, texts, padding_side=side)
    assert rows(tokens) == tokenizer(texts)["input_ids"]
    np.testing.assert_array_equal(tokens.attention_mask, expected["attention_mask"])
    np.testing.assert_array_equal(np.dstack([tokens.start, tokens.end]), expected["offset_mapping"])
    np.testing.assert_array_equal(tokens.special, np.isin(expected["input_ids"], tokenizer.all_special_ids))


@each_setup
@pytest.mark.parametrize("side", ["left", "right"])
def test_tokenize_is_the_tokenizers_own_from_every_source(name, side, tmp_path):
    plain, model, tokenizer = setup(name)
    plain.config.save_pretrained(tmp_path)
    tokenizer.save_pretrained(tmp_path)
    for source in (model, tokenizer, tmp_path, es.record(model, "a")):
        assert_tokenizes_as(source, tokenizer, side)
        assert encoder_of(source).mask == tokenizer.mask_token_id
        bare = tokenizer(TEXTS[:2], add_special_tokens=False)["input_ids"]
        assert rows(es.tokenize(source, TEXTS[:2], prepend_bos=False)) == bare


def test_a_decoder_keeps_its_rule_whatever_its_tokenizer_adds(tmp_path):
    tiny.shared().config.save_pretrained(tmp_path)
    roberta().save_pretrained(tmp_path)
    expected = [roberta()("the cat")["input_ids"][:-1]]
    cache = es.record(tiny.shared(), "the cat", tokenizer=roberta())
    assert read_ids(cache) == rows(es.tokenize(cache, "the cat")) == rows(es.tokenize(tmp_path, "the cat")) == expected


def test_the_command_shows_an_encoders_pieces(tmp_path, capsys):
    wordpiece().save_pretrained(tmp_path)
    assert main(["tokens", "the cats", "--model", str(tmp_path)]) == 0
    assert ["the", "cat", "##s"] in [line.split() for line in capsys.readouterr().out.splitlines()]


@pytest.mark.parametrize(
    ("name", "meant"),
    [
        ("cased", {"Paris": "Paris", " Paris": "Paris", "##s": "##s", "é": "é", "[UNK]": "[UNK]"}),
        ("uncased", {"Paris": "paris", " PARIS": "paris", "Café": "cafe", "##s": "##s", "[MASK]": "[MASK]"}),
        ("roberta", {" Paris": "ĠParis", "Paris": "Paris"}),
    ],
)
def test_a_masked_models_target_is_the_word(name, meant):
    plain, model, tokenizer = setup(name)
    prompt = f"the cat is at {tokenizer.mask_token}."
    cache, ids = es.record(model, prompt), tokenizer(prompt, return_tensors="pt")["input_ids"]
    at = es.find(cache, tokenizer.mask_token)
    assert ids[0, at.item()] == tokenizer.mask_token_id
    expected = plain(ids).logits[0, at.item()].log_softmax(0)
    for text, piece in meant.items():
        token = tokenizer.get_vocab()[piece]
        assert Encoder(tokenizer).vocabulary.token_id(text, tiny.VOCAB) == token
        assert patched(model, prompt, target=text, measure_at=at) == pytest.approx(expected[token].item(), abs=1e-4)
    with pytest.raises(ValueError, match=r"is 2 tokens.*one token at each position"):
        patched(model, prompt, target=" cats", measure_at=at)


@pytest.mark.parametrize("name", ["cased", "uncased", "t5"])
def test_an_unknown_word_is_no_target(name):
    _, model, _ = setup(name)
    for target in ("🫖", "the 🫖", [["cat", "🫖"]]):
        with pytest.raises(ValueError, match=r"cannot spell.*(UNK|unk)"):
            patched(model, "the cat", target=target, measure_at=0)
    with pytest.raises(ValueError, match="no tokens"):
        patched(model, "the cat", target="\t", measure_at=0)
    with pytest.raises(ValueError, match=r"UNK|unk"):
        es.word_starts(es.record(model, "a"), "🫖")


@pytest.mark.parametrize(("name", "start"), [("t5", [0]), ("bart", [2, 0])])
def test_answers_and_targets_are_the_tokenizers_text_target(name, start):
    plain, model, tokenizer = setup(name)
    source = tokenizer("the dog", return_tensors="pt")["input_ids"]
    for text in ("cat", " cat", "Paris is at", "<extra_id_0>", "<extra_id_0> cats", "cat</s>"):
        ids = tokenizer(text_target=text, add_special_tokens=False)["input_ids"]
        assert Tokens.of(es.record(model, "the dog", answers=text)).ids.tolist() == start + ids
        logs = plain(source, decoder_input_ids=torch.tensor([start + ids])).logits[0, len(start) - 1 :].log_softmax(1)
        expected = logs[range(len(ids)), ids].sum().item()
        assert patched(model, "the dog", target=text) == pytest.approx(expected, abs=1e-3)
    assert patched(model, "the dog", target=[["cat"]]) == pytest.approx(patched(model, "the dog", target="cat"))
    with pytest.raises(ValueError, match="a set holds single tokens"):
        patched(model, "the dog", target=[["cat", "the cats"]])


def test_an_answer_does_not_double_the_decoders_bos():
    cache = es.record(setup("bart")[1], "the dog", answers="<s>cat")
    assert roberta().decode(Tokens.of(cache).ids) == "</s><s>cat"


@pytest.mark.parametrize(("make", "start"), [(unigram, [0]), (roberta, [2, 0]), (wordpiece, [2])])
def test_what_a_decoder_writes_has_no_added_space(make, start):
    vocabulary, ids = Encoder(make()).vocabulary, make().encode("the cats at Paris", add_special_tokens=False)
    assert vocabulary.text_after(np.array(start), np.array(ids)) == "the cats at Paris"
    assert vocabulary.text_after(np.array(start + ids[:2]), np.array(ids[2:])) == "s at Paris"


def assert_finds(sources, tokenizer):
    """By the offsets of `transformers`. `sources` makes what is searched from the prompt."""
    mask = tokenizer.mask_token or "<extra_id_0>"
    prompt = f"Café is {mask}. U.S. dog-cats, {mask}at Paris"
    offsets = tokenizer(prompt, return_offsets_mapping=True)["offset_mapping"]
    texts = ["Café", "Café is", "U.S.", "dog-cats,", "cat", " Paris", f"is {mask}.", f", {mask}at Paris", f" {mask}"]
    for source in sources(prompt):
        for text in texts:
            start = prompt.index(text) + text.startswith(" ")
            end = prompt.index(text) + len(text)
            expected = [i for i, (a, b) in enumerate(offsets) if a < end and b > start]
            first, last = (es.find(source, text, token=token, occurrence=0).item() for token in ("first", "last"))
            # SentencePiece gives a lone space the offsets of the character after it.
            assert last == expected[-1] and offsets[first] == offsets[expected[0]], text
        for absent in ("dog cats", mask[1:-1], "\u0301", "\ud800", " ats"):
            with pytest.raises(ValueError, match="not in prompt 0"):
                es.find(source, absent)
        with pytest.raises(ValueError, match="2 times"):
            es.find(source, mask)


@pytest.mark.parametrize("name", ["cased", "uncased", "roberta", "t5"])
def test_find_agrees_with_offsets(name):
    tokenizer = setup(name)[2]
    assert_finds(lambda prompt: [es.tokenize(tokenizer, [prompt, "a" * 40]).isel(prompt=0)], tokenizer)


@pytest.mark.parametrize("name", ["cased", "uncased"])
def test_spaces_mark_the_edges_of_words_in_wordpiece(name):
    _, model, tokenizer = setup(name)
    prompt = "the dogcat cats cat Paris"
    for source in (es.record(model, prompt), es.tokenize(tokenizer, prompt)):
        assert [es.find(source, "cat", occurrence=i).item() for i in range(3)] == [3, 4, 6]
        assert [es.find(source, " cat", occurrence=i).item() for i in range(2)] == [4, 6]
        assert [es.find(source, text).item() for text in (" cat ", "Paris ", " the", "[CLS] the")] == [6, 7, 1, 1]
        if name == "uncased":
            assert es.find(source, "PÀRIS").item() == 7
        else:
            with pytest.raises(ValueError, match="Check its case"):
                es.find(source, "paris")


def test_find_searches_the_decoder_and_points_to_the_prompt():
    _, model, tokenizer = setup("t5")
    prompts = ["the cat", "the dog is at Paris"]
    cache = es.record(model, prompts, answers=["the cat", "<extra_id_0> cat"])
    assert es.find(cache, "cat").values.tolist() == [2, 2]
    with pytest.raises(ValueError, match=r"encoder read for prompt 1.*tokenize\(cache, prompts"):
        es.find(cache, ["cat", "Paris"])
    with pytest.raises(ValueError, match="not in prompt 0"):
        es.find(cache, "Paris")
    keys = es.find(es.tokenize(cache, prompts, padding_side="right"), ["cat", "Paris"])
    assert keys.values.tolist() == [tokenizer.tokenize(prompts[0]).index("▁cat"), 4]


@pytest.mark.parametrize(
    ("name", "pieces"),
    [("cased", ["cat", "Paris"]), ("uncased", ["cat", "paris"]), ("t5", ["▁cat", "cat", "▁Paris", "P"])],
)
def test_word_starts(name, pieces):
    _, model, tokenizer = setup(name)
    starts = es.word_starts(es.record(model, "a"), [["cats", " Paris"]])
    assert tokenizer.convert_ids_to_tokens(starts.values[0].tolist()) == pieces


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "paris"),
    [
        ("google-bert/bert-base-cased", "Paris"),
        ("distilbert/distilbert-base-uncased", "paris"),
        ("FacebookAI/roberta-base", "ĠParis"),
        ("google-t5/t5-small", "▁Paris"),
        ("google/flan-t5-small", "▁Paris"),
    ],
)
def test_real_tokenizers(name, paris):
    try:
        tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    except OSError as error:
        pytest.skip(f"{name} cannot be fetched: {error}")
    assert_tokenizes_as(tokenizer, tokenizer)
    xr.testing.assert_identical(es.tokenize(name, TEXTS), es.tokenize(tokenizer, TEXTS))
    assert_finds(lambda prompt: [es.tokenize(tokenizer, prompt)], tokenizer)
    assert len(set(es.vocabulary(tokenizer).values)) == len(tokenizer)
    assert Encoder(tokenizer).vocabulary.token_id(" Paris", len(tokenizer)) == tokenizer.get_vocab()[paris]
