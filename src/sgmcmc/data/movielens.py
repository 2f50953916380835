"""MovieLens ratings (GroupLens; Harper and Konstan 2015), in five folds."""

from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch

from sgmcmc.data.downloads import downloading
from sgmcmc.data.tensors import Split, TensorData, shuffled_rows
from sgmcmc.errors import DataError, check_choice
from sgmcmc.limits import check_limits

FOLDS = 5


class Release(NamedTuple):
    url: str
    md5: str
    file: str
    ratings: int


_HOME = "https://files.grouplens.org/datasets/movielens"
RELEASES = {
    "1m": Release(f"{_HOME}/ml-1m.zip", "c4d9eecfca2ab87c1945afe126590906", "ml-1m/ratings.dat", 1_000_209),
    "100k": Release(f"{_HOME}/ml-100k.zip", "0e33842e24a9c977be4e0107933c0723", "ml-100k/u.data", 100_000),
}


class MovieLens(TensorData):
    """Fold number `fold` tests. Of the other ratings, the fraction `holdout` validates and the rest train.

    Inputs are a user's and a film's place among those seen in training, or −1.
    """

    def __init__(
        self, data_dir: str = "data", batch_size: int = 4000, release: str = "1m", fold: int = 0, holdout: float = 0.01
    ) -> None:
        super().__init__(batch_size)
        check_choice("release", release, RELEASES)
        check_choice("fold", fold, range(FOLDS))
        check_limits(holdout=holdout)
        self.root, self.release = Path(data_dir).expanduser(), RELEASES[release]
        self.fold, self.holdout = fold, holdout

    def load(self) -> dict[str, Split]:
        table = self._read()
        table = table[np.lexsort((table[:, 1], table[:, 0]))]  # The split must not depend on the file's order.
        folds = list(shuffled_rows(len(table)).tensor_split(FOLDS))
        test, rest = folds.pop(self.fold), torch.cat(folds)
        held = round(self.holdout * len(rest))
        val, train = rest[:held], rest[held:]
        seen = [np.unique(table[train.numpy(), column]) for column in (0, 1)]
        pairs = np.stack([places(table[:, column], seen[column]) for column in (0, 1)], axis=1)
        data = Split(torch.from_numpy(pairs), torch.from_numpy(table[:, 2]).float())
        mean = float(table[train.numpy(), 2].mean())
        self.schema = {"user_ids": seen[0].tolist(), "film_ids": seen[1].tolist(), "mean": mean}
        return {"train": data.take(train), "val": data.take(val), "test": data.take(test)}

    def _read(self) -> np.ndarray:
        path = self.root / self.release.file
        try:
            if not path.exists():
                self._download()
            lines = path.read_text(encoding="utf-8-sig").replace("::", " ").splitlines()
            table = np.loadtxt(lines, dtype=np.int64, usecols=(0, 1, 2), ndmin=2)
            if len(table) != self.release.ratings:
                raise ValueError(f"it has {len(table):,} ratings, not {self.release.ratings:,}")
        except (OSError, RuntimeError, ValueError) as error:
            raise DataError(
                f"Cannot read or download {path} ({error}).\nUnpack {self.release.url} in {self.root}."
            ) from error
        return table

    def _download(self) -> None:
        from torchvision.datasets.utils import download_and_extract_archive

        with downloading(self.root):
            if not (self.root / self.release.file).exists():
                download_and_extract_archive(self.release.url, self.root, md5=self.release.md5)


def places(ids: np.ndarray, known: np.ndarray) -> np.ndarray:
    """Each id's place in the sorted `known`, or −1."""
    place = np.searchsorted(known, ids).clip(max=len(known) - 1)
    return np.where(known[place] == ids, place, -1)
