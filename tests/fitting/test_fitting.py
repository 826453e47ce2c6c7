import itertools
import json
from pydoc_data.topics import topics

import numpy as np
import pytest
import torch
import xarray as xr
from transformer_lens.model_bridge import TransformerBridge
from transformer_lens.tools.analysis.jacobian_lens import JacobianLens

import entoscope as es
from entoscope.cli import main
from entoscope.kernels.norms import Norm
from entoscope.text.encoder import Encoder
from entoscope.text.windows import windows
from tests import hub, tiny
from tests.oracle import Oracle, assert_close, assert_reads_as
from tests.sampling import sample

TEXT = " ".join(" ".join(topics.values()).split())


def fit(model, texts=TEXT, **options):
    return es.fit_translators(
        model, texts, **{"max_tokens": 6000, "window": 32, "tokenizer": tiny.tokenizer()} | options
    )


def test_evaluation_matches_plain_transformers(tmp_path):
    tensors = hub.write_translators(tmp_path, tiny.WIDTH, tiny.LAYERS, "tiny")
    oracle, prompts = Oracle(tiny.shared("Gemma-2")), tiny.prompts(9, 4, 1)
    scores = es.evaluate_lenses(oracle.model, prompts, {"mine": tmp_path})
    sites = [oracle.sites(prompt) for prompt in prompts]
    states = torch.cat([found["resid.pre"] for found in sites], 1)
    final = oracle.logits(torch.cat([found["resid.post"][-1] for found in sites])).log_softmax(-1)
    following = torch.tensor([token for prompt in prompts for token in [*prompt[1:], -100]])
    for state, h in enumerate(states):
        for lens, vectors in {
            "logit": h,
            "mine": h + h @ tensors[f"{state}.weight"].T + tensors[f"{state}.bias"],
        }.items():
            log_p, found = oracle.logits(vectors).log_softmax(-1), scores.sel(lens=lens, state=state)
            assert_close(found.kl, (final.exp() * (final - log_p)).sum(-1).mean())
            assert_close(found.cross_entropy, torch.nn.functional.nll_loss(log_p, following))
            assert_close(found.top1, (log_p.argmax(-1) == final.argmax(-1)).float().mean())
    lines = es.plot_evaluation(scores).data
    assert [line.name for line in lines] == ["logit", "mine"] and np.array_equal(lines[1].y, scores.kl[1])


@pytest.mark.parametrize("family", sample(["GPT-2", "Phi", "Gemma-2", "Granite", "OLMo-2"], ["GPT-2"]))
def test_a_fit_beats_the_logit_lens_on_other_text_and_refining_beats_least_squares(family):
    model = tiny.shared(family)
    lenses = {"plain": fit(model, refine=0, max_tokens=20_000), "refined": fit(model, refine=1, max_tokens=20_000)}
    kl = es.evaluate_lenses(model, TEXT[-4000:], lenses, window=32, tokenizer=tiny.tokenizer()).kl
    assert (kl.sel(lens="refined") < kl.sel(lens="logit")).all()
    assert kl.sel(lens="refined").sum() < kl.sel(lens="plain").sum()


def test_a_fit_is_repeatable_and_reads_only_what_it_needs():
    def endless():
        return itertools.cycle([TEXT[:5000], TEXT[5000:9000]])

    first = fit(tiny.shared(), endless())
    xr.testing.assert_identical(fit(tiny.shared(), endless()), first)
    assert not fit(tiny.shared(), endless(), seed=1).weight.equals(first.weight)
    assert first.attrs["tokens"] + first.attrs["held_out_tokens"] == 6000


def test_strings_are_joined_and_tokenized_as_one_text(tmp_path):
    encoder, text = Encoder("gpt2"), "\n".join(topics.values())[:200_000]
    (tmp_path / "a.txt").write_bytes(b"\xef\xbb\xbf" + text.replace("\n", "\r\n").encode())
    for texts in (text, text.splitlines(keepends=True), tmp_path / "a.txt"):
        cut = [ids for ids, _ in windows(texts, lambda: encoder, 128)]
        assert {len(ids) for ids in cut[:-1]} == {128}
        assert np.concatenate(cut).tolist() == encoder.vocabulary.encode([text])[0].ids


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"texts": "too short"}, "needs at least 1,024.*Give more text"),
        ({"max_tokens": 500}, "Raise max_tokens"),
        ({"texts": tiny.prompts(65)}, "Sequence 0 has 65 tokens"),
        ({"texts": __file__}, "name of a file"),
        ({"window": 1}, "window=1"),
        ({"refine": 2}, "refine=2"),
    ],
)
def test_bad_input_is_named(options, message):
    with pytest.raises(ValueError, match=message):
        fit(tiny.shared(), **options)


@pytest.mark.parametrize("centre", [True, False])
def test_the_norms_gradient_is_autograds(centre):
    torch.manual_seed(0)
    x, gradient, norm = torch.randn(5, 8), torch.randn(5, 8), Norm(centre, 1e-5, torch.randn(8), torch.randn(8))
    assert_close(norm.pull_back(x, gradient), torch.autograd.functional.vjp(norm, x, gradient)[1])


def test_the_command_fits_and_the_lens_reads_its_folder(folder, tmp_path, capsys):
    (tmp_path / "corpus.txt").write_text(TEXT[:5000], encoding="utf-8")
    command = ["fit", str(tmp_path / "corpus.txt"), str(tmp_path / "lens"), "--model", str(folder)]
    assert main(command) == 0 and "logit lens  tuned lens" in capsys.readouterr().out
    assert json.loads((tmp_path / "lens" / "config.json").read_text())["num_hidden_layers"] == tiny.LAYERS
    assert main(["lens", "a", "--model", str(folder), "--lens", "tuned", "--translators", str(tmp_path / "lens")]) == 0
    assert main(command) == 1 and "--overwrite" in capsys.readouterr().err


def test_a_jacobian_lens_reads_as_in_transformer_lens(folder, tmp_path):
    bridge = TransformerBridge.boot_transformers(str(folder), device="cpu").eval()
    torch.manual_seed(0)
    JacobianLens({1: torch.randn(tiny.WIDTH, tiny.WIDTH)}, n_prompts=1, d_model=tiny.WIDTH).save(str(tmp_path / "j.pt"))
    theirs = JacobianLens.load(str(tmp_path / "j.pt")).readout(
        bridge, "the cat", layers=[1, 2], return_full_logits=True
    )
    cache = es.record(bridge, "the cat")
    ours = es.tuned_lens(es.activations(cache, "resid.post", prompt=0, layer=[1, 2]), cache, tmp_path / "j.pt")
    assert_reads_as(ours, torch.stack([theirs.lens_logits[1], theirs.lens_logits[2]]))
    with pytest.raises(ValueError, match="no state 1"):
        es.tuned_lens(es.activations(cache, "resid.post"), cache, tmp_path / "j.pt")


@pytest.mark.slow
@pytest.mark.parametrize("name", ["distilgpt2", "EleutherAI/pythia-70m-deduped", "HuggingFaceTB/SmolLM2-135M"])
def test_real_models_beat_the_logit_lens_at_every_state_with_or_without_a_bos(real, name):
    fitted = es.fit_translators(real(name), TEXT[:200_000], max_tokens=13_000, refine=0.15)
    first_tokens = [[token] for token in range(300, 3000, 30)]
    for texts, options in [(TEXT[-1500:], {}), (TEXT[-1500:], {"prepend_bos": True}), (first_tokens, {})]:
        kl = es.evaluate_lenses(real(name), texts, {"tuned": fitted}, **options).kl
        assert (kl.sel(lens="tuned") < kl.sel(lens="logit")).all()


@pytest.mark.parametrize("dtype", [torch.float64, torch.bfloat16])
def test_torchs_default_dtype_changes_nothing(dtype, tmp_path):
    model, texts = tiny.shared(), tiny.prompts(*[32] * 40)

    def scores():
        es.save_translators(es.fit_translators(model, texts), tmp_path)
        return es.evaluate_lenses(model, texts[:3], {"tuned": tmp_path}).kl

    expected = scores()
    torch.set_default_dtype(dtype)
    try:
        assert_close(scores(), expected, 1e-6)
    finally:
        torch.set_default_dtype(torch.float32)
