"""Settings under which a run cannot give the right distribution."""

from sgmcmc.adapt.mass import DENSE_LIMIT
from sgmcmc.baselines.base import Baseline
from sgmcmc.engine.listeners import Setup
from sgmcmc.errors import SettingError
from sgmcmc.kernels import MCLMC, Auto, CorrectedKernel, Metropolis
from sgmcmc.sampling.settings import Settings

METROPOLIS_LIMIT = 1000
LEAST_WARM_UP = 8
LEAST_FOR_SCALES = 40  # Steps of warm-up, which give three updates.


def refuse_unsuitable(settings: Settings, setup: Setup, randomness: list[str], learns: bool, gibbs: bool) -> None:
    """A method that does not suit the model, whose loss depends on `randomness`, or the plan."""
    kernel, plan, size = settings.kernel, setup.plan, setup.weights.size
    name, corrected, learned_mass = (
        type(kernel).__name__,
        isinstance(kernel, CorrectedKernel),
        isinstance(settings.mass, str),
    )
    learns_scales = setup.potential.learned and not isinstance(settings.kernel, Auto)  # There it may be the default.
    faults = {
        f"{name if kernel.proposes else 'control_variates'} needs an exact U, and with "
        f"{' and '.join(randomness)} there is none. Use sghmc or csghmc, without control variates": randomness
        and (kernel.proposes or settings.control_variates),
        "MCLMC needs one fixed U, and Gibbs steps keep changing it. Use hmc or sghmc, or a prior without them, such as "
        "a Gaussian with std=auto": gibbs and isinstance(kernel, MCLMC),
        f"Metropolis cannot explore {size:,} parameters (its limit is {METROPOLIS_LIMIT:,}). Use sghmc": (
            isinstance(kernel, Metropolis) and size > METROPOLIS_LIMIT
        ),
        f"A dense mass is for at most {DENSE_LIMIT:,} parameters, not {size:,}. Use 'diagonal'": (
            learned_mass and settings.mass == "dense" and size > DENSE_LIMIT
        ),
        f"{name} takes no mass and no control variates": kernel.approximation
        and (settings.mass is not None or settings.control_variates),
        f"{name} has no noiseless phase: set the schedule's exploration and warm_start to 0": kernel.needs_noise
        and not all(map(plan.has_noise, [0, plan.warm_up // 2])),
        f"This sampler learns its settings in burn-in, which has {plan.warm_up} steps and needs {LEAST_WARM_UP}: run "
        "longer or raise burn_in": (learns or getattr(kernel, "adapts", False)) and plan.warm_up < LEAST_WARM_UP,
        f"{name} optimises, so it cannot learn the prior's scales (std=auto). Give it a number, or the list that a "
        "sampler's run prints": learns_scales and (isinstance(kernel, Baseline) or not settings.temperature),
        "The prior's scales (std=auto) are learned from a chain with noise, and this schedule's warm-up has phases "
        "without. Set noise_throughout and a shorter warm_start, or give the prior a number": setup.potential.learned
        and not all(plan.has_noise(plan.warm_up * tenth // 10) for tenth in range(4, 9)),
        f"The prior's scales (std=auto) are learned in burn-in, which has {plan.warm_up} steps and needs "
        f"{LEAST_FOR_SCALES}: run longer or raise burn_in": learns_scales and plan.warm_up < LEAST_FOR_SCALES,
        "A given noise_estimate does not go with a learned mass: use 'fisher'": learned_mass
        and kernel.noise_estimate not in (0, "fisher"),
        f"compile=True does not apply to {name}, whose steps cannot be compiled": corrected and settings.compile,
    }
    for message, found in faults.items():
        if found:
            raise SettingError(f"{message}.")
