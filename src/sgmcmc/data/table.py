"""The user's own table: numeric columns standardised, text columns as indicators."""

import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch

from sgmcmc.data.tables import categories, dates, encoding, numbers, totals
from sgmcmc.data.tables.cells import MOST_CELLS, listed
from sgmcmc.data.tables.collinearity import dependencies
from sgmcmc.data.tables.file import Column, TableFile
from sgmcmc.data.tables.survey import Survey
from sgmcmc.data.tensors import Split, TensorData, checksum, shuffled_rows
from sgmcmc.errors import DataError, SettingError, check_choice, check_count
from sgmcmc.limits import check_limits

RARE_SD = 0.1  # Divided by a smaller sd, an indicator would get a prior of tens or hundreds on the log odds.
MOST_FEATURES = 450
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
        file = TableFile(self.path, self.target)
        keep, as_text = ([file[name].name for name in names] for names in (self.keep, self.categorical))
        survey, target = Survey(file, keep, as_text, self.day_first), file[self.target]
        ignored = {target.name, *(file[name].name for name in self.ignore)}
        columns = [column for name, column in file.columns.items() if name not in ignored]
        if not self._stored:
            _check_size(self.path, len(file), len(columns))
            totals.refuse_repeated_header([c for c in file.columns.values() if c.name not in file.unnamed])
            totals.refuse_labelled_ends([c for c in file.columns.values() if c.name not in as_text])
        target_format = self._set_aside_rows_without(target, survey)
        self.schema = schema = self._stored or self._describe(survey, target, columns)
        values, usable = encoding.read_columns(file, schema, list(schema["columns"]))
        targets = self._read_targets(target, target_format, survey)
        if not self._stored:
            numeric = [column for column in [*values.values(), targets] if column.dtype == float]
            texts = [c for c in columns if c.name not in as_text and not numbers.all_numbers(c)]
            totals.refuse_sums(texts, numeric, target)
            _note_irregular_rows(survey, texts, values, usable)
        values, targets = {name: column[usable] for name, column in values.items()}, targets[usable]
        rows = self._divide(file, file.places[usable] - 1, [v for name, v in values.items() if schema["columns"][name]])
        targets = self._encode_targets(targets, rows["train"])
        if not self._stored:
            self._choose_features(survey, {n: v[rows["train"]] for n, v in values.items()}, targets[rows["train"]])
            schema["notes"] = survey.notes
        inputs = encoding.design(values, schema)
        inputs -= schema["means"]
        inputs /= schema["scales"]
        data = Split(torch.from_numpy(inputs), torch.from_numpy(targets), notes=tuple(schema.get("notes", ())))
        splits = {name: data.take(torch.from_numpy(part)) for name, part in rows.items()}
        if not self._stored:  # By this a report knows that two encodings are of the same rows.
            schema["targets_checksum"] = checksum(*(s.targets for s in splits.values()), torch.tensor(schema["rows"]))
        return splits

    def _set_aside_rows_without(self, target: Column, survey: Survey) -> dict[str, Any] | None:
        """Returns the target's format."""
        numeric = self.task == "regression" or "unit" in (self._stored or {})
        plain = numeric and target.name not in survey.as_text and numbers.all_numbers(target)  # Even 007.
        form = {} if plain else None if _was_text(self._stored or {}) else survey.format_of(target)
        if numeric and form is None:
            raise DataError(f"The target {target.name!r} is text: use model=logistic_regression or model=mlp.")
        blank = "cell = ''" if target.name in survey.as_text else categories.MISSING_TEXT
        blank = blank if form is None else numbers.MISSING
        if self.missing == "refuse":
            target.refuse_first(blank, "is missing. Fill it in, or choose data.missing=drop")
        if (count := target.count(blank)) == len(survey.file):
            raise DataError(f"The target {target.name!r} has no values.")
        if count:
            survey.say(f"Set aside {count:,} of {len(survey.file):,} rows, which have no {target.name}.")
            survey.file.remove_rows(target, blank)
        return form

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

    def _read_targets(self, target: Column, form: dict[str, Any] | None, survey: Survey) -> np.ndarray:
        """Floats, or for text the places among its classes."""
        if form is not None or (
            self._stored and not _has_text_of(target, self._stored) and numbers.all_numbers(target)
        ):
            return encoding.read_floats(target, form or {}, encoding.notation_of(survey.file, self.schema))
        if not self._stored:
            self.schema["classes"] = survey.classes(target)
        return categories.read_levels(target, self.schema["classes"], np.ones(len(survey.file), bool))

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

    def _encode_targets(self, values: np.ndarray, train: np.ndarray) -> np.ndarray:
        name, distinct = self.schema["target"], np.unique(values)
        if np.ptp(values[train]) == 0:
            raise DataError(f"The target {name!r} has only one value in the training rows.")
        if values.dtype != float:
            return values
        if self.task == "regression" or (self.task == "auto" and len(distinct) > 2):
            self.schema.setdefault("offset", float(values[train].mean()))
            self.schema.setdefault("unit", float(values[train].std()))
            return values
        if len(distinct) > 2 and ((distinct % 1).any() or len(distinct) > min(categories.MOST_LEVELS, len(values) / 2)):
            raise DataError(f"The target {name!r} holds measurements, not classes: use model=linear_regression.")
        classes = [f"{value:.15g}" for value in distinct]
        if self.schema.setdefault("classes", classes) != classes:
            raise DataError(f"The target {name!r} had the classes {listed(self.schema['classes'])} in training.")
        return np.searchsorted(distinct, values)

    def _choose_features(self, survey: Survey, values: encoding.Values, targets: np.ndarray) -> None:
        """From the training rows alone: what fills a gap, each feature's scale, and which ones add nothing."""
        schema = self.schema
        if self.missing == "fill":
            known = {name: v[~np.isnan(v)] for name, v in values.items() if schema["columns"][name] is None}
            schema["fill"] = {name: float(v.mean()) if len(v) else 0.0 for name, v in known.items()}
            schema["indicated"] = [name for name, v in known.items() if len(v) < len(targets)]
        schema["features"] = names = [f for name in schema["columns"] for f in encoding.feature_names(schema, name)]
        _check_size(self.path, len(survey.file), len(names), survey.notes)
        if len(set(names)) < len(names):
            raise DataError(f"Two features would be named {max(names, key=names.count)!r}: rename a column.")
        inputs = encoding.design(values, schema)
        varies = np.ptp(inputs, axis=0) > 0
        means, scales = np.where(varies, inputs.mean(0), inputs[0]), np.where(varies, inputs.std(0), 1)
        outcome = (targets - targets.mean()) / targets.std()
        standard = np.column_stack([(inputs - means) / scales, outcome])
        kept = self._independent(survey, standard.T @ standard / len(standard), scales, len(targets))
        _check_size(self.path, len(survey.file), len(kept), survey.notes)
        is_indicator = ((inputs == 0) | (inputs == 1)).all(0)
        scales = np.where(is_indicator & (scales < RARE_SD), 1, scales)
        schema |= {"features": [names[k] for k in kept], "means": means[kept].tolist(), "scales": scales[kept].tolist()}
        schema["rows"] = len(targets)

    def _independent(self, survey: Survey, gram: np.ndarray, scales: np.ndarray, rows: int) -> list[int]:
        """The features to keep. The target is the last column of `gram`; what is still dependent is `collinear`."""
        schema, last = self.schema, len(scales)
        names = [*schema["features"], schema["target"]]
        found, parts = dependencies(gram, range(last + 1)), []
        exact = found.pop(last, {}) if "unit" in schema and rows > last - len(found) + 2 else {}
        adds_up = all(np.isclose(weight * schema["unit"], scales[k]) for k, weight in exact.items())
        if 1 < len(exact) < last - len(found) and adds_up and not survey.keep & {names[k] for k in exact}:
            parts, exact = list(exact), {}
            for part in parts:
                survey.note(f"Left out, since they add up to {schema['target']}", names[part])
        rest = [k for k in range(last) if k not in parts]
        found = dependencies(gram, rest)
        if self.collinear == "drop":
            for k in [k for k in found if names[k] not in survey.keep]:
                reason = "collinear with earlier columns" if found.pop(k) else "constant"
                survey.note(f"Left out, being {reason}", names[k])
                rest.remove(k)
        dependent = [*exact, last] if exact else next(([*others, k] for k, others in found.items()), [])
        schema["collinear"] = [names[k] for k in dependent]
        return rest


def _several(value: Any) -> list[Any]:
    """The command line may give one in place of a list."""
    return list(value) if np.iterable(value) and not isinstance(value, str) else [value]


def _was_text(schema: dict[str, Any]) -> bool:
    """Whether a stored run's target was text, whatever it would be taken for now."""
    return not all(re.fullmatch(r"-?[\d.]+(e[+-]\d+)?", name) for name in schema.get("classes", ()))


def _has_text_of(target: Column, schema: dict[str, Any]) -> bool:
    """False for a run of the first release that read the classes 01 and 02 as 1 and 2."""
    return set(target.distinct[0]) <= set(schema["classes"])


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


def _check_size(path: Path, rows: int, features: int, notes: Sequence[str] = ()) -> None:
    if not features:
        raise DataError(" ".join([f"{path} has no column to predict from.", *notes]))
    if features > MOST_FEATURES or rows * features > MOST_CELLS:
        raise DataError(
            f"{path} gives {rows:,} rows × {features:,} features. The limits are {MOST_FEATURES} features and "
            f"{MOST_CELLS:,} cells: leave columns out with data.ignore, or write a DataModule."
        )
