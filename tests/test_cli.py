import io
import json
import subprocess
import sys
from importlib.metadata import version
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
import typer
import xarray as xr
from rich.cells import cell_len
from rich.console import Console
from rich.text import Text

import entoscope as es
from entoscope.cli import main
from entoscope.cli.app import app
from entoscope.plots.terminal import print_lens
from tests import hub, tiny


@pytest.fixture
def run(capsys):
    def run(*arguments):
        capsys.readouterr()
        status = main(list(map(str, arguments)))
        return status, *capsys.readouterr()

    return run


def test_lens_names_each_expert_in_its_csv(run, tmp_path):
    model = tiny.shared("Mixtral")
    model.save_pretrained(tmp_path / "model")
    options = "--lens", "parameter", "--layer", 1, "--expert", "2,0", "--neuron", 3, "--csv", tmp_path / "out.csv"
    assert run("lens", "--model", tmp_path / "model", *options)[0] == 0
    table, vectors = pd.read_csv(tmp_path / "out.csv"), model.model.layers[1].mlp.experts.down_proj[[2, 0], :, 3]
    assert table.source_expert.tolist() == [2, 0]
    assert table.token_0.tolist() == model.lm_head(vectors).argmax(1).tolist()


def test_help_imports_nothing_heavy():
    script = "import sys, entoscope.cli as c; c.main(['--help']); assert not {'torch', 'xarray'} & set(sys.modules)"
    assert "record" in subprocess.run([sys.executable, "-c", script], check=True, capture_output=True, text=True).stdout


def test_lens_prints_the_table_and_writes_the_files(run, tmp_path):
    status, out, _ = run("lens", "The capital of France is", "--csv", tmp_path / "a.csv", "--html", tmp_path / "a.html")
    header, *rows = out.splitlines()[2:]
    assert status == 0 and "4 ␣France" in header and len(rows) == 12 and rows[-1].endswith("␣now")
    table = pd.read_csv(tmp_path / "a.csv", keep_default_na=False)
    assert len(table) == 72 and table.iloc[-1].str_token_0 == " now"
    assert "Plotly" in (tmp_path / "a.html").read_text(encoding="utf-8")


def test_a_recorded_store_reads_as_the_live_model_does(run, folder, tmp_path):
    (tmp_path / "prompts.txt").write_text("a\nthe cat\n")
    assert run("record", tmp_path / "prompts.txt", tmp_path / "s", "--model", folder)[0] == 0
    assert run("lens", "--cache", tmp_path / "s", "--prompt-index", 1) == run("lens", "the cat", "--model", folder)


def test_in_a_terminal_the_table_is_coloured_fits_and_shows_tokens_as_text():
    cache = es.record(tiny.shared(), "[red]\x1b[2J東京 the cat" * 2, tokenizer=tiny.tokenizer())
    console = Console(file=io.StringIO(), force_terminal=True, width=50, color_system="256")
    print_lens(es.logit_lens(es.activations(cache, "resid.post", prompt=0), cache), console)
    out = console.file.getvalue()
    assert "\x1b[1m" in out and "\x1b[2J" not in out and r"\u001b" in out and "34 ␣cat" in out
    assert max(cell_len(line) for line in Text.from_ansi(out).plain.splitlines()) <= 50


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["lens"], "Give a prompt"),
        (["lens", "a", "--colour"], "--colour"),
        (["lens", "a", "--top-k", "0"], "--top-k 0"),
        (["lens", "a", "--site", "top_k=1 overwrite=True"], "'top_k=1 overwrite=True'"),
        (["lens", "a", "--layer", "x"], "--layer 'x'"),
        (["lens", "a", "--site", "resid"], "Unknown site"),
        (["lens", "a", "--model", "./nothing/here"], "could not be loaded"),
        (["lens", "a", "--cache", "s"], "no effect"),
        (["lens", "a", "--model", "./nothing", "--html", "out.png"], "--html out.png would hold HTML"),
        (["lens", "a", "--model", "./nothing", "--csv", "out.xlsx"], "--csv out.xlsx would hold CSV"),
        (["lens", "a", "--model", "./nothing", "--csv", "out.csv.gz"], "End the name in .csv"),
        (["lens", "a", "--model", "./nothing", "--csv", "out", "--html", "./out"], "both name out"),
        (["lens", "a", "--model", "./nothing", "--html", "."], "is a folder"),
        (["lens", "a", "--model", "./nothing", "--html", f"{__file__}/a.html"], "is a file"),
        (["tokens", "a", "--model", "./nothing", "--html", "out.pdf"], "--html out.pdf would hold HTML"),
        (["lens", "--cache", "s", "--model", "a", "--model", "b"], "--model has no effect"),
        (["lens", "--cache", "nothing"], "no store at"),
        (["lens", "a", "--ablate", "9"], "--ablate '9' is not a head"),
        (["lens", "a", "--ablate", "9.8,"], "--ablate '' is not a head"),
        (["lens", "--cache", "s", "--ablate", "9.8"], "--ablate has no effect"),
        (["lens", "--lens", "parameter", "--ablate", "9.8"], "--ablate has no effect"),
        (["patch", "a", "b"], "--target"),
        (["patch", "a", "b", "--target", "c", "--model", "./nothing", "--site", "z"], "Unknown site"),
        (["patch", "a", "b", "--target", "c", "--model", "./nothing", "--csv", "a.png"], "would hold CSV"),
        (["record", "nothing.txt", "s"], "nothing.txt: No such file"),
        (["record", ".", "prompts.txt"], "Give the prompts first"),
        (["lens", Path(__file__).parent / "cache/formats/1.zarr"], "Write --cache"),
    ],
)
def test_a_mistake_is_one_line_on_standard_error(run, arguments, message):
    status, out, err = run(*arguments)
    assert status != 0 and not out and message in err and err.count("\n") == 1


def test_the_version_is_the_installed_one(run):
    assert run("--version")[:2] == (0, f"entoscope {version('entoscope')}\n")


def test_options_choose_the_lens_and_its_rows(run, folder, tmp_path):
    hub.write_translators(tmp_path / "lens", tiny.WIDTH, tiny.LAYERS, "tiny")
    cache = es.record(folder, "the cat", ["attn.z", "mlp.post"], store=tmp_path / "s")
    z = es.activations(cache, "attn.z", layer=[0, 1], head=[3, 1], position=-1)
    neurons = es.activations(cache, "mlp.post", neuron=[7, 39])
    for options, expected in [
        (
            f"--lens Tuned --translators {tmp_path}/lens --site attn.z --layer 0..1 --head 3,1 --position -1",
            es.tuned_lens(z, cache, tmp_path / "lens"),
        ),
        ("--site mlp.post --neuron 7 --neuron -1", es.logit_lens(neurons, cache, sum_over=())),
        ("--lens parameter --layer 2", es.parameter_lens(es.weights(cache, "mlp.post", layer=2), cache)),
    ]:
        live = ["--model", folder] + ["the cat"] * ("parameter" not in options)
        for source in (["--cache", tmp_path / "s"], live):
            assert run("lens", *source, *options.split(), "--csv", tmp_path / "a.csv")[0] == 0
            assert pd.read_csv(tmp_path / "a.csv").token_0.tolist() == expected.token.sel(top=0).values.ravel().tolist()


@pytest.mark.parametrize("name", typer.main.get_group(app).commands)
def test_no_option_that_takes_one_value_may_be_given_twice(run, name):
    options = [p for p in typer.main.get_group(app).commands[name].params if p.opts[0][0] == "-" and not p.multiple]
    assert options
    for option in options:
        first, last = option.opts[0], (option.secondary_opts or option.opts)[0]
        status, out, err = run(name, *([first, last] if option.is_flag else [first, "1", f"{last}=2"]))
        assert status == 2 and not out and first in err and "more than once" in err


def test_lens_shows_every_model(run, folder, tmp_path):
    models = {str(folder): tiny.shared(), str(tmp_path / folder.name): tiny.fresh(seed=1)}
    first, second = models
    models[second].save_pretrained(second)
    tiny.tokenizer().save_pretrained(second)
    asked = ["lens", "the cat", "--no-prepend-bos", "--csv", tmp_path / "a.csv", "--html", tmp_path / "a.HTML"]
    status, out, err = run(*asked, "--model", first, "--model", "./nothing")
    assert status == 1 and not out and "With --model ./nothing" in err and not list(tmp_path.glob("a.*"))

    status, out, _ = run(*asked, "--model", first, "--model", second)
    table, page = pd.read_csv(tmp_path / "a.csv"), (tmp_path / "a.HTML").read_text(encoding="utf-8")
    figures = json.loads(page.partition('type="application/json">')[2].partition("</script>")[0])["figures"]
    assert status == 0 and table.columns[0] == "model"
    ids = torch.tensor([tiny.tokenizer().encode("the cat", add_special_tokens=False)])
    for (name, model), figure in zip(models.items(), figures, strict=True):
        last = table[(table.model == name) & (table.source_layer == tiny.LAYERS - 1)]
        np.testing.assert_allclose(last.probability_0, model(ids).logits[0].softmax(1).amax(1), atol=1e-5)
        assert name in figure["layout"]["title"]["text"] and name in out
        assert run(*asked, "--model", name)[1].partition("\n")[2] in out
    assert pd.read_csv(tmp_path / "a.csv").columns[0] == "source_layer"


def test_a_stores_text_stays_text_in_a_terminal_and_a_spreadsheet(run, tmp_path):
    risky = ["=1+1", " =1+1", "  @SUM(1)", " -2+3", "+a", "\uff1d1+1"]
    plain = [" -", "=", "a=1", " cat"]
    labels, size = [*risky, *plain, "\t=1", "\x1b[2J"], 12
    stream = xr.DataArray(np.stack([np.eye(size)] * 2), dims=("layer", "position", "neuron"))
    cache = es.cache_from_arrays({"resid.post": stream}, unembedding=np.eye(size), labels=labels, tokens=range(size))
    cache.attrs["model"] = "m\x1b]0;title\x07\x9b2J\u202e\nforged"
    es.save_cache(cache, tmp_path / "s")
    for command in (["lens", "--cache", tmp_path / "s", "--csv", tmp_path / "a.csv"], ["info", tmp_path / "s"]):
        status, out, _ = run(*command)
        assert status == 0 and out.replace("\n", "").isprintable()
        assert r"m\u001b]0;title\u0007\u009b2J\u202e\nforged" in out
    written = pd.read_csv(tmp_path / "a.csv").str_token_0[:size].tolist()
    assert written == [*("'" + token for token in risky), *plain, r"\t=1", r"\u001b[2J"]


def test_the_names_of_groups_and_lenses_stay_text_in_a_terminal(cache):
    z = es.activations(cache, "attn.z", prompt=0, position=-1)
    result = es.logit_lens(z, cache, groups={"head": {"a\x1b[2J": [0], "b": [1]}}).assign_attrs(lens="\x1b[2J")
    console = Console(file=io.StringIO())
    print_lens(result, console)
    assert "\x1b" not in console.file.getvalue() and r"a\u001b[2J" in console.file.getvalue()


def last_logits(text, hooks=()):
    """From plain transformers. Each hook changes a module's input in place."""
    model = tiny.fresh()
    for path, hook in hooks:
        model.get_submodule(path).register_forward_pre_hook(lambda _, inputs, hook=hook: hook(inputs[0][0]))
    with torch.no_grad():
        return model(torch.tensor([[0, *tiny.tokenizer().encode(text, add_special_tokens=False)]])).logits[0, -1]


def of_head(head):
    size = tiny.WIDTH // tiny.HEADS
    return np.s_[:, head * size : (head + 1) * size]


@pytest.mark.parametrize(
    ("site", "module", "axis"), [("resid.pre", "", "position"), ("attn.z", ".attn.c_proj", "head")]
)
def test_patch_writes_the_clean_run_into_the_corrupt_one(run, folder, tmp_path, site, module, axis):
    a, b = tiny.tokenizer().convert_tokens_to_ids(["a", "b"])

    def difference(text, *hooks):
        logits = last_logits(text, hooks)
        return float(logits[a] - logits[b])

    files = ["--csv", tmp_path / "a.csv", "--html", tmp_path / "a.html"]
    asked = ["--target", "a", "--versus", "b", "--site", site, "--model", folder, "--prepend-bos"]
    status, out, _ = run("patch", "the cat!", "the\x1b!", *asked, *files)
    table, clean, corrupt = pd.read_csv(tmp_path / "a.csv"), difference("the cat!"), difference("the\x1b!")
    assert status == 0 and len(table) == tiny.LAYERS * 4 and out.replace("\n", "").isprintable()
    np.testing.assert_allclose(table[["clean", "corrupt"]].iloc[0], [clean, corrupt], atol=1e-4)
    assert f"{clean:.2f}  <s>|the|␣cat|!" in out.splitlines()[0] and f"{corrupt:.2f}" in out.splitlines()[1]
    assert f"clean {round(clean, 2):g}" in (tmp_path / "a.html").read_text(encoding="utf-8")
    printed = [float(cell) for line in out.splitlines()[-tiny.LAYERS :] for cell in line.split()[1:]]
    np.testing.assert_allclose(printed, table.effect, atol=0.006)
    for layer, index, effect in table[["layer", axis, "effect"]].itertuples(index=False):
        path, kept, part = f"transformer.h.{layer}{module}", [], of_head(index) if axis == "head" else index
        difference("the cat!", (path, kept.append))
        patched = difference("the\x1b!", (path, lambda x, kept=kept, part=part: x.__setitem__(part, kept[0][part])))
        assert effect == pytest.approx(patched - corrupt, abs=1e-4)


@pytest.mark.parametrize("site", ["embed", "attn.pattern", "mlp.post"])
def test_patch_takes_other_sites_and_a_target_alone(run, folder, tmp_path, site):
    asked = ["--target", "a", "--site", site, "--model", folder, "--prepend-bos", "--csv", tmp_path / "a.csv"]
    status, out, _ = run("patch", "the cat!", "the?!", *asked)
    table = pd.read_csv(tmp_path / "a.csv")
    expected = last_logits("the cat!").log_softmax(0)[tiny.tokenizer().convert_tokens_to_ids("a")].item()
    assert status == 0 and f"log probability {expected:6.2f}" in out and table.effect.abs().max() > 0
    if site == "embed":
        assert table.patched[2] == pytest.approx(expected, abs=1e-4)


def test_patch_estimates_by_gradient(run, folder, tmp_path):
    asked = ["patch", "the cat!", "the?!", "--target", "a", "--model", folder, "--csv", tmp_path / "a.csv"]
    status, out, _ = run(*asked, "--method", "gradient")
    clean = es.activations(es.record(folder, "the cat!", "resid.pre"), "resid.pre")
    cache = es.record(folder, "the?!", "resid.pre", gradients_of={"target": "a"})
    expected = ((clean.values - es.activations(cache, "resid.pre")) * es.gradients(cache, "resid.pre")).sum("neuron")
    found = pd.read_csv(tmp_path / "a.csv").effect
    np.testing.assert_allclose(found, expected.transpose(..., "layer", "position").values.ravel(), atol=1e-4)
    assert status == 0 and "first-order estimates" in out
    assert set(pd.read_csv(tmp_path / "a.csv").method) == {"gradient"}
    assert run(*asked, "--method", "guess")[0] == 2


def test_patch_shows_how_prompts_of_unequal_length_are_cut(run, folder):
    status, out, err = run("patch", "the cat", "the do", "--target", "a", "--model", folder, "--no-prepend-bos")
    assert status == 1 and not out and "2 tokens, 'the|␣cat'" in err and "4, 'the|␣|d|o'" in err and "Reword" in err


def test_ablate_zeroes_heads_and_says_so(run, folder, tmp_path):
    asked = ["lens", "the cat", "--model", folder, "--prepend-bos", "--csv", tmp_path / "a.csv"]
    status, out, _ = run(*asked, "--ablate", "0.1,1.3", "--ablate", "1.0", "--html", tmp_path / "a.html")
    last, said = pd.read_csv(tmp_path / "a.csv").iloc[-1], "heads 0.1, 1.3, 1.0 zeroed"
    assert status == 0 and said in out and last.edit == said and said in (tmp_path / "a.html").read_text("utf-8")
    hooks = [
        (f"transformer.h.{layer}.attn.c_proj", lambda x, head=head: x.__setitem__(of_head(head), 0))
        for layer, head in [(0, 1), (1, 3), (1, 0)]
    ]
    assert last.probability_0 == pytest.approx(last_logits("the cat", hooks).softmax(0).max().item(), abs=1e-5)
    for head in ("3.0", "0.4"):
        assert f"--ablate {head} is outside this model" in run(*asked, "--ablate", head)[2]


def test_lens_says_that_a_stores_run_was_edited(run, folder, tmp_path):
    es.record(folder, "the cat", replace=es.place(0, "attn.z", layer=0), store=tmp_path / "s")
    assert "edited run" in run("lens", "--cache", tmp_path / "s")[1]
