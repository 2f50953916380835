"""An epoch of Lightning's loop: its rows and steps, and how many rows each batch holds."""

import math
from collections.abc import Callable, Sized
from contextlib import suppress
from functools import cached_property
from typing import Any

from torch.utils.data import DataLoader, IterableDataset

from sgmcmc.batches import tensors_in
from sgmcmc.data.tensors import Batches
from sgmcmc.errors import SettingError
from sgmcmc.functional import seeded
from sgmcmc.lightning.data.coverage import coverage_of
from sgmcmc.lightning.data.padding import Padding
from sgmcmc.lightning.data.rows import Rows, guessed_rows, rows_of
from sgmcmc.lightning.data.sorting import refuse_sorted
from sgmcmc.lightning.loss.trial import Trial
from sgmcmc.sampling.settings import Settings

TRIAL_SIZES = (3, 7)  # Of two batches, whose shapes show which axis holds the rows.


class Epoch:
    """Refuses a loader under which some rows would count more than others.

    `rows` counts the whole training set, and `step_rows` a step's over all ranks; `batch_rows` is for one process.
    """

    def __init__(self, trainer: Any, module: Any, settings: Settings) -> None:
        self._trainer, self._module, self._settings = trainer, module, settings
        self.loader = loader = trainer.train_dataloader
        self.coverage = coverage_of(loader)
        self.rows, self.batch_rows = self._count_rows(), self._nominal_batch_rows()
        self._batches_per_step = trainer.accumulate_grad_batches * trainer.world_size
        self.step_rows = self.batch_rows and min(self.batch_rows * self._batches_per_step, self.rows)
        self.steps, self.run_steps = self._count_steps()
        self.padding: Padding | None = None
        self.mean_step_rows: float | None = None  # In one process, where it is known.
        self._own_rows = 0  # That this process serves, where all its batches but the last are full.
        if math.isfinite(trainer.num_training_batches) and isinstance(loader, DataLoader) and self.coverage.batch_size:
            self._read_loader()

    @cached_property
    def sample(self) -> Rows | None:
        """None where the loss must be tried on the first batch that is served."""
        if self._settings.num_data and isinstance(getattr(self.loader, "dataset", None), IterableDataset):
            return None  # A stream may not start again.
        with seeded(0):
            return rows_of(self.loader, self.coverage.rows, max(1, round(self.coverage.batch_size or 1)))

    def rows_in(self, batch: Any, index: int) -> float:
        if self._own_rows and self.batch_rows:
            return min(self.batch_rows, self._own_rows - index * self.batch_rows)
        return self._row_counter(batch)

    @cached_property
    def _row_counter(self) -> Callable[[Any], float]:
        """A tensor's first axis need not be the rows, as in a time-first batch. Packed sequences have no such axis."""
        if not isinstance(self.loader, DataLoader):
            return guessed_rows
        is_stream = isinstance(self.loader.dataset, IterableDataset)
        rows = self.sample or (None if is_stream else rows_of(self.loader, range(max(TRIAL_SIZES)), 1))
        if not (rows and self.coverage.batch_size):
            return guessed_rows
        place, mean = None, self.coverage.batch_size
        if is_stream and not self.loader.drop_last:
            mean = self.rows / len(self.loader)
        trial = Trial(self._trainer, self._module)
        with suppress(Exception), seeded(0):  # The loader may take batches of one size only.
            sizes = [_axis_sizes(trial.batch(rows, (rows.indices * size)[:size])) for size in TRIAL_SIZES]
            place = list(zip(*sizes, strict=False)).index(TRIAL_SIZES)
        return lambda batch: mean if place is None else next(iter(_axis_sizes(batch)[place:]), mean)

    def _count_rows(self) -> int:
        given, coverage = self._settings.num_data, self.coverage
        if coverage.reweighted and not (given or self._settings.generalised):
            raise SettingError(
                f"{coverage.reweighted} may reweight the data, which changes the target. Use shuffle=True in its "
                "place, or pass Sampler(generalised=True) to say that the data are meant as it serves them."
            )
        if not (coverage.rows or given):
            raise SettingError(
                "The size of the training set cannot be read from this loader: pass Sampler(num_data=N), where N "
                "counts what the loss is a mean over (rows, tokens or pixels)."
            )
        return len(coverage.rows) or given or 0

    def _nominal_batch_rows(self) -> int | None:
        loader, ranks = self.loader, self._trainer.world_size
        if not isinstance(loader, Batches):
            return getattr(loader, "batch_size", None)
        if loader.batch_size % ranks:
            raise SettingError(f"batch_size={loader.batch_size} must divide among {ranks} devices.")
        return loader.batch_size // ranks

    def _count_steps(self) -> tuple[int, int]:
        """In an epoch, and in the run."""
        trainer = self._trainer
        if math.isfinite(trainer.num_training_batches):
            steps = math.ceil(trainer.num_training_batches / trainer.accumulate_grad_batches)
            return steps, int(trainer.estimated_stepping_batches)
        if trainer.max_steps < 0 and not self.step_rows:
            raise SettingError("This loader has no length and no batch_size: set the Trainer's max_steps.")
        steps = math.ceil(self.rows / (self.step_rows or self.rows))
        return steps, trainer.max_steps if trainer.max_steps > 0 else trainer.max_epochs * steps

    def _read_loader(self) -> None:
        trainer, loader, coverage = self._trainer, self.loader, self.coverage
        assert coverage.batch_size
        limited = trainer.num_training_batches < len(loader)
        sampler = getattr(loader.batch_sampler, "sampler", None) if loader.batch_size else None
        is_sized_stream = isinstance(loader.dataset, IterableDataset) and self.sample
        rows = len(sampler) if isinstance(sampler, Sized) else self.rows if is_sized_stream else 0
        dropped = rows % loader.batch_size if rows and loader.drop_last else 0
        if coverage.order and not trainer.fast_dev_run:
            if (limited or dropped) and not self._settings.num_data:
                option = "limit_train_batches" if limited else "drop_last"
                raise SettingError(f"With {option} and no shuffling, some data are never seen: pass shuffle=True.")
            if self._settings.temperature:
                refuse_sorted(loader, coverage.order, coverage.batch_size * self._batches_per_step)
        self.padding = Padding.remove(loader, self._module)
        if not is_sized_stream:  # Each of a stream's workers may end on a short batch.
            self._own_rows = self.padding.own_rows if self.padding else rows
        if limited:
            return
        if self.padding:
            self.mean_step_rows = self.padding.mean_rows / self.steps
        elif rows:
            self.mean_step_rows = (rows - dropped) / self.steps
        elif not loader.batch_size:  # A batch sampler's batches may have any size.
            self.mean_step_rows = coverage.batch_size * len(loader) / self.steps


def _axis_sizes(batch: Any) -> list[int]:
    return [size for tensor in tensors_in(batch) for size in tensor.shape]
