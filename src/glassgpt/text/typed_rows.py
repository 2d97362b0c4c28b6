"""Rows that need no parsing, as their values come with types: Python's own, and Parquet's."""

import math
import os
import reprlib
from collections.abc import Iterable, Iterator, Mapping
from itertools import chain
from typing import Any

from glassgpt.errors import GlassGPTError, require
from glassgpt.files import PathLike
from glassgpt.text.formats import SUFFIXES
from glassgpt.text.reading import name_of, suffix_of
from glassgpt.text.records import Record

PYTHON_ROWS = "the data"  # in messages


def python_rows(rows: Any) -> Iterator[Record]:
    if hasattr(rows, "columns") and hasattr(rows, "iloc"):  # pandas
        rows = rows.to_dict("records")
    # An open file would give its lines, and so JSON's or CSV's syntax, as texts.
    if isinstance(rows, Mapping | bytes) or hasattr(rows, "readline") or not isinstance(rows, Iterable):
        raise GlassGPTError(f"give a path, or a list of rows or texts, not {type(rows).__name__}")
    for number, row in enumerate(rows, 1):
        where = f"{PYTHON_ROWS}, row {number}"
        if not isinstance(row, Mapping | str):
            raise GlassGPTError(f"{where}: a row is a dict or a string, not {reprlib.repr(row)}")
        if isinstance(row, str) and os.path.isfile(row) and suffix_of(row) in SUFFIXES:  # noqa: PTH113  # may be long
            raise GlassGPTError(f"{where}: a list holds texts, and {row!r} names a file; give one path, or a folder")
        fields = {"text": row} if isinstance(row, str) else {str(name): _plain(row[name]) for name in row}
        yield Record(PYTHON_ROWS, number, fields, "rows")


def parquet_rows(path: PathLike) -> Iterator[Record]:
    if path == "-":
        raise GlassGPTError("Parquet is read from its end, which a pipe does not allow; name the file")
    require("pyarrow", "parquet", "reading Parquet")
    import pyarrow
    from pyarrow import parquet

    try:
        # Opened here, because pyarrow would take some names for addresses.
        with open(path, "rb") as stream, parquet.ParquetFile(stream) as file:  # noqa: PTH123
            if len(set(names := file.schema_arrow.names)) < len(names):
                raise ValueError("two columns have the same name")
            rows = chain.from_iterable(batch.to_pylist() for batch in file.iter_batches(batch_size=256))
            yield from (Record(path, number, fields, "rows") for number, fields in enumerate(rows, 1))
    except (pyarrow.ArrowException, OSError, ValueError, OverflowError) as error:  # the last for a date out of range
        raise GlassGPTError(f"cannot read {name_of(path)} as Parquet: {' '.join(str(error).split())}") from None


def _plain(value: Any) -> Any:
    """NumPy's values as Python's, and pandas's missing value as None."""
    value = value.tolist() if hasattr(value, "tolist") else value
    return None if isinstance(value, float) and math.isnan(value) else value
