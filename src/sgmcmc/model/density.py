"""A log-density as a model with a single datum, so that N = 1 and `lr` is η."""

import math
from collections.abc import Callable, Sequence

import torch
from torch import Tensor, nn
from torch.utils.data import DataLoader, TensorDataset

from sgmcmc.errors import SettingError, check_number
from sgmcmc.model.bayesian import BayesianModule
from sgmcmc.model.likelihoods import Likelihood
from sgmcmc.model.priors import Flat


class Density(BayesianModule):
    """Samples `log_prob(theta)`, a function of one point. It need not be normalised, and its terms are summed.

    Args:
        log_prob: May be −∞ in places, which only a kernel with an accept step can respect. `Auto` takes one.
        start: A point where the density is not zero.
        spread: Chains start uniformly within this of `start`. By default the first starts there, and the others apart.
        gradient_noise: The variance of Gaussian noise added to each stochastic gradient. Exact gradients have none.
    """

    def __init__(
        self,
        log_prob: Callable[[Tensor], Tensor],
        start: Sequence[float] | Tensor,
        spread: float | None = None,
        gradient_noise: float = 0.0,
    ) -> None:
        check_number("spread", 0 if spread is None else spread, least=0)
        check_number("gradient_noise", gradient_noise, least=0)
        super().__init__(_Point(log_prob, torch.as_tensor(start), spread or 0, gradient_noise), Energy(), Flat())
        self.same_start = spread == 0
        self.density_name = repr(log_prob) if isinstance(log_prob, nn.Module) else getattr(log_prob, "__name__", None)

    def train_dataloader(self) -> DataLoader:
        return DataLoader(TensorDataset(torch.zeros(1), torch.zeros(1)))


class Energy(Likelihood):
    """The output is already the negative log-density."""

    def nll(self, output: Tensor, target: Tensor) -> Tensor:
        return output

    def check(self, output: Tensor, target: Tensor) -> None:
        pass

    def distribution(self, output: Tensor) -> torch.distributions.Distribution:
        raise SettingError("A Density has no data to predict. Its samples are `posterior.draws('theta')`.")


class _Point(nn.Module):
    def __init__(self, log_prob: Callable[[Tensor], Tensor], start: Tensor, spread: float, noise: float):
        super().__init__()
        self.log_prob, self.spread, self.noise = log_prob, spread, noise
        self.start = start if start.is_floating_point() else start.float()
        self.theta = nn.Parameter(self.start.clone())
        self.reset_parameters()

    def reset_parameters(self) -> None:
        self.theta.data.uniform_(-self.spread, self.spread).add_(self.start.to(self.theta))

    def forward(self, inputs: Tensor) -> Tensor:
        try:
            value: Tensor | float = self.log_prob(self.theta)
        except ValueError as error:
            if "within the support" not in str(error):
                raise
            value = -math.inf  # A torch distribution's way of saying so.
        # A constant, such as −∞, must have a gradient too.
        energy = -(value.sum() if torch.is_tensor(value) else value) + 0 * self.theta.sum()
        if self.training and self.noise:
            kick = torch.randn_like(self.theta) * self.noise**0.5
            energy = energy + (kick * (self.theta - self.theta.detach())).sum()
        return energy.unsqueeze(0)
