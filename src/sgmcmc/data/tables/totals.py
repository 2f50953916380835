"""Rows that sum up the others or repeat the header, and would pass for data."""

import numpy as np

from sgmcmc.data.tables.file import Column, TableFile, matches, quoted
from sgmcmc.errors import DataError

_WORDS = "totals?|totale|totaal|sum|summe|gesamt|insgesamt|somme|suma|razem|итого|всего|合計|合计|总计|합계"
_LABEL = matches(rf"(?i)(grand |overall |sub-? ?|.* )?({_WORDS})( .*|:)?|average|mean")
_PURE_LABEL = matches(rf"(?i)(grand |overall |sub-? ?)?({_WORDS}|average|avg|mean|median):?")
_CURE = "Remove it, or list the column in data.categorical if the row is a datum"
_FOOT = 8  # Rows that a block of summaries may take. As many must be left to be summed up.


def refuse_labelled_ends(columns: list[Column]) -> None:
    """A label such as Total that stands only in the first row or the last few."""
    for column in columns:
        places = column.file.places
        at_an_end = f"(place = {places[0]} OR place >= {places[-3:][0]})"
        found = column.first(f"{at_an_end} AND {_PURE_LABEL}")
        if found and not column.first(f"NOT {at_an_end} AND {_PURE_LABEL}"):
            column.refuse(*found, f"marks a totals row. {_CURE}")


def refuse_repeated_header(columns: list[Column]) -> None:
    """As where two files were joined."""
    same = True
    for column in columns:
        if not np.any(same := same & column.values(f"cell = {quoted(column.name)}")):
            return
    if len(columns) > 1:
        column.refuse(column.file.places[np.argmax(same)], column.name, "repeats the header. Remove the row")


def refuse_sums(texts: list[Column], numbers: list[np.ndarray], file: TableFile) -> None:
    """Labelled rows anywhere, or any row at an end, that sum up the other rows."""
    for column in texts:
        if column.first(_LABEL) and any(_adds_up(values, column.values(_LABEL)) for values in numbers):
            column.refuse_first(_LABEL, f"marks a totals row. {_CURE}")
    places = file.places
    last = places == places[-1]
    filled = [values for values in numbers if not np.isnan(values[-1])]
    sums = sum(_adds_up(values, last) for values in filled)
    if sums >= 2 or (sums and len(filled) == 1 < len(numbers)):
        raise DataError(f"{file.path}, row {places[-1]} below the header, is a totals row: remove it.")
    if len(places) >= 2 * _FOOT and numbers:
        ends = np.r_[0, -_FOOT:0]
        found = sum(_summarises(values, ends) for values in numbers)
        present = sum(~np.isnan(values[ends]) for values in numbers)
        for row in places[ends][(found >= 2) & (2 * found > present)]:
            raise DataError(f"{file.path}, row {row} below the header, holds totals or means: remove it.")


def _summarises(values: np.ndarray, ends: np.ndarray) -> np.ndarray:
    """Whether the first row is the sum or mean of the rest, and each of the last rows that of the rows above it."""
    own, known = values[ends], values[~np.isnan(values)]
    if len(known) < 2 * _FOOT:
        return np.zeros(len(ends), bool)
    sums = known.sum() - np.r_[own[0], np.nancumsum(own[:0:-1])[::-1]]
    counts = len(known) - np.r_[1, np.cumsum(~np.isnan(own[:0:-1]))[::-1]]
    near = np.abs(own - [sums, sums / counts]).min(0) < np.ptp(np.percentile(known[:1000], [25, 75])) / 500
    return near & [np.count_nonzero(known == value) == 1 for value in own]  # A design's centre point recurs.


def _adds_up(values: np.ndarray, rows: np.ndarray) -> bool:
    others = values[~rows]
    total = np.nansum(others)
    enough = np.count_nonzero(others) >= 4 * min(rows.sum(), 2) and abs(total) > np.nanmax(np.abs(others), initial=0)
    return bool(enough and np.isclose(np.nansum(values[rows]), total, rtol=1e-4, atol=0))
