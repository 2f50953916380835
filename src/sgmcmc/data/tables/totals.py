"""Rows that sum up the others, and would pass for data."""

import numpy as np

from sgmcmc.data.tables.file import Column, matches
from sgmcmc.errors import DataError

_WORDS = "totals?|totale|totaal|sum|summe|gesamt|insgesamt|somme|suma|razem|итого|всего|合計|合计|总计|합계"
_LABEL = matches(rf"(?i)(grand |overall |sub-? ?|.* )?({_WORDS})( .*|:)?|average|mean")
_PURE_LABEL = matches(rf"(?i)(grand |overall |sub-? ?)?({_WORDS}|average|mean):?")
_CURE = "Remove it, or list the column in data.categorical if the row is a datum"


def refuse_labelled_ends(columns: list[Column]) -> None:
    """A label such as Total that stands only in the first row or the last few."""
    for column in columns:
        places = column.file.places
        at_an_end = f"(place = {places[0]} OR place >= {places[-3:][0]})"
        found = column.first(f"{at_an_end} AND {_PURE_LABEL}")
        if found and not column.first(f"NOT {at_an_end} AND {_PURE_LABEL}"):
            column.refuse(*found, f"marks a totals row. {_CURE}")


def refuse_sums(texts: list[Column], numbers: list[np.ndarray], target: Column) -> None:
    """Labelled rows anywhere, or an unlabelled last row, that add up to the other rows."""
    for column in texts:
        if column.first(_LABEL) and any(_adds_up(values, column.values(_LABEL)) for values in numbers):
            column.refuse_first(_LABEL, f"marks a totals row. {_CURE}")
    places = target.file.places
    last = places == places[-1]
    filled = [values for values in numbers if not np.isnan(values[-1])]
    sums = sum(_adds_up(values, last) for values in filled)
    if sums >= 2 or (sums and len(filled) == 1 < len(numbers)):
        raise DataError(f"{target.file.path}, row {places[-1]} below the header, is a totals row: remove it.")


def _adds_up(values: np.ndarray, rows: np.ndarray) -> bool:
    others = values[~rows]
    total = np.nansum(others)
    enough = np.count_nonzero(others) >= 4 * min(rows.sum(), 2) and abs(total) > np.nanmax(np.abs(others), initial=0)
    return bool(enough and np.isclose(np.nansum(values[rows]), total, rtol=1e-4, atol=0))
