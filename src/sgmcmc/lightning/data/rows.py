"""A training set's rows, to be made into batches of our choosing without touching the user's loader."""

import copy
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import islice
from typing import Any, NamedTuple

import torch
from pytorch_lightning.utilities.data import extract_batch_size
from torch import Tensor
from torch.utils._pytree import tree_map
from torch.utils.data import DataLoader, IterableDataset

from sgmcmc.batches import mapped, tensors_in
from sgmcmc.data.tensors import Batches, checksum
from sgmcmc.functional import seeded

MOST_ROWS = 4096  # That are read before the run.
STREAM_ROWS = 512  # Fewer, since they are held in memory.
REPEAT_ROWS = 256  # That must all repeat a value for it to be taken for copies.


class Batch(NamedTuple):
    data: Any
    rows: int

    def copy(self) -> "Batch":
        """A step may pop its labels, or change its inputs in place."""
        return Batch(mapped(Tensor.clone, self.data), self.rows)


@dataclass
class Rows:
    """`indices` are a fixed sample of the rows that are trained on, the same in every run."""

    indices: list[int]
    batch_size: int
    load: Callable[[list[int]], Any]
    collate: Callable[[Any], Any] = lambda batch: batch
    transferred: bool = False  # Whether they have been through the batch-transfer hooks.

    def batches(self, most_rows: int | None = None) -> list[list[int]]:
        indices = self.indices[:most_rows]
        return [indices[start : start + self.batch_size] for start in range(0, len(indices), self.batch_size)]

    @cached_property
    def repeated(self) -> set[int]:
        """The places of the tensors in which every item repeats one value, as it does a label for each of its views.

        The value must vary between items enough that equal labels cannot be a coincidence.
        """
        values: dict[int, list[str]] = {}
        with seeded(0):
            for number, row in enumerate(self.indices[:REPEAT_ROWS]):
                tensors = dict(enumerate(tensors_in(self.load([row]))))
                values = {
                    place: [*values.get(place, []), checksum(tensors[place][0])]
                    for place in (values if number else tensors)
                    if place in tensors and _repeats(tensors[place])
                }
                if not values:
                    break
        return {place for place, seen in values.items() if len(seen) - max(Counter(seen).values()) >= 8}


def _repeats(tensor: Tensor) -> bool:
    is_dense = tensor.layout == torch.strided and not tensor.is_nested
    return is_dense and tensor.shape[:1] > (1,) and bool((tensor == tensor[0]).all())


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


def guessed_rows(batch: Any) -> int:
    """From the first axis, where nothing shows which axis holds the rows."""
    try:
        return extract_batch_size(batch)
    except Exception:  # It has no tensor, so batches count equally.
        return 1
