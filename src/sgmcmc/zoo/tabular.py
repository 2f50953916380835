"""Models of a table's target column.

`schema` comes from the data: `features` (names), their `means` and `scales`, and a numeric target's
`offset` and `unit` or else its `classes`. Networks see standardised columns;
coefficients are reported in the table's units.
"""

import math
from collections.abc import Sequence
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from sgmcmc.errors import SettingError, check_count
from sgmcmc.model.bayesian import BayesianModule
from sgmcmc.model.likelihoods import Likelihood
from sgmcmc.model.named_likelihoods import Categorical, Normal
from sgmcmc.model.priors import Flat, Prior


class _ZeroStart(nn.Linear):
    def reset_parameters(self) -> None:
        nn.init.zeros_(self.weight)
        nn.init.zeros_(self.bias)

    def forward(self, inputs: Tensor) -> Tensor:
        # With the weights on the left, many samples on the same data make one matrix product.
        return (self.weight @ inputs.t()).t() + self.bias


class _AgainstFirstClass(_ZeroStart):
    """The first class's logit is 0, which makes the others identifiable."""

    def forward(self, inputs: Tensor) -> Tensor:
        return functional.pad(super().forward(inputs), (1, 0))


class LinearModel(BayesianModule):
    def __init__(self, schema: dict[str, Any], likelihood: Likelihood, prior: Prior) -> None:
        features, self.outcomes = len(schema["features"]), schema.get("classes", [None, None])[1:]
        if isinstance(prior, Flat):
            _check_identifiable(schema)
        layer = _AgainstFirstClass if len(self.outcomes) > 1 else _ZeroStart
        super().__init__(layer(features, len(self.outcomes)), likelihood, prior)
        self.schema = schema
        self.double()  # In float32 a tight posterior can be narrower than the weights' rounding.

    def quantities(self, draws: dict[str, Tensor]) -> dict[str, Tensor]:
        schema, weight, bias = self.schema, draws["network.weight"], draws["network.bias"]
        offset, unit = schema.get("offset", 0), schema.get("unit", 1)
        slopes = weight * unit / weight.new_tensor(schema["scales"])
        intercepts = offset + bias * unit - slopes @ weight.new_tensor(schema["means"])
        names = ["intercept", *(f"{n} (column)" if n in ("intercept", "sigma") else n for n in schema["features"])]
        values = torch.cat([intercepts.unsqueeze(-1), slopes], -1)
        coefficients = {
            f"{outcome}: {name}" if len(self.outcomes) > 1 else name: values[..., row, column]
            for row, outcome in enumerate(self.outcomes)
            for column, name in enumerate(names)
        }
        return coefficients | super().quantities(draws)


def _check_identifiable(schema: dict[str, Any]) -> None:
    cure = "Leave one out with data.ignore, or set model.prior=gaussian."
    if schema.get("rows", math.inf) <= len(schema["features"]) + 4:
        raise SettingError(
            f"{schema['rows']} rows are too few for {len(schema['features'])} features and a flat prior. {cure}"
        )
    if names := schema.get("collinear"):
        fault = f"{', '.join(map(repr, names))} are collinear" if len(names) > 1 else f"{names[0]!r} is constant"
        raise SettingError(f"Under a flat prior there is no posterior: {fault}. {cure}")


def _likelihood(schema: dict[str, Any]) -> Likelihood:
    if "classes" in schema:
        return Categorical()
    if schema.get("collinear", [])[-1:] == [schema.get("target")] and schema["rows"] > len(schema["features"]) + 1:
        raise SettingError(f"The target is an exact function of {', '.join(schema['collinear'][:-1])}, so sigma is 0.")
    return Normal(offset=schema["offset"], unit=schema["unit"])


def linear_model(schema: dict[str, Any], prior: Prior) -> BayesianModule:
    """Linear regression for a numeric target, and logistic regression for classes."""
    return LinearModel(schema, _likelihood(schema), prior)


class _AnyFloats(nn.Linear):
    def forward(self, inputs: Tensor) -> Tensor:
        return super().forward(inputs.to(self.weight.dtype))  # Tables are float64.


def mlp(schema: dict[str, Any], prior: Prior, hidden: Sequence[int] = (50,), dropout: float = 0.0) -> BayesianModule:
    widths = [len(schema["features"]), *([hidden] if isinstance(hidden, int) else hidden)]
    for width in widths:
        check_count("hidden", width)
    layers = [layer for pair in pairwise(widths) for layer in (_AnyFloats(*pair), nn.ReLU(), nn.Dropout(dropout))]
    head = _AnyFloats(widths[-1], len(schema.get("classes", [None])))
    return BayesianModule(nn.Sequential(*layers, head), _likelihood(schema), prior)
