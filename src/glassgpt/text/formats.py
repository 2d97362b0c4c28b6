"""Which kind of file this is. Its name says, or else its opening; where the two disagree, the user must."""

from collections.abc import Sequence

from glassgpt.errors import GlassGPTError
from glassgpt.files import PathLike
from glassgpt.text.json_rows import opens_like_json
from glassgpt.text.reading import name_of, suffix_of
from glassgpt.text.tables import HEADER_LINES, opening_header

FORMATS = ("text", "json", "jsonl", "csv", "tsv", "quoted", "unquoted", "parquet")
SUFFIXES = {
    **dict.fromkeys((".txt", ".text", ".md", ".rst", ".raw"), "text"),
    **dict.fromkeys((".json", ".jsonl", ".ndjson"), "json"),
    ".csv": "csv",
    **dict.fromkeys((".tsv", ".tab"), "tsv"),
    ".parquet": "parquet",
}
NOT_TEXT = {
    **dict.fromkeys((".xlsx", ".xls", ".ods", ".numbers"), "a spreadsheet; save it as CSV"),
    **dict.fromkeys((".pdf", ".doc", ".docx", ".odt", ".epub"), "a formatted document; save it as plain text"),
    **dict.fromkeys((".zip", ".tar", ".tgz", ".7z", ".bz2", ".xz", ".zst"), "an archive; unpack it (.gz is read)"),
    **dict.fromkeys((".arrow", ".feather", ".pkl"), "a binary table; save it as Parquet or JSONL"),
    **dict.fromkeys((".bin", ".npy"), "numbers, such as nanoGPT's token ids; give the text that they were made from"),
}


def named_format(path: PathLike) -> str | None:
    if what := NOT_TEXT.get(suffix_of(path)):
        raise GlassGPTError(f"{path} is not a text file but {what}")
    return SUFFIXES.get(suffix_of(path))


def opening_format(path: PathLike, head: str, columns: Sequence[str], needs_rows: bool) -> str:
    """For a pipe, or a file whose name does not say that it holds rows."""
    if needs_rows:
        return "json" if head.lstrip().startswith(("{", "[")) else "csv"
    says_text = named_format(path) == "text"
    if opens_like_json(head):
        found, unclear = "json", says_text
    else:
        header = opening_header(head.split("\n")[:HEADER_LINES], columns)
        if header is None or (says_text and header.width == 1):
            return "text"
        # A lone word, or words with a writer's commas between them, could be a text's first line.
        found, unclear = "csv", says_text or header.punctuated or (header.width == 1 and '"' not in header.line)
    if unclear:
        cure = f"give `read_as='{found}'` or `read_as='text'`"
        raise GlassGPTError(f"{name_of(path)} could be plain text, or rows of {found.upper()}; {cure}")
    return found
