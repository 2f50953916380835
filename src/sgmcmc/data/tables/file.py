"""A table's named columns of text, which DuckDB holds and searches."""

from functools import cached_property
from pathlib import Path
from typing import Any, NoReturn

import duckdb
import numpy as np

from sgmcmc.data.tables.cells import listed, plain_name, read_cells
from sgmcmc.errors import DataError


class TableFile:
    """Rows count from 1, below the header. Blank rows are no rows. A column with no name is `column N`."""

    def __init__(self, path: Path, *anchors: str) -> None:
        self.path = path
        self.database = duckdb.connect(config={"autoinstall_known_extensions": False})
        self.database.execute("SET enable_progress_bar = false")
        cells = read_cells(path, anchors, self.database)
        self.delimiter, self.notes = cells.delimiter, [cells.note] if cells.note else []
        self.rows_in_file = len(self.places)
        if not self.rows_in_file:
            raise DataError(f"{path} has a header and no rows.")
        self.columns: dict[str, Column] = {}
        self.unnamed: list[str] = []
        for place, title in enumerate(cells.header):
            column = Column(self, title or f"column {place + 1}", f"c{place}")
            if column.name in self.columns:
                raise DataError(f"{path} has two columns named {column.name!r}: rename one.")
            if title or column.first("cell != ''"):
                self.columns[column.name] = column
                self.unnamed += [] if title else [column.name]

    @cached_property
    def places(self) -> np.ndarray:
        """The number of each row that is left."""
        return np.asarray(self.database.sql("SELECT place FROM cells").fetchnumpy()["place"])

    def __len__(self) -> int:
        return len(self.places)

    def __getitem__(self, name: str) -> "Column":
        """By its exact name, or else in any letter case and spacing."""
        if name in self.columns:
            return self.columns[name]
        alike = [column for own, column in self.columns.items() if plain_name(own) == plain_name(name)]
        if len(alike) != 1:
            raise DataError(f"{self.path} has no column {name!r}. Its columns are: {listed(self.columns, 30)}.")
        return alike[0]

    def remove_rows(self, column: "Column", condition: str) -> None:
        self.database.execute(f"DELETE FROM cells WHERE place IN (SELECT place {column.source} WHERE {condition})")
        del self.places
        for each in self.columns.values():
            each.forget()


class Column:
    """Conditions and expressions are SQL about `cell`."""

    def __init__(self, file: TableFile, name: str, key: str) -> None:
        self.file, self.name = file, name
        self.source = f"FROM (SELECT place, {key} AS cell FROM cells)"
        self._answers: dict[str, list[Any]] = {}

    def first(self, condition: str) -> tuple[int, str] | None:
        """The row and the text of the first such cell. The search ends there."""
        return next(iter(self._ask(f"SELECT place, cell {self.source} WHERE {condition} LIMIT 1")), None)

    def count(self, condition: str, of: str = "*") -> int:
        return self._ask(f"SELECT count({of}) {self.source} WHERE {condition}")[0][0]

    def values(self, expression: str = "cell") -> np.ndarray:
        query = f"SELECT {expression} AS value {self.source}"
        return np.asarray(self.file.database.sql(query).fetchnumpy()["value"])

    @cached_property
    def distinct(self) -> tuple[list[str], np.ndarray]:
        """The different texts as they first appear, and each row's place among them."""
        seen: dict[str, int] = {}
        codes = np.fromiter((seen.setdefault(text, len(seen)) for text in self.values().tolist()), int)
        return list(seen), codes

    def refuse_first(self, condition: str, fault: str) -> None:
        if found := self.first(condition):
            self.refuse(*found, fault)

    def refuse_text(self, text: str, fault: str) -> NoReturn:
        texts, codes = self.distinct
        self.refuse(self.file.places[np.argmax(codes == texts.index(text))], text, fault)

    def refuse(self, row: int, text: str, fault: str) -> NoReturn:
        raise DataError(f"{self.file.path}, row {row} below the header, column {self.name!r}: {text[:80]!r} {fault}.")

    def forget(self) -> None:
        self._answers.clear()
        vars(self).pop("distinct", None)

    def _ask(self, query: str) -> list[Any]:
        if query not in self._answers:
            self._answers[query] = self.file.database.sql(query).fetchall()
        return self._answers[query]


def matches(pattern: str, expression: str = "cell") -> str:
    return f"regexp_full_match({expression}, {quoted(pattern)})"


def quoted(text: str) -> str:
    return "'" + text.replace("'", "''") + "'"
