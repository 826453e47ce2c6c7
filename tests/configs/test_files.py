from pathlib import Path

import pandas as pd
import pytest

import entoscope as es
from entoscope.cli import main
from tests import hub, tiny

CLEAN = """\
mine:
  prompt: "007"
  method: {type: logit_lens}
  top_k: 2
  source: {activation: mlp.out, location: [layer, position], filter: [{layer: [0, -1]}]}
"""


@pytest.fixture
def load(tmp_path):
    def load(text):
        (tmp_path / "runs.yaml").write_bytes(text if isinstance(text, bytes) else text.encode())
        return es.load_configs(tmp_path / "runs.yaml")

    return load


@pytest.mark.parametrize(
    "typed",
    [
        "\ufeff# a note\r\n\r\n" + CLEAN.replace("\n", "\r\n"),
        CLEAN.replace('"007"', "007"),
        CLEAN.replace("logit_lens", "Logit_Lens").replace("mlp.out", "MLP.Out").replace("layer", "Layer"),
        CLEAN.replace("top_k", "Top_K").replace("type", "TYPE").replace("location", "Location"),
        CLEAN.replace("[{layer: [0, -1]}]", "{layer: [0, -1]}"),
        CLEAN.replace("{type: logit_lens}", "logit_lens"),
    ],
)
def test_a_file_as_people_type_it_gives_the_clean_result(load, typed):
    assert load(typed) == load(CLEAN)


@pytest.mark.parametrize("prompt", ["no", "1984", "1.50", "2027-01-02", "12:30", "0x1F", "True", "="])
def test_a_prompt_is_the_text_that_was_typed(load, prompt):
    assert load(CLEAN.replace('"007"', prompt))["mine"].prompt == prompt


BOMB = "a0: &a0 [x, x]\n" + "".join(f"a{i + 1}: &a{i + 1} [*a{i}, *a{i}, *a{i}]\n" for i in range(40))


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (CLEAN.replace("top_k", "topk"), "'mine'.*'topk'.*did you mean 'top_k'"),
        (CLEAN.replace("filter", "filters"), "'mine'.*'source.filters'"),
        (CLEAN.replace("logit_lens", "logit_lens, scale: 2"), "'mine'.*'method.scale'"),
        (CLEAN.replace("logit_lens", "logit"), "'mine'.*method.type is 'logit'"),
        (CLEAN.replace("top_k: 2", "top_k: two"), "'mine'.*top_k, 'two' is not a whole number"),
        (CLEAN.replace('"007"', "Q: what"), "line 2.*quote the prompt"),
        (CLEAN.replace('"007"', "!!python/object/apply:os.getcwd []"), "cannot be parsed"),
        (CLEAN + CLEAN, "'mine' appears twice"),
        *((CLEAN.replace("mine", name), "cannot be a folder's name") for name in ("..", "../up", "/tmp/x", r"a\b")),
        (CLEAN.encode("utf-16"), "not UTF-8"),
        ("", "holds no runs"),
        ("prompt: hello", "'prompt' is not a run"),
        pytest.param("#" * 1_000_001, "1 MB", id="large"),
        pytest.param(BOMB, "aliases", id="bomb"),
        ("a: &a [*a]", "without end"),
    ],
)
def test_a_faulty_file_names_its_fault(load, text, message):
    with pytest.raises(ValueError, match=message):
        load(text)


def test_a_run_is_repeated_from_its_config_json(folder, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    hub.write_translators(Path("lens"), tiny.WIDTH, tiny.LAYERS, "tiny")
    text = CLEAN.replace("logit_lens", "tuned_lens, translators: lens").replace("007", "😊") + "  prepend_bos: no\n"
    Path("runs.yaml").write_text(text, encoding="utf-8")
    assert main(["run", "runs.yaml", "--model", str(folder), "--out", "first"]) == 0
    monkeypatch.chdir("first")
    assert main(["run", "mine/config.json", "--out", "second"]) == 0
    assert len(pd.read_csv("mine/result.csv")) == 2 * 4
    for name in ("result.csv", "config.json"):
        assert Path("mine", name).read_bytes() == Path("second/mine", name).read_bytes()
    es.save_translators(2 * es.load_translators("../lens", es.record(folder, "a")), "../lens")
    assert main(["run", "mine/config.json", "--out", "third"]) == 1 and not Path("third").exists()


def test_a_run_on_an_edited_model_is_not_silently_repeated_on_the_original(load, folder, tmp_path, capsys):
    model = tiny.fresh(seed=1)
    model.config.name_or_path = str(folder)
    es.Lens(model).apply(load(CLEAN)["mine"], tmp_path / "a")
    assert main(["run", str(tmp_path / "a" / "config.json"), "--out", str(tmp_path / "b")]) == 1
    assert "other weights" in capsys.readouterr().err and not (tmp_path / "b").exists()


@pytest.mark.slow
def test_the_example_file_runs_on_gpt2(tmp_path, monkeypatch):
    hub.write_translators(tmp_path / "gpt2", 768, 12, "gpt2")
    es.record("gpt2", "a")  # loaded before the stand-in takes the hub's place
    with hub.serve(tmp_path, monkeypatch):
        assert (
            main(["run", str(Path(__file__).parents[2] / "examples" / "lens.yaml"), "--out", str(tmp_path / "runs")])
            == 0
        )
    rows = {path.parent.name: len(pd.read_csv(path)) for path in tmp_path.glob("runs/*/result.csv")}
    assert rows == {"head_logit_lens": 144, "neuron_parameter_lens": 12, "stream_tuned_lens": 72}
