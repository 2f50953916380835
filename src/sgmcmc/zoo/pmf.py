"""Bayesian matrix factorisation with user and item biases."""

from typing import Any

import torch
from torch import Tensor, nn

from sgmcmc.errors import check_count
from sgmcmc.model.bayesian import BayesianModule
from sgmcmc.model.likelihoods import Normal
from sgmcmc.model.priors import GaussianGamma, Prior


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
        products = self._rows(self.user_factors, users) * self._rows(self.item_factors, items)
        return products.sum(1) + self._rows(self.user_bias, users) + self._rows(self.item_bias, items)

    def _rows(self, table: Tensor, index: Tensor) -> Tensor:
        if self.training:
            return table.index_select(0, index)
        return torch.cat([torch.zeros_like(table[:1]), table]).index_select(0, index + 1)


def pmf(schema: dict[str, Any], prior: Prior, noise: GaussianGamma, rank: int = 20) -> BayesianModule:
    """Ratings from 1 to 5 are modelled in units of 4, around the training mean."""
    network = Factorisation(len(schema["user_ids"]), len(schema["film_ids"]), rank)
    return BayesianModule(network, Normal(noise, offset=schema["mean"], unit=4.0), prior)
