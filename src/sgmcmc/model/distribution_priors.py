"""A torch distribution as a prior, and a function that gives one from the other parameters."""

from collections.abc import Callable, Mapping
from typing import Any, TypeAlias

from torch import Tensor, distributions
from torch.distributions import Distribution, Transform

from sgmcmc.errors import SettingError
from sgmcmc.model.distributions import CholeskyOrNan, arguments, bijection_onto, elementwise, log_density
from sgmcmc.model.priors import Prior

OnePrior: TypeAlias = Prior | Distribution | Callable[[Mapping[str, Tensor]], Distribution]
PriorLike: TypeAlias = OnePrior | Mapping[str, OnePrior]


def as_prior(given: Any) -> Prior:
    if isinstance(given, Prior):
        return given
    if isinstance(given, Distribution):
        return Distributed(given)
    if callable(given) and not isinstance(given, type):
        return Conditional(given)
    raise SettingError(
        f"{given!r} is no prior. Give one such as Gaussian(), a torch distribution, a function from the named "
        "parameters to a distribution, or a dict of these by name pattern."
    )


def by_pattern(given: PriorLike) -> dict[str, Prior]:
    if not isinstance(given, Mapping):
        return {"*": as_prior(given)}
    if not all(isinstance(pattern, str) for pattern in given):
        raise SettingError("The keys of a dict of priors are name patterns, such as 'head.*'.")
    return {pattern: as_prior(prior) for pattern, prior in given.items()}


class Distributed(Prior):
    """The distribution is broadcast over each tensor."""

    def __init__(self, distribution: Distribution) -> None:
        self.distribution = distribution

    def log_prob(self, tensors: Mapping[str, Tensor]) -> Tensor:
        for name, tensor in tensors.items():
            self._check_fits(name, tensor)
        terms = [log_density(self.distribution, tensor).sum() for tensor in tensors.values()]
        return sum(terms[1:], terms[0])

    def bijection(self) -> Transform | None:
        return bijection_onto(self.distribution)

    def as_gaussian(self, initial: Tensor) -> tuple[Tensor, Tensor] | None:
        core = elementwise(self.distribution)
        if type(core) is not distributions.Normal or core.loc.requires_grad or core.scale.requires_grad:
            return None
        self._check_fits("a tensor", initial)
        return core.loc, core.scale.to(initial) ** -2

    def _check_fits(self, name: str, tensor: Tensor) -> None:
        event = self.distribution.event_shape
        shape = self.distribution.batch_shape + event
        sizes = zip(reversed(shape), reversed(tensor.shape), strict=False)
        too_large = len(shape) > tensor.ndim or any(own not in (1, size) for own, size in sizes)
        if too_large or tensor.shape[tensor.ndim - len(event) :] != event:
            raise SettingError(f"The prior {self} has shape {list(shape)}, and {name} has {list(tensor.shape)}.")

    def __repr__(self) -> str:
        return describe(self.distribution)


class Conditional(Prior):
    def __init__(self, function: Callable[[Mapping[str, Tensor]], Any]) -> None:
        self.function = function

    def given(self, parameters: Mapping[str, Tensor]) -> Prior:
        with CholeskyOrNan():
            found = self.function(parameters)
        if not isinstance(found, Distribution):
            raise SettingError(
                f"A prior that is a function must return a torch distribution, not {type(found).__name__}. For a log "
                "density of your own, subclass Prior, or give the module a log_prior() method."
            )
        return Distributed(found)

    def __repr__(self) -> str:
        return "a function of the parameters"


def describe(distribution: Distribution) -> str:
    """Its name and whichever of its arguments are single numbers. Runs compare the rest by the density's values."""
    core = elementwise(distribution)
    numbers = {name: value for name, value in arguments(core).items() if not value.ndim}
    shown = [f"{name}={value.item():g}" for name, value in numbers.items()]
    return f"{type(core).__name__}({', '.join(shown) or '…'})"
