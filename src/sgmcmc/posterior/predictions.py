"""The average of the samples' predictive distributions, in memory that does not grow with their number."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from sgmcmc.errors import check_number
from sgmcmc.model.likelihoods import Normal
from sgmcmc.posterior.metrics import Mixture

GRID = torch.linspace(-9, 9, 129, dtype=torch.float64).sinh()  # In sds: fine at the centre, and very wide.
PIECE = 2**17


@dataclass(frozen=True)
class ClassPrediction:
    """Uncertainties are entropies in nats: total = aleatoric (within samples) + epistemic (between them)."""

    probabilities: Tensor
    total: Tensor
    aleatoric: Tensor
    epistemic: Tensor


@dataclass(frozen=True)
class NormalPrediction:
    """sd² = aleatoric² (the noise) + epistemic² (the spread of the samples' means)."""

    mean: Tensor
    sd: Tensor
    aleatoric: Tensor
    epistemic: Tensor
    quantiles: dict[float, Tensor]


class ClassAverage:
    def __init__(self) -> None:
        self._probabilities, self._entropy = Mixture(), Mixture()

    def add(self, moments: Tensor) -> None:
        self._probabilities.add(moments)
        self._entropy.add(_entropy(moments))

    def result(self) -> ClassPrediction:
        probabilities, aleatoric = self._probabilities.moments, self._entropy.moments
        total = _entropy(probabilities)
        return ClassPrediction(probabilities, total, aleatoric, (total - aleatoric).clamp_min(0))


class NormalAverage:
    """Quantiles come from the mixture's distribution function on a grid that the first samples place."""

    def __init__(self, likelihood: Normal, levels: Sequence[float]) -> None:
        for level in levels:
            check_number("a quantile", level, above=0, below=1)
        self.likelihood, self.levels = likelihood, levels
        self._moments = Mixture()
        self._grid = self._erf_sum = torch.empty(0)

    def add(self, moments: Tensor) -> None:
        moments = moments.cpu()
        moments = moments.squeeze(2) if moments.ndim == 4 else moments  # One output for each datum.
        self._moments.add(moments)
        if not self.levels:
            return
        if self._moments.count == len(moments):
            mean, epistemic, aleatoric = self._parts()
            self._grid = mean.unsqueeze(-1) + (epistemic + aleatoric).sqrt().unsqueeze(-1) * GRID
            self._erf_sum = torch.zeros_like(self._grid)
        # This is most of a prediction's time, so it goes in pieces that stay in the cache.
        rows = max(1, PIECE // (len(moments) * self._grid[0].numel()))
        pieces = zip(self._grid.split(rows), self._erf_sum.split(rows), moments.split(rows, 1), strict=True)
        for grid, total, part in pieces:
            total += (grid - part[..., :1]).mul_((2 * part[..., 2:]).rsqrt()).erf_().sum(0)

    def result(self) -> NormalPrediction:
        offset, unit = self.likelihood.offset, self.likelihood.unit
        mean, epistemic, aleatoric = self._parts()
        sds = [unit * variance.sqrt() for variance in (epistemic + aleatoric, aleatoric, epistemic)]
        below = (self._erf_sum / self._moments.count).add_(1).div_(2).clamp_(1e-15, 1 - 1e-15)
        scores = torch.special.ndtri(below, out=below)
        quantiles = {level: offset + unit * self._quantile(scores, level) for level in self.levels}
        return NormalPrediction(offset + unit * mean, sds[0], sds[1], sds[2], quantiles)

    def _parts(self) -> tuple[Tensor, Tensor, Tensor]:
        mean, square, noise = self._moments.moments.unbind(-1)
        return mean, (square - mean.square()).clamp_min(0), noise

    def _quantile(self, scores: Tensor, level: float) -> Tensor:
        """Interpolated on the normal scale, where a Gaussian's distribution function is a line."""
        wanted = torch.special.ndtri(scores.new_tensor(level))
        upper = (scores < wanted).sum(-1, keepdim=True).clamp(1, len(GRID) - 1)
        low, high = scores.gather(-1, upper - 1), scores.gather(-1, upper)
        ends = self._grid.gather(-1, upper - 1), self._grid.gather(-1, upper)
        return torch.lerp(*ends, ((wanted - low) / (high - low)).nan_to_num(0.5).clamp(0, 1)).squeeze(-1)


def _entropy(probabilities: Tensor) -> Tensor:
    return -(probabilities * probabilities.clamp_min(1e-30).log()).sum(-1)
