"""What the user asks of a run."""

import os
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import Any

from sgmcmc.adapt.mass import KINDS
from sgmcmc.engine.listeners import Adapter
from sgmcmc.engine.schedules import Schedule
from sgmcmc.errors import SettingError, check_choice
from sgmcmc.kernels import SGD, Auto, Kernel
from sgmcmc.limits import check_given, check_limits
from sgmcmc.model.distribution_priors import PriorLike, by_pattern
from sgmcmc.model.likelihoods import LikelihoodLike, as_likelihood


@dataclass(frozen=True)
class Settings:
    """The arguments of `Sampler`, which documents them."""

    kernel: Kernel
    schedule: Schedule | None
    temperature: float
    burn_in: float | None
    samples: int | None
    chains: int | None
    same_start: bool | None
    mass: Any
    control_variates: bool | None
    compile: bool | None
    prior: PriorLike | None
    likelihood: LikelihoodLike | None
    until_ess: int | None
    adapters: Sequence[Adapter]
    num_data: int | None
    generalised: bool
    parameters: Sequence[str] | None
    directory: str | os.PathLike[str] | None
    seed: int | None
    checkpoint_seconds: float

    def __post_init__(self) -> None:
        kinds = {"kernel": Kernel, "schedule": Schedule}
        for name, kind in kinds.items():
            if not isinstance(getattr(self, name), kind | None):
                raise SettingError(f"{name} must be an instance of a {name.title()}, not {getattr(self, name)!r}.")
        if not isinstance(self.adapters, list | tuple) or not all(isinstance(a, Adapter) for a in self.adapters):
            raise SettingError(f"adapters must be a list of instances of an Adapter, not {self.adapters!r}.")
        patterns = [] if self.parameters is None else self.parameters
        if not isinstance(patterns, Collection) or not all(isinstance(pattern, str) for pattern in patterns):
            raise SettingError(f"parameters must be name patterns, such as 'head.*', not {self.parameters!r}.")
        for given, read in [(self.prior, by_pattern), (self.likelihood, as_likelihood)]:
            if given is not None:
                read(given)
        if self.until_ess and (self.kernel.approximation or not self.temperature):
            raise SettingError("until_ess counts a sampler's effective draws, and an optimiser or a baseline has none.")
        check_given(**vars(self))
        check_limits(checkpoint_seconds=self.checkpoint_seconds)
        for name in ("control_variates", "compile", "same_start", "generalised"):
            check_choice(name, getattr(self, name), [True, False, None])
        if isinstance(self.mass, str):
            check_choice("mass", self.mass, KINDS)
        if isinstance(self.kernel, SGD) and self.temperature:
            raise SettingError(f"SGD is an optimiser, at temperature 0. For {self.temperature}, use sgld or sghmc.")
        if (self.kernel.proposes or isinstance(self.kernel, Auto)) and not self.temperature:
            raise SettingError(f"{type(self.kernel).__name__} needs a temperature above 0. To optimise, use sgd.")

    @property
    def learned_mass(self) -> str | None:
        return self.mass if isinstance(self.mass, str) else None

    @property
    def needs_resident_data(self) -> str | None:
        """The setting, if any, that takes more than one gradient a step."""
        needs = {
            type(self.kernel).__name__: self.kernel.proposes,
            f"chains={self.chains}": (self.chains or 1) > 1,
            "control_variates": bool(self.control_variates),
            "noise_estimate='fisher'": self.kernel.noise_estimate == "fisher",
        }
        return next((name for name, needed in needs.items() if needed), None)
