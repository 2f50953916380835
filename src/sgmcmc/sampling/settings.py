"""What the user asks of a run."""

import os
from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace
from typing import Any

from sgmcmc.adapt.mass import KINDS
from sgmcmc.adapt.start import Start
from sgmcmc.engine.listeners import Adapter
from sgmcmc.engine.schedules import Schedule
from sgmcmc.errors import SettingError, check_choice
from sgmcmc.kernels import SGD, SGLD, Auto, Kernel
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
    starts: Sequence[Start] | None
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
        if self.starts is not None:
            if not (isinstance(self.starts, list | tuple) and self.starts):
                raise SettingError("starts must be a list, with a module or a state dict for each chain.")
            if self.chains not in (None, len(self.starts)) or self.same_start is not None:
                raise SettingError(
                    f"starts gives {len(self.starts)} chains their starts: leave out chains and same_start."
                )
            vars(self)["chains"] = len(self.starts)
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

    def for_smoke_test(self, directory: str) -> "Settings":
        """For Lightning's fast_dev_run, whose few steps leave no room for a warm-up."""
        is_plain = self.kernel.lr and not (self.needs_target or self.kernel.approximation)
        kernel = self.kernel if is_plain and not isinstance(self.kernel, Auto) else SGLD(1e-8)
        unset: dict[str, Any] = dict.fromkeys(["schedule", "mass", "control_variates", "until_ess"])
        return replace(self, kernel=kernel, burn_in=0, samples=1, adapters=(), directory=directory, **unset)

    @property
    def is_left_open(self) -> bool:
        """Whether `Auto` is free to choose its kernel."""
        return isinstance(self.kernel, Auto) and not (self.kernel.lr or self.schedule or self.control_variates)

    @property
    def learned_mass(self) -> str | None:
        return self.mass if isinstance(self.mass, str) else None

    @property
    def needs_target(self) -> str | None:
        """The setting, if any, that takes more than each chain's gradient on the loader's next batch."""
        needs = {
            type(self.kernel).__name__: self.kernel.proposes,
            "control_variates": bool(self.control_variates),
            "noise_estimate='fisher'": self.kernel.noise_estimate == "fisher",
        }
        return next((name for name, needed in needs.items() if needed), None)
