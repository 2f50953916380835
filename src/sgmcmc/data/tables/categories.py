"""Text as categories: their levels, their spellings, and pooling the rare ones of a column that has too many."""

import re
import unicodedata
from collections import Counter

import numpy as np

from sgmcmc.data.tables.cells import listed
from sgmcmc.data.tables.file import Column, quoted

MOST_LEVELS = 100
LEAST_ROWS = 10  # Of a level that is not pooled.
MISSING_LEVEL, OTHER_LEVEL = "(missing)", "(other)"
_NO_TEXT = ("", "na", "n/a", "#n/a", "nan", "null", "?")
MISSING_TEXT = f"lower(cell) IN ({', '.join(map(quoted, _NO_TEXT))})"


def count_levels(column: Column, rows: np.ndarray, as_written: bool) -> Counter[str]:
    """How many of `rows` have each text."""
    texts, codes = column.distinct
    counts: Counter[str] = Counter()
    # Among codes such as EU and AS, NA is North America.
    as_written = as_written or all(re.fullmatch("([A-Z]{2})?", text) for text in texts)
    for text, count in zip(texts, np.bincount(codes[rows], minlength=len(texts)).tolist(), strict=True):
        if count:
            counts[MISSING_LEVEL if not text or (not as_written and text.lower() in _NO_TEXT) else text] += count
    return counts


def merge_spellings(column: Column, counts: Counter[str]) -> list[str]:
    """Count North with north, under the commoner spelling. Returns what was merged."""
    usual: dict[str, str] = {}
    merged = []
    for text in _commonest_first(counts):
        if (first := usual.setdefault(key := _plain(text), text)) != text:
            if key.isalpha() and len(key) < 3 and key not in ("no", "y", "n"):  # Aa and aa are different genotypes.
                cure = "Use one spelling, or list the column in data.categorical to keep them apart"
                column.refuse_text(text, f"is also spelt {first!r}. {cure}")
            counts[first] += counts.pop(text)
            merged.append(f"{text!r} as {first!r}")
    return merged


def common_levels(counts: Counter[str]) -> list[str]:
    return [text for text in _commonest_first(counts)[: MOST_LEVELS - 1] if counts[text] >= LEAST_ROWS]


def in_order(levels: list[str]) -> list[str]:
    """The first is the reference, so it is one of the user's own."""
    return sorted(set(levels), key=lambda level: (level == OTHER_LEVEL, level == MISSING_LEVEL, level))


def read_levels(column: Column, levels: list[str], rows: np.ndarray, pooled: bool = False) -> np.ndarray:
    """Each row's place in `levels`. Those of `rows` must have one."""
    exact = {level: place for place, level in enumerate(levels)}
    keys = Counter(map(_plain, levels))
    alike = {_plain(level): place for level, place in exact.items() if keys[_plain(level)] == 1}
    if MISSING_LEVEL in exact:
        alike = dict.fromkeys(_NO_TEXT, exact[MISSING_LEVEL]) | alike
        exact[""] = exact[MISSING_LEVEL]
    texts, codes = column.distinct
    other = exact[OTHER_LEVEL] if pooled else -1
    places = np.array([exact[text] if text in exact else alike.get(_plain(text), other) for text in texts])[codes]
    for row in np.flatnonzero(rows & (places < 0))[:1]:
        fault = f"was not seen in training, which had: {listed(levels, 30)}"
        column.refuse(column.file.places[row], texts[codes[row]], fault)
    return places


def _commonest_first(counts: Counter[str]) -> list[str]:
    return sorted(counts, key=lambda text: (-counts[text], text))


def _plain(text: str) -> str:
    return re.sub(r"(?<=\w)\.0*$|\0", "", " ".join(unicodedata.normalize("NFKC", text).casefold().split()))
