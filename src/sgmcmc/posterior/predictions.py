"""The average of the samples' predictive distributions, in memory that does not grow with their number."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor, distributions
from torch.distributions import Distribution
from torch.utils._pytree import tree_map

from sgmcmc.batches import joined
from sgmcmc.errors import check_number
from sgmcmc.functional import Tensors
from sgmcmc.model.distributions import drawn, elementwise
from sgmcmc.posterior.metrics import Mixture, class_probabilities

GRID = torch.linspace(-9, 9, 129, dtype=torch.float64).sinh()  # In sds: fine at the centre, and very wide.
PIECE = 2**17  # Numbers that are worked on together.
ERF_IS_ONE = {torch.float32: 4.0, torch.float64: 6.0}  # From here on, to the last digit.
DRAWS = 8000  # For each target, from which the 5 % quantile has an error of about 0.02 sd.


@dataclass(frozen=True)
class ClassPrediction:
    """The posterior average for classes. Uncertainties are entropies in nats, and total = aleatoric + epistemic.

    Attributes:
        probabilities: Of each class, along the last axis. For a Bernoulli likelihood, of each label's being 1.
        total: The entropy of `probabilities`.
        aleatoric: The samples' mean entropy, which more data would not remove.
        epistemic: The mutual information between the class and the weights: how much the samples disagree.
        verdict: The posterior's.
    """

    probabilities: Tensor
    total: Tensor
    aleatoric: Tensor
    epistemic: Tensor
    verdict: str


@dataclass(frozen=True)
class NumberPrediction:
    """The posterior average for numbers. sd² = aleatoric² + epistemic².

    Attributes:
        mean: The predictive mean.
        sd: The predictive standard deviation of a new target.
        aleatoric: The sd of the noise around a sample's mean.
        epistemic: The sd of the samples' means.
        quantiles: Of a new target, by level.
        verdict: The posterior's.
    """

    mean: Tensor
    sd: Tensor
    aleatoric: Tensor
    epistemic: Tensor
    quantiles: dict[float, Tensor]
    verdict: str


class Average:
    """`summarise` runs under each sample, and `add` takes its results, stacked."""

    held = 1  # Numbers that it holds for each one that it predicts.

    def __init__(self) -> None:
        self._mixture = Mixture()

    def summarise(self, distribution: Distribution) -> Tensors:
        raise NotImplementedError

    def add(self, values: Tensors) -> None:
        self._mixture.add(values)

    def result(self, verdict: str) -> ClassPrediction | NumberPrediction:
        raise NotImplementedError


def average_for(distribution: Distribution, levels: Sequence[float], samples: int) -> Average:
    for level in levels:
        check_number("a quantile", level, above=0, below=1)
    core = elementwise(distribution)
    if class_probabilities(core) is not None:
        return ClassAverage(isinstance(core, distributions.Bernoulli))
    return NormalAverage(levels) if isinstance(core, distributions.Normal) else DrawnAverage(levels, samples)


class ClassAverage(Average):
    def __init__(self, of_labels: bool) -> None:
        super().__init__()
        self._of_labels = of_labels

    def summarise(self, distribution: Distribution) -> Tensors:
        probabilities = class_probabilities(distribution)
        assert probabilities is not None
        return {"probabilities": probabilities}

    def add(self, values: Tensors) -> None:
        super().add(values | {"entropy": _entropy_terms(values["probabilities"])})

    def result(self, verdict: str) -> ClassPrediction:
        probabilities, aleatoric = self._mixture["probabilities"], -self._mixture["entropy"].sum(-1)
        total = -_entropy_terms(probabilities).sum(-1)
        shown = probabilities[..., 1] if self._of_labels else probabilities
        return ClassPrediction(shown, total, aleatoric, (total - aleatoric).clamp_min(0), verdict)


class NumberAverage(Average):
    """A distribution's `latent_variance`, if it has one, is the part of its variance that is epistemic."""

    def __init__(self, levels: Sequence[float]) -> None:
        super().__init__()
        self.levels = levels
        self._centre = torch.empty(0)  # Sums of squares are taken around it, as a mean may dwarf its spread.

    def summarise(self, distribution: Distribution) -> Tensors:
        mean, variance = distribution.mean.double(), distribution.variance.double()
        return {"mean": mean, "variance": variance, "latent": mean * 0 + getattr(distribution, "latent_variance", 0)}

    def add(self, values: Tensors) -> None:
        self._centre = self._centre if self._mixture.count else values["mean"][0].cpu()
        offset = values["mean"].cpu() - self._centre
        super().add({"offset": offset, "square": offset.square(), **{n: values[n] for n in ("variance", "latent")}})

    def result(self, verdict: str) -> NumberPrediction:
        mean, epistemic, aleatoric = self._parts()
        found = [mean, *(variance.sqrt() for variance in (epistemic + aleatoric, aleatoric, epistemic))]
        found += self._quantiles() if self.levels else []
        found = [part.squeeze(1) if part.ndim == 2 else part for part in found]  # One output for each datum.
        mean, sd, aleatoric, epistemic, *quantiles = found
        return NumberPrediction(mean, sd, aleatoric, epistemic, dict(zip(self.levels, quantiles, strict=True)), verdict)

    def _parts(self) -> tuple[Tensor, Tensor, Tensor]:
        offset, square, variance, latent = (self._mixture[name] for name in ("offset", "square", "variance", "latent"))
        return self._centre + offset, (square - offset.square()).clamp_min(0) + latent, variance - latent

    def _quantiles(self) -> list[Tensor]:
        raise NotImplementedError


class NormalAverage(NumberAverage):
    """Quantiles come from the mixture's distribution function on a grid that the first samples place."""

    held = len(GRID)

    def add(self, values: Tensors) -> None:
        super().add(values)
        if not self.levels:
            return
        means, variances = (values[name].cpu().unsqueeze(-1) for name in ("mean", "variance"))
        if self._mixture.count == len(means):
            mean, epistemic, aleatoric = self._parts()
            self._origin, self._unit = mean.unsqueeze(-1), (epistemic + aleatoric).sqrt().unsqueeze(-1)
            self._erf_sum = GRID.new_zeros(*mean.shape, len(GRID))
        # This is most of a prediction's time, so it goes in pieces that stay in the cache, and if it can in float32.
        kind = torch.float32 if all(1e-3 <= level <= 1 - 1e-3 for level in self.levels) else torch.float64
        offsets = ((means - self._origin) / self._unit).to(kind)
        slopes = (self._unit * (2 * variances).rsqrt()).to(kind)
        # Most of the grid lies so far out that every sample's erf is ±1 there.
        grid, reach = GRID.to(kind), ERF_IS_ONE[kind] / slopes
        first, last = int((grid < (offsets - reach).min()).sum()), int((~(grid > (offsets + reach).max())).sum())
        self._erf_sum[..., :first] -= len(means)
        self._erf_sum[..., last:] += len(means)
        grid, near = grid[first:last], self._erf_sum[..., first:last]
        rows = max(1, PIECE // max(1, len(means) * near[0].numel()))
        for total, offset, slope in zip(near.split(rows), offsets.split(rows, 1), slopes.split(rows, 1), strict=True):
            total += (grid - offset).mul_(slope).erf_().sum(0)

    def _quantiles(self) -> list[Tensor]:
        below = (self._erf_sum / self._mixture.count).add_(1).div_(2).clamp_(1e-15, 1 - 1e-15)
        return [self._quantile(below, level) for level in self.levels]

    def _quantile(self, below: Tensor, level: float) -> Tensor:
        """Interpolated on the normal scale, where a Gaussian's distribution function is a line."""
        upper = (below < level).sum(-1, keepdim=True).clamp(1, len(GRID) - 1)
        low, high = (torch.special.ndtri(below.gather(-1, place)) for place in (upper - 1, upper))
        wanted = torch.special.ndtri(below.new_tensor(level))
        share = ((wanted - low) / (high - low)).nan_to_num(0.5).clamp(0, 1)
        return (self._origin + self._unit * torch.lerp(GRID[upper - 1], GRID[upper], share)).squeeze(-1)


class DrawnAverage(NumberAverage):
    """For any other distribution, quantiles are those of about `DRAWS` draws, and so whole numbers for counts."""

    held = DRAWS // 4  # In floats, and with no copy of them for each sample.

    def __init__(self, levels: Sequence[float], samples: int) -> None:
        super().__init__(levels)
        self._each, self._stride = max(2, DRAWS // samples), max(1, 2 * samples // DRAWS)
        self._draws: list[Tensor] = []

    def summarise(self, distribution: Distribution) -> Tensors:
        draws = drawn(distribution, (self._each,))
        with suppress(NotImplementedError):
            return super().summarise(distribution) | {"draws": draws.movedim(0, 1)}
        variance, mean = torch.var_mean(draws.double(), 0)
        return {"mean": mean, "variance": variance, "latent": -variance / self._each, "draws": draws.movedim(0, 1)}

    def add(self, values: Tensors) -> None:
        kept = values["draws"][-self._mixture.count % self._stride :: self._stride]
        self._draws.append(kept.cpu().movedim((0, 2), (-2, -1)).flatten(-2))
        super().add(values)

    def _quantiles(self) -> list[Tensor]:
        draws = torch.cat(self._draws, -1).numpy()
        return list(torch.from_numpy(np.quantile(draws, self.levels, axis=-1, method="inverted_cdf")).double())


def along_rows(parts: list[Any]) -> Any:
    """Predictions for consecutive rows, as one."""
    leaves = [vars(part) for part in parts]
    return type(parts[0])(**tree_map(lambda *same: joined(same) if torch.is_tensor(same[0]) else same[0], *leaves))


def _entropy_terms(probabilities: Tensor) -> Tensor:
    """p · log p. The sum over a few classes is slow, and is left to the end."""
    return probabilities.clamp_min(1e-30).log_().mul_(probabilities)
