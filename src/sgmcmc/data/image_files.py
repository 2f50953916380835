"""Users' image files as the pixels that a model was trained on."""

import warnings
from collections.abc import Iterator
from pathlib import Path

import numpy as np
from PIL import Image, ImageOps, UnidentifiedImageError

from sgmcmc.errors import DataError

MOST_PIXELS = 5 * 10**7


def read_images(paths: list[Path], channels: int, size: int) -> tuple[dict[Path, np.ndarray], list[str]]:
    """The images, and a line for each thing in a folder that is left out. A file given by name must be read."""
    images, left_out = {}, []
    for path in paths:
        for file in _contents(path) if path.is_dir() else [path]:
            try:
                images[file] = _pixels(file, channels, size)
            except (OSError, ValueError, SyntaxError, Image.DecompressionBombError) as error:
                reason = (
                    "it is in no image format that Pillow reads" if type(error) is UnidentifiedImageError else error
                )
                if file == path:
                    raise DataError(f"{file} cannot be read as an image: {reason}.") from error
                left_out.append(f"Left out {file}: {'it is a hidden or linked folder' if file.is_dir() else reason}.")
    if not images:
        raise DataError("\n".join([f"There are no images in {', '.join(map(str, paths))}.", *left_out[:10]]))
    return images, left_out


def _contents(folder: Path) -> Iterator[Path]:
    """Hidden files are nobody's pictures. A hidden or linked folder is not entered, and comes as itself."""
    for path in sorted(folder.iterdir()):
        hidden = path.name.startswith(".")
        if path.is_dir():
            yield from [path] if hidden or path.is_symlink() else _contents(path)
        elif not hidden:
            yield path


def _pixels(path: Path, channels: int, size: int) -> np.ndarray:
    """Upright, on black where it is transparent, cropped to a square and scaled."""
    with warnings.catch_warnings(action="ignore", category=Image.DecompressionBombWarning), Image.open(path) as stored:
        stored.draft(None, (2500, 2500))  # A large JPEG is decoded at a fraction of its size.
        if stored.width * stored.height > MOST_PIXELS:
            raise ValueError(f"it has {stored.width:,} × {stored.height:,} pixels, and the limit is {MOST_PIXELS:,}")
        deep = ";16" in str(stored.tile)  # Pillow cuts colour to eight bits as it decodes.
        image = ImageOps.exif_transpose(stored)
    if image.mode.startswith(("I", "F")):  # `convert` would clip these.
        image = Image.fromarray(_eight_bits(np.asarray(image), 1 if image.mode == "F" else 2**16 - 1))
    elif deep:
        _eight_bits(np.asarray(image.convert("RGB")), 255)
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "black"), image.convert("RGBA"))
    return np.asarray(ImageOps.fit(image.convert("L" if channels == 1 else "RGB"), (size, size)))


def _eight_bits(values: np.ndarray, white: int) -> np.ndarray:
    """Twelve bits stored in sixteen cannot be told from a dark picture, so neither is guessed at."""
    low, high = values.min(), values.max()
    if not 0 <= low <= high <= white or (white > 1 and 0 < high < white / 4):
        raise ValueError(f"its values run from {low:g} to {high:g} where white is {white}; save it with eight bits")
    return ((values * 255).round() if white == 1 else values // (white // 255)).astype(np.uint8)
