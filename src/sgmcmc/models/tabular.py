"""Models of a table's target column.

`schema` comes from the data: `features` (names), their `means` and `scales`, and for a numeric target
its `offset` and `unit`. Networks see standardised columns; coefficients are reported in the table's units.
"""

from typing import Any

import torch
from torch import Tensor, nn

from sgmcmc.likelihoods import Likelihood, Normal
from sgmcmc.models.bayesian import BayesianModule
from sgmcmc.priors import Prior


class _ZeroStart(nn.Linear):
    def reset_parameters(self) -> None:
        nn.init.zeros_(self.weight)
        nn.init.zeros_(self.bias)


class LinearModel(BayesianModule):
    def __init__(self, schema: dict[str, Any], likelihood: Likelihood, prior: Prior) -> None:
        # In float32 a tight posterior can be narrower than the weights' rounding.
        super().__init__(_ZeroStart(len(schema["features"]), 1), likelihood, prior)
        self.schema = schema
        self.double()

    def quantities(self, draws: dict[str, Tensor]) -> dict[str, Tensor]:
        schema, weight, bias = self.schema, draws["network.weight"][..., 0, :], draws["network.bias"][..., 0]
        slopes = weight * schema["unit"] / weight.new_tensor(schema["scales"])
        intercept = schema["offset"] + bias * schema["unit"] - slopes @ weight.new_tensor(schema["means"])
        named = dict(zip(schema["features"], torch.unbind(slopes, -1), strict=True))
        return {"intercept": intercept, **named, **super().quantities(draws)}


def linear_regression(schema: dict[str, Any], prior: Prior) -> BayesianModule:
    return LinearModel(schema, Normal(offset=schema["offset"], unit=schema["unit"]), prior)
