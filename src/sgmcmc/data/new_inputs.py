"""New inputs from files, encoded as a run's training data were."""

from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image, ImageOps
from torch import Tensor

from sgmcmc.data.csv_file import CsvFile
from sgmcmc.data.movielens import places
from sgmcmc.data.table import encoded
from sgmcmc.errors import DataError

Inputs = tuple[Tensor, dict[str, list[str]]]  # And the text that identifies each row.


def read_inputs(schema: dict[str, Any], paths: list[Path]) -> Inputs:
    if "image" in schema:
        return _images(paths, *schema["image"])
    if "features" not in schema and "user_ids" not in schema:
        raise DataError("Only the bundled models predict from files. For others, use Posterior.predict in Python.")
    if len(paths) > 1:
        raise DataError("This model takes one table.")
    columns = (
        {"user": None, "film": None}
        if "user_ids" in schema
        else schema.get("columns") or dict.fromkeys(schema["features"])
    )
    file = CsvFile(paths[0], *columns)
    values = {
        name: _column(file, own, columns[name]) for name, own in zip(columns, file.find_all(columns), strict=True)
    }
    if "user_ids" in schema:
        inputs = np.column_stack([places(values[name], np.array(schema[f"{name}_ids"])) for name in columns])
    else:
        inputs = np.column_stack([part for name, levels in columns.items() for part in encoded(values[name], levels)])
        inputs = (inputs - schema["means"]) / schema["scales"]
    return torch.from_numpy(inputs), {name: file.cells(name).tolist() for name in file.names}


def _column(file: CsvFile, name: str, levels: list[str] | None) -> np.ndarray:
    values = file.column(name) if levels is None else file.texts(name)
    for row, value in enumerate(values if values.dtype == object else [], 1):
        if value not in (levels or []):
            fault = f"was not seen in training, which had: {', '.join(levels)}" if levels else "is not a number"
            raise DataError(f"{file.path}, row {row} below the header, column {name!r}: {value!r} {fault}.")
    return values


def _images(paths: list[Path], channels: int, size: int) -> Inputs:
    suffixes = Image.registered_extensions()
    found = [
        file
        for path in paths
        for file in (
            sorted(p for p in path.rglob("[!.]*") if p.suffix.lower() in suffixes) if path.is_dir() else [path]
        )
    ]
    if not found:
        raise DataError(f"There are no image files in {', '.join(map(str, paths))}.")
    pixels = np.stack([_image(file, channels, size) for file in found]).reshape(-1, size, size, channels)
    return torch.from_numpy(pixels).permute(0, 3, 1, 2), {"file": list(map(str, found))}


def _image(path: Path, channels: int, size: int) -> np.ndarray:
    """Upright, on black where it is transparent, cropped to a square and scaled."""
    try:
        with Image.open(path) as stored:
            image = ImageOps.exif_transpose(stored)
            if image.mode.startswith("I"):  # Sixteen bits, which `convert` would clip.
                image = Image.fromarray((np.asarray(image) // 257).astype(np.uint8))
            image = Image.alpha_composite(Image.new("RGBA", image.size, "black"), image.convert("RGBA"))
    except (OSError, ValueError, Image.DecompressionBombError) as error:
        raise DataError(f"{path} cannot be read as an image: {error}") from error
    return np.asarray(ImageOps.fit(image.convert("L" if channels == 1 else "RGB"), (size, size)))
