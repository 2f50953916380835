"""New inputs from files, encoded as a run's training data were."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from sgmcmc.data.image_files import read_images
from sgmcmc.data.movielens import places
from sgmcmc.data.tables import encoding
from sgmcmc.data.tables.cells import listed
from sgmcmc.data.tables.file import TableFile
from sgmcmc.errors import DataError


@dataclass(frozen=True)
class NewInputs:
    """`inputs` holds the `usable` rows. `labels` is the text of every row, and `notes` say what is left out."""

    inputs: Tensor
    labels: dict[str, list[str]]
    usable: list[bool]
    notes: list[str]


def read_inputs(schema: dict[str, Any], paths: list[Path]) -> NewInputs:
    if "image" in schema:
        return _images(paths, *schema["image"])
    if "features" not in schema and "user_ids" not in schema:
        raise DataError("Only the bundled models predict from files. For others, use Posterior.predict in Python.")
    if len(paths) > 1:
        raise DataError("This model takes one table.")
    return _rows(paths[0], schema)


def _images(paths: list[Path], channels: int, size: int) -> NewInputs:
    images, notes = read_images(paths, channels, size)
    pixels = torch.from_numpy(np.stack(list(images.values())).reshape(-1, size, size, channels))
    return NewInputs(pixels.permute(0, 3, 1, 2), {"file": list(map(str, images))}, [True] * len(images), notes)


def _rows(path: Path, schema: dict[str, Any]) -> NewInputs:
    """MovieLens and the generated data sets have no `columns` in their schemas, and all of theirs are numbers."""
    features = schema.get("features", ["user", "film"])
    schema = {"features": features, "columns": dict.fromkeys(features)} | schema
    names = encoding.used_columns(schema)
    file = TableFile(path, *names)
    values, usable = encoding.read_columns(file, schema, names)
    gaps = listed(name for name, column in values.items() if np.isnan(column).any())
    if not usable.any():
        raise DataError(f"Every row of {file.path} lacks a number, in {gaps}. Such rows were not used in training.")
    if "user_ids" in schema:
        inputs = np.column_stack([places(values[name], np.array(schema[f"{name}_ids"])) for name in names])
    else:
        inputs = encoding.standardised(values, schema)
    notes = list(file.notes)
    if not usable.all():
        notes.append(f"No prediction for {np.sum(~usable):,} of {len(file):,} rows, which lack a number: {gaps}.")
    elif gaps:
        notes.append(f"Missing numbers are filled as in training: {gaps}.")
    labels = {name: column.values().tolist() for name, column in file.columns.items()}
    return NewInputs(torch.from_numpy(inputs[usable]), labels, usable.tolist(), notes)
