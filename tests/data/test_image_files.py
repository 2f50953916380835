from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from sgmcmc.data.image_files import read_images
from sgmcmc.errors import DataError

PIXELS = np.add.outer(np.arange(28) * 8, np.arange(28)).astype(np.uint8)


def test_what_a_folder_holds_besides_images_is_left_out_and_named():
    Path("photos/.ipynb_checkpoints").mkdir(parents=True)
    for name in ("a.png", "no ending", "scan.pdf", ".ipynb_checkpoints/a.png"):
        Image.fromarray(PIXELS).save(f"photos/{name}", "PDF" if "pdf" in name else "PNG")
    Path("photos/b.heic").write_bytes(b"\0\0\0\x18ftypheic")
    images, left_out = read_images([Path("photos")], 1, 28)
    assert [path.name for path in images] == ["a.png", "no ending"]
    assert all(name in line for name, line in zip([".ipynb_checkpoints", "b.heic", "scan.pdf"], left_out, strict=True))


def test_floats_from_0_to_1_are_black_to_white():
    Image.fromarray(PIXELS / np.float32(255)).save("a.tiff")
    assert np.array_equal(read_images([Path("a.tiff")], 1, 28)[0][Path("a.tiff")], PIXELS)


@pytest.mark.parametrize(("name", "values"), [("a.png", PIXELS * np.uint16(16)), ("a.tiff", PIXELS - np.float32(9))])
def test_a_range_that_does_not_say_what_white_is_is_named(name, values):
    Image.fromarray(values).save(name)
    with pytest.raises(DataError, match=f"from {values.min():g} to {values.max():g}"):
        read_images([Path(name)], 1, 28)


def test_a_huge_image_is_refused_before_it_is_decoded():
    Image.new("1", (13_000, 13_000)).save("huge.png")
    Path("huge.png").write_bytes(Path("huge.png").read_bytes()[:200])  # Decoding would fail otherwise.
    with pytest.raises(DataError, match="13,000 × 13,000 pixels"):
        read_images([Path("huge.png")], 1, 28)
