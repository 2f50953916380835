"""What the user asks of a run."""

import os
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

from sgmcmc.engine.schedules import Constant, Cyclical, Schedule
from sgmcmc.errors import SettingError, check_choice
from sgmcmc.kernels import SGD, Auto, CorrectedKernel, Kernel
from sgmcmc.limits import check_given, check_limits
from sgmcmc.model.likelihoods import Likelihood
from sgmcmc.model.priors import Prior

LEARNED_MASSES = ("tensor", "diagonal", "dense")


@dataclass(frozen=True)
class Settings:
    """The arguments of `Sampler`, which documents them."""

    kernel: Kernel
    schedule: Schedule | None
    temperature: float
    burn_in: float | None
    samples: int | None
    chains: int | None
    same_start: bool
    mass: Any
    control_variates: bool | None
    compile: bool | None
    prior: Prior | None
    likelihood: Likelihood | None
    num_data: int | None
    generalised: bool
    parameters: Sequence[str] | None
    directory: str | os.PathLike[str] | None
    seed: int | None
    checkpoint_seconds: float

    def __post_init__(self) -> None:
        kinds = {"kernel": Kernel, "schedule": Schedule, "prior": Prior, "likelihood": Likelihood}
        for name, kind in kinds.items():
            if not isinstance(getattr(self, name), kind | None):  # type: ignore[operator]
                raise SettingError(f"{name} must be an instance of a {name.title()}, not {getattr(self, name)!r}.")
        check_given(**vars(self))
        check_limits(checkpoint_seconds=self.checkpoint_seconds)
        for name in ("control_variates", "compile", "generalised"):
            check_choice(name, getattr(self, name), [True, False, None])
        if isinstance(self.mass, str):
            check_choice("mass", self.mass, LEARNED_MASSES)
        if isinstance(self.kernel, SGD) and self.temperature:
            raise SettingError(f"SGD is an optimiser, at temperature 0. For {self.temperature}, use sgld or sghmc.")
        if isinstance(self.kernel, CorrectedKernel | Auto) and not self.temperature:
            raise SettingError(f"{type(self.kernel).__name__} needs a temperature above 0. To optimise, use sgd.")

    @property
    def needs_resident_data(self) -> str | None:
        """The setting, if any, that takes more than one gradient a step."""
        needs = {
            type(self.kernel).__name__: isinstance(self.kernel, CorrectedKernel),
            f"chains={self.chains}": (self.chains or 1) > 1,
            "control_variates": bool(self.control_variates),
            "noise_estimate='fisher'": self.kernel.noise_estimate == "fisher",
        }
        return next((name for name, needed in needs.items() if needed), None)


def completed(settings: Settings, gaussian: bool, cycles: bool, steps: int) -> Settings:
    """With what the user left open filled in. Cycles alternate fast, hot moves with accurate ones."""
    schedule = Cyclical(cycles=min(5, steps), shape="linear", noise_throughout=True) if cycles else Constant()
    return replace(
        settings,
        schedule=settings.schedule or schedule,
        burn_in=0.2 if settings.burn_in is None else settings.burn_in,
        mass=("dense" if gaussian else "diagonal") if settings.mass is None else settings.mass,
    )
