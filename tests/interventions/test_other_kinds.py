"""Edits and gradients on encoder-decoders and masked encoders, against hooks on the plain modules."""

import functools

import numpy as np
import pandas as pd
import pytest
import torch
import xarray as xr

import entoscope as es
from entoscope.cli import main
from entoscope.model.forms import as_model
from entoscope.sites import SITES
from tests import other_kinds as kinds
from tests import tiny, tiny_tokenizers
from tests.edit_oracle import added, removed, replaced, run_other_kind
from tests.oracle import assert_close
from tests.sampling import sample

PROMPTS, ANSWERS, ALL = tiny.prompts(5, 9), tiny.prompts(3, 1, seed=1), slice(None)  # ModernBERT sees 2 each way
SEQ2SEQ, MASKED = ["T5", "Flan-T5", "BART"], ["BERT", "RoBERTa", "DistilBERT", "ModernBERT"]
every_family = pytest.mark.parametrize("family", SEQ2SEQ + MASKED)


@functools.cache
def case(family):
    plain = kinds.shared(family)
    return plain, as_model(plain), list(dict.fromkeys(site for site, _ in run_other_kind(plain, [5, 6]).seen))


def measure(family):
    return {"target": 7, "versus": 9, "measure_at": 2 if family in MASKED else None}


def difference(family, run):
    logits = run.logits[2 if family in MASKED else 0]
    return logits[7] - logits[9]


def own(x, prompt, like):
    """Without padding."""
    return x[prompt].values[tuple(map(slice, like.shape))]


def noise_everywhere(family):
    """Each kind of edit at each site, so a write that fails to reach anything shows in all that follows."""
    plain, _, sites = case(family)
    random, seen = np.random.default_rng(0), run_other_kind(plain, [5, 6]).seen
    arrays, edits = {"replace": [], "remove": [], "add": []}, []
    for site in sites:
        first, second, last = range(3) if SITES[site].layered else [None] * 3
        if SITES[site].is_pattern:
            arrays["replace"] += [es.place(0.3, site, head=1), es.place(0.6, site, head=2, key_position=[1, -1])]
            arrays["add"].append(es.place(0.2, site, layer=second, position=0))
            edits += [(site, layer, replaced(1, 0.3)) for layer in range(3)]
            edits += [(site, layer, lambda x, site=site: at_keys(site, family, x)) for layer in range(3)]
            edits.append((site, second, added((ALL, 0), 0.2)))
            continue
        a, b, c = random.normal(0, 0.3, (3, seen[site, 0].shape[-1])).astype(np.float32)
        arrays["replace"].append(es.place(a[0], site, layer=first, position=0, neuron=1))
        arrays["remove"].append(es.place(b, site, layer=second))
        arrays["add"].append(es.place(c, site, layer=last))
        changes = replaced((0, ..., 1), a[0]), removed(ALL, b), added(ALL, c)
        edits += [(site, layer or 0, change) for layer, change in zip((first, second, last), changes, strict=True)]
    return arrays, edits


def at_keys(site, family, x):
    """Key 1 and the last one of the prompt as it was given, which for a decoder is its start."""
    keys = [1, -1] if site == "cross.pattern" or family in MASKED else [0, 1][: x.shape[-1]]
    return replaced((2, ALL, keys), 0.6)(x)


@pytest.mark.parametrize("family", sample(SEQ2SEQ + MASKED, ["T5", "BERT"]))
def test_recording_and_gradients_with_edits_at_every_site(family):
    (plain, model, sites), (arrays, edits) = case(family), noise_everywhere(family)
    answers = {} if family in MASKED else {"answers": ANSWERS}
    with torch.inference_mode():
        cache = es.record(model, PROMPTS, sites, **arrays, **answers, gradients_of=measure(family))
    found = {site: (es.activations(cache, site), es.gradients(cache, site)) for site in sites}
    for prompt, ids in enumerate(PROMPTS):
        with torch.enable_grad():
            run = run_other_kind(plain, ids, edits, ANSWERS[prompt])
            slopes = torch.autograd.grad(difference(family, run), list(run.seen.values()), materialize_grads=True)
        by_site = run._replace(seen=dict(zip(run.seen, slopes, strict=True)))
        for site, (x, gradient) in found.items():
            expected, slope = run.site(site).detach(), by_site.site(site)
            assert_close(own(x, prompt, expected), expected)
            gradient = own(gradient, prompt, slope) * (expected.numpy() != 0 if SITES[site].is_pattern else 1)
            assert_close(gradient, slope, 1e-4 * (1 + slope.abs().max().item()))


@pytest.mark.parametrize("family", sample(SEQ2SEQ + MASKED, ["T5", "BERT"]))
def test_patching_each_site_exactly_and_by_gradient(family):
    plain, model, sites = case(family)
    with torch.enable_grad():
        runs = [run_other_kind(plain, ids) for ids in PROMPTS]
        slopes = [torch.autograd.grad(difference(family, run), list(run.seen.values())) for run in runs]
    for site in sites:
        row = SITES[site]
        over = ["layer"] * row.layered + ["key_position" if row.is_pattern else "position"]
        asked = {"replace": es.place(0.1, site), "over": over, **measure(family)}
        exact, estimate = (es.patch(model, PROMPTS, method=method, **asked) for method in ("exact", "gradient"))
        for prompt, layer in [(0, 0), (1, 1), (0, 2)] if row.layered else [(0, 0), (1, 0)]:
            x = runs[prompt].seen[site, layer].detach()
            count, cells = x.shape[-1 if row.is_pattern else 0], (prompt, layer)[: len(over)]
            index = (..., count - 1) if row.is_pattern else count - 1
            run = run_other_kind(plain, PROMPTS[prompt], [(site, layer, replaced(index, 0.1))])
            assert_close(exact.patched.values[cells][count - 1], difference(family, run))
            slope = slopes[prompt][list(runs[prompt].seen).index((site, layer))]
            assert_close(estimate.effect.values[cells][count - 1], ((0.1 - x) * slope)[index].sum(), 3e-4)
            for result in (exact, estimate):
                assert np.isfinite(result.effect.values[cells]).sum() == count


@pytest.mark.parametrize("family", sample(SEQ2SEQ, ["BART"]))
def test_generating_with_edits_at_every_site(family):
    (plain, model, _), (arrays, edits) = case(family), noise_everywhere(family)
    arrays["add"].append(es.place(-1.0, "cross.pattern", layer=2, key_position=-2))
    cache = es.record(model, PROMPTS, **arrays, generate=3)
    swept = es.generate(model, cache, 3, replace=es.place(2.0, "cross.z"), over="layer").token
    edits.append(("cross.pattern", 2, added((..., -2), -1.0)))

    def greedy(ids, edits):
        new = []
        while len(new) < 3 and 0 not in new:
            new.append(int(run_other_kind(plain, ids, edits, new).logits[-1].argmax()))
        return new

    for prompt, ids in enumerate(PROMPTS):
        new, x = greedy(ids, edits), es.activations(cache, "resid.post", prompt=prompt)
        assert x.input_token.values.tolist() == [kinds.START, *new]
        assert_close(x, run_other_kind(plain, ids, edits, new).site("resid.post"))
        expected = greedy(ids, [*edits, ("cross.z", prompt, replaced(ALL, 2.0))])
        assert swept[prompt, prompt].values.tolist() == [*expected, -1, -1][:3]


@pytest.mark.parametrize("family", ["BART", "ModernBERT"])
def test_a_store_keeps_its_edits_and_stands_for_its_prompts(family, tmp_path):
    (plain, model, _), (arrays, edits) = case(family), noise_everywhere(family)
    answers = {} if family in MASKED else {"answers": ANSWERS}
    es.record(model, PROMPTS, **arrays, **answers, store=tmp_path / "s")
    asked = {"replace": es.place(0.5, "resid.post", position=0), "over": "layer", **measure(family)}
    result = es.patch(model, es.open_cache(tmp_path / "s"), batch_size=3, **asked)
    for prompt, layer in np.ndindex(result.patched.shape):
        run = run_other_kind(plain, PROMPTS[prompt], [*edits, ("resid.post", layer, replaced(0, 0.5))])
        assert_close(result.patched[prompt, layer], difference(family, run))


def test_the_keys_of_cross_attention_are_counted_in_the_prompt():
    model, asked = case("T5")[1], {"target": 7, "over": "key_position"}
    with pytest.raises(ValueError, match="key_position 9 lies outside the longest prompt, of 9 tokens"):
        es.patch(model, PROMPTS, replace=es.place(0, "cross.pattern", key_position=[9]), **asked)
    with pytest.raises(ValueError, match="keys of 'cross.pattern' are other tokens"):
        es.patch(
            model,
            PROMPTS,
            replace=[es.place(0, site, key_position=[0]) for site in ("cross.pattern", "attn.pattern")],
            **asked,
        )
    pattern = es.activations(es.record(model, tiny.prompts(5, 5), "cross.pattern"), "cross.pattern")
    with pytest.raises(ValueError, match="key_position from the start.* 5 to 9 tokens"):
        es.patch(model, PROMPTS, replace=pattern.mean("prompt"), **asked)


def test_a_recorded_cross_pattern_goes_into_prompts_of_its_own_lengths():
    (plain, model, _), others = case("T5"), tiny.prompts(5, 9, seed=2)
    pattern = es.activations(es.record(model, others, "cross.pattern"), "cross.pattern", layer=1)
    result = es.patch(model, PROMPTS, replace=pattern, **measure("T5"))
    for prompt, ids in enumerate(PROMPTS):
        edit = "cross.pattern", 1, replaced(ALL, run_other_kind(plain, others[prompt]).seen["cross.pattern", 1])
        assert_close(result.patched[prompt], difference("T5", run_other_kind(plain, ids, [edit])))
    for x in (pattern, es.place(pattern, "cross.pattern")):
        with pytest.raises(ValueError, match="key_position from the start of a prompt of 5 tokens.*prompt 0 has 9"):
            es.patch(model, tiny.prompts(9, 9), replace=x, target=7)


def test_a_target_of_several_tokens_follows_the_decoders_start():
    (plain, model, _), tokenizer = case("T5"), tiny.tokenizer()
    ids = tokenizer.encode("the cat", add_special_tokens=False)
    edit = es.place(0, "cross.pattern", layer=1, key_position=-1)
    result = es.patch(model, PROMPTS, replace=edit, target="the cat", tokenizer=tokenizer)
    for prompt, source in enumerate(PROMPTS):
        logits = run_other_kind(plain, source, [("cross.pattern", 1, replaced((..., -1), 0))], ids[:-1]).logits
        assert_close(result.patched[prompt], logits.log_softmax(1)[range(len(ids)), ids].sum())


def rows_seen(monkeypatch, module, call):
    """How many rows the modules of this class are given."""
    rows, forward = [], type(module).forward

    def counting(self, *args, **kwargs):
        if getattr(self, "is_decoder", False) is False:
            rows.append(len(args[0] if args else kwargs["input_ids"]))
        return forward(self, *args, **kwargs)

    call()  # with its checks
    monkeypatch.setattr(type(module), "forward", counting)
    call()
    return sum(rows)


def test_a_sweep_runs_the_encoder_once_for_each_prompt(monkeypatch):
    plain, model, _ = case("T5")
    asked = {"replace": es.place(0, "cross.z"), "over": ["layer", "head"], "batch_size": 5}

    def sweeps():
        es.patch(model, PROMPTS, target=7, **asked)
        es.generate(model, PROMPTS, 3, **asked)

    assert rows_seen(monkeypatch, plain.get_encoder(), sweeps) == 2 * len(PROMPTS)


def test_a_masked_sweep_starts_at_the_edited_block(monkeypatch):
    plain, model, _ = case("BERT")
    sweep = functools.partial(es.patch, model, PROMPTS, replace=es.place(0, "mlp.out"), over="layer", **measure("BERT"))
    assert rows_seen(monkeypatch, kinds.blocks(plain)[0], sweep) == len(PROMPTS) * (3 + 3 + 2 + 1)


def test_a_masked_model_is_measured_at_its_mask_token():
    (plain, model, _), tokenizer = case("BERT"), tiny_tokenizers.wordpiece()
    texts, edit = ["the [MASK] is at Paris", "the cat [MASK]"], es.place(0, "attn.z", layer=1)
    cache = es.record(model, texts, tokenizer=tokenizer, gradients_of={"target": 7})
    told = es.record(model, cache, gradients_of={"target": 7, "measure_at": xr.DataArray([2, 3], dims="prompt")})
    assert_close(*(es.gradients(each, "resid.post") for each in (cache, told)))
    result = es.patch(model, cache, replace=edit, target=7)
    for prompt, text in enumerate(texts):
        logits = run_other_kind(plain, tokenizer.encode(text), [("attn.z", 1, replaced(ALL, 0))]).logits
        assert_close(result.patched[prompt], logits[2 + prompt].log_softmax(0)[7])
    for text, count in (("the cat", "none"), ("[MASK] [MASK]", "2")):
        with pytest.raises(ValueError, match=rf"prompt 1 has {count}: '\[CLS\].*Put one \[MASK\].*measure_at"):
            es.patch(model, [texts[0], text], replace=edit, target=7, tokenizer=tokenizer)
    with pytest.raises(ValueError, match="none is known.*measure_at"):
        es.record(model, PROMPTS, gradients_of={"target": 7})


@pytest.mark.parametrize(
    ("family", "site", "corrupt"), [("BERT", "attn.z", "dog [MASK]"), ("BART", "cross.z", "dog is at Paris")]
)
def test_the_commands(family, site, corrupt, tmp_path, capsys):
    plain, tokenizer = case(family)[0], tiny_tokenizers.wordpiece()
    for each in (plain, tokenizer):
        each.save_pretrained(tmp_path)
    options, at = ["--model", str(tmp_path), "--csv", str(tmp_path / "a.csv")], 2 if family in MASKED else 0
    clean, target = tokenizer.encode("cat [MASK]"), tokenizer.convert_tokens_to_ids("the")
    assert main(["patch", "cat [MASK]", corrupt, "--target", "the", "--site", site, *options]) == 0
    assert "[CLS]|cat|[MASK]|[SEP]" in capsys.readouterr().out.replace("␣", "")
    edit = site, 1, replaced((ALL, 2), run_other_kind(plain, clean).seen[site, 1][:, 2])
    expected = run_other_kind(plain, tokenizer.encode(corrupt), [edit]).logits[at].log_softmax(0)[target]
    assert_close(pd.read_csv(tmp_path / "a.csv").query("layer == 1 and head == 2").patched.item(), expected)

    assert main(["lens", "cat [MASK]", "--ablate", "1.2", *options]) == 0
    expected = run_other_kind(plain, clean, [("attn.z", 1, replaced((ALL, 2), 0))]).logits[-1].softmax(0).max()
    assert_close(pd.read_csv(tmp_path / "a.csv").probability_0.iloc[-1], expected)


def test_an_encoder_decoder_is_patched_at_the_tokens_of_its_target(tmp_path):
    model, tokenizer = kinds.shared("T5"), tiny.tokenizer()
    clean, corrupt, target, versus = "the cat", "a", "xyz", "xw"
    ids = {text: tokenizer(text).input_ids for text in (clean, corrupt, target, versus)}
    z = es.activations(es.record(model, clean, "cross.z", answers=target[:2], tokenizer=tokenizer), "cross.z")

    def score(text, layer, positions, head=slice(None)):
        def write(module, args):
            x, at = args[0].unflatten(-1, (tiny.HEADS, -1)).clone(), [i for i in positions if i < len(text)]
            x[0, at, head] = torch.tensor(z.values[0, layer, at, head])
            return x.flatten(2)

        with kinds.linear_layers(model, layer)["cross"].register_forward_pre_hook(write):
            logs = kinds.run(model, ids[corrupt], ids[text][:-1]).logits[0].log_softmax(1)
        return logs[range(len(text)), ids[text]].sum()

    asked = {"target": target, "versus": versus, "tokenizer": tokenizer, "over": ["layer", "position"]}
    result = es.patch(model, corrupt, replace=z, **asked).isel(prompt=0)
    assert_close(result.patched[1], [score(target, 1, [i]) - score(versus, 1, [i]) for i in range(3)])
    assert result.input_str_token.values.tolist() == ["<pad>", "x", "y"]
    nudge = es.place(1e-2, "cross.z")
    exact, estimate = (es.patch(model, corrupt, add=nudge, method=way, **asked).effect for way in ("exact", "gradient"))
    assert exact.sizes["position"] == 3
    assert_close(estimate, exact, 2e-3)
    with pytest.raises(ValueError, match="position 3 lies outside the decoder's positions"):
        es.patch(model, corrupt, add=es.place(1, "cross.z", position=3), target=target, tokenizer=tokenizer)

    for part in (model, tokenizer):
        part.save_pretrained(tmp_path)
    options = ["--target", target, "--versus", versus, "--site", "cross.z", "--csv", str(tmp_path / "out.csv")]
    assert main(["patch", clean, corrupt, "--model", str(tmp_path), *options]) == 0
    table = pd.read_csv(tmp_path / "out.csv").set_index(["layer", "head"])
    assert_close(table.patched[1, 2], score(target, 1, [0, 1], 2) - score(versus, 1, [0, 1], 2))
