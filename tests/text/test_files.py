import pytest

from entoscope.text.files import read_prompts

PROMPTS = ["Paris is", " 東京, café\u2028here ", '"quoted"']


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
    ],
)
def test_files_as_people_save_them_give_the_same_prompts(tmp_path, name, text):
    (tmp_path / name).write_bytes(text.encode())
    assert list(read_prompts(tmp_path / name)) == PROMPTS


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.txt", "café".encode("latin-1"), "not UTF-8"),
        ("a.txt", "tea".encode("utf-16"), "not UTF-8"),
        ("a.txt", "tea".encode("utf-16-le"), "not UTF-8"),
        ("a.jsonl", b'"a"\n\nplain', "Line 3 .* not JSON"),
        ("a.jsonl", b'{"body": "a"}', r"Line 1 .*\['body'\]"),
        ("a.jsonl", b'{"text": "a", "prompt": "b"}', "one of"),
        ("a.jsonl", b'{"text": null}', "null, which is not a prompt"),
    ],
)
def test_a_faulty_file_names_its_fault(tmp_path, name, content, message):
    (tmp_path / name).write_bytes(content)
    with pytest.raises(ValueError, match=message):
        list(read_prompts(tmp_path / name))
