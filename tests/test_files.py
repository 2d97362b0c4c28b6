import codecs

import pytest
from hypothesis import given
from hypothesis import strategies as st

from glassgpt import GlassGPTError
from glassgpt.files import atomic
from glassgpt.text.reading import read_text, split_lines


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
        ("old.txt", "utf-8", r"old\.txt.*--encoding"),
        ("no", "utf-8", "No such"),
        ("old.txt", "x", "unknown"),
    ]:
        with pytest.raises(GlassGPTError, match=message):
            read_text(tmp_path / name, encoding)


@given(st.lists(st.text("a\n")))
def test_split_lines(chunks):
    assert list(split_lines(chunks)) == "".join(chunks).splitlines(keepends=True)


def test_an_interrupted_write_changes_nothing(tmp_path):
    (tmp_path / "a").write_text("old")
    with pytest.raises(KeyboardInterrupt), atomic(tmp_path / "a") as temporary:
        temporary.write_text("new")
        raise KeyboardInterrupt
    assert [path.read_text() for path in tmp_path.iterdir()] == ["old"]
