"""Which rows a loader serves, how often and in what order. Each must count once."""

import copy
from collections import Counter
from collections.abc import Sequence, Sized
from dataclasses import dataclass
from itertools import islice
from typing import Any

import torch
from torch.utils import data as torch_data
from torch.utils.data import DataLoader

from sgmcmc.data.tensors import Batches
from sgmcmc.functional import seeded
from sgmcmc.lightning.data.loaders import index_sampler, is_divided_by_lightning, is_unshuffled


@dataclass
class Coverage:
    rows: Sequence[int]  # Those that are trained on, over all ranks. Empty if the loader does not show them.
    batch_size: float | None = None  # The mean, in one process.
    order: Sequence[int] | None = None  # If it is the same in every epoch.
    reweighted: str | None = None  # What makes some rows count more than others, if anything does.


def coverage_of(loader: Any) -> Coverage:
    if isinstance(loader, Batches):
        return Coverage(range(len(loader.split)), loader.batch_size)
    if not (isinstance(loader, DataLoader) and loader.batch_sampler is not None and isinstance(loader.dataset, Sized)):
        return Coverage([], getattr(loader, "batch_size", None))
    whole, sampler = range(len(loader.dataset)), index_sampler(loader)
    if isinstance(loader.dataset, torch_data.IterableDataset):  # Under DDP its length may be one rank's share.
        return Coverage([] if torch.distributed.is_initialized() else whole, loader.batch_size)
    if type(loader.batch_sampler) is not torch_data.BatchSampler:
        return _observed(loader, loader.batch_sampler, None)
    size = loader.batch_sampler.batch_size
    if type(sampler) is torch_data.RandomSampler:
        return Coverage(range(len(sampler.data_source)), size)
    if type(sampler) is torch_data.DistributedSampler:
        rows = range(len(sampler.dataset))  # type: ignore[arg-type]
        return Coverage(rows, size, rows if is_unshuffled(loader) else None)
    if isinstance(sampler, torch_data.WeightedRandomSampler):
        return Coverage(whole, size, reweighted="A WeightedRandomSampler" if sampler.weights.diff().any() else None)
    if type(sampler) is torch_data.SequentialSampler:
        return Coverage(range(len(sampler)), size, range(len(sampler)))
    return _observed(loader, sampler, size)


def _observed(loader: DataLoader, sampler: Any, batch_size: int | None) -> Coverage:
    """From two epochs of a copy of a sampler that could do anything. With no `batch_size` it yields batches."""
    whole, name = range(len(loader.dataset)), f"The loader's {type(sampler).__name__}"  # type: ignore[arg-type]
    try:
        sampler = copy.deepcopy(sampler, {id(loader.dataset): loader.dataset})
        epochs = []
        for epoch in range(3):
            getattr(sampler, "set_epoch", lambda epoch: None)(epoch)
            with seeded(epoch):
                served = list(islice(sampler, 4 * len(whole) + 1))
            epochs.append([int(row) for row in (served if batch_size else (r for batch in served for r in batch))])
    except (TypeError, ValueError):  # It cannot be copied, or its keys are no row numbers.
        return Coverage([], batch_size)
    del epochs[0]  # A sampler that has been resumed serves only the rest of it.
    first, second = map(Counter, epochs)
    size = batch_size or len(epochs[1]) / max(len(served), 1)
    order = epochs[0] if epochs[0] == epochs[1] else None
    if len(set(first.values())) > 1:
        return Coverage(whole, size, reweighted=f"{name}, which serves some rows more often than others,")
    if len(first) < len(whole) and torch.distributed.is_initialized() and not is_divided_by_lightning(loader):
        return Coverage([], size)  # It may be one rank's share.
    if first.keys() == second.keys():
        return Coverage(sorted(first), size, order)
    if len(whole) - len(first) < size:  # It drops a short last batch.
        return Coverage(whole, size)
    return Coverage(whole, size, reweighted=f"{name}, which picks {len(first):,} of {len(whole):,} rows in an epoch,")
