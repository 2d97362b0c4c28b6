import codecs
import csv
import gzip
import io
import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from glassgpt import GlassGPTError
from glassgpt.errors import GlassGPTWarning
from glassgpt.text import inputs, json_rows
from glassgpt.text.inputs import read_records

pytestmark = pytest.mark.filterwarnings("ignore:.*left out")

ROWS = [{"id": "1", "text": "café\nb"}, {"id": "2", "text": 'One, two; "three"'}]
JSONL = "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in ROWS)
CSV = 'id,text\n1,"café\nb"\n2,"One, two; ""three"""\n'
FORMS = {
    "lines.jsonl": JSONL,
    "spaced.jsonl": "\n" + JSONL.replace("}\n", "}\n \n\ufeff").replace('"text"', '"Text"').rstrip(),
    "lines.json": JSONL,
    "array.json": json.dumps(ROWS),
    "pretty.jsonl": "".join(json.dumps(row, indent=2) for row in ROWS),
    "no suffix é": json.dumps(ROWS, indent=2),
    "plain.csv": CSV,
    "table": CSV,
    "semicolons.CSV": 'ID;TEXT;\n1;"café\nb";\n;;\n\n2;"One, two; ""three"""\n',
    "hinted.csv": 'sep=;\nid;text\n1;"café\nb"\n2;"One, two; ""three"""\n',
    "titled.csv": "Stimuli; the final list,\n\n" + CSV,
    "padded.csv": 'id, text \n1 , "café\nb"\n2, "One, two; ""three"" "\n',
    "tabs.tsv": 'id\ttext\n1\t"café\nb"\n2\tOne, two; "three"\n',
}


@pytest.fixture
def read(tmp_path):
    def read(name, content, encoding="utf-8", read_as=None):
        (tmp_path / name).write_bytes(content.encode() if isinstance(content, str) else content)
        return list(read_records(tmp_path / name, encoding, ["text"], read_as))

    return read


@pytest.mark.parametrize("name", FORMS)
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("newline", ["\n", "\r\n"])
def test_every_form_gives_the_same_rows(read, name, encoding, newline):
    found = read(name, FORMS[name].replace("\n", newline).encode(encoding))
    assert [{"id": record.trimmed("id"), "text": record.trimmed("text")} for record in found] == ROWS


def test_lines_are_where_rows_start(read):
    assert [record.line for record in read("a.csv", FORMS["titled.csv"])] == [4, 6]
    assert [record.line for record in read("a.json", json.dumps(ROWS, indent=2))] == [2, 6]
    many = read("a.jsonl", JSONL * 5000)  # several chunks
    assert [record.line for record in many] == list(range(1, 10001))


def test_one_column_keeps_its_commas(read):
    assert [r.text("text") for r in read("a.csv", 'text\nYes, a; b\n"No, c"\n')] == ["Yes, a; b", "No, c"]


def test_short_rows_and_unnamed_columns(read):
    assert read("a.csv", ",text,note\n0,a\n")[0].fields == {"column 1": "0", "text": "a", "note": ""}


def test_other_encodings_must_be_named(read):
    with pytest.raises(GlassGPTError, match=r"a\.csv is not .*`encoding`"):
        read("a.csv", CSV.encode("cp1252"))
    assert read("a.csv", CSV.encode("cp1252"), "windows-1252")[0].text("text") == "café\nb"


@pytest.mark.parametrize("name", ["a.csv", "a.jsonl", "a"])
@pytest.mark.parametrize("content", [b"", codecs.BOM_UTF8, b"\n \n"])
def test_empty_files_have_no_rows(read, name, content):
    assert read(name, content) == []


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.jsonl", JSONL + '\n{"text": "x"\n' + JSONL, "line 4: not valid JSON"),
        ("a.jsonl", JSONL + '{"text": "cut of', "line 3: not valid JSON: Unterminated string"),
        ("a.jsonl", JSONL + "[1]\n", "line 3: expected a JSON object"),
        ("a.jsonl", '{"a":' * 100_000, "line 1: the JSON is nested too deeply"),
        ("a.json", '[{"text": "a"}\n{"text": "b"}]', "line 2: not valid JSON: expected a comma"),
        ("a.json", '[{"text": "a"},\n', "line 2: expected a JSON object .* the end of the file"),
        ("a.json", "[]\n[]", "line 2: text follows the array"),
        ("a.csv", CSV + "3,Yes, no\n", "line 5: 3 cells under 2 column names"),
        ("a.csv", CSV + '3,"Never closed\n4,b\n', "line 5: .*put the whole cell in quotes"),
        ("a.csv", 'id,text\n1,"Hi" she said\n', "line 2: .*put the whole cell in quotes"),
        ("a.csv", "text,text\na,b\n", "line 1: two columns have the same name"),
        ("a.xlsx", "PK", "save it as CSV"),
        ("train.bin", "ab", "nanoGPT's token ids"),
        ("a.parquet", "text", "as Parquet"),
        ("a.jsonl", '{"text": "a", "text": "b"}', "line 1: the field 'text' is given twice"),
        ("a.csv", 'id,text\n1,a\n2,"Hello\n3,there"\n', "line 3: the quotes from here on have two readings"),
        ("a.csv", 'id,text\n1,"\n1,,\n1,"\n', "line 2: the quotes from here on have two readings"),
        ("a.tsv", 'id\ttext\n1\t"Hello"\n', "line 2: the quotes from here on have two readings"),
        ("a.tsv", 'id\ttext\tnote\n1\t"Hello"\n', "line 2: the quotes from here on have two readings"),
        ("a.tsv", 'text\n"Hello there\nBye"\n', "line 2: the quotes from here on have two readings"),
        ("a.tsv", 'id\ttext\tnote\n1\t"Hello\n2\tthere"\n', "line 2: a quote that opens here would join"),
    ],
    ids=lambda value: value[:30],
)
def test_faults_are_named_with_their_line(read, name, content, message):
    with pytest.raises(GlassGPTError, match=f"{name}.*{message}"):
        read(name, content)


def test_fields_are_checked(read):
    (record,) = read("a.jsonl", '\n{"Text": "a", "TEXT": "b", "n": 3, "none": null, "Sentence Good": "c"}')
    assert (record.text("TEXT"), record.text("sentence_good")) == ("b", "c")
    assert record.text("none", default="") == record.text("absent", default="") == ""
    for name, message in [("text", "both 'Text' and 'TEXT'"), ("n", "must be a string, not 3"), ("x", "no field 'x'")]:
        with pytest.raises(GlassGPTError, match=f"line 2: .*{message}"):
            record.text(name)


def test_long_records(read, monkeypatch):
    long = "word " * 100_000
    assert read("a.csv", f"id,text\n1,{long}.")[0].text("text") == long + "."
    assert read("a.json", json.dumps([{"text": long}] * 2))[1].text("text") == long
    monkeypatch.setattr(json_rows, "MAX_RECORD", 100_000)
    with pytest.raises(GlassGPTError, match="line 1: the record is over 100,000 characters"):
        read("a.json", json.dumps([{"text": long}]))


cells = st.text(st.sampled_from('ab ,;\t"\n\\é{}[]'), min_size=1).map(lambda text: f"x{text}x")


@given(st.lists(st.fixed_dictionaries({"id": cells, "text": cells})), st.sampled_from(",;\t"), st.integers(1, 9))
def test_reads_what_the_standard_library_writes(monkeypatch, rows, delimiter, size):
    table = io.StringIO()
    writer = csv.DictWriter(table, ["id", "text"], delimiter=delimiter, lineterminator="\n")
    writer.writeheader()
    writer.writerows(rows)
    forms = [json.dumps(rows), json.dumps(rows, indent=1), "\n".join(map(json.dumps, rows))]
    for text, read_as in [(table.getvalue(), "quoted"), *((form, None) for form in forms)]:
        chunks = [text[i : i + size] for i in range(0, len(text) + 1, size)]
        monkeypatch.setattr(inputs, "read_chunks", lambda *_, chunks=chunks: iter(chunks))
        assert [record.fields for record in read_records("-", read_as=read_as)] == rows


@given(st.lists(st.fixed_dictionaries({"id": cells, "text": cells})), st.sampled_from(",;\t"))
def test_a_written_table_is_read_right_or_refused(read, rows, delimiter):
    table = io.StringIO()
    csv.writer(table, delimiter=delimiter).writerows([["id", "text"], *([row["id"], row["text"]] for row in rows)])
    try:
        assert [record.fields for record in read("a.csv", table.getvalue())] == rows
    except GlassGPTError as error:
        assert "read_as='quoted'" in str(error)


@given(st.lists(st.sampled_from([*'{}[]",;:\n\t \\1', "text", "null", '{"text":"a"}', "sep="])).map("".join))
@pytest.mark.parametrize("name", ["a.csv", "a.json"])
def test_any_text_gives_rows_or_a_named_error(read, name, content):
    try:
        assert all(1 <= record.line <= content.count("\n") + 1 for record in read(name, content))
    except GlassGPTError as error:
        assert f"{name}, line " in str(error) and "\n" not in str(error)


@pytest.mark.parametrize("words", [['"Hello', "there", 'you,"', "he"], ['"', "Hi", '"'], ['"Hi"', 'said"'], ['5"']])
def test_quotes_in_a_corpus_are_text(read, words):
    assert [r.text("text") for r in read("a.tsv", "id\ttext\n" + "".join(f"1\t{word}\n" for word in words))] == words


def test_quotes_are_read_as_told(read):
    assert read("a.tsv", '"id"\t"text"\n"1"\t"a\n2\tb"')[0].text("text") == "a\n2\tb"
    assert read("a.tsv", 'id\ttext\t\n1\t"a\t\n')[0].text("text") == '"a'
    table = 'id,text\n1,"Hello\n2,there"\n'
    assert [r.text("text") for r in read("a.csv", table, read_as="unquoted")] == ['"Hello', 'there"']
    assert [r.text("text") for r in read("a.csv", table, read_as="quoted")] == ["Hello\n2,there"]


@pytest.mark.parametrize("row", ['"The capital is"," Paris"', "The capital is, Paris"])
def test_a_cell_keeps_its_spaces(read, row):
    (record,) = read("a.csv", f"prompt,text\n{row}\n")
    assert (record.text("text"), record.trimmed("text")) == (" Paris", "Paris")


@pytest.mark.parametrize(
    "table",
    [
        "item,type,stimulus\n1,text,The horse fell.\n1,question,Did it?",
        "item,type,stimulus\n\na,text,The horse fell.\n\nb,question,Did it?",
        ",type\n0,text\n1,other",
        "word\nthe\ntext\nends",
    ],
)
def test_a_row_is_never_taken_for_the_header(read, table):
    found = read("a.csv", table)
    assert len(found) == len(table.replace("\n\n", "\n").split("\n")) - 1 and not found[0].find("text")


def test_what_is_left_out_of_a_table_is_named(read):
    with pytest.warns(GlassGPTWarning, match="'My list', is left out as a title"):
        assert len(read("a.csv", "My list\n" + CSV)) == 2
    with pytest.warns(GlassGPTWarning, match="line 5: the header comes again"):
        assert len(read("a.csv", CSV + "\ufeff" + CSV)) == 4


def test_gzip_parquet_and_strings(read, tmp_path):
    import pyarrow
    from pyarrow import parquet

    for name, text in {"a.jsonl.gz": JSONL, "A.CSV.GZ": CSV}.items():
        assert [record.fields for record in read(name, gzip.compress(text.encode()))] == ROWS
    assert [record.fields for record in read("a.json", '["a", "b"]')] == [{"text": "a"}, {"text": "b"}]
    turns = [{"role": "user", "content": "Hi"}]
    parquet.write_table(pyarrow.Table.from_pylist([row | {"messages": turns} for row in ROWS]), tmp_path / "a.parquet")
    found = list(read_records(tmp_path / "a.parquet"))
    assert [(r.text("text"), r.array("messages")) for r in found] == [(row["text"], turns) for row in ROWS]
    assert found[1].where.endswith("a.parquet, row 2")
    late = pyarrow.array([2**31 - 1], pyarrow.date32())
    for column, name, message in [(["b"], "text", "two columns have the same name"), (late, "day", "as Parquet")]:
        parquet.write_table(pyarrow.table([["a"], column], ["text", name]), tmp_path / "a.parquet")
        with pytest.raises(GlassGPTError, match=message):
            list(read_records(tmp_path / "a.parquet"))
