"""Priors on a network's weights. They describe; `sampling.potential` applies them."""

from dataclasses import dataclass

import numpy as np

from sgmcmc.errors import check_count, check_number


@dataclass(frozen=True)
class Flat:
    """No prior. The posterior is proper only if the data pin down every parameter."""


@dataclass(frozen=True)
class Gaussian:
    """Independent N(mean, std²) on every sampled weight. `mean="initial"` is the weights at the start."""

    std: float = 1.0
    mean: float | str = 0.0

    def __post_init__(self) -> None:
        check_number("the prior's std", self.std, above=0)
        vars(self)["std"] = float(self.std)  # Runs compare their priors as text.
        if self.mean != "initial":
            check_number("the prior's mean, unless it is 'initial',", self.mean)
            vars(self)["mean"] = float(self.mean)


@dataclass(frozen=True)
class GaussianGamma:
    """N(0, 1/λ) with one precision λ ~ Gamma(shape, rate) for each tensor.

    Each λ starts at `precision`, and is redrawn by a Gibbs step after `every` transitions (by default
    one pass over the data). It stays fixed while the noise is off, so to an optimiser it is weight decay.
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

    def redraw(
        self, count: int | np.ndarray, squares: np.ndarray, temperature: float, random: np.random.Generator
    ) -> np.ndarray:
        """λ given `count` values whose squares sum to `squares`, under the tempered joint law."""
        shape = (self.shape - 1 + count / 2) / temperature + 1
        return random.gamma(shape, temperature / (self.rate + squares / 2))


Prior = Flat | Gaussian | GaussianGamma
