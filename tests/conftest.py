import logging
import os

import pytest
import torch
from hypothesis import settings

from sgmcmc.data import images, movielens
from sgmcmc.data.tensors import Split

settings.register_profile("quick", max_examples=60, derandomize=True, deadline=None, database=None)
settings.load_profile("quick")
os.environ["OMP_NUM_THREADS"] = "1"  # Tests run side by side, and so do the processes that they start.
torch.set_num_threads(1)
for name in ("pytorch_lightning", "lightning.pytorch"):
    logging.getLogger(f"{name}.utilities.rank_zero").setLevel(logging.ERROR)


@pytest.fixture(autouse=True)
def own_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    torch.manual_seed(0)


@pytest.fixture
def small_data(monkeypatch):
    """A few random images and ratings in place of the downloads."""

    def read_images(self, train):
        random = torch.Generator().manual_seed(int(train))
        shape = (1, 28, 28) if "MNIST" in self.source else (3, 32, 32)
        return Split(torch.randint(256, (12, *shape), generator=random, dtype=torch.uint8), torch.arange(12) % 10)

    monkeypatch.setattr(images._Images, "_read", read_images)
    monkeypatch.setattr(images, "VALIDATION", 4)
    table = torch.cartesian_prod(torch.arange(60), torch.arange(40))
    monkeypatch.setattr(movielens.MovieLens, "_read", lambda self: torch.cat([table, table[:, :1] % 5 + 1], 1).numpy())


@pytest.fixture
def as_recorded(monkeypatch):
    """The recording runs as it is, without the slow compiler, and must still pass the check against plain steps."""
    monkeypatch.setattr(torch._inductor, "standalone_compile", lambda graph, *arguments, **options: graph)
