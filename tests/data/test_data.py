import functools
import gzip
import hashlib
import http.server
import os
import socket
import struct
import threading
import zipfile
from pathlib import Path

import numpy as np
import pytest
import torch
from helpers import real_data
from torchvision import datasets

from sgmcmc import GaussianGamma
from sgmcmc.data import movielens
from sgmcmc.data.downloads import offline
from sgmcmc.data.images import CIFAR10, MNIST, FashionMNIST, crop_and_flip
from sgmcmc.errors import DataError
from sgmcmc.zoo.pmf import pmf


@pytest.fixture
def server(tmp_path, monkeypatch):
    """A folder served on loopback, at the address returned."""
    (tmp_path / "served").mkdir()
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    handler = functools.partial(http.server.SimpleHTTPRequestHandler, directory=tmp_path / "served")
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), handler) as serving:
        threading.Thread(target=serving.serve_forever, daemon=True).start()
        yield f"http://127.0.0.1:{serving.server_port}/"
        serving.shutdown()


def six_blank_images(name):
    images, labels = struct.pack(">4I", 2051, 6, 28, 28) + bytes(6 * 784), struct.pack(">2I", 2049, 6) + bytes(6)
    return gzip.compress(images if "images" in name else labels)


def md5(path):
    return hashlib.md5(Path(path).read_bytes()).hexdigest()


def test_mnist_is_downloaded_once_and_damage_names_the_files(server, monkeypatch):
    monkeypatch.setattr(datasets.MNIST, "mirrors", [server])
    monkeypatch.setattr("sgmcmc.data.images.VALIDATION", 2)
    with pytest.raises(DataError, match=r"(?s)Cannot read or download MNIST.*data/MNIST/raw.*train-images-idx3"):
        MNIST("data").setup()
    names = [name for name, _ in datasets.MNIST.resources]
    for name in names:
        Path("served", name).write_bytes(six_blank_images(name))
    monkeypatch.setattr(datasets.MNIST, "resources", [(name, md5(f"served/{name}")) for name in names])
    assert [split.inputs.shape for split in MNIST("data").load().values()] == [(n, 1, 28, 28) for n in (4, 2, 6)]
    Path("data/MNIST/raw/train-images-idx3-ubyte").write_bytes(struct.pack(">4I", 2051, 6, 28, 28))
    with pytest.raises(DataError, match="Empty data/MNIST/raw"):
        MNIST("data").setup()


def test_offline_nothing_is_fetched_and_zipped_files_are_enough(server, monkeypatch):
    monkeypatch.setattr(datasets.FashionMNIST, "mirrors", [server])
    with offline():
        with pytest.raises(DataError, match=r"(?s)downloads nothing.*data/FashionMNIST/raw"):
            FashionMNIST("data").test_images()
        Path("data/FashionMNIST/raw").mkdir(parents=True)
        for name, _ in datasets.FashionMNIST.resources:
            Path("data/FashionMNIST/raw", name).write_bytes(six_blank_images(name))
        assert FashionMNIST("data").test_images().shape == (6, 1, 28, 28)


def test_a_server_that_says_nothing_is_given_up_on(monkeypatch):
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    monkeypatch.setattr("sgmcmc.data.downloads.TIMEOUT", 0.1)
    with socket.create_server(("127.0.0.1", 0)) as silent:
        monkeypatch.setattr(datasets.MNIST, "mirrors", [f"http://127.0.0.1:{silent.getsockname()[1]}/"])
        with pytest.raises(DataError, match="timed out"):
            MNIST("data").setup()


def test_a_missing_cifar10_says_what_goes_where(server, monkeypatch):
    monkeypatch.setattr(datasets.CIFAR10, "url", f"{server}cifar-10-python.tar.gz")
    with pytest.raises(DataError, match=r"Put cifar-10-python\.tar\.gz from .* in data"):
        CIFAR10("data").setup()


@pytest.fixture
def ratings(server, monkeypatch):
    random = np.random.default_rng(0)
    pairs = [(user, film) for user in range(1, 21) for film in range(1, 16)] + [(99, 1)]
    lines = [f"{user}::{film}::{random.integers(1, 6)}::0" for user, film in pairs]
    with zipfile.ZipFile("served/ml-1m.zip", "w") as archive:
        archive.writestr("ml-1m/ratings.dat", "\n".join(lines))
    release = movielens.Release(f"{server}ml-1m.zip", md5("served/ml-1m.zip"), "ml-1m/ratings.dat", len(lines))
    monkeypatch.setitem(movielens.RELEASES, "1m", release)
    return lines


def test_movielens_folds_partition_the_ratings_whatever_the_files_order(ratings):
    folds = [movielens.MovieLens("data", fold=fold, holdout=0.1).load() for fold in range(5)]
    assert sum(len(splits["test"]) for splits in folds) == len(ratings) == sum(map(len, folds[0].values()))
    assert sum((splits["test"].inputs < 0).sum() for splits in folds) == 1  # User 99's only rating.
    Path("data/ml-1m/ratings.dat").write_text("\ufeff" + "\r\n".join(reversed(ratings)) + "\r\n\r\n", encoding="utf-8")
    assert movielens.MovieLens("data", holdout=0.1).load()["train"].fingerprint() == folds[0]["train"].fingerprint()
    Path("data/ml-1m/ratings.dat").write_text("\n".join(ratings[:-1]))
    with pytest.raises(DataError, match="300 ratings, not 301"):
        movielens.MovieLens("data").load()


def test_a_download_with_the_wrong_checksum_is_refused(ratings):
    Path("served/ml-1m.zip").write_bytes(b"something else")
    with pytest.raises(DataError, match=r"(?s)corrupted.*Unpack"):
        movielens.MovieLens("data").load()


def test_an_unseen_user_gets_the_priors_prediction():
    model = pmf({"user_ids": [1, 2, 3], "film_ids": [1, 2], "mean": 3.5}, GaussianGamma(), GaussianGamma()).eval()
    torch.nn.init.normal_(model.network.item_bias), torch.nn.init.normal_(model.network.user_bias)
    expected = [model.network.item_bias[1].item(), model.network.user_bias[2].item(), 0]
    assert model(torch.tensor([[-1, 1], [2, -1], [-1, -1]])).tolist() == expected


def test_crop_and_flip_gives_every_shift_and_mirror_of_the_image():
    image = torch.arange(1, 49, dtype=torch.uint8).view(1, 3, 4, 4)
    padded = torch.nn.functional.pad(image[0], [1] * 4)
    crops = [padded[:, top : top + 4, left : left + 4] for top in range(3) for left in range(3)]
    expected = torch.stack(crops + [crop.flip(2) for crop in crops])
    assert torch.equal(crop_and_flip(image.expand(400, -1, -1, -1), margin=1).unique(dim=0), expected.unique(dim=0))


@real_data
@pytest.mark.parametrize(
    ("kind", "sizes"),
    [
        (MNIST, [50_000, 10_000, 10_000]),
        (CIFAR10, [40_000, 10_000, 10_000]),
        (movielens.MovieLens, [792_165, 8_002, 200_042]),
    ],
)
def test_the_real_splits(kind, sizes):
    assert list(map(len, kind(os.environ["SGMCMC_DATA"]).load().values())) == sizes
