"""The user's own table: numeric columns standardised, text columns as indicators."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from scipy.linalg import lapack

from sgmcmc.data.csv_file import CsvFile
from sgmcmc.data.tensors import Split, TensorData, shuffled_rows
from sgmcmc.errors import DataError, check_choice
from sgmcmc.limits import check_limits

MOST_LEVELS = 100
MOST_FEATURES = 450
MOST_CELLS = 2 * 10**8


class Table(TensorData):
    """`holdout` is the fraction of rows held out, half to validate and half to test.

    With `task="auto"`, a target of text or of two values is classified. `test_rows`, counted from 0,
    fixes the test set; `holdout` is then all for validation.
    """

    def __init__(
        self,
        path: str,
        target: str,
        batch_size: int = 128,
        holdout: float = 0.2,
        task: str = "auto",
        categorical: Sequence[str] = (),
        ignore: Sequence[str] = (),
        test_rows: Sequence[int] = (),
    ) -> None:
        super().__init__(batch_size)
        check_limits(holdout=holdout)
        check_choice("task", task, ["auto", "regression", "classification"])
        self.path, self.target, self.holdout, self.task = Path(str(path)).expanduser(), str(target), holdout, task
        self.categorical, self.ignore = (
            [str(n) for n in ([s] if isinstance(s, str) else s)] for s in (categorical, ignore)
        )
        self.test_rows = np.array(test_rows, dtype=int)

    def load(self) -> dict[str, Split]:
        file = CsvFile(self.path, self.target)
        (target,), ignored, as_text = map(file.find_all, ([self.target], self.ignore, self.categorical))
        names = [name for name in file.names if name != target and name not in ignored]
        _check_size(self.path, file.rows, len(names))
        columns = {name: file.texts(name) if name in as_text else file.column(name) for name in [*names, target]}
        values = columns.pop(target)
        levels = {name: _levels(name, column) for name, column in columns.items() if column.dtype == object}
        features = [
            f for name in names for f in ([f"{name}={x}" for x in levels[name][1:]] if name in levels else [name])
        ]
        _check_size(self.path, file.rows, len(features))
        inputs = np.column_stack([column for name in names for column in encoded(columns[name], levels.get(name))])
        rows = self._divide(file.rows, [columns[name] for name in levels])
        train = inputs[rows["train"]]
        means, scales = train.mean(0), np.where(np.ptp(train, axis=0) > 0, train.std(0), 1)
        inputs = (inputs - means) / scales
        self.schema = {
            "target": target,
            "columns": {name: levels.get(name) for name in names},
            "features": features,
            "means": means.tolist(),
            "scales": scales.tolist(),
            "rows": len(train),
        }
        targets = self._targets(file, target, values, rows["train"])
        self.schema["collinear"] = self._collinear(inputs[rows["train"]], targets[rows["train"]])
        data = Split(torch.from_numpy(inputs), torch.from_numpy(targets))
        return {name: data.take(torch.from_numpy(part)) for name, part in rows.items()}

    def _divide(self, count: int, text_columns: list[np.ndarray]) -> dict[str, np.ndarray]:
        order = shuffled_rows(count).numpy()
        order = order[~np.isin(order, self.test_rows)]
        # Each category keeps a row in training, or nothing could be learned about it.
        needed = np.zeros(len(order), bool)
        for column in text_columns:
            needed[np.unique(column[order].astype(str), return_index=True)[1]] = True
        held = order[~needed][: round(self.holdout * len(order))]
        val, test = (held, self.test_rows) if len(self.test_rows) else np.array_split(held, 2)
        if len(order) - len(held) < 2:
            raise DataError(f"{self.path} leaves fewer than two rows to train on.")
        return {"train": np.setdiff1d(order, held), "val": val, "test": test}

    def _targets(self, file: CsvFile, name: str, values: np.ndarray, train: np.ndarray) -> np.ndarray:
        is_text, distinct = values.dtype == object, np.unique(values)
        if len(np.unique(values[train])) < 2:
            raise DataError(f"The target {name!r} has only one value in the training rows.")
        if self.task == "regression" and is_text:
            raise DataError(f"The target {name!r} is text: use model=logistic_regression or model=mlp.")
        if self.task == "regression" or (self.task == "auto" and not is_text and len(distinct) > 2):
            self.schema |= {"offset": float(values[train].mean()), "unit": float(values[train].std())}
            return values
        if not is_text and len(distinct) > 2 and (distinct % 1).any():
            raise DataError(f"The target {name!r} holds measurements, not classes: use model=linear_regression.")
        classes = _levels(name, values)
        self.schema["classes"] = classes if is_text else [f"{value:.15g}" for value in classes]
        return np.searchsorted(distinct, values)

    def _collinear(self, inputs: np.ndarray, targets: np.ndarray) -> list[str]:
        """The first set of columns, the target among them, that are linearly dependent."""
        names = list(self.schema["features"])
        if "unit" in self.schema:
            inputs = np.column_stack([inputs, (targets - self.schema["offset"]) / self.schema["unit"]])
            names.append(self.schema["target"])
        gram = inputs.T @ inputs / len(inputs)
        factor, failed_at = lapack.dpotrf(gram)
        pivots = factor.diagonal()[: failed_at - 1 if failed_at else None]
        last = next((index for index, pivot in enumerate(pivots) if pivot < 1e-6), len(pivots))
        if last == len(names):
            return []
        weights = np.linalg.lstsq(gram[:last, :last], gram[:last, last])[0] if last else []
        return [name for name, weight in zip(names, weights, strict=False) if abs(weight) > 1e-5] + [names[last]]


def _levels(name: str, column: np.ndarray) -> list[Any]:
    levels = sorted(set(column.tolist()))
    if len(levels) > MOST_LEVELS or len(levels) > max(len(column) / 2, 2):
        raise DataError(
            f"Column {name!r} has {len(levels):,} different values in {len(column):,} rows, like an identifier "
            f"(the limit is {MOST_LEVELS}, and half the rows). Leave it out with data.ignore, or group its values."
        )
    return levels


def encoded(column: np.ndarray, levels: list[str] | None) -> list[np.ndarray]:
    """The first level is the reference, and has no column."""
    return [column] if levels is None else [(column == level).astype(float) for level in levels[1:]]


def _check_size(path: Path, rows: int, features: int) -> None:
    if not features:
        raise DataError(f"{path} has no column to predict from.")
    if features > MOST_FEATURES or rows * features > MOST_CELLS:
        raise DataError(
            f"{path} gives {rows:,} rows × {features:,} features. The limits are {MOST_FEATURES} features and "
            f"{MOST_CELLS:,} cells: leave columns out with data.ignore, or write a DataModule."
        )
