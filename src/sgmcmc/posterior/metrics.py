"""The equally weighted mixture of samples' predictive distributions, and its scores."""

import math
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn
from torchmetrics.functional import mean_squared_error
from torchmetrics.functional.classification import multiclass_accuracy, multiclass_calibration_error

from sgmcmc.functional import Tensors, moved_to, over_samples
from sgmcmc.model.likelihoods import Categorical, Likelihood, Normal


@dataclass
class Mixture:
    """Running sums over samples for one batch of data. Its size does not grow with their number."""

    count: int = 0
    moment_sum: Tensor = field(default_factory=lambda: torch.zeros((), dtype=torch.float64))
    log_density_sum: Tensor = field(default_factory=lambda: torch.tensor(-math.inf, dtype=torch.float64))

    def add(self, moments: Tensor, nll: Tensor | None = None) -> None:
        """Take in `Likelihood.moments` and `Likelihood.nll`, with samples along the first axis."""
        self.count += len(moments)
        self.moment_sum = self.moment_sum + moments.cpu().sum(0, dtype=torch.float64)
        if nll is not None:
            self.log_density_sum = torch.logaddexp(self.log_density_sum, (-nll.cpu().double()).logsumexp(0))

    @property
    def moments(self) -> Tensor:
        return self.moment_sum / self.count

    @property
    def nll(self) -> Tensor:
        return math.log(self.count) - self.log_density_sum


def score_samples(
    module: nn.Module, likelihood: Likelihood, samples: Tensors, inputs: Any, targets: Tensor
) -> tuple[Tensor, Tensor]:
    """Each sample's moments and NLL on one batch: what `Mixture.add` takes."""
    inputs = moved_to(module, inputs)
    targets = targets.to(next(module.parameters()).device)

    def score() -> tuple[Tensor, Tensor]:
        output = module(inputs)
        moments = likelihood.moments(output)
        if isinstance(likelihood, Normal):  # The mixture's distribution function at the target gives the coverage.
            below = torch.special.ndtr(-likelihood.residuals(output, targets) / likelihood.log_sigma.exp())
            moments = torch.cat([moments, below.unsqueeze(-1)], -1)
        return moments, likelihood.nll(output, targets)

    return over_samples(module, samples, {}, score, len(targets))


def scores(likelihood: Likelihood, mixtures: list[Mixture], targets: Tensor) -> dict[str, float]:
    moments = torch.cat([mixture.moments for mixture in mixtures])
    values = {"nll": torch.cat([mixture.nll for mixture in mixtures]).mean()}
    if isinstance(likelihood, Categorical):
        classes = moments.shape[-1]
        probabilities, labels = moments.reshape(-1, classes).clamp(0, 1), targets.flatten().long()
        values["accuracy"] = multiclass_accuracy(probabilities, labels, classes, average="micro")
        values["brier"] = (
            probabilities.square().sum(1) - 2 * probabilities.gather(1, labels[:, None])[:, 0] + 1
        ).mean()
        values["ece"] = multiclass_calibration_error(probabilities, labels, classes, n_bins=15)
    elif isinstance(likelihood, Normal):
        mean = likelihood.offset + likelihood.unit * moments[..., 0].flatten()
        values["rmse"] = mean_squared_error(mean, targets.flatten().double(), squared=False)
        values["coverage"] = ((moments[..., -1] - 0.5).abs() < 0.45).double().mean()
    return {name: value.item() for name, value in values.items()}
