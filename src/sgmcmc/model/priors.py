"""Priors on named tensors. They describe; `model.joint_prior` puts them together, and the engine applies them."""

import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any

from sgmcmc.errors import SettingError, check_count, check_number

if TYPE_CHECKING:  # The command line checks a prior's settings before it imports torch.
    import numpy as np
    from torch import Tensor
    from torch.distributions import Transform


class Prior:
    """The base class of priors. A subclass defines `log_prob`, and `bijection` if some values are impossible.

    Runs compare their priors by `repr`, so a dataclass is convenient.
    """

    def log_prob(self, tensors: "Mapping[str, Tensor]") -> "Tensor":
        """The log density, up to a constant, of the tensors that this prior covers. Its terms are summed."""
        raise NotImplementedError

    def bijection(self) -> "Transform | None":
        """From all real numbers onto the support, such as `biject_to(constraints.positive)`. None is the identity."""
        return None

    def given(self, parameters: "Mapping[str, Tensor]") -> "Prior":
        """This prior at the present values of the model's other parameters."""
        return self

    def as_gaussian(self, initial: "Tensor") -> "tuple[Tensor | float, Tensor | float] | None":
        """The mean and precision for a tensor that starts at `initial`, if the prior is an independent Gaussian.

        Its gradient then costs one operation, and `log_prob` is not called.
        """
        return None

    def gaussian_forms(self, initial: "Mapping[str, Tensor]", covered: Sequence[str] = ()) -> "dict[str, Any] | None":
        """`as_gaussian` for all sampled tensors, unless one has no such form. `covered` names the frozen ones too."""
        forms = {name: self.as_gaussian(tensor) for name, tensor in initial.items()}
        return None if None in forms.values() else forms

    @property
    def gibbs(self) -> "GaussianGamma | None":
        """The law of each tensor's precision, if Gibbs steps are to redraw it."""
        return None

    def __repr__(self) -> str:
        return type(self).__name__


@dataclass(frozen=True)
class Flat(Prior):
    """No prior. The posterior is proper only if the data pin down every parameter."""

    def as_gaussian(self, initial: "Tensor") -> tuple[float, float]:
        return 0.0, 0.0


@dataclass(frozen=True)
class Gaussian(Prior):
    """Independent N(mean, std²) on every number.

    Args:
        std: A number, or a list with one for each layer. Or "auto", for a scale for each layer that the warm-up learns
            from the data. Or "fan_in", for 1 / sqrt(the inputs of a unit) in a weight matrix and 1 in any other tensor.
        mean: A number; or "initial", for the weights at the start.
    """

    std: float | Sequence[float] | str = 1.0
    mean: float | str = 0.0

    def __post_init__(self) -> None:
        if self.std not in ("fan_in", "auto"):
            is_list = isinstance(self.std, Sequence) and not isinstance(self.std, str)
            stds: Any = self.std if is_list else [self.std]
            for std in stds:
                check_number("the prior's std, unless it is 'auto' or 'fan_in',", std, above=0)
            vars(self)["std"] = tuple(map(float, stds)) if is_list else float(stds[0])  # Runs compare priors as text.
        if self.mean != "initial":
            check_number("the prior's mean, unless it is 'initial',", self.mean)
            vars(self)["mean"] = float(self.mean)

    def as_gaussian(self, initial: "Tensor") -> "tuple[Tensor | float, float]":
        """A scale that is to be learned starts at 1."""
        mean = initial if isinstance(self.mean, str) else self.mean
        if self.std == "fan_in":
            return mean, math.prod(initial.shape[1:])
        return mean, self.std**-2 if isinstance(self.std, float) else 1.0

    def gaussian_forms(self, initial: "Mapping[str, Tensor]", covered: Sequence[str] = ()) -> dict[str, Any] | None:
        if not isinstance(self.std, tuple):
            return super().gaussian_forms(initial)
        layers = layers_of(covered if len(layers_of(covered)) == len(self.std) else initial)
        if len(layers) != len(self.std):
            names = ", ".join(layer[0].removeprefix("network.") for layer in layers)
            raise SettingError(f"The prior has {len(self.std)} stds for {len(layers)} layers: {names}.")
        stds = {name: std for layer, std in zip(layers, self.std, strict=True) for name in layer}
        return {name: replace(self, std=stds[name]).as_gaussian(tensor) for name, tensor in initial.items()}


def layers_of(names: Iterable[str]) -> list[list[str]]:
    """Each tensor is a layer, but a bias goes with the weight before it."""
    layers: list[list[str]] = []
    for name in names:
        if name.endswith("bias") and layers[-1:] == [[name.removesuffix("bias") + "weight"]]:
            layers[-1].append(name)
        else:
            layers.append([name])
    return layers


@dataclass(frozen=True)
class GaussianGamma(Prior):
    """N(0, 1/λ) with one precision λ ~ Gamma(shape, rate) for each tensor.

    Each λ is redrawn by a Gibbs step. It stays fixed while the noise is off, so to an optimiser it is weight decay.

    Args:
        shape: Of the Gamma law.
        rate: Of the Gamma law.
        precision: The first value of each λ.
        every: The transitions between Gibbs steps. By default one pass over the data.
    """

    shape: float = 1.0
    rate: float = 1.0
    precision: float = 1.0
    every: int | None = None

    def __post_init__(self) -> None:
        for name in ("shape", "rate", "precision"):
            check_number(f"the prior's {name}", getattr(self, name), above=0)
            vars(self)[name] = float(getattr(self, name))
        if self.every is not None:
            check_count("the prior's every", self.every)

    @property
    def gibbs(self) -> "GaussianGamma":
        return self

    def as_gaussian(self, initial: "Tensor") -> tuple[float, float]:
        return 0.0, self.precision

    def redraw(
        self, count: "int | np.ndarray", squares: "np.ndarray", temperature: float, random: "np.random.Generator"
    ) -> "np.ndarray":
        """λ given `count` values whose squares sum to `squares`, under the tempered joint law."""
        shape = (self.shape - 1 + count / 2) / temperature + 1
        return random.gamma(shape, temperature / (self.rate + squares / 2))
