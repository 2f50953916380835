"""A table's target: numbers or classes."""

import re
from typing import Any

import numpy as np

from sgmcmc.data.tables import categories, encoding, numbers
from sgmcmc.data.tables.cells import listed
from sgmcmc.data.tables.file import Column
from sgmcmc.data.tables.survey import Format, Survey
from sgmcmc.errors import DataError


class Target:
    """`stored` is the schema of an earlier run, by which the column is read as it was then. `form` is None for text."""

    def __init__(self, column: Column, survey: Survey, task: str, stored: encoding.Schema) -> None:
        self.column, self._survey, self._task, self._stored = column, survey, task, stored
        numeric = task == "regression" or "unit" in stored
        self.form: Format | None = None
        if numeric and column.name not in survey.as_text and numbers.all_numbers(column):  # Even 007.
            self.form = {}
        elif not _was_text(stored):
            self.form = survey.format_of(column)
        if numeric and self.form is None:
            raise DataError(f"The target {column.name!r} is text: use model=logistic_regression or model=mlp.")

    def remove_rows_without_one(self, refuse: bool) -> None:
        column, file = self.column, self.column.file
        blank = "cell = ''" if column.name in self._survey.as_text else categories.MISSING_TEXT
        blank = blank if self.form is None else numbers.MISSING
        if refuse:
            column.refuse_first(blank, "is missing. Fill it in, or choose data.missing=drop")
        if (count := column.count(blank)) == len(file):
            raise DataError(f"The target {column.name!r} has no values.")
        if count:
            self._survey.say(f"Set aside {count:,} of {len(file):,} rows, which have no {column.name}.")
            file.remove_rows(column, blank)

    def read(self, schema: encoding.Schema) -> np.ndarray:
        """Floats, or for text the places among its classes, which are added to a new schema."""
        column, stored = self.column, self._stored
        if self.form is not None or (stored and not _has_text_of(column, stored) and numbers.all_numbers(column)):
            return encoding.read_floats(column, self.form or {}, encoding.notation_of(column.file, schema))
        if not stored:
            schema["classes"] = self._survey.classes(column)
        return categories.read_levels(column, schema["classes"], np.ones(len(column.file), bool))

    def encode(self, schema: encoding.Schema, values: np.ndarray, train: np.ndarray) -> np.ndarray:
        """Measurements stay, and give a new schema its offset and unit. Numbers that name classes become places."""
        name, distinct = schema["target"], np.unique(values)
        if np.ptp(values[train]) == 0:
            raise DataError(f"The target {name!r} has only one value in the training rows.")
        if values.dtype != float:
            return values
        if self._task == "regression" or (self._task == "auto" and len(distinct) > 2):
            schema.setdefault("offset", float(values[train].mean()))
            schema.setdefault("unit", float(values[train].std()))
            return values
        if len(distinct) > 2 and ((distinct % 1).any() or len(distinct) > min(categories.MOST_LEVELS, len(values) / 2)):
            raise DataError(f"The target {name!r} holds measurements, not classes: use model=linear_regression.")
        classes = [f"{value:.15g}" for value in distinct]
        if schema.setdefault("classes", classes) != classes:
            raise DataError(f"The target {name!r} had the classes {listed(schema['classes'])} in training.")
        return np.searchsorted(distinct, values)


def _was_text(schema: dict[str, Any]) -> bool:
    """Whether a stored run's target was text, whatever it would be taken for now."""
    return not all(re.fullmatch(r"-?[\d.]+(e[+-]\d+)?", name) for name in schema.get("classes", ()))


def _has_text_of(target: Column, schema: dict[str, Any]) -> bool:
    """False for a run of the first release that read the classes 01 and 02 as 1 and 2."""
    return set(target.distinct[0]) <= set(schema["classes"])
