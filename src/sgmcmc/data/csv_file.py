"""A delimited text file as named columns of numbers or text. DuckDB reads it and finds its dialect."""

import io
import unicodedata
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

import duckdb
import numpy as np

from sgmcmc.errors import DataError

MOST_BYTES = 10**9
_MISSING = "('', 'na', 'n/a', '#n/a', 'nan', 'null', '?', '-', '.')"
_COMMA_NUMBER = r"[+-]?(\d+(,\d*)?|,\d+)([eE][+-]?\d+)?"
_LIKE_A_NUMBER = r"[^\pL\pN]{0,3}\pN[\pN.,'’\s\p{Zs}]*(\pL{1,3}|[^\pL\pN]{1,3})?"


@dataclass(frozen=True)
class _Profile:
    """Counts of a column's cells."""

    present: int
    numbers: int
    comma_numbers: int
    number_like: int
    commas: int
    comma_groups: int
    dots: int
    dot_groups: int


class CsvFile:
    """The header is the first row that holds one of `anchors`, in any letter case; a title may stand above it.

    Rows count from 1, below the header. Blank rows are no rows.
    """

    def __init__(self, path: Path, *anchors: str) -> None:
        self.path = path
        if not path.is_file():
            raise DataError(f"There is no file {path}.")
        if path.stat().st_size > MOST_BYTES:
            raise DataError(f"{path} is larger than {MOST_BYTES / 1e9:g} GB, the limit: write a DataModule for it.")
        self._database = duckdb.connect(config={"autoinstall_known_extensions": False})
        self._database.execute("SET enable_progress_bar = false")
        try:
            text = io.StringIO(path.read_text(encoding="utf-8-sig"))
            raw = self._database.read_csv(
                text, header=False, all_varchar=True, null_padding=True, comment="", parallel=False
            )
            raw.project("coalesce(trim(nfc_normalize(COLUMNS(*))), '')").create("cells")
        except UnicodeError as error:
            raise DataError(f"{path} is not UTF-8 text: save it as CSV UTF-8.") from error
        except (OSError, duckdb.Error) as error:
            reason = " ".join(str(error).split("\n\n")[0].split("Possible")[0].split())[:400]
            raise DataError(f"{path} cannot be read as a table whose rows are equally long: {reason}") from error
        self._keys = self._database.table("cells").columns
        self._columns = self._find_header(anchors)
        self._profiles: dict[str, _Profile] = {}

    @property
    def names(self) -> list[str]:
        return list(self._columns)

    def find_all(self, names: Iterable[str]) -> list[str]:
        """The columns' names as the file spells them."""
        spellings = {_plain(name): name for name in self._columns}
        found = {name: name if name in self._columns else spellings.get(_plain(name), "") for name in names}
        if missing := [repr(name) for name, own in found.items() if not own]:
            raise DataError(
                f"{self.path} has no column {' or '.join(missing)}. Its columns are: {_listed(self.names)}."
            )
        return list(found.values())

    def cells(self, name: str) -> np.ndarray:
        return self._values(name, "{}")

    def texts(self, name: str) -> np.ndarray:
        self._refuse_first(name, "{} = ''", "is missing")
        return self._values(name, "{}")

    def column(self, name: str) -> np.ndarray:
        """Floats, or text if most cells are nothing like a number."""
        profile = self._profile(name)
        if profile.present < self.rows:
            self._refuse_first(name, f"lower({{}}) IN {_MISSING}", "is missing. Fill it in, or remove the row")
        if profile.numbers == self.rows:
            if profile.dots and profile.dots == profile.dot_groups and self._has_decimal_commas():
                self._refuse_first(name, "contains({}, '.')", "may have a thousands mark: save it without one")
            return self._values(name, "{}::DOUBLE")
        if profile.comma_numbers == self.rows:
            if not self._has_decimal_commas():
                self._refuse_first(
                    name, "contains({}, ',')", "may have a decimal comma or a thousands mark: use neither"
                )
            return self._values(name, "replace({}, ',', '.')::DOUBLE")
        if 2 * max(profile.numbers, profile.comma_numbers, profile.number_like) >= self.rows:
            plain = "isfinite(try_cast({0} AS DOUBLE))"
            valid = (
                plain
                if profile.numbers >= profile.comma_numbers
                else f"regexp_full_match({{0}}, {_quoted(_COMMA_NUMBER)})"
            )
            cure = "is not a plain number. Correct it, or list the column in data.categorical or data.ignore"
            self._refuse_first(name, f"NOT coalesce({valid}, false)", cure)
        values, spellings = self._values(name, "{}"), {}  # type: np.ndarray, dict[str, str]
        for value in dict.fromkeys(values):
            if (first := spellings.setdefault(_plain(value), value)) != value:
                cure = f"is also spelt {first!r}. Use one spelling, or list the column in data.categorical"
                self._refuse_first(name, "{} = " + _quoted(value).replace("{", "{{").replace("}", "}}"), cure)
        return values

    def _find_header(self, anchors: tuple[str, ...]) -> dict[str, str]:
        top = self._database.sql("SELECT rowid, * FROM cells ORDER BY rowid LIMIT 50").fetchall()
        top = [row for row in top if any(row[1:])]
        holding = [row for row in top if set(map(_plain, anchors)) & set(map(_plain, row[1:]))]
        if not holding:
            fullest = max(top, key=lambda row: sum(map(bool, row[1:])), default=(0,))[1:]
            raise DataError(
                f"{self.path} has no column {' or '.join(map(repr, anchors[:10]))}. "
                f"It starts with: {_listed(list(fullest)) or 'nothing'}."
            )
        row_id, *names = next((row for row in holding if sum(map(bool, row[1:])) > 1), holding[0])
        blank = " AND ".join(f"{key} = ''" for key in self._keys)
        self._database.execute(f"DELETE FROM cells WHERE rowid <= {row_id} OR ({blank})")
        self.rows: int = self._database.sql("SELECT count(*) FROM cells").fetchall()[0][0]
        if not self.rows:
            raise DataError(f"{self.path} has a header and no rows.")
        columns: dict[str, str] = {}
        for place, (name, key) in enumerate(zip(names, self._keys, strict=True), 1):
            if name in columns:
                raise DataError(f"{self.path} has two columns named {name!r}: rename one.")
            if name:
                columns[name] = key
            else:
                fault = "has no name above it. Name the column, or mend the row"
                self._refuse_first(f"number {place}", "{} != ''", fault, key)
        return columns

    def _profile(self, name: str) -> _Profile:
        if name not in self._profiles:
            key = self._columns[name]
            quick = f"count_if(isfinite(try_cast({key} AS DOUBLE))), count_if(contains({key}, '.'))"
            numbers, dots = self._database.sql(f"SELECT {quick} FROM cells").fetchall()[0]
            patterns = [_COMMA_NUMBER, _LIKE_A_NUMBER, ".*,.*", r"[+-]?[1-9]\d{0,2},\d{3}", r"[+-]?[1-9]\d{0,2}\.\d{3}"]
            tests = [f"lower({key}) NOT IN {_MISSING}", *(f"regexp_full_match({key}, {_quoted(p)})" for p in patterns)]
            if numbers == self.rows:  # The usual case needs only the last test.
                tests[:-1] = ["true", *["false"] * 4]
            counts = self._database.sql(f"SELECT {', '.join(f'count_if({test})' for test in tests)} FROM cells")
            present, comma_numbers, number_like, commas, comma_groups, dot_groups = counts.fetchall()[0]
            self._profiles[name] = _Profile(
                present, numbers or 0, comma_numbers, number_like, commas, comma_groups, dots, dot_groups
            )
        return self._profiles[name]

    def _has_decimal_commas(self) -> bool:
        """Whether some column of numbers has a comma that cannot be a thousands mark."""
        profiles = map(self._profile, self._columns)
        return any(p.comma_numbers == self.rows and p.commas > p.comma_groups for p in profiles)

    def _values(self, name: str, expression: str) -> np.ndarray:
        query = f"SELECT {expression.format(self._columns[name])} AS value FROM cells"
        return np.asarray(self._database.sql(query).fetchnumpy()["value"])

    def _refuse_first(self, name: str, condition: str, fault: str, key: str | None = None) -> None:
        key = key or self._columns[name]
        numbered = f"SELECT row_number() OVER (ORDER BY rowid) AS place, {key} FROM cells"
        query = f"SELECT place, {key} FROM ({numbered}) WHERE {condition.format(key)} ORDER BY place LIMIT 1"
        for row, value in self._database.sql(query).fetchall():
            raise DataError(f"{self.path}, row {row} below the header, column {name!r}: {value!r} {fault}.")


def _plain(name: str) -> str:
    return unicodedata.normalize("NFKC", name).strip().casefold()


def _quoted(text: str) -> str:
    return "'" + text.replace("'", "''") + "'"


def _listed(names: list[str]) -> str:
    return ", ".join(name[:40] for name in names[:30]) + ", …" * (len(names) > 30)
