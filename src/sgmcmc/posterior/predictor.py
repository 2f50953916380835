"""Running a module under each stored sample, in memory that grows neither with their number nor with the data's."""

import warnings
from collections.abc import Callable, Iterator, Sized
from contextlib import contextmanager
from itertools import chain, count
from typing import Any

from torch import nn
from tqdm.auto import tqdm

from sgmcmc.batches import rows_in
from sgmcmc.errors import SettingError
from sgmcmc.functional import call_with, in_groups, over_samples, seeded
from sgmcmc.model.likelihoods import LikelihoodLike
from sgmcmc.posterior.calls import Call
from sgmcmc.posterior.matching import Matching, checked_likelihood
from sgmcmc.posterior.route import Purpose, Route, batches_of
from sgmcmc.posterior.step.facts import StepFacts
from sgmcmc.runs.store import Reader
from sgmcmc.seeds import Seeds

BLOCK = 2**22  # Numbers, of inputs and of what is held for them, that go through all the samples together.
RESULTS = 2**22  # Numbers that a group of samples may return.
QUIET_SECONDS = 2  # Before a progress bar appears.


class Predictor:
    """The `draws` of some runs, applied to a module and its data. The data are read once, a block at a time.

    Without `draws`, the first chain's last one stands alone.
    """

    def __init__(
        self,
        runs: list[Reader],
        draws: range | None,
        module: nn.Module,
        data: Any,
        purpose: Purpose,
        likelihood: LikelihoodLike | None = None,
        progress: bool = False,
        seed: int = 0,
    ) -> None:
        self._runs, self._draws, self._matching = runs, draws, Matching(runs[0], module)
        module = self._matching.module
        self.samples = len(draws) * sum(run.manifest["chains"] for run in runs) if draws else 1
        chosen = None if purpose == "outputs" else checked_likelihood(runs[0], module, likelihood)
        batches, loaded = batches_of(data, purpose == "score")
        self._length, remaining = _length_of(batches), iter(batches)
        if (first := next(remaining, None)) is None:
            raise SettingError("The data are empty.")
        self._fixed = {run: self._matching.fixed(run) for run in runs}
        self._progress, self._seeds, self._groups = progress, Seeds(seed, "predictive draws"), count()
        self._stored = self._fixed[runs[0]] | {n: t[0] for n, t in self._matching.own(next(runs[0].states())).items()}
        self._facts = facts = StepFacts.of(runs[0])
        with facts.running(module), seeded(0):
            self._route = Route(module, first, purpose, chosen, facts, self._matching.sampled, loaded)
        if facts.data_hooks and self._route.step and not self._route.step.has_data_hooks:
            warnings.warn(
                "In training, a datamodule's hooks prepared each batch, and this module has no datamodule. Pass the "
                "module that was fitted, or batches that those hooks have prepared.",
                stacklevel=4,
            )
        self._first = self._calls(first)
        self._batches = chain([self._first], map(self._calls, remaining))

    def example(self, function: Callable[[Call], Any]) -> Any:
        """Of the first call, under one of the samples."""
        return self.once(lambda: function(self._first[0]))

    def once(self, function: Callable[[], Any]) -> Any:
        """Under one of the samples."""
        with self._running():
            return call_with(self._route.module, self._stored, function)

    def blocks(self, results: int, held: int = 1) -> Iterator[list[Call]]:
        """The calls, in blocks that fit in memory.

        One sample returns `results` numbers for the first call, and the caller keeps `held` numbers for each of those.
        """
        self._results_per_input = results / max(self._first[0].numbers(), 1)
        total = self._length
        options = {"desc": "Predicting", "delay": QUIET_SECONDS, "leave": False, "disable": not self._progress}
        form = "{l_bar}{bar}| {elapsed}<{remaining}" if total else "{desc}: {n:.0f} batches, {elapsed}"
        with tqdm(total=total, bar_format=form, mininterval=0.5, **options) as self._bar:
            block, size, self._batches_in_block = [], 0.0, 0.0
            for calls in self._batches:
                for call in calls:
                    pieces = call.pieces(1 + int(call.numbers() * self._results_per_input * held / BLOCK))
                    for piece in pieces:
                        block.append(piece)
                        size += max(piece.numbers(), 1) * (1 + self._results_per_input * held)
                        self._batches_in_block += 0.999999 / (
                            len(calls) * len(pieces)
                        )  # Rounding must not pass the total.
                        if size >= BLOCK / 2:
                            yield block
                            block, size, self._batches_in_block = [], 0.0, 0.0
            if block:
                yield block

    def under_samples(self, block: list[Call], function: Callable[[], Any]) -> Iterator[tuple[Reader, Any]]:
        """`function()`, which works on the block, stacked over a group of samples at a time."""
        most = max(1, int(RESULTS / max(self._results_per_input * sum(call.numbers() for call in block), 1)))
        rows = max(
            max(rows_in(call.inputs), int(call.numbers() * (1 + self._results_per_input)) // 32) for call in block
        )
        for run in self._runs:
            for stored in map(self._matching.own, run.states(self._draws)):
                for samples in in_groups({name: tensor[: self.samples] for name, tensor in stored.items()}, most):
                    # Predictive draws repeat, and differ from group to group.
                    with self._running(self._seeds[next(self._groups)]):
                        results = over_samples(self._route.module, samples, self._fixed[run], function, rows)
                    self._bar.update(self._batches_in_block * len(next(iter(samples.values()))) / self.samples)
                    yield run, results

    def _calls(self, batch: Any) -> list[Call]:
        if self._route.step is None:
            return self._route.calls(batch)
        with self._running():
            return call_with(self._route.module, self._fixed[self._runs[0]], lambda: self._route.calls(batch))

    @contextmanager
    def _running(self, seed: int = 0) -> Iterator[None]:
        with self._facts.running(self._route.module), seeded(seed):
            yield


def _length_of(batches: Any) -> int | None:
    return len(batches) if isinstance(getattr(batches, "dataset", batches), Sized) else None
