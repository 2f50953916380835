"""Every row counts once, whatever serves it; or the loader is refused by name."""

import os
import subprocess
import sys
from pathlib import Path

import pytest
import pytorch_lightning as pl
import torch
from helpers import ROOT, assert_same_draws, bayesian_classifier, class_data, fit
from lightning_fabric.utilities.distributed import DistributedSamplerWrapper
from torch import nn
from torch.utils import data

from sgmcmc import HMC, SGLD, Posterior
from sgmcmc.errors import SettingError
from sgmcmc.lightning.data.coverage import coverage_of

SORTED = (torch.arange(200) < 40).float()
MIXED = SORTED[torch.randperm(200, generator=torch.Generator().manual_seed(0))]


class LogOdds(pl.LightningModule):
    def __init__(self):
        super().__init__()
        self.theta = nn.Parameter(torch.tensor(0.3))

    def training_step(self, batch, index):
        y = batch[0] if isinstance(batch, list) else batch
        return nn.functional.binary_cross_entropy_with_logits(self.theta.expand(y.shape), y)

    def configure_optimizers(self):
        raise AssertionError("their optimiser is never built")


class Served:
    """A batch sampler, from a function that makes an epoch's batches."""

    def __init__(self, batches):
        self.batches = batches

    def __len__(self):
        return len(self.batches())

    def __iter__(self):
        return (batch.tolist() for batch in self.batches())


def run(loader, directory="run", steps=4, lr=0.1, **options):
    return fit(LogOdds(), loader, SGLD(lr), steps=steps, burn_in=0, directory=directory, **options)


@pytest.mark.parametrize(
    "batches",
    [
        lambda: torch.cat([torch.randint(40, (10, 10)), torch.randint(40, 200, (10, 10))], 1),
        lambda: torch.stack([torch.randperm(40), 40 + torch.randperm(160)[:40]], 1).view(4, 20),
    ],
    ids=["oversampling", "undersampling"],
)
def test_a_batch_sampler_that_balances_classes_is_refused_until_it_is_meant(batches):
    loader = data.DataLoader(SORTED, batch_sampler=Served(batches))
    with pytest.raises(SettingError, match=r"Served.*reweight.*generalised=True"):
        run(loader)
    assert run(loader, generalised=True).target["num_data"] == 200


def test_a_sampler_of_the_right_length_that_repeats_rows_is_refused():
    with pytest.raises(SettingError, match="more often"):
        run(data.DataLoader(MIXED, 20, sampler=[*range(150), *range(50)]))


def test_n_is_what_a_batch_sampler_covers():
    loader = data.DataLoader(MIXED.repeat(4), batch_sampler=Served(lambda: torch.randperm(200).view(10, 20)))
    assert run(loader).target["num_data"] == 200


def test_batches_of_different_sizes_count_by_their_rows():
    """With a small step, an epoch's move is the sum of its gradients, however the rows are divided."""
    moves = []
    for sizes in ([100, 100], [10, 190]):
        loader = data.DataLoader(MIXED, batch_sampler=Served(lambda sizes=sizes: torch.arange(200).split(sizes)))
        moves.append(run(loader, f"{sizes[0]}", steps=2, lr=1e-3).draws("theta")[0, -1].item())
    assert moves[0] == pytest.approx(moves[1], abs=2e-6)


@pytest.mark.parametrize(
    "rows",
    [SORTED, data.TensorDataset(SORTED.repeat_interleave(20)), data.TensorDataset(MIXED, torch.linspace(0, 1, 200))],
    ids=["by label", "4,000 by label", "by an input"],
)
def test_sorted_rows_must_be_shuffled(rows):
    with pytest.raises(SettingError, match=r"sorted.*shuffle=True"):
        run(data.DataLoader(rows, 50))
    assert run(data.DataLoader(rows, 50, shuffle=True)).finished


def test_unshuffled_rows_in_no_order_or_in_one_batch_run():
    assert run(data.DataLoader(data.TensorDataset(MIXED, torch.arange(200)), 10)).finished
    one_hot = torch.eye(64)[torch.randint(64, (201,))]  # The last batch is a single row, and unlike any mean.
    assert run(data.DataLoader(data.TensorDataset(torch.ones(201), one_hot), 100), "one-hot").finished
    assert run(data.DataLoader(SORTED, 200), "whole").finished


FIVE = torch.tensor([1.0, 0, 0, 1, 0])
TWO_RANKS = """
import os, pytorch_lightning as pl
from helpers import QUIET
from test_loaders import FIVE, LogOdds, SGLD, data
from sgmcmc import Sampler

for size in (3, 2):
    rows = data.DistributedSampler(FIVE, 2, int(os.environ.get("LOCAL_RANK", 0)), shuffle=False)
    sampler = Sampler(SGLD(0.1), burn_in=0, seed=0, directory=f"ddp{size}", verbose=False)
    trainer = pl.Trainer(max_steps=6, strategy="ddp", devices=2, callbacks=[sampler], **QUIET)
    trainer.fit(LogOdds(), data.DataLoader(FIVE, size, sampler=rows))
"""


@pytest.mark.processes
def test_ddps_repeated_rows_have_no_weight(monkeypatch):
    """The repeated row shares a batch of three, and is alone in a batch of two."""
    monkeypatch.setenv("PYTHONPATH", os.pathsep.join([str(ROOT / "tests"), str(Path(__file__).parent)]))
    Path("theirs.py").write_text(TWO_RANKS)
    subprocess.run([sys.executable, "theirs.py"], check=True, timeout=240)
    for size in (3, 2):
        alone = run(data.DataLoader(FIVE, 2 * size), f"alone{size}", steps=6)
        assert_same_draws(Posterior.load(f"ddp{size}"), alone, rtol=1e-5, atol=1e-6)


class SizedStream(data.IterableDataset):
    def __iter__(self):
        return iter(MIXED.view(50, 4))

    def __len__(self):
        return 50


LAYOUTS = {"time first": lambda rows: torch.stack(rows, 1), "no axis of rows": torch.cat}
UNINDEXED = {
    "a stream": lambda collate: {"loader": data.DataLoader(SizedStream(), 20, collate_fn=collate)},
    "a batch sampler and num_data": lambda collate: {
        "loader": data.DataLoader(
            MIXED.view(50, 4), batch_sampler=Served(lambda: torch.arange(50).split(25)), collate_fn=collate
        ),
        "num_data": 200,
    },
}


@pytest.mark.parametrize("kernel", [SGLD(0.1), HMC(epsilon=0.05, leapfrog_steps=2)], ids=["sgld", "hmc"])
@pytest.mark.parametrize("make", UNINDEXED.values(), ids=UNINDEXED)
@pytest.mark.parametrize("collate", LAYOUTS.values(), ids=LAYOUTS)
def test_a_batchs_first_axis_need_not_be_its_rows(collate, make, kernel):
    found, expected = (
        fit(LogOdds(), kernel=kernel, steps=6, burn_in=0, chains=2, directory=name, **make(layout))
        for name, layout in [("found", collate), ("expected", torch.stack)]
    )
    assert_same_draws(found, expected, rtol=1e-4, atol=1e-5)


PARTS = {
    "a list": list(range(20)),
    "in order": data.SequentialSampler(range(20)),
    "shuffled": data.RandomSampler(range(20)),
}


@pytest.mark.parametrize("sampler", PARTS.values(), ids=PARTS)
def test_only_the_rows_that_a_sampler_serves_are_trained_on_and_scored(sampler):
    model, rows = bayesian_classifier(), class_data()
    loader = data.DataLoader(rows, 10, sampler=sampler)
    posterior = fit(model, loader, SGLD(0.01), steps=4, val=loader)
    assert posterior.target["num_data"] == 20
    assert posterior.summary["metrics"]["val/nll"] == pytest.approx(posterior.score(model, rows[:20])["nll"])


def test_a_sampler_that_may_serve_one_ranks_share_does_not_give_n(monkeypatch):
    loader = data.DataLoader(MIXED, 20, sampler=range(0, 200, 2))
    assert len(coverage_of(loader).rows) == 100
    monkeypatch.setattr(torch.distributed, "is_initialized", lambda: True)
    assert not coverage_of(loader).rows
    assert len(coverage_of(data.DataLoader(MIXED, 20, sampler=DistributedSamplerWrapper(range(100), 2, 0))).rows) == 100
