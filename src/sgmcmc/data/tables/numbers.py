"""Numbers as people write them: with either decimal mark, thousands marks, or a unit."""

from dataclasses import dataclass

import numpy as np

from sgmcmc.data.tables.file import Column, TableFile, matches, quoted

_NO_NUMBER = r"na n/a n.a. nan <na> nat \n null ? - -- – — . .. #n/a #na #div/0! #value! #num! #ref! #name? #null!"
MISSING = f"lower(cell) IN ('', {', '.join(map(quoted, _NO_NUMBER.split()))})"
PRESENT = f"NOT {MISSING}"
CURE = "Correct it, or list the column in data.categorical or data.ignore"
LARGEST = 1e60  # The variance of a ratio of two such numbers is still a float.

_SIGN, _GAP = r"[+\-−]?", " '’\u00a0\u202f\u2009"
_GROUPS = {".": r"(,\d{2,3})*,\d{3}", ",": r"(\.\d{3})+"}
_PATTERNS = {
    mark: rf"{_SIGN}((\d+|[1-9]\d{{0,2}}({groups}|([{_GAP}]\d{{3}})+))([{mark}]\d*)?|[{mark}]\d+)([eE][+-]?\d+)?"
    for mark, groups in _GROUPS.items()
}
IS_NUMBER = matches("|".join(_PATTERNS.values()))

# Only a currency may stand in front: "zone 3" and "Q1" are names.
_CURRENCY = r"[A-Z]{0,2}\p{Sc}|USD|EUR|GBP|CHF|JPY|CNY|INR|CAD|AUD|NZD|BRL|MXN|SEK|NOK|DKK|PLN|CZK|ZAR|KRW|Rs\.?|kr\.?"
_AMOUNT = (
    rf"^({_SIGN})({_CURRENCY})?\p{{Zs}}*({_SIGN}[.,]?\d(?:[\d.,{_GAP}]*\d)?(?:[eE][+-]?\d+)?)"
    r"\p{Zs}?((?:(?:sq\.? )?[\pL\p{Sc}\p{So}%‰][\pL\p{No}/.]*)?)$"
)
# Accounts write -5 as (5), and $0 as $ -.
_SIGNED = (
    rf"CASE WHEN ends_with(cell, ')') THEN regexp_replace(cell, '^({_CURRENCY})?\p{{Zs}}*\((.+)\)$', '-\1\2') "
    rf"WHEN ends_with(cell, '-') THEN regexp_replace(cell, '^({_CURRENCY})\p{{Zs}}*-$', '\10') ELSE cell END"
)
IS_AMOUNT = matches(_AMOUNT, _SIGNED)
IN_BRACKETS = f"ends_with(cell, ')') AND {IS_AMOUNT}"
_WITHOUT_UNIT = rf"regexp_replace({_SIGNED}, {quoted(_AMOUNT)}, '\1\3')"
UNIT = rf"regexp_replace(regexp_replace({_SIGNED}, {quoted(_AMOUNT)}, '\2\4'), '(\pL\pL)s$', '\1')"  # Years: year.


@dataclass(frozen=True)
class Notation:
    """What a column may leave open: whether the point in 1.651 is decimal, and the century of 1/1/50."""

    decimal: str | None = None
    points_are_decimal: bool = False
    last_year: int = 2068  # That two digits can stand for; by default as in `strptime`.


def read_numbers(column: Column, notation: Notation, unit: str | None = None) -> np.ndarray:
    """Floats, with NaN where a cell is missing."""
    text = "cell" if unit is None else f"if({UNIT} = {quoted(unit)}, {_WITHOUT_UNIT}, cell)"
    if unit == "%":  # A spreadsheet stores 5% as 0.05.
        column.refuse_first(matches(r"-?0?[.,]\d*[1-9]\d*"), "may be a fraction or a percentage. Write it with %")
    if not (marks := _fitting_marks(column, text)):
        marks = [max(_PATTERNS, key=lambda mark: column.count(matches(_PATTERNS[mark], text)))]
        odd = f"{PRESENT} AND NOT {matches(_PATTERNS[marks[0]], text)}"
        if marks == ["."]:
            odd += " AND NOT coalesce(isfinite(try_cast(cell AS DOUBLE)), false)"  # Earlier runs took 1_000.
        column.refuse_first(odd, f"is not a number like the column's others. {CURE}")
    mark = marks[0] if len(marks) == 1 else _settled_mark(column, notation, text)
    dropped = {".": ",", ",": "."}[mark] + _GAP
    tidied = f"try_cast(translate({text}, {quoted(f'{mark}−{dropped}')}, '.-') AS DOUBLE)"
    quick = "try_cast(cell AS DOUBLE), " if mark == "." else ""
    values = column.values(f"coalesce({quick}{tidied}, 'nan'::DOUBLE)")
    sizes = np.nan_to_num(np.abs(values))
    if sizes.any() and not 1 / LARGEST < sizes.max() < LARGEST:
        row = sizes.argmax()
        fault = f"is the column's largest, and outside {1 / LARGEST:g} to {LARGEST:g}: write it in another unit"
        column.refuse(column.file.places[row], column.values()[row], fault)
    return values


def decimal_mark(file: TableFile) -> str | None:
    """The mark that the file's numbers show beyond doubt, if they agree."""
    shown = {marks[0] for column in file.columns.values() if len(marks := _fitting_marks(column)) == 1}
    return shown.pop() if len(shown) == 1 else None


def all_numbers(column: Column) -> bool:
    return bool(_fitting_marks(column))


def _fitting_marks(column: Column, text: str = "cell") -> list[str]:
    return [
        mark for mark, pattern in _PATTERNS.items() if not column.first(f"NOT {matches(pattern, text)} AND {PRESENT}")
    ]


def _settled_mark(column: Column, notation: Notation, text: str) -> str:
    """For a column in which every point or comma could also be a thousands mark."""
    marked = f"regexp_matches({text}, '[.,]') AND {PRESENT}"
    if not (found := column.first(marked)):
        return "."
    delimiter, shown = column.file.delimiter, decimal_mark(column.file)
    if notation.decimal:
        return notation.decimal
    if "," not in found[1] and delimiter != ";":
        # A thousands point would come with semicolons, or beside smaller numbers that have none.
        if not shown and (delimiter in (",", None) or not column.first(f"NOT ({marked}) AND {PRESENT}")):
            return "."
        if shown == "," and delimiter is None:
            shown = None  # Typed text has the commas, and this cell may be a stored number.
    if not shown and notation.points_are_decimal and "," not in found[1]:
        return "."
    cure = "Save it with no thousands marks, or name the decimal mark: data.decimal=point or data.decimal=comma"
    return shown or column.refuse(*found, f"may have a decimal mark or a thousands mark. {cure}")
