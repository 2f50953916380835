"""How a network's output becomes a distribution over targets."""

import math
from collections.abc import Callable, Iterable
from typing import Any, TypeAlias

import numpy as np
import torch
from torch import Tensor, nn
from torch.distributions import Distribution

from sgmcmc.errors import SettingError
from sgmcmc.model.distributions import CholeskyOrNan, elementwise, log_density, unvalidated
from sgmcmc.model.priors import GaussianGamma


class Likelihood(nn.Module):
    """The base class of likelihoods. A subclass defines `distribution`; the loss, scores and predictions follow.

    Its parameters are sampled with the network's, under its `log_prior` if it has one, or else under the model's.
    """

    def distribution(self, output: Any) -> Distribution:
        """Of a batch's targets, given the network's output."""
        raise NotImplementedError

    def taken_from(self, output: Any) -> Any:
        """The part of the network's output that `distribution` takes: by default, all of it."""
        return output

    def log_prior(self) -> Tensor | None:
        """The log prior of the likelihood's own parameters, Jacobian included."""
        return None

    def quantities(self, draws: dict[str, Tensor]) -> dict[str, Tensor]:
        """What to report, from draws [draw, chain, ...] of its own tensors by name."""
        return {}

    @property
    def gibbs(self) -> GaussianGamma | None:
        """The law of a precision that `redraw` redraws, if there is one."""
        return None

    def redraw(self, batches: Iterable[tuple[Any, Tensor]], temperature: float, random: np.random.Generator) -> None:
        """A Gibbs step, from the outputs and targets of all the data."""
        raise NotImplementedError

    def nll(self, output: Any, target: Tensor) -> Tensor:
        """−log p(datum), one number for each datum of the batch."""
        with unvalidated():
            distribution = self.distribution(output)
            values = -self.log_prob(distribution, aligned(distribution, target))
        if values.shape[:1] != target.shape[:1]:
            raise SettingError(
                f"The likelihood's event, of shape {list(distribution.event_shape)}, takes in the batch's rows. "
                "Pass them as a single datum, x[None] and y[None]."
            )
        return values.flatten(1).sum(1) if values.ndim > 1 else values

    def log_prob(self, distribution: Distribution, target: Tensor) -> Tensor:
        return log_density(distribution, target)

    def check(self, output: Any, target: Tensor) -> None:
        """Refuse targets that are impossible under any weights."""
        with unvalidated():
            distribution = self.distribution(output)
            target, core = aligned(distribution, target), elementwise(distribution)
        if target.isnan().any():
            raise SettingError("The targets hold NaN. Leave those rows out.")
        support = getattr(type(core), "support", None)  # A property, if it depends on the weights.
        if hasattr(support, "check") and not isinstance(support, property):
            valid = support.check(target)  # type: ignore[union-attr]
            if not valid.all():
                found = target[~valid][0].tolist()
                raise SettingError(f"The target {found} is impossible under {type(core).__name__}: {support}.")


LikelihoodLike: TypeAlias = Likelihood | Callable[[Any], Distribution]


class FromFunction(Likelihood):
    def __init__(self, function: Callable[[Any], Distribution]) -> None:
        super().__init__()
        self.function = function

    def distribution(self, output: Any) -> Distribution:
        with CholeskyOrNan():
            found = self.function(output)
        if not isinstance(found, Distribution):
            raise SettingError(f"A likelihood must return a torch distribution, not {type(found).__name__}.")
        return found

    def __repr__(self) -> str:
        return "a function of the output"


def as_likelihood(given: Any) -> Likelihood:
    if isinstance(given, Likelihood):
        return given
    is_loss = isinstance(given, nn.modules.loss._Loss) or getattr(given, "__module__", "") == "torch.nn.functional"
    if not callable(given) or is_loss or (isinstance(given, type) and issubclass(given, Likelihood)):
        raise SettingError(
            f"likelihood must be such as Categorical() or Normal(), or a function from the network's output to a "
            f"torch distribution, not {given!r}."
        )
    return FromFunction(given)


def likelihood_of(module: nn.Module, given: LikelihoodLike | None) -> Likelihood | None:
    """The module's own, or else the given one. Two that differ are refused."""
    own, other = getattr(module, "likelihood", None), None if given is None else as_likelihood(given)
    if not isinstance(own, Likelihood):
        if other and list(other.parameters()):
            raise SettingError(
                f"{other} has a parameter to sample, which takes BayesianModule(network, likelihood). For this "
                "module give a known value, as in Normal(sigma=0.5)."
            )
        return other
    if other and (repr(other) != repr(own) or getattr(other, "function", None) is not getattr(own, "function", None)):
        raise SettingError(f"There are two likelihoods, the module's {own} and likelihood={other}: remove the second.")
    return own


def aligned(distribution: Distribution, target: Tensor) -> Tensor:
    """The targets in the distribution's shape. Broadcasting would make [batch, 1] and [batch] a square."""
    shape = distribution.batch_shape + distribution.event_shape
    if not target.is_floating_point() and not isinstance(elementwise(distribution), torch.distributions.Categorical):
        target = target.to(torch.get_default_dtype())
    if [size for size in shape if size != 1] == [size for size in target.shape if size != 1] and (
        not target.ndim or shape[:1] == target.shape[:1]
    ):
        return target.reshape(shape)
    # One distribution may serve all the rows, or all of their numbers.
    each = distribution.event_shape if math.prod(distribution.batch_shape) == 1 else shape[shape[:1] == (1,) :]
    if target.shape[1:] == each or (
        each == distribution.event_shape and target.shape[target.ndim - len(each) :] == each
    ):
        return target
    raise SettingError(
        f"The likelihood is a distribution of shape {list(shape)}, and the targets have shape {list(target.shape)}. "
        "Both need the batch as their first axis, and the same sizes after it."
    )
