"""MNIST and CIFAR-10 through torchvision, as bytes in channels-last order."""

import gzip
import os
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from sgmcmc.data.downloads import downloading
from sgmcmc.data.tensors import Split, TensorData, shuffled_rows
from sgmcmc.errors import DataError

VALIDATION = 10_000


class _Images(TensorData):
    source: str
    shape: tuple[int, int]  # Channels, and pixels a side.
    classes: Sequence[str]

    def __init__(self, data_dir: str = "data", batch_size: int = 64) -> None:
        super().__init__(batch_size)
        self.root = Path(data_dir).expanduser()
        self.schema = {"image": list(self.shape), "classes": list(self.classes)}

    def _read(self, train: bool) -> Split:
        from torchvision import datasets

        kind = getattr(datasets, self.source)
        try:
            try:
                self._unzip()
                data = kind(self.root, train)
            except RuntimeError:  # Not there, or not whole.
                with downloading(self.root):
                    data = kind(self.root, train, download=True)
        except Exception as error:  # torchvision's readers fail in many ways on a damaged file.
            reason = " ".join(str(error).split()) or type(error).__name__
            raise DataError(f"Cannot read or download {self.source} ({reason}).\n{self._remedy(kind)}") from error
        images = torch.as_tensor(data.data)
        images = images.unsqueeze(1) if images.ndim == 3 else images.contiguous().permute(0, 3, 1, 2)
        return Split(images, torch.as_tensor(data.targets))

    def _unzip(self) -> None:
        """Files that were put there by hand. torchvision unzips only what has its own mirror's checksum."""
        for packed in (self.root / self.source / "raw").glob("*-ubyte.gz"):
            if not packed.with_suffix("").exists():
                with suppress(EOFError, gzip.BadGzipFile):  # A download that broke off, or is under way.
                    content, partial = gzip.decompress(packed.read_bytes()), packed.with_suffix(f".{os.getpid()}")
                    partial.write_bytes(content)
                    partial.replace(packed.with_suffix(""))

    def _remedy(self, kind: Any) -> str:
        raise NotImplementedError


class MNIST(_Images):
    """The first 50,000 training images train, and the last 10,000 validate."""

    source, shape, classes = "MNIST", (1, 28), "0123456789"

    def load(self) -> dict[str, Split]:
        data = self._read(train=True)
        rows = torch.arange(len(data))
        return {"train": data.take(rows[:-VALIDATION]), "val": data.take(rows[-VALIDATION:]), "test": self._read(False)}

    def _remedy(self, kind: Any) -> str:
        names = ", ".join(name for name, _ in kind.resources)
        folder = self.root / self.source / "raw"
        return f"Empty {folder} and put these files from {kind.mirrors[0]} in it: {names}."


class FashionMNIST(MNIST):
    """Clothes in MNIST's format (Xiao, Rasul and Vollgraf 2017): what a model of digits should be unsure of."""

    source = "FashionMNIST"

    def test_images(self) -> Tensor:
        return self._read(train=False).inputs


class CIFAR10(_Images):
    """40,000 images train and 10,000 validate. `augment` crops and flips each batch on its device."""

    source, shape = "CIFAR10", (3, 32)
    classes = ("airplane", "automobile", "bird", "cat", "deer", "dog", "frog", "horse", "ship", "truck")

    def __init__(self, data_dir: str = "data", batch_size: int = 64, augment: bool = False) -> None:
        super().__init__(data_dir, batch_size)
        self.augment = augment

    def load(self) -> dict[str, Split]:
        data = self._read(train=True)
        rows = shuffled_rows(len(data))
        train = replace(data.take(rows[:-VALIDATION]), augment=crop_and_flip if self.augment else None)
        return {"train": train, "val": data.take(rows[-VALIDATION:]), "test": self._read(train=False)}

    def _remedy(self, kind: Any) -> str:
        return f"Put {kind.filename} from {kind.url} in {self.root}."


def crop_and_flip(images: Tensor, margin: int = 4) -> Tensor:
    """Shift each image by up to `margin` pixels each way, padding with black, and mirror half of them."""
    count, _, height, width = images.shape
    device = images.device
    top, left = torch.randint(2 * margin + 1, (2, count, 1), device=device)
    rows, columns = top + torch.arange(height, device=device), left + torch.arange(width, device=device)
    columns = torch.where(torch.rand(count, 1, device=device) < 0.5, columns, columns.flip(1))
    padded = functional.pad(images, [margin] * 4).permute(0, 2, 3, 1)
    image = torch.arange(count, device=device)[:, None, None]
    return padded[image, rows[:, :, None], columns[:, None, :]].permute(0, 3, 1, 2)
