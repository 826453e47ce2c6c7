"""Fitting and evaluating on encoder-decoders and masked encoders."""

from pydoc_data.topics import topics

import numpy as np
import pytest
import torch
import xarray as xr

import entoscope as es
from entoscope.cli import main
from entoscope.fitting.prompting import examples_from, framed_prompts
from entoscope.fitting.states import Example, Replay, residual_states
from entoscope.kernels.refinement import Refiner
from entoscope.model.forms import as_model
from tests import hub, other_kinds, tiny, tiny_tokenizers
from tests.oracle import assert_close
from tests.sampling import sample

LINES = [line for text in list(topics.values())[:12] for line in text.splitlines(keepends=True)]
FAMILIES = ["T5", "Flan-T5", "BART", "BERT", "RoBERTa", "DistilBERT", "ModernBERT"]
MASK = 4


def tokenizer(family):
    if "T5" in family:
        return tiny_tokenizers.unigram()
    return tiny_tokenizers.roberta() if family in ("BART", "RoBERTa") else tiny_tokenizers.wordpiece()


def fit(family, texts=LINES, **options):
    options = {"max_tokens": 2500, "window": 32, "tokenizer": tokenizer(family)} | options
    return es.fit_translators(other_kinds.shared(family), texts, **options)


def examples(family, texts, window=128, seed=0):
    model = as_model(other_kinds.shared(family), None)
    encoder = model.encoder(tokenizer(family))
    return list(examples_from(model, framed_prompts(model, texts, encoder, window), encoder, seed, None))


def given(example):
    """As the oracle takes it."""
    return [example.ids.tolist()] if example.source is None else [example.source.tolist(), example.ids[1:].tolist()]


@pytest.mark.parametrize("family", FAMILIES)
@torch.no_grad()
def test_evaluation_matches_plain_transformers(family, tmp_path):
    tensors = hub.write_translators(tmp_path, tiny.WIDTH, tiny.LAYERS, "tiny")
    model, texts = other_kinds.shared(family), ["the cat is at Paris, and so is the dog", "a dog"]
    scores = es.evaluate_lenses(model, texts, {"mine": tmp_path}, tokenizer=tokenizer(family))
    streams, targets = [], []
    for text, example in zip(texts, examples(family, texts), strict=True):
        sites, ids = other_kinds.sites(model, *given(example)), torch.tensor(example.ids).long()
        stream, own = torch.cat([sites["resid.pre"], sites["resid.post"][-1:]]), tokenizer(family)(text).input_ids
        if family in other_kinds.MASKED:
            streams.append(stream[:, ids == MASK])
            targets += torch.tensor(own)[ids == MASK].tolist()
        else:
            assert example.source.tolist() == own and ids[0] == other_kinds.START
            streams.append(stream)
            targets += [*ids[1:].tolist(), -100]
    *states, final = torch.cat(streams, 1)
    final = other_kinds.logits(model, final).log_softmax(-1)
    assert scores.attrs["tokens"] == len(final)
    for state, h in enumerate(states):
        tuned = h + h @ tensors[f"{state}.weight"].T + tensors[f"{state}.bias"]
        for lens, vectors in {"logit": h, "mine": tuned}.items():
            log_p, found = other_kinds.logits(model, vectors).log_softmax(-1), scores.sel(lens=lens, state=state)
            assert_close(found.kl, (final.exp() * (final - log_p)).sum(-1).mean())
            assert_close(found.cross_entropy, torch.nn.functional.nll_loss(log_p, torch.tensor(targets)))
            assert_close(found.top1, (log_p.argmax(-1) == final.argmax(-1)).float().mean())


@pytest.mark.parametrize("family", FAMILIES)
def test_the_refinements_gradient_is_that_of_the_kl_through_the_whole_readout(family):
    torch.manual_seed(0)
    model, (z, final) = other_kinds.shared(family), torch.randn(2, 5, tiny.WIDTH)
    teacher = other_kinds.logits(model, final).softmax(-1).detach()
    expected = torch.autograd.functional.jacobian(
        lambda x: -(teacher * other_kinds.logits(model, x).log_softmax(-1)).sum(), z
    )
    live = as_model(model, None)
    readout, table = live.readout(), model.get_output_embeddings().weight.detach()
    with torch.inference_mode():
        refiner = Refiner(torch.eye(tiny.WIDTH)[None], torch.eye(tiny.WIDTH)[None], readout, table, 0)
        sample = refiner._sample(final)  # which is all of so small a vocabulary
        student, slope = refiner._predict(z, sample)
        assert_close(refiner._pull_back(z, student - sample.teacher, slope, sample), expected)


@pytest.mark.parametrize("family", sample(FAMILIES, ["T5", "BERT"]))
def test_a_fit_beats_the_logit_lens_on_other_text(family):
    lenses = {"tuned": fit(family)}
    kl = es.evaluate_lenses(other_kinds.shared(family), LINES[-40:], lenses, window=32, tokenizer=tokenizer(family)).kl
    assert (kl.sel(lens="tuned") < kl.sel(lens="logit")).all()


@pytest.mark.parametrize("family", ["T5", "BERT"])
def test_the_seed_decides_a_fit(family):
    first, again, other = (fit(family, max_tokens=1100, seed=seed) for seed in (0, 0, 1))
    xr.testing.assert_identical(first, again)
    assert not other.weight.equals(first.weight)
    assert 1100 <= first.attrs["tokens"] + first.attrs["held_out_tokens"] < 1100 + 33


def test_each_string_is_framed_alone_and_a_share_of_it_is_masked():
    found = examples("BERT", ["the cat " * 25 + "\n", " \n", "dog", "the [MASK] is", [7, 8, 3], [2, 3]], window=22)
    assert [len(x.ids) for x in found] == [22, 22, 12, 3, 5, 3]
    assert [(x.ids == MASK).sum() for x in found] == [3, 3, 2, 1, 1, 1]
    assert all(x.ids[0] == 2 and x.ids[-1] == 3 for x in found[:-1]) and found[-1].ids[-1] == 3
    assert (found[4].targets == -1).all()  # what the caller's own mask hides is not known


def test_answers_are_sampled_from_the_model_for_their_own_prompts():
    model, found = other_kinds.shared("Flan-T5"), examples("Flan-T5", ["the cat is at Paris", "dog"] * 30)
    with torch.no_grad():
        log_p = torch.cat([other_kinds.run(model, *given(x)).logits[0, :-1] for x in found]).log_softmax(-1)
    said = torch.tensor(np.concatenate([x.ids[1:] for x in found])).long()
    excess = (log_p.exp() * log_p).sum(-1) - log_p[range(len(said)), said]
    assert excess.mean().abs() < 4 * excess.std() / len(said) ** 0.5


def test_a_batch_that_is_run_again_has_its_own_prompts():
    model = as_model(other_kinds.shared("T5"), None)
    (batch,) = residual_states(model, [Example(np.array([1, 7]), np.array(ids)) for ids in tiny.prompts(3, 9, 5)])
    replay = Replay(model, 0)
    replay.add(batch)
    assert_close(next(replay.drain()).states, batch.states)


@pytest.mark.parametrize(
    ("family", "options", "message"),
    [
        ("T5", {"texts": None}, "an encoder-decoder, which cannot write its own text"),
        ("BERT", {"texts": None}, "a masked model, which cannot write its own text"),
        ("T5", {"method": "jacobian"}, "jacobian.*an encoder-decoder"),
        ("BERT", {"method": "jacobian"}, "jacobian.*a masked model"),
        ("T5", {"texts": "the cat"}, "of its answers.*Give more prompts"),
        ("BERT", {"max_tokens": 500}, "Raise max_tokens"),
        ("BERT", {"window": 2}, "window=2 leaves no room"),
        ("BERT", {"texts": tiny.prompts(4, 65)}, "Sequence 1 has 65 tokens"),
        ("BERT", {"texts": tiny.prompts(9), "tokenizer": None}, "no tokenizer with a mask token"),
        ("BERT", {"tokenizer": tiny_tokenizers.unigram()}, "no tokenizer with a mask token"),
    ],
)
def test_what_has_no_meaning_is_refused(family, options, message):
    with pytest.raises(ValueError, match=message):
        fit(family, **options)


@pytest.mark.parametrize("family", ["T5", "BERT"])
def test_the_command_fits_and_the_remedy_names_a_corpus(family, tmp_path, capsys):
    model, corpus, lens = (tmp_path / name for name in ("model", "corpus.txt", "lens"))
    other_kinds.shared(family).save_pretrained(model)
    tokenizer(family).save_pretrained(model)
    corpus.write_text("".join(LINES[:200]), encoding="utf-8")
    assert main(["fit", str(corpus), str(lens), "--model", str(model), "--max-tokens", "1100"]) == 0
    assert f"held-out {'masks' if family == 'BERT' else 'tokens'}" in capsys.readouterr().out
    assert main(["lens", "the cat", "--model", str(model), "--lens", "tuned", "--translators", str(lens)]) == 0
    with pytest.raises(ValueError, match="`entoscope fit corpus.txt translators/ "):
        es.load_translators(None, es.record(str(model), "the cat"))
    with pytest.raises(ValueError, match="prepend_bos=True has no meaning"):
        es.evaluate_lenses(str(model), "the cat", prepend_bos=True)
