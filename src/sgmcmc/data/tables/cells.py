"""A file's header, and the cells below it as text. Libraries decode, unpack and split."""

import csv
import gzip
import io
import re
import unicodedata
import zlib
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import Any

import duckdb
import numpy as np
from bs4 import UnicodeDammit
from python_calamine import CalamineError, CalamineWorkbook

from sgmcmc.errors import DataError

MOST_BYTES = 10**9
MOST_CELLS = 2 * 10**8
TOP_ROWS = 50  # The header is among them.
# Trimming tabs and line ends as well as spaces takes three times as long, so it is done only where there are some.
_TIDY = "coalesce(trim(nfc_normalize(if(contains({0}, '\t') OR contains({0}, '\n'), trim({0}, ' \t\n'), {0}))), '')"


@dataclass
class Cells:
    """`delimiter` is None for a file whose numbers are stored as numbers."""

    header: list[str]
    body: duckdb.DuckDBPyRelation
    delimiter: str | None = None
    note: str | None = None


def read_cells(path: Path, anchors: Sequence[str], database: duckdb.DuckDBPyConnection) -> Cells:
    """The header is the row that names one of `anchors`; a title may stand above it."""
    if not path.is_file():
        raise DataError(f"There is no file {path}.")
    _check_size(path, path.stat().st_size, MOST_BYTES, "bytes")
    readers = dict.fromkeys([".parquet", ".pq"], _parquet) | dict.fromkeys([".xlsx", ".xlsm", ".xls", ".ods"], _sheet)
    try:
        cells = readers.get(path.suffix.lower(), _delimited)(path, anchors, database)
        keys = [f"c{place}" for place in range(len(cells.header))]
        tidy = [_TIDY.format(f"#{place}::VARCHAR") + f" AS {key}" for place, key in enumerate(keys, 1)]
        filled = cells.body.project(", ".join(tidy)).filter(" OR ".join(f"{key} != ''" for key in keys))
        filled.project("row_number() OVER () AS place, *").create("cells")
    except (OSError, EOFError, zlib.error, csv.Error, CalamineError, duckdb.Error) as error:
        reason = " ".join(re.split(r"Possible|\n\n", str(error))[0].removeprefix("Invalid Input Error:").split())
        raise DataError(f"{path} cannot be read as a table: {reason[:400]}") from error
    cells.header = [" ".join(unicodedata.normalize("NFC", name).splitlines()).strip() for name in cells.header]
    return cells


def _delimited(path: Path, anchors: Sequence[str], database: duckdb.DuckDBPyConnection) -> Cells:
    with gzip.open(path) if path.suffix.lower() == ".gz" else path.open("rb") as file:
        content = file.read(MOST_BYTES + 1)
    _check_size(path, len(content), MOST_BYTES, "bytes")
    decoded = UnicodeDammit(content or b"\n", user_encodings=["utf-8", "windows-1252"])
    if decoded.contains_replacement_characters or decoded.unicode_markup is None:
        raise DataError(f"{path} is not text in UTF-8, UTF-16 or Windows-1252: save it as CSV UTF-8.")
    text = decoded.unicode_markup.replace("\r\n", "\n").replace("\r", "\n")
    # The header's delimiter is the file's. The rows cannot tell, since 1,5;2,5 splits evenly both ways.
    top: list[tuple[int, str, list[str]]] = []
    for delimiter in ",;\t|":
        reader = csv.reader(io.StringIO(text[: csv.field_size_limit()]), delimiter=delimiter, skipinitialspace=True)
        top += [(reader.line_num, delimiter, row) for row in islice(reader, TOP_ROWS)]
    top.sort(key=lambda found: (found[0], -len(found[2])))
    line, delimiter, header = top[_header_among([row for *_, row in top], anchors, path)]
    body = "\n" * line + "".join(text.split("\n", line)[line:])  # Errors then give the file's own line numbers.
    # DuckDB drops all that follows a quote that never closes. A last, blank row in quotes makes that an error.
    body += '\n"\u00a0"\n'
    rows = database.read_csv(
        io.BytesIO(body.encode()),
        auto_detect=False,
        columns={f"c{place}": "VARCHAR" for place in range(len(header))},
        sep=delimiter,
        quotechar='"',
        escapechar='"',
        header=False,
        null_padding=True,
        parallel=False,
    )
    return Cells(header, rows, delimiter)


def _parquet(path: Path, anchors: Sequence[str], database: duckdb.DuckDBPyConnection) -> Cells:
    rows = database.read_parquet(io.BytesIO(path.read_bytes()))  # A name would be a glob.
    _check_size(path, rows.shape[0] * rows.shape[1], MOST_CELLS, "cells")
    _header_among([rows.columns], anchors, path)
    return Cells(rows.columns, rows)


def _sheet(path: Path, anchors: Sequence[str], database: duckdb.DuckDBPyConnection) -> Cells:
    with path.open("rb") as file:
        book = CalamineWorkbook.from_filelike(file)
    sheets = {name: _rows_of(book, name, merges=path.suffix.lower() != ".ods") for name in book.sheet_names}
    top = [(name, place) for name, rows in sheets.items() for place in range(min(len(rows), TOP_ROWS))]
    name, place = top[_header_among([list(map(_as_typed, sheets[n][p])) for n, p in top], anchors, path)]
    header, *rows = ([*map(_as_typed, row)] for row in sheets[name][place:])
    grid = np.array([[""] * len(header), *rows], dtype=object)
    database.register("sheet", {f"c{place}": column.copy() for place, column in enumerate(grid.T)})
    note = f"Of the {len(sheets)} sheets, {name!r} is read." if len(sheets) > 1 else None
    return Cells(header, database.table("sheet"), note=note)


def _rows_of(book: CalamineWorkbook, name: str, merges: bool) -> list[list[Any]]:
    """A cell that is merged downwards holds for each of its rows."""
    sheet = book.get_sheet_by_name(name, load_merged_cells=merges)
    _check_size(Path(name), sheet.total_height * sheet.total_width, MOST_CELLS, "cells")
    rows = sheet.to_python(skip_empty_area=False)
    for (top, left), (bottom, _) in sheet.merged_cell_ranges if merges else []:
        for row in rows[top + 1 : bottom + 1]:
            row[left : left + 1] = rows[top][left : left + 1]
    return rows


def _as_typed(value: Any) -> str:
    return str(value).removesuffix(".0") if isinstance(value, float) else str(value)


def _header_among(rows: list[list[str]], anchors: Sequence[str], path: Path) -> int:
    """The first row that names an anchor, unless it is so short that it must be a title."""
    wanted, widths = set(map(plain_name, anchors)), [sum(bool(cell.strip()) for cell in row) for row in rows]
    naming = [place for place, row in enumerate(rows) if wanted & set(map(plain_name, row))]
    if not naming:
        names = next((row for row, width in zip(rows, widths, strict=True) if 2 * width > max(widths)), [])
        raise DataError(
            f"{path} has no column {' or '.join(map(repr, anchors[:10]))}. "
            f"It starts with: {listed(names, 30) or 'nothing'}."
        )
    return next(place for place in naming if 2 * widths[place] > max(widths[other] for other in naming))


def _check_size(path: Path, size: int, limit: int, unit: str) -> None:
    if size > limit:
        raise DataError(f"{path} is larger than {limit:,} {unit}, the limit: write a DataModule for it.")


def plain_name(name: str) -> str:
    """What is the same in Body_Mass and body mass."""
    return " ".join(unicodedata.normalize("NFKC", name).casefold().replace("_", " ").split())


def listed(names: Iterable[str], most: int = 12) -> str:
    shown = [name if name.isprintable() and len(name) <= 80 else repr(name[:80]) for name in names]
    return ", ".join(shown[:most]) + f" and {len(shown) - most:,} more" * (len(shown) > most)
