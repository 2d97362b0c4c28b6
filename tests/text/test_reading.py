import codecs
import gzip

import pytest
from hypothesis import given
from hypothesis import strategies as st

from glassgpt import GlassGPTError
from glassgpt.text import reading
from glassgpt.text.reading import read_json_object, read_text, split_lines


@pytest.mark.parametrize(
    ("data", "encoding"),
    [
        ("café\r\nb".encode("utf-8-sig"), "utf-8"),
        ("café\rb".encode("utf-16"), "utf-8"),
        (codecs.BOM_UTF16_BE + "café\nb".encode("utf-16-be"), "windows-1252"),
        ("café\r\nb".encode("cp1252"), "windows-1252"),
    ],
)
def test_text_as_people_save_it(tmp_path, data, encoding):
    (tmp_path / "my café.txt").write_bytes(data)
    assert read_text(tmp_path / "my café.txt", encoding) == "café\nb"


def test_line_ends_and_characters_across_pieces(tmp_path):
    (tmp_path / "a").write_bytes("é\r\n€".encode() * 100_000)
    assert read_text(tmp_path / "a") == "é\n€" * 100_000


def test_unreadable_files_are_named(tmp_path):
    (tmp_path / "old.txt").write_bytes(b"caf\xe9")
    for name, encoding, message in [
        ("old.txt", "utf-8", r"old\.txt.*`encoding`"),
        ("no", "utf-8", "No such"),
        ("old.txt", "x", "unknown"),
    ]:
        with pytest.raises(GlassGPTError, match=message):
            read_text(tmp_path / name, encoding)


def test_a_file_of_settings_has_no_encoding_to_name_and_a_limit(tmp_path, monkeypatch):
    (tmp_path / "a.json").write_bytes(b'{"caf\xe9": 1}')
    with pytest.raises(GlassGPTError, match="is not UTF-8 text; save it as UTF-8"):
        read_json_object(tmp_path / "a.json")
    monkeypatch.setattr(reading, "MAX_WHOLE", 5)
    with pytest.raises(GlassGPTError, match="is over 5 characters"):
        read_text(tmp_path / "a.json", "latin-1")


@given(st.lists(st.text("a\n")))
def test_split_lines(chunks):
    assert list(split_lines(chunks)) == "".join(chunks).splitlines(keepends=True)


@pytest.mark.parametrize(
    ("encoding", "text"),
    [("latin-1", "café"), ("utf-8-sig", "café"), ("cp932", "日本①"), ("cp437", "é"), ("utf_16", "é")],
)
def test_pythons_names_for_encodings(tmp_path, encoding, text):
    (tmp_path / "a").write_bytes(text.encode(encoding))
    assert read_text(tmp_path / "a", encoding) == text


@pytest.mark.parametrize(
    ("name", "data", "encoding", "message"),
    [
        ("a.txt", b"a", "hex", "unknown `encoding`"),
        ("a.txt", b"some text" + bytes(100), "utf-8", "NUL bytes"),
        ("a.txt", "no mark".encode("utf-16-le"), "utf-8", "UTF-16 without a byte-order mark"),
        ("a", gzip.compress(b"text", mtime=0), "utf-8", "unpack it"),
        ("a.gz", gzip.compress(b"text" * 99, mtime=0)[:-9], "utf-8", "not a whole gzip file"),
        ("a.gz", b"text", "utf-8", "not a whole gzip file"),
    ],
)
def test_what_is_not_text_is_refused(tmp_path, name, data, encoding, message):
    (tmp_path / name).write_bytes(data)
    with pytest.raises(GlassGPTError, match=message):
        read_text(tmp_path / name, encoding)
