"""Deciding what each column is and whether it is used, and saying so in plain lines."""

import re
from collections import Counter, defaultdict
from collections.abc import Collection
from typing import Any

import numpy as np

from sgmcmc.data.tables import categories, dates, numbers
from sgmcmc.data.tables.cells import listed, plain_name
from sgmcmc.data.tables.file import Column, TableFile, matches
from sgmcmc.data.tables.numbers import IS_AMOUNT, IS_NUMBER, MISSING, PRESENT, UNIT
from sgmcmc.errors import DataError

Format = dict[str, Any]  # Of a numeric column: nothing, its `unit`, `hours`, or for dates `day_first`.

_QUANTITY = f"{IS_AMOUNT} AND NOT {matches('[0-9.]+[A-Za-z]+')}"  # 1st and 2B are plainly names.
FEW = 20  # Different values: more look like measurements, and fewer like categories.
_THINGS = "row|record|serial|case|obs|sample|subject|patient|passenger|customer|client|user|order|invoice|account|item"
_NAMES_AN_IDENTIFIER = re.compile(
    rf"(({_THINGS}|employee|student|product|transaction|s|sl|sr) ?)?(id|no|nr|num|number|key|code)"
    r"|(.* )?([pu]|[gu]u)?id|id .*|identifier|(row ?)?(index|idx)( level \d)?|row( ?names?)?|unnamed \d+"
    r"|order|obs|record|serial|instant|#|番号|编号|序号|번호|номер"
)


class Survey:
    """`keep` names columns to use whatever they look like, and `as_text` those to read exactly as written."""

    def __init__(self, file: TableFile, keep: Collection[str], as_text: Collection[str], day_first: bool | None):
        self.file, self.keep, self.as_text, self.day_first = file, {*keep, *as_text}, as_text, day_first
        self._sentences: list[str] = list(file.notes)
        self._lists: dict[str, list[str]] = defaultdict(list)

    @property
    def notes(self) -> list[str]:
        return self._sentences + [f"{title}: {listed(names, 30)}." for title, names in self._lists.items()]

    def say(self, sentence: str) -> None:
        self._sentences.append(sentence)

    def note(self, title: str, name: str) -> None:
        self._lists[title].append(name)

    def format_of(self, column: Column) -> Format | None:
        """None for text."""
        if column.name in self.as_text:
            return None
        if numbers.all_numbers(column) and column.first(f"{PRESENT} AND NOT {dates.IS_DATE}"):
            if not column.first(f"starts_with(cell, '0') AND {matches('0[0-9]+')}"):
                return {}
            self.note("Read as text, for their leading zeros", column.name)
            return None
        if dates.holds_dates(column):
            self.note("Dates, read as days since 1970", column.name)
            if column.first(dates.SHORT_YEAR):
                self.note(f"Years of two digits are {dates.LAST_YEAR - 99} to {dates.LAST_YEAR}", column.name)
                if self.day_first is None:
                    dates.refuse_year_first(column)
            return {"day_first": dates.shown_order(column) if self.day_first is None else self.day_first}
        present, plain, amounts = map(column.count, [PRESENT, IS_NUMBER, IS_AMOUNT])
        if 2 * column.count(dates.IS_TIME) > present and column.count(dates.IS_TIME, "DISTINCT cell") > FEW:
            self.note("Times, read as hours (1:30 is 1.5)", column.name)
            return {"hours": True}
        if 2 * amounts < present:  # Text, unless it is one word that stands for most of a measurement's values.
            words = column.count(f"{PRESENT} AND NOT {IS_NUMBER}", "DISTINCT cell") if plain > FEW else None
            return {} if words == 1 and column.count(IS_NUMBER, "DISTINCT cell") > FEW else None
        different = column.count(PRESENT, "DISTINCT cell")
        if (unit := _unit_of(column, present - amounts, different > FEW)) is not None:
            if unit:
                self.note("Read as numbers, without their unit", f"{column.name} ({unit})")
            if column.first(numbers.IN_BRACKETS):
                self.note("Numbers in brackets are negative", column.name)
            return {"unit": unit}
        if 2 * plain >= present and not _is_code(column, present - plain, present, different):
            return {}  # Reading it will name the cell that is no number.
        return None

    def describe(self, columns: list[Column], drop_incomplete: bool) -> dict[str, Any]:
        """The schema's `columns`, `formats` and `pooled`."""
        formats = {c.name: self.format_of(c) for c in columns if not self._is_label(c)}
        complete = np.ones(len(self.file), bool)
        for name in [name for name, form in formats.items() if form is not None]:
            missing = self.file[name].values(MISSING)
            if drop_incomplete and missing.mean() > 0.5 and name not in self.keep:
                self.note("Left out, being mostly missing", name)
                del formats[name]
            elif drop_incomplete:
                complete &= ~missing
        levels = {name: self._levels(self.file[name], complete) for name, form in formats.items() if form is None}
        return {
            "columns": {name: levels.get(name) for name in formats if levels.get(name) != []},
            "formats": {name: form for name, form in formats.items() if form},
            "pooled": [name for name, own in levels.items() if own[-1:] == [categories.OTHER_LEVEL]],
        }

    def classes(self, column: Column) -> list[str]:
        counts = categories.count_levels(column, np.ones(len(self.file), bool), column.name in self.as_text)
        if len(counts) > min(categories.MOST_LEVELS, max(len(self.file) / 2, 2)):
            raise DataError(
                f"The target {column.name!r} has {len(counts):,} different values in {len(self.file):,} rows, like an "
                f"identifier. The limit is {categories.MOST_LEVELS} classes, and half the rows: group its values."
            )
        self._merge_spellings(column, counts)
        for name in [name for name, count in counts.items() if count == 1]:
            self.note("Classes of a single row, which may be no data", name)
        return sorted(counts)

    def _is_label(self, column: Column) -> bool:
        """Whether the column only numbers or identifies the rows, or is empty."""
        if not column.first(PRESENT):
            self.note("Left out, being empty", column.name)
            return True
        if column.name in self.keep:
            return False
        names = list(self.file.columns)
        if column.name in self.file.unnamed:
            if set(names[: names.index(column.name)]) - set(self.file.unnamed):
                column.refuse_first("cell != ''", "has no name above it. Name the column, or mend the row")
        elif not _is_identifier(column):
            return False
        self.note("Left out as row numbers or identifiers", column.name)
        return True

    def _levels(self, column: Column, rows: np.ndarray) -> list[str]:
        """Empty for a column that is left out."""
        name, counts = column.name, categories.count_levels(column, rows, column.name in self.as_text)
        missing = counts[categories.MISSING_LEVEL]
        mostly_unique = len(counts) > max(counts.total() / 2, 2) and name not in self.keep
        if not mostly_unique:
            self._merge_spellings(column, counts)
        levels = list(counts)
        if mostly_unique or len(levels) > categories.MOST_LEVELS:
            levels = [] if mostly_unique else categories.common_levels(counts)
            covered = sum(counts[level] for level in levels if level != categories.MISSING_LEVEL)
            if name in self.keep and not levels:
                raise DataError(f"Column {name!r} has {len(counts):,} different values, all rare: group them.")
            if name not in self.keep and 4 * covered <= counts.total() - missing:
                self.note("Left out as names, identifiers or free text", name)
                return []
            self.note("Rare values are pooled as (other)", f"{name} ({len(counts) - len(levels):,} of {len(counts):,})")
            levels.append(categories.OTHER_LEVEL)
        if len(levels) < 2:
            self.note("Left out, being constant", name)
        elif categories.MISSING_LEVEL in levels:
            self.note("Missing text is a category", f"{name} ({missing:,})")
        if (
            name not in self.as_text
            and not numbers.all_numbers(column)
            and 2 * column.count(_QUANTITY) > len(self.file)
        ):
            self.note("Read as categories, for not all are numbers in one unit", name)
        return categories.in_order(levels) if len(levels) > 1 else []

    def _merge_spellings(self, column: Column, counts: Counter[str]) -> None:
        for merged in [] if column.name in self.as_text else categories.merge_spellings(column, counts):
            self.note(f"In {column.name}, read", merged)


def _is_identifier(column: Column) -> bool:
    """Its name says so, and its values are unique and have no fractions."""
    if not _NAMES_AN_IDENTIFIER.fullmatch(plain_name(re.sub(r"(?<=[a-z])(?=[A-Z])|[-.:]", " ", column.name))):
        return False
    unique = column.count(PRESENT, "DISTINCT cell") == column.count(PRESENT)
    return unique and not column.first(matches(r"-?\d+[.,]\d*[1-9]\d*"))


def _unit_of(column: Column, words: int, varied: bool) -> str | None:
    """Empty for numbers that only have brackets. Among varied amounts, reading will name a stray word or unit."""
    units = list(dict.fromkeys(column.values(UNIT)[column.values(f"{IS_AMOUNT} AND cell != '0'")]))
    if words > varied * len(column.file) / 20 or not units:
        return None
    if units == [""]:
        return "" if column.first(numbers.IN_BRACKETS) else None
    return units[0] if all(units) and len(units) <= (3 if varied else 1) else None


def _is_code(column: Column, odd: int, present: int, different: int) -> bool:
    """Whether the cells that are no number belong there, as in 1, 2, 3+ or among ticket numbers, and are no slips."""
    if different <= FEW:
        return odd >= max(3, present / 50)
    lettered = f"NOT {IS_AMOUNT} AND {matches('.*[A-Za-z_/].*|.+-.+')}"
    varied = column.count(lettered, "DISTINCT cell") > FEW and odd > present / 10
    return varied and not column.first(f"{IS_NUMBER} AND NOT {matches('[0-9]+')}")
