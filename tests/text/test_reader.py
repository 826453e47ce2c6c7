import types
from pathlib import Path
from pydoc_data.topics import topics

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
import torch
import xarray as xr

import entoscope as es
from entoscope.cli import main
from entoscope.text.reader import each_prompt
from tests import tiny

TEXTS = ["the cat, is", "NA", "007"]
TABLE = pd.DataFrame({"id": [5, 6, 7], "Prompt": TEXTS, "other": ["a", "b", "c"]}, index=[9, 3, 3])
CHAT = [{"role": "user", "content": "the cat"}, {"role": "assistant", "content": "is"}]
CORPUS = [line.strip() for line in topics["types"][:4000].splitlines() if line.strip()]


def ids(text):
    return tiny.tokenizer()(text, add_special_tokens=False).input_ids


def recorded(cache):
    return [
        es.activations(cache, "resid.post", prompt=i).input_token.values.tolist()
        for i in range(cache["tokens"].sizes["prompt_index"])
    ]


@pytest.fixture(autouse=True)
def files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    TABLE.to_csv("p.csv")
    Path("p.txt").write_text("a\n\nthe cat\n")


@pytest.mark.parametrize(
    "source",
    [
        Path("p.csv"),
        TABLE,
        TABLE["Prompt"],
        TABLE.to_dict("records"),
        pa.table(TABLE),
        pa.table(TABLE)["Prompt"],
        es.read_prompts(TABLE.rename(columns={"Prompt": "body", "other": "text"}), "body"),
    ],
    ids=lambda source: type(source).__name__,
)
def test_every_function_reads_the_text_of_a_table(source):
    cache = es.record(tiny.shared(), source, tokenizer=tiny.tokenizer(), prepend_bos=False)
    assert recorded(cache) == [ids(text) for text in TEXTS]
    tokens = es.tokenize(tiny.tokenizer(), source, prepend_bos=False)
    assert es.decode(tiny.tokenizer(), tokens).values.tolist() == TEXTS
    assert es.train_bpe(source, 270).get_vocab() == es.train_bpe(TEXTS, 270).get_vocab()
    given, plain = (
        es.evaluate_lenses(tiny.shared(), texts, tokenizer=tiny.tokenizer()) for texts in (source, "\n".join(TEXTS))
    )
    xr.testing.assert_identical(given, plain)


def test_the_objects_of_datasets():
    datasets = pytest.importorskip("datasets")
    data = datasets.Dataset.from_dict(TABLE.to_dict("list"))
    stream = data.to_iterable_dataset()
    for source in (data, data.with_format("pandas"), data["Prompt"], stream, stream.map(dict), stream["Prompt"]):
        assert list(es.read_prompts(source)) == TEXTS
    assert list(es.read_prompts(data.select([2, 0]), "other")) == ["c", "a"]
    assert list(es.read_prompts(datasets.Dataset.from_dict({"messages": [CHAT]}))) == [CHAT]
    for source, message in [(data["id"], "5, which is not"), (datasets.DatasetDict(train=data), "DatasetDict")]:
        with pytest.raises(ValueError, match=message):
            list(es.read_prompts(source))


def test_messages_are_a_chat_and_other_records_are_rows():
    assert list(es.read_prompts(CHAT)) == list(es.read_prompts([{"messages": CHAT}])) == [CHAT]
    assert list(es.read_prompts(pd.DataFrame({"messages": [np.array(CHAT)]}))) == [CHAT]
    assert list(es.read_prompts(CHAT, "content")) == ["the cat", "is"]
    assert list(es.read_prompts(iter([{"role": "doctor", "text": "a"}, "b"]))) == ["a", "b"]
    assert list(es.read_prompts(pd.Series([np.array([1, 2]), [3]]))) == [[1, 2], [3]]


def test_a_text_file_is_lines_to_record_and_running_text_to_a_fit():
    with Path("p.txt").open() as one, Path("p.txt").open() as another:
        assert list(each_prompt(one)) == list(es.read_prompts(Path("p.txt"))) == ["a", "the cat"]
        for source in (another, Path("p.txt"), es.read_prompts(Path("p.txt"))):
            assert "".join(each_prompt(source, running=True)) == "a\n\nthe cat\n"
    assert list(each_prompt(pd.Series(["a", None, "b"]), running=True)) == ["a", "b"]


def test_words_that_only_look_like_a_file_stay_words():
    Path("cat").touch()
    for text in ("cat", "other.txt", ".", "a.\0", "a. " * 5000):
        assert list(es.read_prompts(text)) == [text]
    assert list(es.read_prompts(["p.txt"])) == ["p.txt"]


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ("p.txt", r"name of a file.*Path\('p.txt'\)"),
        (Path(), "is a folder"),
        ([Path("p.txt")], "p.txt.* is not"),
        (TABLE[["id", "other"]], "columns are 'id', 'other'.*read_prompts"),
        (pd.DataFrame(CHAT), "columns are 'role', 'content'"),
        (pd.DataFrame({"text": ["a", None]}), "Row 1 of the DataFrame has no prompt"),
        (pd.DataFrame({"text": [1984]}), "1984, which is not a prompt"),
        (TABLE["id"], "5, which is not a prompt"),
        (pa.array([5]), "5, which is not a prompt"),
        ([{"text": "a"}, {"body": "b"}], "Item 1 .*'body'"),
        (TABLE.to_dict("list"), "type dict"),
        (bytearray(b"cat"), "type bytearray"),
        ([bytearray(b"cat")], "bytearray.* is not"),
        (types.SimpleNamespace(columns=["text"]), "Give a pandas DataFrame"),
        (es.read_prompts(Path("p.txt"), "text"), "no columns, so column='text'"),
        (es.read_prompts(TEXTS, "text"), "no columns"),
        (es.read_prompts(TABLE["Prompt"], "text"), "no columns"),
    ],
    ids=lambda value: type(value).__name__,
)
def test_anything_else_is_refused_by_name(source, message):
    with pytest.raises(ValueError, match=message):
        es.record(tiny.shared(), source, tokenizer=tiny.tokenizer())


def test_an_open_table_is_not_prose():
    with Path("p.csv").open() as file, pytest.raises(ValueError, match=r"Pass Path\('p.csv'\)"):
        es.tokenize(tiny.tokenizer(), file)


def test_the_record_command_reads_a_column(folder):
    for store, options, texts in [("s", [], TEXTS), ("t", ["--column", "other"], "abc")]:
        assert main(["record", "p.csv", store, "--model", str(folder), "--no-prepend-bos", *options]) == 0
        assert recorded(es.open_cache(store)) == [ids(text) for text in texts]


def test_the_fit_command_fits_on_the_text_of_a_column(folder):
    pd.DataFrame({"text": "no", "body": CORPUS}).to_json("c.jsonl.gz", orient="records", lines=True)
    assert main(["fit", "c.jsonl.gz", "lens", "--model", str(folder), "--column", "body"]) == 0
    expected = es.fit_translators(folder, "\n".join(CORPUS))
    saved = torch.load("lens/params.pt")
    np.testing.assert_allclose([saved[f"{i}.weight"] for i in range(tiny.LAYERS)], expected.weight, atol=1e-6)


@pytest.mark.parametrize("command", ["record", "fit"])
def test_a_command_lists_the_columns_before_it_loads_the_model(command, capsys):
    TABLE[["id", "other"]].to_parquet("p.parquet", index=False)
    assert main([command, "p.parquet", "out", "--model", "./nothing"]) == 1
    assert "columns are 'id', 'other'. Choose one with --column" in capsys.readouterr().err
    assert not Path("out").exists()
