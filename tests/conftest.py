import logging
import os

import pytest
import torch
from hypothesis import settings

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
