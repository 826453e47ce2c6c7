"""Answers, a selection for each site, named positions, packed rows, shared starts, and stopping early."""

import copy

import numpy as np
import pytest
import torch
import transformers
import xarray as xr
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

import entoscope as es
from entoscope.model.passes import Runner
from tests import tiny
from tests.oracle import Oracle, assert_close, ids_of
from tests.sampling import sample

ORACLE = Oracle(tiny.shared())
PROMPTS, ANSWERS = tiny.prompts(5, 2, 7), tiny.prompts(1, 4, 2, seed=1)


@pytest.fixture
def passes(monkeypatch):
    """The shape of the tokens of each pass."""
    shapes, run = [], Runner.run
    monkeypatch.setattr(
        Runner, "run", lambda self, batch, *a, **k: shapes.append(batch.tokens.shape) or run(self, batch, *a, **k)
    )
    return shapes


def sentencepiece():
    pieces = ["<unk>", "<s>", "▁", "▁the", "▁cat", "▁c", "at", "s", *"theca:"]
    backend = Tokenizer(models.Unigram([(piece, -1.0) for piece in dict.fromkeys(pieces)], 0))
    backend.pre_tokenizer, backend.decoder = (
        kind.Metaspace(prepend_scheme="first") for kind in (pre_tokenizers, decoders)
    )
    return transformers.PreTrainedTokenizerFast(tokenizer_object=backend, bos_token="<s>", unk_token="<unk>")


@pytest.mark.parametrize("stored", [False, True])
def test_answers_follow_their_prompts_and_are_scored(stored, tmp_path):
    cache = es.record(tiny.shared(), PROMPTS, answers=ANSWERS, store=tmp_path / "s" if stored else None)
    x = es.activations(cache, "resid.post", layer=-1)
    assert x.prompt_length.values.tolist() == [5, 2, 7] and x.answer.sum("position").values.tolist() == [1, 4, 2]
    result = es.logit_lens(x, cache, targets=es.answer_tokens(cache), measures="kl")
    last = es.activations(cache, "resid.post", layer=-1, position=-1)
    first = es.logit_lens(last, cache, targets=es.answer_tokens(cache), measures="kl")
    for i, (prompt, answer) in enumerate(zip(PROMPTS, ANSWERS, strict=True)):
        logs = tiny.shared()(torch.tensor([prompt + answer])).logits[0].log_softmax(-1)
        expected = logs[range(len(prompt) - 1, len(prompt + answer) - 1), answer]
        assert_close(result.target_log_probability[i].dropna("position"), expected)
        assert_close(first.target_log_probability[i], expected[0])
    assert_close(first.kl, 0)
    assert es.at_position(x, -1).equals(last)
    assert es.at_position(x, 5).input_token.values.tolist() == [ANSWERS[0][0], ANSWERS[1][3], PROMPTS[2][5]]
    assert ids_of(es.record(tiny.shared(), cache), 1) == PROMPTS[1]


@pytest.mark.parametrize("tokenizer", [tiny.tokenizer, sentencepiece])
def test_an_answer_is_tokenized_as_a_continuation(tokenizer):
    tokenizer, options = tokenizer(), {"prepend_bos": False}
    cache = es.record(tiny.shared(), ["the", "the cat"], answers=[" cats", ": the"], tokenizer=tokenizer, **options)
    assert [ids_of(cache, i) for i in range(2)] == tokenizer(["the cats", "the cat: the"]).input_ids
    with pytest.raises(ValueError, match=r"'at' does not start a token of its own.*\| ?c'.*\| cat'"):
        es.record(tiny.shared(), "the c", answers="at", tokenizer=tokenizer)


def test_an_edit_at_the_last_position_leaves_the_answer_alone():
    zero = es.place(0, "mlp.out", layer=0, position=-1)
    x = es.activations(es.record(tiny.shared(), PROMPTS, "mlp.out", answers=ANSWERS, replace=zero), "mlp.out", layer=0)
    assert ((x == 0).all("neuron") == (x.position == x.prompt_length - 1)).all()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"answers": [[1], [2]]}, "2 values for 3 prompts"),
        ({"answers": [[1], [], [2]]}, "Answer 1 is empty"),
        ({"answers": [[1], None, [2]]}, "Answer 1 is None"),
        ({"answers": [[1], [999], [2]]}, "Answer 1 has the token id 999"),
        ({"answers": [[1], [1], [2] * 60]}, "Prompt 2 and its answer have 67 tokens"),
        ({"answers": 5, "generate": 1}, "Leave out generate"),
        ({"sites": {"mlp.post": {"head": 0}}}, "'layer', 'position', 'neuron'"),
        ({"sites": {"mlp.post": {"neuron": 99}}}, "neuron 99 is out of range"),
        ({"position": {"a": [1, 2]}}, "Give each name an int"),
    ],
)
def test_bad_input_is_named(options, message):
    with pytest.raises(ValueError, match=message):
        es.record(tiny.shared(), PROMPTS, **options)


SITES = {
    "resid.post": {},
    "mlp.post": {"layer": 1, "neuron": [30, 7], "position": None},
    "attn.z": {"layer": [0, 2], "head": 3, "position": 0},
    "attn.pattern": {"head": [2, 1]},
}


@pytest.mark.parametrize("stored", [False, True])
def test_each_site_keeps_its_own_selection(stored, tmp_path):
    store = tmp_path / "s" if stored else None
    cache = es.record(tiny.shared(), PROMPTS, SITES, position=-1, store=store)
    found, expected = {site: es.activations(cache, site, prompt=2) for site in SITES}, ORACLE.sites(PROMPTS[2])
    assert_close(found["resid.post"], expected["resid.post"][:, -1:])
    assert_close(found["mlp.post"], expected["mlp.post"][[1]][..., [7, 30]])
    assert_close(found["attn.z"], expected["attn.z"][[0, 2], :1, 3:])
    assert_close(found["attn.pattern"], expected["attn.pattern"][:, 1:3, -1:])
    one = es.activations(cache, "mlp.post", layer=1, neuron=30, prompt=2)
    for x in (one, one.compute()):
        assert_close(es.to_residual(x, cache), expected["mlp.post"][1, :, 30:31] * ORACLE.weights(1)["mlp.post"][30])
    assert es.logit_lens(found["attn.z"], cache, measures="kl").kl.notnull().all()
    for site, selection in (("mlp.post", {"neuron": 8}), ("attn.z", {"head": 0}), ("attn.z", {"position": -1})):
        with pytest.raises(ValueError, match="Select among those"):
            es.activations(cache, site, **selection)
    if stored:
        es.record(tiny.shared(), PROMPTS, SITES, position=-1, store=store)
        with pytest.raises(FileExistsError, match="selections"):
            es.record(tiny.shared(), PROMPTS, SITES | {"attn.pattern": {"head": 1}}, position=-1, store=store)


def test_attribution_refuses_part_of_a_site():
    for part in ({"head": 0}, {"layer": 0}, {"position": -1}):
        with pytest.raises(ValueError, match="whole and at the same positions"):
            es.attribute(es.record(tiny.shared(), PROMPTS, {"embed": {}, "mlp.out": {}, "attn.z": part}), 5)


def test_named_positions(tmp_path):
    marks = {"subject": xr.DataArray([3, 0, 1], {"prompt": [2, 1, 0]}), "last": -1}
    sites = ["embed", "attn.z", "mlp.out", "attn.pattern"]
    whole = es.record(tiny.shared(), PROMPTS, sites)
    few = es.record(tiny.shared(), PROMPTS, sites, position=marks, store=tmp_path / "s")
    for x in (
        es.activations(whole, "attn.z", position=marks),
        es.activations(few, "attn.z"),
        es.at_position(es.activations(whole, "attn.z"), marks),
    ):
        assert x.dims == ("prompt", "layer", "mark", "head", "neuron") and x.mark.values.tolist() == list(marks)
        assert_close(x[2], ORACLE.sites(PROMPTS[2])["attn.z"][:, [3, -1]])
        result = es.logit_lens(x, whole, targets=es.next_tokens(whole), measures="kl")
        assert result.target_rank.notnull().all(["prompt", "layer", "head"]).values.tolist() == [True, False]
    assert_close(es.activations(few, "attn.pattern")[2], ORACLE.sites(PROMPTS[2])["attn.pattern"][:, :, [3, -1]])
    assert_close(es.attribute(few, 5, position=marks).total.sel(mark="last"), es.attribute(whole, 5).total)


@pytest.mark.parametrize("position", [None, [-1, 4], {"first": 0, "last": -1}])
def test_packed_rows_are_the_padded_ones(position):
    cache = es.record(tiny.shared(), PROMPTS, "attn.z", answers=ANSWERS)
    packed, padded = (
        es.activations(cache, "attn.z", prompt=[2, 0], position=position, packed=p) for p in (True, False)
    )
    assert packed.dims == ("layer", "row", "head", "neuron") and packed.notnull().all()
    expected = padded.stack(row=padded.input_token.dims).dropna("row").transpose(*packed.dims)
    assert_close(packed, expected)
    for name in ("prompt", "position", "input_token", "answer", "prompt_length"):
        assert np.array_equal(packed[name], expected[name])
    assert_close(
        es.logit_lens(packed.compute(), cache, measures="kl").kl, es.logit_lens(expected, cache, measures="kl").kl
    )


@pytest.mark.parametrize("family", sample(tiny.FAMILIES))
def test_a_shared_start_is_run_once(family, passes):
    model, (start, other) = tiny.shared(family), tiny.prompts(40, 50, seed=3)
    ends = tiny.prompts(3, 1, 6, 2, 2)
    prompts = [start + ends[0], other, start, *(start + end for end in ends[1:]), start + ends[0]]
    sites = ["resid.post", "attn.z", "attn.pattern"]
    es.record(model, prompts, sites)
    passes.clear()
    cache = es.record(model, prompts, sites)
    assert sum(shape.numel() for shape in passes) < 39 + 50 + 7 * 7 + 1
    for i in (0, 1, 2, 4, 7):
        expected, count = Oracle(model).sites(prompts[i]), len(prompts[i])
        for site in sites:
            assert_close(es.activations(cache, site, prompt=i), expected[site], 5e-4)
    last = es.activations(es.record(model, prompts, layer=1, position=[0, -1], final_state=False), "resid.post")
    assert_close(last[7, 0], expected["resid.post"][1, [0, count - 1]], 5e-4)


@pytest.mark.parametrize("site", ["embed", "resid.pre", "resid.mid", "attn.pattern", "mlp.post", "resid.post"])
def test_without_the_final_state_later_blocks_do_not_run(site):
    bridge, reached = tiny.bridged(tiny.fresh()), []
    es.record(bridge, PROMPTS, site)
    bridge.add_hook("blocks.2.mlp.hook_in", lambda x, hook: reached.append(1))
    edit = es.place(1, "resid.mid", layer=[1, 2], position=0, neuron=0)
    short = es.record(bridge, PROMPTS, site, layer=1, final_state=False, add=edit)
    assert not reached
    assert_close(es.activations(short, site), es.activations(es.record(bridge, PROMPTS, site, layer=1, add=edit), site))
    with pytest.raises(ValueError, match="final_state=False"):
        es.logit_lens(es.activations(es.record(bridge, PROMPTS, final_state=False), "resid.post"), short, measures="kl")


@pytest.mark.parametrize("tokenizer", [tiny.tokenizer, sentencepiece])
def test_a_chats_answer_is_scored_and_measured_against_another_model(tokenizer):
    tokenizer, models = copy.deepcopy(tokenizer()), (tiny.shared(), tiny.shared("Llama"))
    tokenizer.chat_template = "<s>{{ messages[0].content }}:"
    chat = [{"role": "user", "content": "the cat"}]
    cache, other = (es.record(model, [chat], answers=" the cats", tokenizer=tokenizer) for model in models)
    prompt, ids = (tokenizer(text).input_ids for text in ("<s>the cat:", "<s>the cat: the cats"))
    ours, theirs = (model(torch.tensor([ids])).logits[0].log_softmax(-1) for model in models)
    x = es.activations(cache, "resid.post", prompt=0, layer=-1)
    result = es.logit_lens(x, cache, targets=es.answer_tokens(cache), measures=["kl", "top1"], reference=other)
    expected = ours[range(len(prompt) - 1, len(ids) - 1), ids[len(prompt) :]]
    assert_close(result.target_log_probability.dropna("position"), expected)
    assert_close(result.kl, (theirs.exp() * (theirs - ours)).sum(1))
    assert_close(result.top1, (ours.argmax(1) == theirs.argmax(1)).float())
