"""The batches on which a run is scored and judged."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import islice
from typing import Any

import torch
from torch.utils.data import DataLoader, DistributedSampler, IterableDataset, RandomSampler, WeightedRandomSampler

from sgmcmc.data.tensors import Split, TensorData, shuffled_rows
from sgmcmc.functional import seeded
from sgmcmc.lightning import private
from sgmcmc.lightning.data.loaders import as_split, index_sampler

TRAIN_SCORED = 1000  # Training data on which the train metrics are computed.


def held_out(trainer: Any, train: Split | None, device: torch.device) -> dict[str, Any]:
    """In a fixed order, and never divided among ranks. Tensors are kept on `device`. Of several loaders, the first."""
    batches: dict[str, Any] = {}
    if isinstance(trainer.datamodule, TensorData):
        splits = trainer.datamodule.splits
        batches = {name: part.to(device).chunks() for name, part in splits.items() if name != "train"}
    elif (loader := _first(private.given_validation_loader(trainer))) is not None:
        limit = trainer.limit_val_batches or 1.0  # Resident data switch Lightning's own validation off.
        if isinstance(limit, int) or limit < 1:
            batches["val"] = _First(_in_order(loader), limit if isinstance(limit, int) else int(limit * len(loader)))
        else:
            batches["val"] = split.to(device).chunks() if (split := as_split(loader)) else _in_order(loader)
    if train and "val" in batches:
        rows = shuffled_rows(len(train))[:TRAIN_SCORED].to(train.targets.device)
        batches["train"] = train.take(rows).to(device).chunks()
    return batches


@dataclass
class _First:
    batches: Iterable[Any]
    count: int

    def __iter__(self) -> Iterator[Any]:
        return islice(self.batches, max(1, self.count))


def _first(loaders: Any) -> Any:
    """Of one loader, or a list or dict of them."""
    if isinstance(loaders, Mapping | list | tuple):
        first = next(iter(loaders.values() if isinstance(loaders, Mapping) else loaders), None)
        return first if first is None or isinstance(first, DataLoader) else loaders  # Or they are batches.
    return None if isinstance(loaders, Iterator) else loaders  # It would be used up before Lightning's validation.


def _in_order(loader: Any) -> Any:
    """A loader of the same rows that serves them in the same order every time."""
    if not isinstance(loader, DataLoader) or isinstance(loader.dataset, IterableDataset):
        return loader
    options: dict[str, Any] = {"collate_fn": loader.collate_fn, "num_workers": loader.num_workers}
    with seeded(0):
        if loader.batch_size:
            return DataLoader(loader.dataset, loader.batch_size, sampler=_rows_served(loader), **options)
        if loader.batch_sampler is None:  # The items are batches already.
            return DataLoader(loader.dataset, None, sampler=list(loader.sampler), **options)
        return DataLoader(loader.dataset, batch_sampler=list(loader.batch_sampler), **options)


def _rows_served(loader: Any) -> Sequence[Any]:
    sampler = index_sampler(loader)
    if isinstance(sampler, RandomSampler):
        return range(len(sampler.data_source))
    if isinstance(sampler, DistributedSampler | WeightedRandomSampler):  # An epoch shows only some of their rows.
        return range(len(loader.dataset))
    return sorted(islice(sampler, len(loader.dataset)))
