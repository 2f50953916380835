"""The target of any LightningModule: its own training_step, on its loader read again."""

import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import cached_property, partial

import torch
from torch import Tensor

from sgmcmc.data.tensors import BatchOrder
from sgmcmc.engine.gradients import Gradients, in_turn
from sgmcmc.engine.recorded.rehearsal import agree, undone
from sgmcmc.engine.target import Anchor, Target
from sgmcmc.engine.weights import Weights, as_real
from sgmcmc.errors import SettingError
from sgmcmc.functional import BATCHED_SIZE, PIECE, seeded, uncompiled
from sgmcmc.lightning.data.coverage import Coverage
from sgmcmc.lightning.data.feeds import MOST_BYTES, Feed, bytes_in, feed_of_batches, feed_of_rows
from sgmcmc.lightning.data.rows import Batch
from sgmcmc.lightning.loss.faults import UNCOUNTABLE
from sgmcmc.lightning.loss.startup import has_own_loss
from sgmcmc.lightning.loss.trial import REPEATS
from sgmcmc.lightning.own_step import OwnStep

ATTEMPTS = 32  # To find a batch that training_step does not skip.
STRIDE = 7919  # A prime, so that each attempt takes other rows.


class LoaderData:
    """A run's `Rereadable`. Nothing is read until it is asked for."""

    def __init__(self, step: OwnStep, num_data: int, coverage: Coverage) -> None:
        self.step, self.num_data, self.trainer = step, num_data, step.trainer
        self._coverage = coverage
        self._parameters = sum(parameter.numel() for parameter in step.module.parameters())

    @property
    def is_quick(self) -> bool:
        return bool(self._rows) and not getattr(self.trainer.train_dataloader, "num_workers", 0)

    @cached_property
    def feed(self) -> Feed:
        return self._rows or feed_of_batches(self.trainer, self.num_data, seed=0)

    @cached_property
    def work(self) -> float:
        reading = self.step.reading
        is_unfit = reading.carries_state if reading else has_own_loss(self.step.module)
        if not self._rows or is_unfit or "mixed" in str(self.trainer.precision):
            return math.inf
        return self.feed.rows * (max(self._parameters, self._row_bytes / 4) + 20)

    @cached_property
    def _repeats(self) -> bool:
        tries = (
            self._loss_and_gradient(self.feed, [list(range(self.feed.per_batch))], seed) for seed in range(REPEATS)
        )
        return all(map(partial(agree, next(tries)), tries))

    @cached_property
    def randomness(self) -> list[str]:
        feed, reading = self.feed, self.step.reading
        if reading and UNCOUNTABLE.intersection(reading.faults) and feed.units > feed.per_batch:
            return ["a loss that depends on which rows share a batch"]
        if not self._repeats:
            return ["randomness in training_step or in the data"]
        with self._trying(0), torch.no_grad():
            if any(self.step.as_written(load()) is None for load in self.chunks):
                return ["a training_step that skips batches"]
        if not self._rows:
            again = feed_of_batches(self.trainer, self.num_data, seed=1)
            if not agree(
                self._loss_and_gradient(feed, feed.groups(1)), self._loss_and_gradient(again, again.groups(1)), 1e-3
            ):
                return ["a loader whose epochs hold different data"]
        return []

    @cached_property
    def chunks(self) -> list[Callable[[], Batch]]:
        """All the data: in large batches if the step takes those as it does the loader's, and kept if they fit."""
        feed, size = self.feed, self.feed.per_batch
        if self._rows and self._parameters <= BATCHED_SIZE:
            large = feed.groups(max(size, int(PIECE / max(self._row_bytes / 4, 32))))[0]
            parts = [large[start : start + size] for start in range(0, len(large), size)]
            with suppress(Exception):  # The module takes batches of one size only.
                if len(parts) > 1 and agree(
                    self._loss_and_gradient(feed, [large]), self._loss_and_gradient(feed, parts), 1e-3
                ):
                    size = len(large)
        loads = [partial(self.load, units) for units in feed.groups(size)]
        if feed.rows * self._row_bytes > MOST_BYTES / 2:
            return list(loads)
        with seeded(0), self.step.without_side_effects():
            return [partial(Batch, *load()) for load in loads]

    def load(self, units: list[int]) -> Batch:
        return self.step.transferred(self.feed.load(units))

    def target(self, weights: Weights, seed: int, independent: bool, whole: bool, exact: bool) -> Target:
        feed, chains = self.feed, len(weights.position)
        size = feed.units if whole else feed.per_batch * self.trainer.accumulate_grad_batches
        order = BatchOrder(feed.units, size, seed, chains, independent)
        return StepTarget(self, weights, order, order.batch_size == feed.units and exact)

    @cached_property
    def _rows(self) -> Feed | None:
        return feed_of_rows(self.trainer, self._coverage)

    @cached_property
    def _row_bytes(self) -> float:
        with seeded(0):
            batch = self.feed.load(list(range(self.feed.per_batch)))
        return bytes_in(batch) / batch.rows

    @contextmanager
    def _trying(self, seed: int) -> Iterator[None]:
        module = self.step.module
        with undone(module, list(module.buffers())), seeded(seed), self.step.without_side_effects():
            yield

    def _loss_and_gradient(self, feed: Feed, groups: list[list[int]], seed: int = 0) -> list[Tensor]:
        """Summed over these batches, with no side effects."""
        module, step = self.step.module, self.step
        parameters = [parameter for parameter in module.parameters() if parameter.requires_grad]
        totals = [torch.zeros(()), torch.zeros(())]
        with self._trying(seed), uncompiled(), torch.enable_grad():
            for units in groups:
                batch = step.transferred(feed.load(units))
                if (loss := step.loss(batch, exact=True)) is not None:
                    parts = torch.autograd.grad(loss, parameters, materialize_grads=True)
                    found = loss.detach(), torch.cat([as_real(part.to_dense()).flatten() for part in parts])
                    totals = [total + batch.rows * value for total, value in zip(totals, found, strict=True)]
        return totals


class StepTarget(Target):
    """Chains take turns with the module, except that a small model's are batched on all the data."""

    def __init__(self, data: LoaderData, weights: Weights, order: BatchOrder, full_batch: bool) -> None:
        super().__init__(weights, order, full_batch)
        self.data, self.step = data, data.step
        self._exact: dict[int, Gradients] = {}

    def minibatch(self, position: Tensor, anchor: Anchor | None = None, first: int = 0) -> tuple[Tensor, ...]:
        """The chains before the `first` are left out."""
        number = self.state.batches
        if self.full_batch:
            self.state.batches += 1
            loss, gradient = self.full(position)
            return loss.to(gradient), gradient
        self.count_batches(1, bool(anchor))
        losses = partial(self._losses, number)
        with self._borrowing_module():
            loss, gradient = in_turn(self.weights, self.data.num_data, position, losses, first, self.step.loss_scale)
            if anchor := anchor or self.state.anchor:
                there = in_turn(self.weights, self.data.num_data, anchor[0], losses, first, self.step.loss_scale)[1]
                gradient.sub_(there).add_(anchor[1])
        return loss, gradient

    def full(self, position: Tensor, differentiate: bool = True) -> tuple[Tensor, ...]:
        self.state.gradients += differentiate * len(position) * self.order.per_pass
        totals: list[Tensor] = []
        chunks, self.step.index = self.data.chunks, 0
        with self._borrowing_module(), uncompiled():
            for index, load in enumerate(chunks):
                self._chunk = batch = load()
                rows = torch.empty(batch.rows, device="meta")  # Gradients sees only the size of what it is given.
                if index not in self._exact:
                    self._exact[index] = self._gradients_of(batch, batchable=len(chunks) <= 32)
                loss, *gradient = self._exact[index](position, rows, rows, True, differentiate)
                parts = [part * (batch.rows / self.data.feed.rows) for part in (loss.double(), *gradient)]
                totals = [total + part for total, part in zip(totals, parts, strict=True)] if totals else parts
        return tuple(totals)

    def forward(self, number: int, chain: int) -> None:
        with self.step.without_side_effects():
            self.step.as_written(self.data.load(self.order[number][chain, : self.data.feed.per_batch].tolist()))

    def _losses(self, number: int, chain: int) -> Iterator[Tensor]:
        """One for each of the batches that the Trainer accumulates."""
        feed = self.data.feed
        units = self.order[number][chain] if self.order.batch_size < feed.units else torch.arange(feed.units)
        for part in units.split(feed.per_batch):
            for attempt in range(ATTEMPTS):
                batch = self.data.load(((part + attempt * STRIDE) % feed.units).tolist())
                if (loss := self.step.loss(batch)) is not None:
                    break
            else:
                raise SettingError(f"training_step returned None for {ATTEMPTS} batches in a row.")
            share = batch.rows * feed.units / (feed.rows * len(units))
            yield loss if share == 1 else loss * share

    def _gradients_of(self, batch: Batch, batchable: bool) -> Gradients:
        """The chains are batched only if one factor serves all the loss's terms: `vmap` leaves no graph to read."""
        step, reading = self.step, self.step.reading
        with torch.enable_grad():
            written = step.as_written(batch)
            assert written is not None
            factors = reading.read(written.grad_fn, written, *batch)[1] if reading else [1.0]
        is_even = math.isclose(min(factors), max(factors), rel_tol=1e-6) and min(factors) > 0

        def loss(*_: Tensor) -> Tensor:
            value = step.as_written(self._chunk) if is_even else step.loss(self._chunk, exact=True)
            if value is None:
                raise SettingError("This sampler needs the loss on all the data, and training_step returned None.")
            return value * factors[0] if is_even else value

        plain = is_even and batchable and "mixed" not in str(step.trainer.precision)
        return Gradients(self.weights, loss, self.data.num_data, batchable=plain)

    @contextmanager
    def _borrowing_module(self) -> Iterator[None]:
        with self.step.without_side_effects():
            try:
                yield
            finally:
                self.weights.bind()
