"""What a run chooses for itself, where the user has left it open: the prior, chains, mass, kernel and warm-up."""

from dataclasses import replace
from typing import TYPE_CHECKING, Any

from sgmcmc.adapt import choices
from sgmcmc.adapt.adjusted import AdjustedTuner
from sgmcmc.adapt.anchor import LearnAnchor
from sgmcmc.adapt.gaussian import GaussianTuner, Laplace, fit_laplace
from sgmcmc.adapt.gradient_noise import LearnNoise
from sgmcmc.adapt.kronecker import LearnKronecker
from sgmcmc.adapt.kronecker_tuner import KroneckerTuner
from sgmcmc.adapt.mass import LearnMass
from sgmcmc.adapt.microcanonical import EnergyTuner, MicrocanonicalMass
from sgmcmc.adapt.online import OnlineTuner
from sgmcmc.adapt.scales import LearnScales
from sgmcmc.engine.listeners import Adapter
from sgmcmc.engine.potential import Potential
from sgmcmc.engine.schedules import Constant, Cyclical
from sgmcmc.functional import BATCHED_SIZE
from sgmcmc.kernels import MCLMC, AdjustedLangevin, Auto, Kernel
from sgmcmc.model.layers import has_hidden_units, is_deep
from sgmcmc.model.priors import Gaussian, Prior
from sgmcmc.sampling.planning import first_horizon
from sgmcmc.sampling.settings import Settings

if TYPE_CHECKING:  # A run calls these in turn while it is being built.
    from sgmcmc.sampling.run import Run


def default_prior(run: "Run", saved: dict[str, Any]) -> Prior:
    """Where the user names none. Scales are learned from a chain with noise, which a user's schedule may switch off."""
    if saved:
        return Gaussian("auto" if "std='auto'" in saved["identity"]["prior"] else 1.0)
    is_network = is_deep(run.module) and has_hidden_units(run.module)
    return Gaussian("auto" if is_network and run.automatic and not run.settings.schedule else 1.0)


def usual_chains(run: "Run", size: int) -> int:
    if not (finds_start(run) and run.is_resident):
        return 4 if isinstance(run.settings.kernel, MCLMC) and size <= BATCHED_SIZE else 1
    if not run.identifiable and run.workload.batches == 1:
        return choices.microcanonical_chains(size, run.workload.batch_size or 1)
    return choices.usual_chains(size, run.workload.batch_size or 1, run.identifiable)


def with_mass(run: "Run", saved: dict[str, Any]) -> Settings:
    settings = run.settings
    if settings.mass is not None or not finds_start(run):
        return settings
    if saved:
        suits = saved["method"]["mass"] == "kronecker"
    elif isinstance(settings.kernel, MCLMC):
        suits = not run.identifiable
    else:
        suits = _suits_kronecker(run)
    return replace(settings, mass="kronecker") if suits else settings


def finds_start(run: "Run") -> bool:
    """Whether the warm-up can bring the chains in from afar."""
    return isinstance(run.settings.kernel, Auto | MCLMC)


def laplace(run: "Run", potential: Potential) -> Laplace | None:
    """The one mode that a small model's chains all lead to."""
    dense = run.settings.mass is None or run.settings.learned_mass == "dense"
    if not (finds_start(run) and _is_small(run) and run.is_steady and run.target and dense):
        return None
    return fit_laplace(run.target, potential, run.settings.temperature, run.seed)


def choose(run: "Run", laplace: Laplace | None) -> str | None:
    """The name of the warm-up's tuner."""
    settings = run.settings
    if isinstance(settings.kernel, MCLMC):
        return "adjusted" if settings.kernel.correction and run.identifiable else "microcanonical"
    if not run.automatic:
        return None
    if settings.learned_mass == "kronecker":
        has_exact_gradients = run.workload.batches == 1 and run.is_steady
        return "microcanonical" if has_exact_gradients and _suits_kronecker(run) else "kronecker"
    learned = settings.mass is None or settings.learned_mass in ("diagonal", "dense")
    is_exact = run.is_steady and run.target and run.target.full_batch
    if run.identifiable and is_exact and settings.is_left_open and learned:
        return "adjusted"
    return "gaussian" if laplace and laplace.fits else "online"


def completed(run: "Run", saved: dict[str, Any], steps: int) -> Settings:
    """Cycles alternate fast, hot moves with accurate ones."""
    settings, online = run.settings, run.tuning == "online"
    if not run.tuning:
        return settings
    cycles = online and (saved["method"]["schedule"] == "Cyclical" if saved else _style(run).cycles)
    schedule = Cyclical(cycles=min(5, steps), shape="linear", noise_throughout=True) if cycles else Constant()
    burn_in = 0.3 if settings.learned_mass == "kronecker" else 0.2
    return replace(
        settings,
        schedule=settings.schedule or schedule,
        burn_in=burn_in if settings.burn_in is None else settings.burn_in,
        mass=("dense" if _is_small(run) and not online else "diagonal") if settings.mass is None else settings.mass,
    )


def kernel(run: "Run") -> Kernel:
    given = run.settings.kernel
    if run.tuning == "microcanonical":
        return MCLMC(getattr(given, "energy_error", None) or choices.NETWORK_ERROR)
    return AdjustedLangevin() if run.tuning == "adjusted" and run.automatic else given


def adapters(run: "Run", potential: Potential, laplace: Laplace | None) -> list[Adapter]:
    settings, kernel, mass = run.settings, run.settings.kernel, run.settings.learned_mass
    found: list[Adapter] = [LearnKronecker() if mass == "kronecker" else LearnMass(mass)] if mass else []
    if run.tuning == "microcanonical":
        assert isinstance(kernel, Auto | MCLMC)
        found = [MicrocanonicalMass(kernel, 1)] if mass == "kronecker" else [] if laplace else found
        found.append(EnergyTuner(laplace, width=not laplace and mass != "kronecker"))
    elif isinstance(kernel, MCLMC):
        learns = mass in ("diagonal", "dense")
        found = [AdjustedTuner(laplace, None, mass if learns else None), *found * (not learns)]
    elif isinstance(kernel, Auto):
        tuners = {
            "adjusted": AdjustedTuner(laplace, kernel.given_momentum, mass),
            "gaussian": GaussianTuner(kernel, laplace, settings.control_variates),
            "online": OnlineTuner(kernel, mass, run.workload.batches, _style(run)),
            "kronecker": KroneckerTuner(kernel, run.workload.batches, bool(settings.control_variates)),
        }
        found = [tuners[str(run.tuning)]]
    found += [LearnAnchor()] * bool(settings.control_variates and run.tuning != "gaussian")
    found += [LearnScales(run.workload.batches)] * bool(potential.learned)
    return found + [LearnNoise()] * (kernel.noise_estimate == "fisher")


def _suits_kronecker(run: "Run") -> bool:
    """Its tuner sets each direction's step, and needs either exact gradients or batches that it draws itself."""
    settings, workload = run.settings, run.workload
    is_free = settings.is_left_open and getattr(settings.kernel, "given_momentum", None) is None
    has_batches = (run.is_resident or run.rereading.own_batches) and (workload.batches > 1 or not run.randomness)
    steps, numbers = first_horizon(settings, workload, quick=False), run.weights.position.numel()
    return is_free and has_batches and not run.identifiable and choices.suits_kronecker(run.module, numbers, steps)


def _is_small(run: "Run") -> bool:
    return run.identifiable and run.weights.size <= choices.LAPLACE_LIMIT


def _style(run: "Run") -> choices.Style:
    return choices.style_of(run.module, _is_small(run), run.is_resident, run.has_gibbs_steps)
