"""Settings under which a run cannot give the right distribution."""

from sgmcmc.baselines.kernels import VI
from sgmcmc.engine.mass import DENSE_LIMIT
from sgmcmc.engine.plan import Plan
from sgmcmc.errors import SettingError
from sgmcmc.kernels import CorrectedKernel, Metropolis
from sgmcmc.sampling.settings import Settings

METROPOLIS_LIMIT = 1000


def refuse_unsuitable(settings: Settings, plan: Plan, size: int, chance: list[str]) -> None:
    """A method that does not suit a model of `size` parameters, whose loss depends on `chance`."""
    name = type(settings.kernel).__name__
    corrected = isinstance(settings.kernel, CorrectedKernel)
    if chance and (corrected or settings.control_variates):
        raise SettingError(
            f"{name if corrected else 'control_variates'} needs an exact U, and with {' and '.join(chance)} "
            "there is none. Use sghmc or csghmc, without control variates."
        )
    if isinstance(settings.kernel, Metropolis) and size > METROPOLIS_LIMIT:
        raise SettingError(
            f"Metropolis cannot explore {size:,} parameters (its limit is {METROPOLIS_LIMIT:,}). Use sghmc."
        )
    if isinstance(settings.mass, str) and settings.mass == "dense" and size > DENSE_LIMIT:
        raise SettingError(f"A dense mass is for at most {DENSE_LIMIT:,} parameters, not {size:,}. Use 'diagonal'.")
    if settings.kernel.approximation and (settings.mass is not None or settings.control_variates):
        raise SettingError(f"{name} takes no mass and no control variates.")
    if (corrected or isinstance(settings.kernel, VI)) and not all(map(plan.has_noise, [0, plan.warm_up // 2])):
        raise SettingError(f"{name} has no noiseless phase: set the schedule's exploration and warm_start to 0.")
