"""Scores of the current sample and of the running average, which is read back from the store."""

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor

from sgmcmc.engine.weights import Weights
from sgmcmc.functional import Tensors, evaluating, like_own, moved_to
from sgmcmc.model.likelihoods import Likelihood
from sgmcmc.posterior.metrics import Mixture, score_samples, scores
from sgmcmc.runs.store import Reader

TRACED = 64  # Held-out data whose log-likelihood under each sample stands in for a network's parameters.

Batches = Iterable[tuple[Any, Tensor]]


class Evaluation:
    """One data set's running mixture. `batches` must come in the same order every time."""

    def __init__(self, weights: Weights, likelihood: Likelihood, batches: Batches) -> None:
        self.weights, self.likelihood, self.batches = weights, likelihood, batches
        self.draws = 0
        self.mixtures: list[Mixture] = []
        self.trace: list[Tensor] = []
        self._targets: list[Tensor] = []

    def average(self, store: Reader, draws: int) -> dict[str, float]:
        """Of the first so many draws."""
        for samples in store.states(range(self.draws, draws)):
            # A shard leaves out buffers that still have their first value.
            missing = store.fixed((self.weights.buffers().keys() - samples.keys()).__contains__)
            count = len(next(iter(samples.values())))
            samples |= {name: buffer.expand(count, *buffer.shape) for name, buffer in missing.items()}
            self.trace.append(self._add(self.mixtures, like_own(self.weights.module, samples)))
        self.draws = draws
        return scores(self.mixtures, self._targets) if draws else {}

    def current(self, position: Tensor) -> dict[str, float]:
        """Of the first chain, where it is now."""
        return self.single(self.weights.values(position[:1]))

    def last(self, store: Reader) -> dict[str, float]:
        """Of the first chain's last draw."""
        return self.single({name: tensor[:1] for name, tensor in next(store.states()).items()})

    def single(self, sample: Tensors) -> dict[str, float]:
        mixtures: list[Mixture] = []
        self._add(mixtures, like_own(self.weights.module, sample))
        return scores(mixtures, self._targets)

    def state_dict(self) -> dict[str, Any]:
        self.trace = [torch.cat(self.trace)] if self.trace else []
        mixtures = [vars(mixture) for mixture in self.mixtures]
        return {"draws": self.draws, "mixtures": mixtures, "trace": self.trace, "targets": self._targets}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        other_batches = isinstance(self.batches, list) and len(self.batches) != len(state["mixtures"])
        if other_batches or not isinstance(state["targets"], list):
            return  # From another kind of device, or from release 0.1. The average is read from the store again.
        self.draws, self.trace, self._targets = state["draws"], state["trace"], state["targets"]
        self.mixtures = [Mixture(**mixture) for mixture in state["mixtures"]]

    def _add(self, mixtures: list[Mixture], samples: Tensors) -> Tensor:
        module, targets, trace = self.weights.module, [], []
        with evaluating(module):
            torch.manual_seed(len(self.trace))  # Some distributions are scored by draws.
            for index, (inputs, target) in enumerate(self.batches):
                if not self._targets:
                    self.likelihood.check(module(moved_to(module, inputs)), target.to(self.weights.position.device))
                values = score_samples(module, self.likelihood, samples, inputs, target)
                if index == len(mixtures):
                    mixtures.append(Mixture())
                mixtures[index].add(values)
                targets.append(target.cpu())
                if index == 0:
                    trace.append(values["nll"][:, :TRACED].cpu().clone())
        self._targets = targets
        return trace[0]
