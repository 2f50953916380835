"""A training set's rows, to be made into batches of our choosing without touching the user's loader."""

import copy
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from itertools import islice
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_map
from torch.utils.data import DataLoader, IterableDataset

from sgmcmc.data.tensors import Batches

MOST_ROWS = 4096  # That are read before the run.
STREAM_ROWS = 512  # Fewer, since they are held in memory.


@dataclass
class Rows:
    """`indices` are a fixed sample of the rows that are trained on, the same in every run."""

    indices: list[int]
    batch_size: int
    load: Callable[[list[int]], Any]
    collate: Callable[[Any], Any] = lambda batch: batch
    transferred: bool = False


def rows_of(loader: Any, used: Sequence[int], batch_size: int) -> Rows | None:
    """`used` lists the rows that the loader serves."""
    order = torch.randperm(len(used), generator=torch.Generator().manual_seed(0))[:MOST_ROWS]
    indices = [used[place] for place in order.tolist()]
    if isinstance(loader, Batches):
        return Rows(indices, batch_size, lambda rows: loader.split.training_batch(torch.tensor(rows)))
    if not (isinstance(loader, DataLoader) and loader.batch_sampler is not None and indices):
        return None
    if isinstance(loader.dataset, IterableDataset):
        items = list(islice(loader.dataset, STREAM_ROWS))
        return Rows(list(range(len(items))), batch_size, lambda rows: [items[row] for row in rows], loader.collate_fn)
    return Rows(indices, batch_size, lambda rows: load_items(loader.dataset, rows), loader.collate_fn)


def load_items(dataset: Any, rows: list[int]) -> Any:
    return dataset.__getitems__(rows) if getattr(dataset, "__getitems__", None) else [dataset[row] for row in rows]


def rows_of_batch(batch: Any, size: int) -> Rows:
    """For a loader that cannot be indexed: the rows of a batch that it has served."""

    def load(rows: list[int]) -> Any:
        if rows == list(range(size)):
            return copy.deepcopy(batch)  # The step may change it.
        plain = dict(batch) if isinstance(batch, Mapping) else batch
        return tree_map(lambda x: x[rows] if isinstance(x, Tensor) and x.shape[:1] == (size,) else x, plain)

    return Rows(list(range(size)), size, load, transferred=True)
