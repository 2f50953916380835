"""Bayesian matrix factorisation with user and item biases."""

from typing import Any

import torch
from torch import Tensor, distributions, nn
from torch.distributions import Distribution

from sgmcmc.errors import check_count
from sgmcmc.model.bayesian import BayesianModule
from sgmcmc.model.named_likelihoods import Normal
from sgmcmc.model.priors import Gaussian, GaussianGamma, Prior


class Factorisation(nn.Module):
    """Inputs are [batch, 2] row numbers of a user and an item.

    −1 is one that training never saw. It takes the prior's mean, zero, for its factors and bias.
    """

    def __init__(self, users: int, items: int, rank: int) -> None:
        super().__init__()
        check_count("rank", rank)
        self.user_factors = nn.Parameter(torch.empty(users, rank))
        self.item_factors = nn.Parameter(torch.empty(items, rank))
        self.user_bias = nn.Parameter(torch.empty(users))
        self.item_bias = nn.Parameter(torch.empty(items))
        self.reset_parameters()

    def reset_parameters(self) -> None:
        for factors, bias in [(self.user_factors, self.user_bias), (self.item_factors, self.item_bias)]:
            nn.init.normal_(factors, std=0.03)
            nn.init.zeros_(bias)

    def forward(self, pairs: Tensor) -> Tensor:
        users, items = pairs.unbind(1)
        products = self.rows(self.user_factors, users) * self.rows(self.item_factors, items)
        return products.sum(1) + self.rows(self.user_bias, users) + self.rows(self.item_bias, items)

    def rows(self, table: Tensor, index: Tensor) -> Tensor:
        if self.training:
            return table.index_select(0, index)
        return torch.cat([torch.zeros_like(table[:1]), table]).index_select(0, index + 1)


class Ratings(BayesianModule):
    """An unseen user's or item's factors and bias are integrated over the prior, and add to the epistemic variance."""

    network: Factorisation
    likelihood: Normal

    def predictive(self, pairs: Tensor) -> Distribution:
        network, known = self.network, super().predictive(pairs)
        users, items = pairs.unbind(1)
        factors = [(network.user_factors, network.user_bias, users), (network.item_factors, network.item_bias, items)]
        variances = [(rows < 0) * self._prior_variance(table) for table, _, rows in factors]
        squares = [network.rows(table, rows).square().sum(1) for table, _, rows in factors]
        latent = variances[0] * squares[1] + variances[1] * (squares[0] + network.user_factors.shape[1] * variances[0])
        latent = latent + sum((rows < 0) * self._prior_variance(bias) for _, bias, rows in factors)
        return _WithLatentVariance(known.mean, known.variance, latent * self.likelihood.unit**2)

    def _prior_variance(self, table: Tensor) -> Tensor:
        """A Gaussian prior's own; under any other, that of the rows which were seen."""
        prior = Gaussian() if self.prior is None else self.prior
        if isinstance(prior, GaussianGamma):  # The mean of 1 / λ, given the table.
            return (prior.rate + table.square().sum() / 2) / max(prior.shape + table.numel() / 2 - 1, 0.5)
        if isinstance(prior, Gaussian) and (isinstance(prior.std, float) or prior.std == "fan_in"):
            return torch.as_tensor(1 / prior.as_gaussian(table)[1])
        return table.square().mean()


class _WithLatentVariance(distributions.Normal):
    def __init__(self, mean: Tensor, noise_variance: Tensor, latent_variance: Tensor) -> None:
        super().__init__(mean, (noise_variance + latent_variance).sqrt(), validate_args=False)
        self.latent_variance = latent_variance


def pmf(schema: dict[str, Any], prior: Prior, noise: GaussianGamma, rank: int = 20) -> BayesianModule:
    """Ratings from 1 to 5 are modelled in units of 4, around the training mean."""
    network = Factorisation(len(schema["user_ids"]), len(schema["film_ids"]), rank)
    return Ratings(network, Normal(noise, offset=schema["mean"], unit=4.0), prior)
