"""The user's own table: numeric columns standardised, text columns as indicators."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch

from sgmcmc.data.tables import dates, encoding, features, numbers, totals
from sgmcmc.data.tables.cells import listed
from sgmcmc.data.tables.file import Column, TableFile
from sgmcmc.data.tables.survey import Survey
from sgmcmc.data.tables.targets import Target
from sgmcmc.data.tensors import Split, TensorData, checksum, shuffled_rows
from sgmcmc.errors import DataError, SettingError, check_choice, check_count
from sgmcmc.limits import check_limits

_MARKS = {None: None, "point": ".", "comma": ","}


class Table(TensorData):
    """docs/tables.md describes the settings. Given a stored run's `schema`, the file is encoded as it was then."""

    def __init__(
        self,
        path: str,
        target: str,
        batch_size: int | None = None,
        holdout: float = 0.2,
        task: str = "auto",
        categorical: Sequence[str] = (),
        ignore: Sequence[str] = (),
        test_rows: Sequence[int] = (),
        keep: Sequence[str] = (),
        missing: str = "drop",
        collinear: str = "drop",
        decimal: str | None = None,
        day_first: bool | None = None,
        schema: dict[str, Any] | None = None,
    ) -> None:
        super().__init__(128 if batch_size is None else batch_size)
        check_limits(holdout=holdout)
        check_choice("task", task, ["auto", "regression", "classification"])
        check_choice("missing", missing, ["drop", "fill", "refuse"])
        check_choice("collinear", collinear, ["drop", "keep"])
        check_choice("decimal", decimal, list(_MARKS))
        check_choice("day_first", day_first, [None, True, False])
        for row in _several(test_rows):
            check_count("each of test_rows", row, least=0)
        self.path, self.target, self.holdout, self.task = Path(str(path)).expanduser(), str(target), holdout, task
        self.categorical, self.ignore, self.keep = ([*map(str, _several(s))] for s in (categorical, ignore, keep))
        self.test_rows = list(dict.fromkeys(_several(test_rows)))
        self.missing, self.collinear, self.decimal, self.day_first = missing, collinear, _MARKS[decimal], day_first
        self._stored = schema

    def load(self) -> dict[str, Split]:
        file, is_new = TableFile(self.path, self.target), not self._stored
        keep, as_text = ([file[name].name for name in names] for names in (self.keep, self.categorical))
        survey = Survey(file, keep, as_text, self.day_first)
        ignored = {file[name].name for name in [self.target, *self.ignore]}
        columns = [column for name, column in file.columns.items() if name not in ignored]
        if is_new:
            features.check_size(self.path, len(file), len(columns))
            totals.refuse_repeated_header([c for c in file.columns.values() if c.name not in file.unnamed])
            totals.refuse_labelled_ends([c for c in file.columns.values() if c.name not in as_text])

        target = Target(file[self.target], survey, self.task, self._stored or {})
        target.remove_rows_without_one(refuse=self.missing == "refuse")
        self.schema = schema = self._stored or self._describe(survey, target.column, columns)
        values, usable = encoding.read_columns(file, schema, list(schema["columns"]))
        targets = target.read(schema)
        if is_new:
            numeric = [column for column in [*values.values(), targets] if column.dtype == float]
            texts = [c for c in columns if c.name not in as_text and not numbers.all_numbers(c)]
            totals.refuse_sums(texts, numeric, file)
            _note_irregular_rows(survey, texts, values, usable)

        values = {name: column[usable] for name, column in values.items()}
        rows = self._divide(file, file.places[usable] - 1, [v for name, v in values.items() if schema["columns"][name]])
        train = rows["train"]
        targets = target.encode(schema, targets[usable], train)
        if is_new:
            features.choose(schema, survey, {n: v[train] for n, v in values.items()}, targets[train], self.collinear)
            schema["notes"] = survey.notes

        inputs = torch.from_numpy(encoding.standardised(values, schema))
        data = Split(inputs, torch.from_numpy(targets), notes=tuple(schema.get("notes", ())))
        splits = {name: data.take(torch.from_numpy(part)) for name, part in rows.items()}
        if is_new:  # By this a report knows that two encodings are of the same rows.
            schema["targets_checksum"] = checksum(*(s.targets for s in splits.values()), torch.tensor(schema["rows"]))
        return splits

    def _describe(self, survey: Survey, target: Column, columns: list[Column]) -> dict[str, Any]:
        shown = numbers.decimal_mark(survey.file)
        return {
            "target": target.name,
            **survey.describe(columns, drop_incomplete=self.missing == "drop"),
            "missing": self.missing,
            "delimiter": survey.file.delimiter,
            "decimal": self.decimal or (survey.file.delimiter and shown),
            "decimal_shown": shown,
            "last_year": dates.LAST_YEAR,
        }

    def _divide(self, file: TableFile, places: np.ndarray, text_columns: list[np.ndarray]) -> dict[str, np.ndarray]:
        """`places` are the usable rows' numbers in the file, from 0."""
        if max(self.test_rows, default=0) >= file.rows_in_file:
            raise SettingError(f"test_rows has {max(self.test_rows)}, and the rows are 0 to {file.rows_in_file - 1}.")
        wanted = np.array(self.test_rows, int)
        fixed = np.searchsorted(places, wanted[np.isin(wanted, places)])
        order = shuffled_rows(len(places)).numpy()
        order = order[~np.isin(order, fixed)]
        # Each category keeps a row in training, or nothing could be learned about it.
        needed = np.zeros(len(order), bool)
        for column in text_columns:
            needed[np.unique(column[order], return_index=True)[1]] = True
        held = order[~needed][: round(self.holdout * len(order))]
        val, test = (held, fixed) if self.test_rows else np.array_split(held, 2)
        if len(order) - len(held) < 2:
            cure = " Most rows lack a number: try data.missing=fill." * (len(places) < len(file) / 2)
            raise DataError(f"{self.path} leaves fewer than two rows to train on.{cure}")
        return {"train": np.setdiff1d(order, held), "val": val, "test": test}


def _several(value: Any) -> list[Any]:
    """The command line may give one in place of a list."""
    return list(value) if np.iterable(value) and not isinstance(value, str) else [value]


def _note_irregular_rows(survey: Survey, texts: list[Column], values: encoding.Values, usable: np.ndarray) -> None:
    gaps = {name: int(np.isnan(column).sum()) for name, column in values.items() if column.dtype == float}
    where = listed(f"{name} ({count:,})" for name, count in gaps.items() if count)
    if not usable.all():
        survey.say(f"Set aside {np.sum(~usable):,} of {survey.file.rows_in_file:,} rows, which lack a number: {where}.")
    elif where:
        survey.say(f"Missing numbers are filled with the training mean, and marked by an indicator: {where}.")
    for column in texts if survey.file.delimiter else []:
        if found := column.first("contains(cell, chr(10))"):  # Two stray quotes make one row of several.
            survey.note("Quoted cells run over several lines", f"{column.name} (first in row {found[0]:,})")
