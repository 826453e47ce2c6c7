import csv
import gzip
import json
import tracemalloc

import pandas as pd
import pytest

import entoscope as es
from entoscope.text import json_files
from entoscope.text.reader import each_prompt

PROMPTS = ["Paris is", " 東京, café\u2028here ", '"quoted"']
CELLS = [*PROMPTS, "NA", "007", "1e3", "null", "2024-01-02", "a;b\tc\n\nd", "[1, 2]"]
CHAT = [{"role": "user", "content": "the cat"}, {"role": "assistant", "content": "is", "name": "a"}]
WRITERS = {
    "a.csv": lambda table, path: table.to_csv(path),
    "a.tsv": lambda table, path: table.to_csv(path, sep="\t", index=False),
    "excel.CSV": lambda table, path: table.to_csv(path, sep=";", encoding="utf-8-sig", lineterminator="\r\n"),
    "a.jsonl": lambda table, path: table.to_json(path, orient="records", lines=True),
    "lines.json": lambda table, path: table.to_json(path, orient="records", lines=True),
    "a.json": lambda table, path: table.to_json(path, orient="records", indent=2),
    "a.parquet": lambda table, path: table.to_parquet(path),
}


def read(path, content, column=None):
    path.write_bytes(content.encode() if isinstance(content, str) else content)
    return list(es.read_prompts(path, column))


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("a.txt", "\n".join(PROMPTS) + "\n"),
        ("a.txt", "\ufeff" + "\r\n \r\n".join(PROMPTS)),
        ("a", "\r".join(PROMPTS)),
        (
            "A.JSONL",
            '\ufeff"Paris is"\r\n\r\n{"Text": " 東京, café\u2028here "}\r\n{"id": 1, "prompt": "\\"quoted\\""}',
        ),
        ("a.json", "\ufeff\r\n" + json.dumps(PROMPTS)),
        ("one-column.csv", 'text\nParis is\n 東京, café\u2028here \n\n"""quoted"""'),
        ("a.csv", 'sep=;\nid;Text \n1;Paris is\n2; 東京, café\u2028here \n3;"""quoted"""'),
        ("a.csv", 'Study 1,,\n,,\nid,PROMPT,\n1,Paris is,\n,,\n2," 東京, café\u2028here ",\n3,"""quoted""",\n,,\n'),
        ("a.csv", 'id, text\n1, Paris is\n2, " 東京, café\u2028here "\n3, """quoted"""\n'),
    ],
)
def test_files_as_people_save_them_give_the_same_prompts(tmp_path, name, text):
    assert read(tmp_path / name, text) == PROMPTS
    assert read(tmp_path / f"{name}.gz", gzip.compress(text.encode())) == PROMPTS


@pytest.mark.parametrize("name", WRITERS)
def test_every_kind_of_table_keeps_its_text(tmp_path, name):
    path, cells = tmp_path / name, CELLS * 60  # several chunks
    WRITERS[name](pd.DataFrame({"id": range(len(cells)), "Text": cells, "code": "007"}), path)
    assert list(es.read_prompts(path)) == read(tmp_path / f"{name}.gz", gzip.compress(path.read_bytes())) == cells
    assert list(es.read_prompts(path, "CODE")) == ["007"] * len(cells)
    with pytest.raises(ValueError, match="no column named 'body'.*'id', 'Text', 'code'"):
        list(es.read_prompts(path, "body"))


@pytest.mark.parametrize("name", WRITERS)
def test_every_kind_of_table_holds_chats(tmp_path, name):
    cell = json.dumps(CHAT) if name.lower().endswith("sv") else CHAT
    WRITERS[name](pd.DataFrame({"messages": [cell, cell]}), tmp_path / name)
    assert list(es.read_prompts(tmp_path / name)) == [CHAT, CHAT]


@pytest.mark.parametrize("block", [1, 2, 7])
def test_a_json_list_is_the_same_wherever_a_block_ends(tmp_path, monkeypatch, block):
    monkeypatch.setattr(json_files, "_BLOCK", block)
    prompts = [*CELLS, [123, 4567], CHAT, "]"]
    assert read(tmp_path / "a.json", json.dumps(prompts, indent=1)) == prompts
    assert read(tmp_path / "a.json", json.dumps(CHAT)) == [CHAT]
    assert read(tmp_path / "a.json", "[12345,678]") == [[12345, 678]]


def test_a_cell_may_be_a_whole_book(tmp_path):
    limit, book = csv.field_size_limit(), "word " * 100_000
    assert read(tmp_path / "a.csv", f"text\n{book}\n") == [book]
    assert csv.field_size_limit() == limit


@pytest.mark.parametrize("name", ["a.csv", "a.jsonl", "a.json", "a.parquet"])
def test_memory_does_not_grow_with_the_file(tmp_path, name):
    WRITERS[name](pd.DataFrame({"text": [f"{i:1000}" for i in range(10_000)]}), tmp_path / name)
    next(each_prompt(tmp_path / name))  # whatever is imported on first use
    tracemalloc.start()
    try:
        assert sum(map(len, each_prompt(tmp_path / name, running=True))) == 10**7
        assert tracemalloc.get_traced_memory()[1] < 3e6
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.txt", "café".encode("latin-1"), "not UTF-8"),
        ("a.txt", "tea".encode("utf-16"), "not UTF-8"),
        ("a.txt", "tea".encode("utf-16-le"), "not UTF-8"),
        ("a.txt", " \n", "no prompts"),
        ("a.txt.gz", "plain", "not a whole gzip"),
        ("a.csv.gz", gzip.compress(b"text\n" + b"a\n" * 999, mtime=0)[:-9], "not a whole gzip"),
        ("a.jsonl", '"a"\n\nplain', "Line 3 .* not JSON"),
        ("a.jsonl", '{"body": "a"}', "Line 1 .*columns are 'body'"),
        ("a.jsonl", '{"text": "a", "prompt": "b"}', "more than one column"),
        ("a.jsonl", '{"text": null}', "Line 1 .* no prompt"),
        ("a.jsonl", '{"text": 1984}', "1984, which is not a prompt"),
        ("a.jsonl", '{"text": [true]}', "not a prompt"),
        ("a.json", '["a", "b"', "after item 2"),
        ("a.json", '["a", ]', "Item 2 .* not JSON"),
        ("a.json", '["a"]\n["b"]', "goes on after"),
        ("a.json", '{"text": {"0": "a"}}', "not a prompt"),
        ("a.json", "[]", "no prompts"),
        ("a.csv", "", "no prompts"),
        ("a.csv", "text\n", "no prompts"),
        ("a.csv", "text\ncafé".encode("cp1252"), "not UTF-8"),
        ("a.csv", "question\nOne, two\ntext\nb", "columns are 'question'"),
        ("a.csv", "body,kind\na,text\nb,text", "columns are 'body', 'kind'"),
        ("a.csv", "text,text\na,b", "more than one column.* Rename all but one"),
        ("a.csv", "id,text,\n1,a, b\n2,c,\n", "row 2 has 3 cells, and its header names 2"),
        ("a.csv", "Prompt,\nid,text\n1,a\n", "line 2 may be the header under a title"),
        ("a.csv", "Prompt\nid,text\n1,a\n", "line 2 may be the header under a title"),
        ("a.csv", "Prompts, v2;\nid;text\n1;a\n", "Delete any title"),
        ("a.csv", 'text\n"Hi," he said\n', "line 2, the line's end expected"),
        ("a.csv", "id,text\n1,a\n\n2,\n", "Row 4 .* no prompt"),
        ("a.csv", "id,text\n1,One, two\n", "row 2 has 3 cells"),
        ("a.csv", "id,text\n" + "1,a\n" * 255 + "1,One, two\n", "row 257"),
        ("a.csv", 'id,text\n1,"open\n2,b\n3,c\n', "the row that starts in line 2"),
        ("a.tsv", 'id\ttext\n1\t"Hi," she said\n', "not a well-formed table"),
        ("a.csv", f'messages\n"{CHAT}"', "not a chat"),
        ("a.parquet", "text\na", "not a whole Parquet"),
        ("a.xlsx", "PK", r"is a \.xlsx file"),
        ("a.yaml", "- a", r"is a \.yaml file"),
        ("a.csv.bak", "text\na", r"is a \.bak file"),
    ],
    ids=lambda value: ascii(value)[:30],
)
def test_a_faulty_file_names_its_fault(tmp_path, name, content, message):
    with pytest.raises(ValueError, match=message) as error:
        read(tmp_path / name, content)
    assert name in str(error.value)


def test_a_row_of_a_table_is_one_record():
    table = pd.DataFrame({"id": ["q1"], "Text": ["Hi"], "label": ["yes"]})
    assert list(es.read_prompts(table.iloc[0])) == ["Hi"]
    assert list(es.read_prompts(table.iloc[0], "label")) == ["yes"]
