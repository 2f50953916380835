"""The equally weighted mixture of samples' predictive distributions, and its scores."""

import math
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, distributions, nn
from torch.distributions import Distribution

from sgmcmc.functional import Tensors, moved_to, over_samples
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
                self.sums[name] = value.cpu().sum(0, dtype=torch.float64) + self.sums.get(name, 0)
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
    values = {"nll": likelihood.nll(output, targets)}
    with unvalidated():
        distribution = likelihood.distribution(output)
        targets = aligned(distribution, targets)
        if (probabilities := class_probabilities(distribution)) is not None:
            return values | {"probabilities": probabilities.expand(*targets.shape, -1)}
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


def score_samples(module: nn.Module, likelihood: Likelihood, samples: Tensors, inputs: Any, targets: Tensor) -> Tensors:
    inputs, count = moved_to(module, inputs), len(next(iter(samples.values())))
    targets = targets.to(next(module.parameters()).device)
    return over_samples(
        module, samples, {}, lambda: score_output(likelihood, module(inputs), targets, count), len(targets)
    )


def scores(mixtures: list[Mixture], targets: list[Tensor]) -> dict[str, float]:
    """Of batches' mixtures and their targets, which may differ in shape."""
    names, truth = mixtures[0].sums, torch.cat([part.cpu().flatten() for part in targets])

    def joined(name: str, last: int = -1) -> Tensor:
        return torch.cat([mixture[name].flatten(0, last) for mixture in mixtures])

    values = {"nll": joined("nll").mean()}
    if "probabilities" in names:
        probabilities, labels = joined("probabilities", -2)[truth >= 0].clamp(0, 1), truth[truth >= 0].long()
        confidence, guess = probabilities.max(1)
        right, bins = (guess == labels).double(), (confidence * BINS).long().clamp_max(BINS - 1)
        values["accuracy"] = right.mean()
        values["brier"] = (
            probabilities.square().sum(1) - 2 * probabilities.gather(1, labels[:, None])[:, 0] + 1
        ).mean()
        values["ece"] = torch.bincount(bins, confidence - right).abs().sum() / len(labels)
    if "mean" in names and (mean := joined("mean")).isfinite().all():
        values["rmse"] = (mean - truth).square().mean().sqrt()
    if "below" in names:
        values["coverage"] = ((joined("below") - 0.5).abs() < 0.45).double().mean()
    return {name: value.item() for name, value in values.items()}
