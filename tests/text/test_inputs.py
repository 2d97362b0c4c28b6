import io
import sys
import warnings

import pandas
import pytest

from glassgpt import GlassGPTError
from glassgpt.errors import GlassGPTWarning
from glassgpt.text.folders import find_files
from glassgpt.text.inputs import Reading, read_texts

JSONL, CSV = '{"text": "One."}\n{"text": "Two."}\n', "id,Text\n1,One. \n2,Two.\n"


@pytest.fixture
def texts(tmp_path, monkeypatch):
    def texts(name, content, by_line=False, **reading):
        monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(content.encode())))
        (tmp_path / name).write_text(content, "utf-8")
        found = read_texts("-" if name == "-" else tmp_path / name, Reading(**reading), by_line=by_line)
        return [text.string for text in found]

    return texts


@pytest.mark.parametrize("name", ["-", "data", "data.out"])
@pytest.mark.parametrize(
    "content", [JSONL, CSV, CSV.replace(",", "\t"), '[\n "One.",\n "Two."]', f'[{JSONL[:16]}, "Two."]']
)
@pytest.mark.parametrize("by_line", [False, True])
def test_rows_are_rows_under_any_name(texts, name, content, by_line):
    assert texts(name, content, by_line) == ["One.", "Two."]


@pytest.mark.parametrize("name", ["-", "a.txt"])
@pytest.mark.parametrize(
    "content", ["[Enter Hamlet]\n", "{a, b} is a set", '"Hi," he said', "Yes, text, no\nMore.", ""]
)
def test_prose_is_prose(texts, name, content):
    assert texts(name, content) == [content]


@pytest.mark.parametrize(
    ("name", "content", "reading"),
    [
        ("a.txt", JSONL, {}),
        ("a.txt", CSV, {"lines": True}),
        ("-", "text\nOne.\nTwo.", {}),
        ("-", JSONL, {"lines": True}),
        ("a.csv", CSV, {"lines": True}),
    ],
)
def test_two_readings_are_refused_and_can_be_settled(texts, name, content, reading):
    with pytest.raises(GlassGPTError, match="read_as='text'"):
        texts(name, content, **reading)
    assert texts(name, content, read_as="text") == [content]
    assert texts(name, content, field="text") == ["One.", "Two."]


def test_two_fields_that_could_be_the_text(texts):
    with pytest.raises(GlassGPTError, match="both 'Sentence' and 'Text' could be the text; name one with `field`"):
        texts("a.csv", "Sentence,Text\n1,One.")
    assert texts("a.csv", "Sentence,Text\n1,One.", field="text") == ["One."]


def test_a_context_that_the_model_will_not_see_is_named_once(texts):
    with pytest.warns(GlassGPTWarning, match="line 3: the model reads 'text' alone, without 'Context'") as caught:
        texts("a.csv", "Context,text\n,a\nb,c\nd,e")
    assert len(caught) == 1


def test_rows_from_python():
    frame = pandas.DataFrame({"Text": ["a", " b"], "n": [1, None]})
    for rows in (["a", " b"], iter([{"text": "a"}, {"text": " b"}]), frame, frame.Text):
        assert [text.string for text in read_texts(rows, Reading())] == ["a", " b"]
    assert list(read_texts(frame, Reading()))[1].record.unused("text") == []


@pytest.mark.parametrize(
    ("source", "field", "message"),
    [
        ({"text": "a"}, None, "a list of rows"),
        (["a", 3], None, "row 2: a row is a dict"),
        (3, None, "not int"),
        (io.StringIO(JSONL), None, "give a path.* not StringIO"),
        ("A text and no path " * 99, None, "cannot read A text"),
        (["a"], 2, "a column's name"),
    ],
    ids=["dict", "number in a list", "number", "open file", "text", "field"],
)
def test_what_is_neither_rows_nor_a_path_is_refused(source, field, message):
    with pytest.raises(GlassGPTError, match=message):
        list(read_texts(source, Reading(field)))


def test_a_list_of_paths_is_not_taken_for_texts(tmp_path):
    (tmp_path / "a.txt").write_text("One.", "utf-8")
    with pytest.raises(GlassGPTError, match=r"row 2: .*a\.txt' names a file"):
        list(read_texts(["See b.txt", str(tmp_path / "a.txt")], Reading()))


@pytest.mark.skipif(sys.platform == "win32", reason="needs POSIX links")
def test_every_file_under_a_folder_is_read_or_named(tmp_path):
    read = ["b.txt", "c.JSONL.gz", "a/z.md"]
    skipped = ["x.py", ".hidden.txt", "dev.txt", "model/model.safetensors", "model/notes.txt", "run/log.jsonl"]
    for name in (*read, *skipped, "../elsewhere/y.txt"):
        (path := tmp_path / "data" / name).parent.mkdir(exist_ok=True, parents=True)
        path.write_text("text")
    data = tmp_path / "data"
    (data / "link").symlink_to(tmp_path / "elsewhere")
    (data / "loop").symlink_to(data)
    (data / "broken.txt").symlink_to(data / "absent")
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        found = find_files([data], leave_out=[data / "a/../dev.txt", data / "run", "-"])
    assert found == [data / name for name in (*read, "link/y.txt")]
    notes = "\n".join(str(one.message) for one in caught)
    assert all(f"{name}'" in notes for name in ("x.py", ".hidden.txt", "dev.txt", "model", "run", "loop", "broken.txt"))
    assert find_files([data / "x.py"]) == [data / "x.py"]
    (tmp_path / "empty").mkdir()
    for name, message in [("absent", "there is no file"), ("empty", "name the files themselves")]:
        with pytest.raises(GlassGPTError, match=message):
            find_files([tmp_path / name])


@pytest.mark.parametrize("name", ["-", "a.txt", "data"])
@pytest.mark.parametrize(
    "content",
    [
        "We model images, text, and sound.\nResults are good, bad, or mixed.\n",
        "We model images, text, and sound.\n",
        "images, text, sound",
        "A title\n\nThe model reads 1,000 images, text, and sound in one\npass, then, at last, stops\n",
        'First images; text; then sound!\n"Good," she said.\n',
    ],
)
def test_a_sentence_that_holds_a_fields_name_is_no_header(texts, name, content):
    assert texts(name, content) == [content]


@pytest.mark.parametrize(
    "content", ["id, text\n1, One.\n2, Two.\n", "item id; text\n1; One.\n2; Two.", "Text,\nOne.\nTwo."]
)
def test_a_header_that_could_be_prose_is_never_silently_rows(texts, content):
    with pytest.raises(GlassGPTError, match="could be plain text, or rows of CSV"):
        texts("-", content)
    assert texts("-", content, read_as="csv") == texts("a.csv", content) == ["One.", "Two."]


def test_a_text_file_may_open_with_a_fields_name(tmp_path):
    (tmp_path / "a.txt").write_text("Text\nOne.\n")
    (tmp_path / "b.jsonl").write_text(JSONL)
    assert [text.string for text in read_texts(tmp_path, Reading())] == ["Text\nOne.\n", "One.", "Two."]
