"""The equally weighted mixture of samples' predictive distributions, and its scores."""

import math
from collections import defaultdict
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, distributions
from torch.distributions import Distribution

from sgmcmc.functional import Tensors
from sgmcmc.model.distributions import elementwise, unvalidated
from sgmcmc.model.likelihoods import Likelihood, aligned

BINS = 15
RANKED_AMONG = 19  # Draws, for a distribution with no cdf: ranks 1 to 18 of 0 to 19 are the central 90 %.


@dataclass
class Mixture:
    """Running sums over samples for one batch of data. Its size does not grow with their number."""

    count: int = 0
    sums: Tensors = field(default_factory=dict)

    def add(self, values: Tensors) -> None:
        """Samples lie along the first axis. Under "nll", it is the densities that are summed."""
        for name, value in values.items():
            if name == "nll":
                total = (-value.cpu().double()).logsumexp(0)
                self.sums[name] = total.logaddexp(self.sums[name]) if self.count else total
            else:
                total = (value[0] if len(value) == 1 else value.sum(0)).cpu()
                self.sums[name] = self.sums[name].add_(total) if self.count else total.to(torch.float64, copy=True)
        self.count += len(value)

    def __getitem__(self, name: str) -> Tensor:
        return math.log(self.count) - self.sums[name] if name == "nll" else self.sums[name] / self.count


def class_probabilities(distribution: Distribution) -> Tensor | None:
    """Along the last axis, or None if the distribution is not over classes."""
    core = elementwise(distribution)
    if isinstance(core, distributions.Bernoulli):
        return torch.stack([1 - core.probs, core.probs], -1)
    return core.probs if isinstance(core, distributions.Categorical) else None


def score_output(likelihood: Likelihood, output: Any, targets: Tensor, samples: int = 1) -> Tensors:
    """What `Mixture.add` takes of one sample, which is one of so many."""
    nll = likelihood.nll(output, targets)
    with unvalidated():
        distribution = likelihood.distribution(output)
        return {"nll": nll} | point_scores(distribution, aligned(distribution, targets), samples)


def point_scores(distribution: Distribution, targets: Tensor, samples: int) -> Tensors:
    """Class probabilities; or the mean, and the chance of falling below the target."""
    if (probabilities := class_probabilities(distribution)) is not None:
        return {"probabilities": probabilities.expand(*targets.shape, -1)}
    values = {}
    with suppress(NotImplementedError):
        values["mean"] = distribution.mean.expand(targets.shape)
    try:
        return values | {"below": elementwise(distribution).cdf(targets)}
    except NotImplementedError:
        batch = targets.shape[: targets.ndim - len(distribution.event_shape)]
    with suppress(NotImplementedError):
        draws = distribution.expand(batch).sample((-(-RANKED_AMONG // samples),))
        values["below"] = ((draws < targets).float() + (draws <= targets)).mean(0) / 2
    return values


class Scores:
    """Sums over data, whose size does not grow with their number. Heads of one kind are scored together."""

    def __init__(self) -> None:
        self._sums: defaultdict[str, Tensor] = defaultdict(lambda: torch.zeros(2, dtype=torch.float64))
        self._gaps = torch.zeros(BINS, dtype=torch.float64)

    def add(self, mixture: Mixture, targets: Tensor) -> None:
        truth, values = targets.cpu().flatten(), {"nll": mixture["nll"]}
        if "probabilities" in mixture.sums:
            probabilities = mixture["probabilities"].flatten(0, -2)[truth >= 0].clamp(0, 1)
            labels, (confidence, guess) = truth[truth >= 0].double().round().long(), probabilities.max(1)
            values["accuracy"] = right = (guess == labels).double()
            values["brier"] = probabilities.square().sum(1) - 2 * probabilities.gather(1, labels[:, None])[:, 0] + 1
            self._gaps += torch.bincount((confidence * BINS).long().clamp(0, BINS - 1), confidence - right, BINS)
        if "mean" in mixture.sums:
            values["rmse"] = (mixture["mean"].flatten() - truth).square()
        if "below" in mixture.sums:
            values["coverage"] = ((mixture["below"] - 0.5).abs() < 0.45).double()
        for name, value in values.items():
            self._sums[name] += value.new_tensor([value.sum(), value.numel()])

    def result(self) -> dict[str, float]:
        values = {name: total / count for name, (total, count) in self._sums.items()}
        if "accuracy" in values:
            values["ece"] = self._gaps.abs().sum() / self._sums["accuracy"][1]
        if "rmse" in values and (square := values.pop("rmse")).isfinite():
            values["rmse"] = square.sqrt()
        return {name: value.item() for name, value in values.items()}


def scores(mixtures: list[Mixture], targets: list[Tensor]) -> dict[str, float]:
    """Of batches' mixtures and their targets, which may differ in shape."""
    total = Scores()
    for mixture, truth in zip(mixtures, targets, strict=True):
        total.add(mixture, truth)
    return total.result()
