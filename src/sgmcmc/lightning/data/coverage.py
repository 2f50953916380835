"""Which rows a loader serves, how often and in what order. Each must count once, and a batch must be a fair sample."""

import copy
from collections import Counter
from collections.abc import Sequence, Sized
from dataclasses import dataclass
from itertools import islice
from typing import Any

import numpy as np
import torch
from torch.utils import data as torch_data
from torch.utils._pytree import tree_leaves
from torch.utils.data import DataLoader

from sgmcmc.data.tensors import Batches
from sgmcmc.errors import SettingError
from sgmcmc.functional import seeded
from sgmcmc.lightning.data.loaders import index_sampler, is_unshuffled, tensors_of
from sgmcmc.lightning.data.rows import load_items

BLOCKS = 8  # Of consecutive rows, which are compared to see whether the rows are sorted.


@dataclass
class Coverage:
    rows: Sequence[int]  # Those that are trained on, over all ranks. Empty if the loader does not show them.
    batch_size: float | None = None  # The mean, in one process.
    order: Sequence[int] | None = None  # If it is the same in every epoch.
    reweighted: str | None = None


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
        return Coverage(whole, size, whole if is_unshuffled(loader) else None)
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
    if len(first) < len(whole) and torch.distributed.is_initialized() and not batch_size:
        return Coverage([], size)  # It may be one rank's share.
    if first.keys() == second.keys():
        return Coverage(sorted(first), size, order)
    if len(whole) - len(first) < size:  # It drops a short last batch.
        return Coverage(whole, size)
    return Coverage(whole, size, reweighted=f"{name}, which picks {len(first):,} of {len(whole):,} rows in an epoch,")


def refuse_sorted(loader: DataLoader, order: Sequence[int], step_rows: float) -> None:
    """An analysis of variance of each column, between stretches of the epoch that are a step long or more."""
    blocks = min(BLOCKS, round(len(order) / step_rows))
    if blocks < 2:
        return
    places, columns = _columns(loader, order)
    columns = columns[:, np.isfinite(columns).all(0) & (columns.std(0) > 0)]
    block = places * blocks // len(order)
    standard = (columns - columns.mean(0)) / columns.std(0)
    between = sum(standard[block == which].sum(0) ** 2 / (block == which).sum() for which in np.unique(block))
    # A row's own number is sorted, but it is no datum.
    numbering = (np.diff(columns, axis=0) == np.diff(np.asarray(order)[places])[:, None]).all(0)
    if np.any(between * ~numbering > 24 + 6 * (blocks - 1)):  # Chance gives about blocks − 1.
        raise SettingError(
            "The loader does not shuffle, and its rows are sorted or grouped: one stretch of the epoch differs from "
            "another far more than chance allows. The chain would follow each stretch in turn. Pass shuffle=True."
        )


def _columns(loader: DataLoader, order: Sequence[int]) -> tuple[np.ndarray, np.ndarray]:
    """Evenly spaced places in the epoch, and the numbers of the rows there. A large tensor stands as its mean."""

    def numbers(item: Any) -> list[np.ndarray]:
        leaves = tree_leaves(dict(item) if hasattr(item, "keys") else item)
        kept = [leaf for leaf in leaves if isinstance(leaf, int | float | np.number | np.ndarray | torch.Tensor)]
        tensors = [torch.as_tensor(leaf) for leaf in kept if getattr(getattr(leaf, "dtype", 0), "kind", "f") in "fiub"]
        return [tensor.detach().to_dense().cpu().double().flatten().numpy() for tensor in tensors]

    with seeded(0):
        size = sum(map(len, numbers(load_items(loader.dataset, [order[0]])[0])))
        count = min(len(order), max(64, min(4096 if tensors_of(loader) else 512, 2**22 // max(size, 1))))
        places = np.linspace(0, len(order) - 1, count).astype(int)
        items = [numbers(item) for item in load_items(loader.dataset, [order[place] for place in places])]
    if len({len(item) for item in items}) > 1:  # Lists of different lengths.
        items = [[np.concatenate([np.zeros(1), *item]).mean(keepdims=True), *item[-1:]] for item in items]
    fields = [
        np.stack(field) if {len(x) for x in field} == {len(field[0])} and len(field[0]) <= 64 else _means(field)
        for field in zip(*items, strict=False)
    ]
    return places, np.concatenate([np.zeros((count, 0)), *fields], 1)


def _means(field: Sequence[np.ndarray]) -> np.ndarray:
    return np.array([[values.sum() / max(len(values), 1)] for values in field])
