"""Scores of the current sample and of the running average, which is read back from the store."""

from collections.abc import Iterable, Iterator
from dataclasses import asdict
from functools import partial
from itertools import islice
from typing import Any

import torch
from torch import Tensor

from sgmcmc.batches import rows_in, tensors_in
from sgmcmc.engine.weights import Weights
from sgmcmc.errors import SettingError
from sgmcmc.functional import Tensors, call_with, in_groups, like_own, over_samples, seeded
from sgmcmc.model.likelihoods import Likelihood
from sgmcmc.posterior.calls import Call, HeadsCall, LossCall
from sgmcmc.posterior.metrics import Mixture, scores
from sgmcmc.posterior.predictor import RESULTS, Predictor
from sgmcmc.posterior.results import scored
from sgmcmc.posterior.route import Route
from sgmcmc.posterior.step.facts import StepFacts
from sgmcmc.runs.store import Reader

TRACED = 64  # Held-out data whose log-likelihood under each sample stands in for a network's parameters.
TRACED_LOSSES = 16  # Or, where the loss shows no likelihood, batches whose loss does.
MOST_HELD = 2**23  # Numbers in the running average. Batches beyond them are scored only at the end.

Batches = Iterable[Any]


class Evaluation:
    """One data set's running mixture. `batches` must come in the same order every time."""

    def __init__(self, weights: Weights, likelihood: Likelihood | None, batches: Batches, facts: StepFacts) -> None:
        self.weights, self.likelihood, self.batches = weights, likelihood, batches
        self.draws = 0
        self.mixtures: list[Mixture] = []
        self.trace: list[Tensor] = []
        self._known: list[Call] = []  # What was read of each batch, without its inputs.
        self._targets: list[Tensor] = []
        self._sizes: list[int] = []  # Of each call's results under one sample.
        self._count, self._is_partial = 0, False  # Of the batches in the running average.
        with facts.running(weights.module), seeded(0):
            if (first := next(iter(batches), None)) is None:
                raise SettingError("The validation loader is empty.")
            self._route = Route(weights.module, first, "judge", likelihood, facts, list(weights.parameters))
        with facts.running(self._route.module), seeded(0):
            call_with(self._route.module, self._present(weights.position, stacked=False), self._survey)

    @property
    def has_scores(self) -> bool:
        return bool(self._targets)

    @property
    def obstacle(self) -> str:
        """Why there are no scores."""
        return self._route.obstacle

    def average(self, store: Reader, draws: int) -> dict[str, float]:
        """Of the first so many draws."""
        for samples in store.states(range(self.draws, draws)):
            self.trace.append(self._add(self.mixtures, self._with_buffers(store, samples)))
        self.draws = draws
        return self._scores(self.mixtures) if draws else {}

    def current(self, position: Tensor) -> dict[str, float]:
        """Of the first chain, where it is now."""
        return self._single(self._present(position))

    def final(self, store: Reader) -> tuple[dict[str, float], dict[str, float]]:
        """The average's scores and those of the first chain's last draw, on all the data."""
        if not (self._is_partial and self.has_scores):
            last = {name: tensor[:1] for name, tensor in self._with_buffers(store, next(store.states())).items()}
            return self.average(store, store.count), self._single(last)
        found = []
        for draws in (range(store.count), None):
            with seeded(0):
                found.append(
                    scored(Predictor([store], draws, self.weights.module, self.batches, "score", self.likelihood))
                )
        return found[0], found[1]

    def state_dict(self) -> dict[str, Any]:
        self.trace = [torch.cat(self.trace)] if self.trace else []
        return {
            "draws": self.draws,
            "mixtures": list(map(asdict, self.mixtures)),
            "trace": self.trace,
            "sizes": self._sizes,
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        # Otherwise it is from another kind of device or an earlier release, and is read from the store again.
        if state.get("sizes") == self._sizes:
            self.draws, self.trace = state["draws"], state["trace"]
            self.mixtures = [Mixture(**mixture) for mixture in state["mixtures"]]

    def _survey(self) -> None:
        for batch in self.batches:
            is_loss = self._known and isinstance(self._known[0], LossCall)
            if sum(self._sizes) > MOST_HELD or (is_loss and len(self._known) >= TRACED_LOSSES):
                self._is_partial = True
                return
            for call in self._route.calls(batch):
                call.check()
                self._targets += [targets.cpu() for targets in call.targets]
                self._sizes.append(sum(tensor.numel() for tensor in tensors_in(call.scored(1))))
                self._known.append(call.on(None))
            self._count += 1

    def _calls(self) -> Iterator[Call]:
        like = iter(self._known) if self._route.step else None
        calls = (call for batch in islice(self.batches, self._count) for call in self._route.calls(batch, like))
        return islice(calls, TRACED_LOSSES if isinstance(self._known[0], LossCall) else None)

    def _present(self, position: Tensor, stacked: bool = True) -> Tensors:
        buffers = {name: buffer[:1].clone() for name, buffer in self.weights.buffers().items()}
        return {name: t if stacked else t[0] for name, t in (self.weights.values(position[:1]) | buffers).items()}

    def _with_buffers(self, store: Reader, samples: Tensors) -> Tensors:
        """A shard leaves out buffers that still have their first value."""
        missing = store.fixed((self.weights.buffers().keys() - samples.keys()).__contains__)
        count = len(next(iter(samples.values())))
        samples |= {name: buffer.expand(count, *buffer.shape) for name, buffer in missing.items()}
        return like_own(self.weights.module, samples)

    def _single(self, sample: Tensors) -> dict[str, float]:
        mixtures: list[Mixture] = []
        if self.has_scores:
            self._add(mixtures, sample)
        return self._scores(mixtures)

    def _scores(self, mixtures: list[Mixture]) -> dict[str, float]:
        return scores(mixtures, self._targets) if self.has_scores else {}

    def _add(self, mixtures: list[Mixture], samples: Tensors) -> Tensor:
        """Returns the traced data's NLLs, [sample, datum]."""
        module, count, place = self._route.module, len(next(iter(samples.values()))), 0
        trace: list[Tensor] = []
        with self._route.facts.running(module), seeded(0):
            for call, size in zip(self._calls(), self._sizes, strict=False):
                rows, most = max(rows_in(call.inputs), (call.numbers() + size) // 32), max(1, RESULTS // max(size, 1))
                most = 1 if isinstance(call, LossCall) else most  # Batched samples would not share its noise.
                traced, wanted = [], TRACED - sum(part.shape[1] for part in trace)
                for group in in_groups(samples, most):
                    with torch.random.fork_rng(devices=[]):  # A loader may draw random numbers too.
                        torch.default_generator.manual_seed(len(self.trace))  # Some distributions are scored by draws.
                        heads = over_samples(module, group, {}, partial(call.scored, count), rows)
                    mixtures += [Mixture() for _ in range(place + len(heads) - len(mixtures))]
                    for mixture, values in zip(mixtures[place:], heads, strict=False):
                        mixture.add(values)
                    if wanted > 0 and heads:
                        nll = torch.cat([values["nll"] for values in heads], 1)
                        # A batch's first terms may all be pixels of one image.
                        stride = max(1, nll.shape[1] // wanted) if isinstance(call, HeadsCall) else 1
                        traced.append(nll[:, ::stride][:, :wanted].cpu().clone())
                trace += [torch.cat(traced)] if traced else []
                place += len(heads)
        return torch.cat(trace, 1)
