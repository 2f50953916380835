"""A training loader read again, in any order, without touching the pass that Lightning is making over it."""

import copy
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import islice
from typing import Any

from torch.utils.data import BatchSampler, DataLoader, IterableDataset

from sgmcmc.batches import tensors_in
from sgmcmc.data.tensors import Batches
from sgmcmc.errors import SettingError
from sgmcmc.functional import seeded
from sgmcmc.lightning import private
from sgmcmc.lightning.data.coverage import Coverage
from sgmcmc.lightning.data.loaders import tensors_of
from sgmcmc.lightning.data.rows import Batch, guessed_rows, load_items, rows_of

MOST_BYTES = 2**31  # Of batches that are held in memory.


@dataclass
class Feed:
    """The `rows` come in `units`, of which `per_batch` make one of the loader's batches. `load` joins some units.

    A unit is a row; or a whole batch, where only the loader knows which rows may go together.
    """

    rows: int
    units: int
    per_batch: int
    load: Callable[[list[int]], Batch]

    def groups(self, size: int) -> list[list[int]]:
        return [list(range(start, min(start + size, self.units))) for start in range(0, self.units, size)]


def bytes_in(batch: Batch) -> int:
    return sum(tensor.numel() * tensor.element_size() for tensor in tensors_in(batch.data))


def feed_of_rows(trainer: Any, coverage: Coverage) -> Feed | None:
    """None unless the loader serves each of some rows equally often, in batches of any of them."""
    loader, used = trainer.train_dataloader, coverage.order or coverage.rows
    is_plain = isinstance(loader, Batches) or (_is_indexed(loader) and type(loader.batch_sampler) is BatchSampler)
    if not (is_plain and used and coverage.batch_size) or coverage.reweighted:
        return None
    size = min(int(coverage.batch_size), len(used))
    if coverage.order and trainer.num_training_batches * size < len(used):  # It never reaches the last ones.
        used = used[: trainer.num_training_batches * size]
    rows, tensors = rows_of(loader, used, size), tensors_of(loader)

    def load(places: list[int]) -> Batch:
        assert rows
        picked = [used[place] for place in places]
        return Batch(
            [tensor[picked] for tensor in tensors] if tensors else rows.collate(rows.load(picked)), len(picked)
        )

    return Feed(len(used), len(used), size, load)


def feed_of_batches(trainer: Any, most: int, seed: int) -> Feed:
    """One epoch, which must have at `most` so many batches. Those of a stream are held in memory."""
    loader, limit = trainer.train_dataloader, int(min(trainer.num_training_batches, most + 1))
    with seeded(seed):
        if _is_indexed(loader):
            lists = list(islice(copy.deepcopy(loader.batch_sampler, {id(loader.dataset): loader.dataset}), limit))
            sizes = list(map(len, lists))

            def load(places: list[int]) -> Batch:
                return Batch(loader.collate_fn(load_items(loader.dataset, lists[places[0]])), sizes[places[0]])
        else:
            batches = _held(islice(_served(trainer), limit))
            sizes = [batch.rows for batch in batches]

            def load(places: list[int]) -> Batch:
                return batches[places[0]].copy()

    if not 0 < len(sizes) <= most:
        fault = "does not end" if sizes else "cannot be read again"
        raise SettingError(f"This sampler reads all the data more than once, and the training loader {fault}.")
    return Feed(sum(sizes), len(sizes), 1, load)


def _is_indexed(loader: Any) -> bool:
    has_batches = isinstance(loader, DataLoader) and loader.batch_sampler is not None
    return has_batches and not isinstance(loader.dataset, IterableDataset)


def independent_copy(loader: Any) -> Any:
    """With workers and a generator of its own."""
    if not isinstance(loader, DataLoader):
        return copy.copy(loader)
    other, shared = copy.copy(loader), {id(loader.dataset): loader.dataset}
    own = {name: copy.deepcopy(vars(loader)[name], shared) for name in ("generator", "sampler", "batch_sampler")}
    vars(other).update(own, _iterator=None, persistent_workers=False)
    return other


def _served(trainer: Any) -> Iterable[Batch]:
    loader = trainer.train_dataloader
    if not (isinstance(loader, DataLoader) and loader.batch_size):
        return (Batch(data, guessed_rows(data)) for data in private.batches_of(trainer, independent_copy))
    counting = independent_copy(loader)
    counting.collate_fn = partial(_counted, loader.collate_fn)
    return counting


def _counted(collate: Callable[[Any], Any], items: list[Any]) -> Batch:
    return Batch(collate(items), len(items))


def _held(served: Iterable[Batch]) -> Sequence[Batch]:
    batches, total = [], 0
    for batch in served:
        batches.append(batch)
        if (total := total + bytes_in(batch)) > MOST_BYTES:
            raise SettingError(
                f"This sampler reads the data in its own order, and the stream is over {MOST_BYTES / 1e9:.1f} GB, too "
                "much to hold. Give the Dataset a __getitem__, or use sghmc without control variates."
            )
    return batches
