import io
import subprocess
import sys
from importlib.metadata import version
from pathlib import Path

import pandas as pd
import pytest
from rich.cells import cell_len
from rich.console import Console
from rich.text import Text

import entoscope as es
from entoscope.cli import main
from entoscope.plots.terminal import print_lens
from tests import hub, tiny


@pytest.fixture
def run(capsys):
    def run(*arguments):
        capsys.readouterr()
        status = main(list(map(str, arguments)))
        return status, *capsys.readouterr()

    return run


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
        (["lens", "--cache", "nothing"], "no store at"),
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
