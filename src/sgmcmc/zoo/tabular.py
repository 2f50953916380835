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

from sgmcmc.errors import SettingError, check_choice, check_count
from sgmcmc.model.bayesian import BayesianModule
from sgmcmc.model.likelihoods import Likelihood
from sgmcmc.model.named_likelihoods import Categorical, Heteroscedastic, NegativeBinomial, Normal, Poisson, StudentT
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
    """`outcomes` names its outputs. Each has an intercept and slopes, which are reported in the table's units."""

    def __init__(self, schema: dict[str, Any], likelihood: Likelihood, prior: Prior) -> None:
        outcomes = _outcomes(schema, likelihood)["classes" in schema :]
        if isinstance(prior, Flat):
            _check_identifiable(schema)
        layer = _AgainstFirstClass if "classes" in schema and len(outcomes) > 1 else _ZeroStart
        super().__init__(layer(len(schema["features"]), len(outcomes)), likelihood, prior)
        self.schema, self.outcomes = schema, outcomes
        self.double()  # In float32 a tight posterior can be narrower than the weights' rounding.

    def quantities(self, draws: dict[str, Tensor]) -> dict[str, Tensor]:
        schema, weight, bias = self.schema, draws["network.weight"], draws["network.bias"]
        offset, unit = weight.new_tensor([place for _, *place in self.outcomes]).T
        slopes = weight * unit[:, None] / weight.new_tensor(schema["scales"])
        intercepts = offset + bias * unit - slopes @ weight.new_tensor(schema["means"])
        own = super().quantities(draws)
        names = [
            "intercept",
            *(f"{n} (column)" if n in ("intercept", "sigma", *own) else n for n in schema["features"]),
        ]
        values = torch.cat([intercepts.unsqueeze(-1), slopes], -1)
        coefficients = {
            f"{outcome}: {name}" if len(self.outcomes) > 1 else name: values[..., row, column]
            for row, (outcome, *_) in enumerate(self.outcomes)
            for column, name in enumerate(names)
        }
        return coefficients | own


def _outcomes(schema: dict[str, Any], likelihood: Likelihood) -> list[tuple[str, float, float]]:
    """Each output's name, and the offset and unit that take it to the scale on which it is reported."""
    if "classes" in schema:
        return [(name, 0, 1) for name in schema["classes"]]
    if isinstance(likelihood, Poisson):
        return [("log mean", math.log(likelihood.unit), 1)]
    return [("mean", schema["offset"], schema["unit"]), *[("sd", 0, 1)] * isinstance(likelihood, Heteroscedastic)]


def _check_identifiable(schema: dict[str, Any]) -> None:
    cure = "Leave one out with data.ignore, or set model.prior=gaussian."
    if schema.get("rows", math.inf) <= len(schema["features"]) + 4:
        raise SettingError(
            f"{schema['rows']} rows are too few for {len(schema['features'])} features and a flat prior. {cure}"
        )
    if names := schema.get("collinear"):
        fault = f"{', '.join(map(repr, names))} are collinear" if len(names) > 1 else f"{names[0]!r} is constant"
        raise SettingError(f"Under a flat prior there is no posterior: {fault}. {cure}")


_FOR_MEASUREMENTS: dict[str, Any] = {"normal": Normal, "student_t": StudentT, "heteroscedastic": Heteroscedastic}
_FOR_COUNTS: dict[str | None, Any] = {"poisson": Poisson, "negative_binomial": NegativeBinomial}
_FOR_CLASSES = ("categorical", "bernoulli")


def _likelihood(schema: dict[str, Any], name: str | None) -> Likelihood:
    check_choice("model.likelihood", name, [None, *_FOR_MEASUREMENTS, *_FOR_COUNTS, *_FOR_CLASSES])
    if name and (name in _FOR_CLASSES) != ("classes" in schema):
        found, task = ("classes", "regression") if "classes" in schema else ("numbers", "classification")
        raise SettingError(
            f"The target is read as {found}, which {name} does not fit. To change that, set data.task={task}."
        )
    if "classes" in schema:
        if name == "bernoulli" and len(schema["classes"]) > 2:
            raise SettingError(f"bernoulli is for two classes, and the target has {len(schema['classes'])}.")
        return Categorical()
    if name in _FOR_COUNTS:
        return _FOR_COUNTS[name](schema["offset"] if schema["offset"] > 0 else 1.0)  # The run refuses negative counts.
    if schema.get("collinear", [])[-1:] == [schema.get("target")] and schema["rows"] > len(schema["features"]) + 1:
        raise SettingError(f"The target is an exact function of {', '.join(schema['collinear'][:-1])}, so sigma is 0.")
    return _FOR_MEASUREMENTS[name or "normal"](offset=schema["offset"], unit=schema["unit"])


def linear_model(schema: dict[str, Any], prior: Prior, likelihood: str | None = None) -> BayesianModule:
    """Linear regression for a numeric target, and logistic regression for classes."""
    return LinearModel(schema, _likelihood(schema, likelihood), prior)


class _AnyFloats(nn.Linear):
    def forward(self, inputs: Tensor) -> Tensor:
        return super().forward(inputs.to(self.weight.dtype))  # Tables are float64.


def mlp(
    schema: dict[str, Any],
    prior: Prior,
    hidden: Sequence[int] = (50,),
    dropout: float = 0.0,
    likelihood: str | None = None,
) -> BayesianModule:
    widths = [len(schema["features"]), *([hidden] if isinstance(hidden, int) else hidden)]
    for width in widths:
        check_count("hidden", width)
    layers = [layer for pair in pairwise(widths) for layer in (_AnyFloats(*pair), nn.ReLU(), nn.Dropout(dropout))]
    chosen = _likelihood(schema, likelihood)
    head = _AnyFloats(widths[-1], len(_outcomes(schema, chosen)))
    return BayesianModule(nn.Sequential(*layers, head), chosen, prior)
