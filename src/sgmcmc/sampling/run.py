"""One run: settings made into a plan and a chain, new or resumed."""

from dataclasses import replace
from functools import cached_property, partial
from typing import Any

import torch
from torch import nn

from sgmcmc.adapt import choices
from sgmcmc.adapt.gaussian import GaussianTuner, Laplace, fit_laplace
from sgmcmc.adapt.online import DESCENT, OnlineTuner
from sgmcmc.adapt.steps import Tuner
from sgmcmc.adapt.warm_up import LEAST_STEPS, LearnAnchor, LearnMass, LearnNoise, discount_noise
from sgmcmc.baselines.collectors import attach_collector
from sgmcmc.data.tensors import BatchOrder, Split, checksum
from sgmcmc.engine.chain import Chain
from sgmcmc.engine.mass import given_root
from sgmcmc.engine.plan import Plan
from sgmcmc.engine.potential import Potential, choose_prior
from sgmcmc.engine.recorded.steps import FastSteps
from sgmcmc.engine.schedules import Constant, Cyclical
from sgmcmc.engine.target import ResidentTarget
from sgmcmc.engine.weights import Weights, random_layers
from sgmcmc.engine.workload import Workload
from sgmcmc.errors import SettingError, check_unchanged
from sgmcmc.functional import moved_to
from sgmcmc.kernels import Auto, CorrectedKernel
from sgmcmc.model.bayesian import BayesianModule
from sgmcmc.model.priors import GaussianGamma
from sgmcmc.sampling.refusals import refuse_unsuitable
from sgmcmc.sampling.settings import Settings, completed

SMALL = 500  # Up to this many parameters, each is reported by name.
DISK = 2 * 10**9  # Bytes that the usual number of samples may take.


class Run:
    """`data` is the training set if it is resident. `saved` is an earlier `state_dict`."""

    def __init__(
        self, settings: Settings, module: nn.Module, workload: Workload, data: Split | None, seed: int, saved: Any
    ) -> None:
        self.settings, self.module, self.workload, self.seed = settings, module, workload, seed
        self.prior, self.prior_text = choose_prior(module, settings.prior)
        self.likelihood = module.likelihood if isinstance(module, BayesianModule) else settings.likelihood
        self.automatic = isinstance(settings.kernel, Auto)
        usual_chains = choices.usual_chains(module, workload.batch_size or 1) if self.automatic and data else 1
        self.weights = Weights(module, settings.chains or usual_chains)
        # The weights of a network with a hidden layer mean nothing one by one.
        layers = sum(parameter.ndim > 1 for parameter in self.weights.parameters.values())
        self.small = self.weights.size <= SMALL and layers <= 1
        self.chance = random_layers(module) + ["augmentation"] * workload.augmented
        self.gibbs = any(isinstance(p, GaussianGamma) for p in (self.prior, getattr(self.likelihood, "sigma", None)))
        self.target = self._target(data)
        self.fast: FastSteps | None = None  # The resident source's.
        potential = Potential(self.weights, self.prior, workload.num_data)
        if not saved and self.starts_apart:
            self.weights.reinitialise(seed)
        laplace = None if saved else self._laplace(potential)
        self.gaussian = saved["gaussian"] if saved else laplace is not None
        self._style = choices.style_of(module, self.small, data is not None, self.gibbs)
        if self.automatic:
            horizon = saved["plan"]["segments"][0][0] if saved else workload.steps
            cycles = saved["method"]["schedule"] == "Cyclical" if saved else self._style.cycles and not self.gaussian
            self.settings = completed(settings, self.gaussian, cycles, horizon)
        if saved:
            check_unchanged(saved["method"], self._method())
        self.plan = self._plan(saved)
        self.chain = Chain(self.weights, potential, settings.kernel, self.plan, settings.temperature, seed)
        self.chain.centres = self.small
        refuse_unsuitable(self.settings, self.plan, self.weights.size, self.chance)
        self.tuner = self._equip()
        if saved:
            self._load(saved)
        else:
            self._start_kernel(laplace)
        self.weights.bind()

    @property
    def starts_apart(self) -> bool:
        """Chains start from fresh initialisations, unless the module's weights are trained ones."""
        frozen = any(not parameter.requires_grad for parameter in self.module.parameters())
        trained = frozen or getattr(self.prior, "mean", 0) == "initial" or self.settings.same_start
        return len(self.weights.position) > 1 and not trained

    @property
    def gradients(self) -> int:
        return self.target.gradients if self.target else self.chain.step

    @property
    def momentum(self) -> float:
        kernel = self.settings.kernel
        return float(kernel.retention(self.chain.state) if isinstance(kernel, Auto) else getattr(kernel, "momentum", 0))

    def overrides(self) -> str:
        """What Auto settled on, as overrides that repeat it."""
        settings = self.settings
        chosen = {
            "kernel.lr": f"{self.chain.step_size * self.workload.num_data:.3g}",
            "kernel.momentum": f"{self.momentum:.3g}",
            "mass": settings.mass if isinstance(settings.mass, str) else None,
            "control_variates": str(bool(self.target and self.target.anchor)).lower(),
            "chains": len(self.weights.position),
        }
        return " ".join(["sampler=auto", *(f"sampler.{key}={value}" for key, value in chosen.items() if value)])

    def state_dict(self) -> dict[str, Any]:
        target = self.target and {name: getattr(self.target, name) for name in ("batches", "gradients", "anchor")}
        return {
            "seed": self.seed,
            "gaussian": self.gaussian,
            "method": self._method(),
            "identity": self.identity,
            "plan": {"burn_in": self.plan.burn_in, "segments": self.plan.segments},
            "chain": self.chain.state_dict(),
            "target": target,
        }

    def _load(self, saved: dict[str, Any]) -> None:
        self.chain.load_state_dict(moved_to(self.module, saved["chain"]))
        for name, value in moved_to(self.module, saved["target"] or {}).items():
            setattr(self.target, name, value)
        if self.tuner:
            self.tuner.resume(self.chain)
        check_unchanged(saved["identity"], self.identity)

    @cached_property
    def identity(self) -> dict[str, Any]:
        """What fixes the target distribution. Runs are pooled or resumed only where it agrees."""
        mean = self.chain.potential.mean
        return {
            "temperature": float(self.settings.temperature),
            "num_data": self.workload.num_data,
            "prior": self.prior_text,
            "prior mean": None if mean is None else checksum(mean),
            "likelihood": repr(self.module.likelihood) if isinstance(self.module, BayesianModule) else None,
            "approximation": self.settings.kernel.approximation,
            "density": getattr(self.module, "density_name", None),
            "parameters": {name: list(p.shape) for name, p in self.weights.parameters.items()},
            "frozen weights": checksum(*(p for p in self.module.parameters() if not p.requires_grad)),
            "data": self.workload.fingerprint,
        }

    def _method(self) -> dict[str, Any]:
        """What the plan and the state are built on. The kernel's numbers may change on resuming."""
        settings, schedule = self.settings, self.settings.schedule or Constant()
        return {
            "kernel": type(settings.kernel).__name__,
            "schedule": type(schedule).__name__,
            **{f"schedule.{name}": value for name, value in vars(schedule).items()},
            "burn_in": settings.burn_in,
            "chains": len(self.weights.position),
            "parameters": list(self.weights.parameters),
            "mass": settings.mass if isinstance(settings.mass, str | None) else "given",
            "control_variates": bool(settings.control_variates),
            "noise_estimate": settings.kernel.noise_estimate,
            "seed": self.seed,
        }

    def _laplace(self, potential: Potential) -> Laplace | None:
        mass = self.settings.mass
        free = mass is None or (isinstance(mass, str) and mass == "dense")
        if not (self.automatic and self.small and self.target and free) or self.gibbs or self.chance:
            return None
        return fit_laplace(self.target, potential, self.settings.temperature, self.seed)

    def _plan(self, saved: Any) -> Plan:
        settings, steps = self.settings, self.workload.steps
        schedule = settings.schedule or Constant()
        if isinstance(schedule, Cyclical) and schedule.noise_throughout is None:
            schedule = replace(schedule, noise_throughout=self.gibbs)
        if saved:
            plan = Plan(schedule, **saved["plan"])
            if settings.kernel.approximation and steps != plan.steps:
                raise SettingError(f"{type(settings.kernel).__name__} draws only at its end, so its length is fixed.")
            return plan.extended(steps, settings.samples)
        if settings.kernel.approximation:
            draws = settings.samples or min(200 if self.small else 30, max(steps // 10, 1))
            return Plan(schedule, max(steps - draws, 0), [(steps, draws)])
        # Each draw costs disk, and a pass over the held-out data.
        usual = 200 if self.small else 24 if isinstance(schedule, Cyclical) else 40
        if self.automatic and not self.small:
            usual = min(200, max(24, steps // self.workload.steps_per_epoch))
        usual = min(usual, max(8, DISK // self.weights.position.nbytes))
        return Plan.new(schedule, steps, settings.burn_in, settings.samples, usual if settings.temperature else None)

    def _target(self, data: Split | None) -> ResidentTarget | None:
        if data is None:
            return None
        assert isinstance(self.module, BayesianModule) and self.workload.batch_size
        # Reshuffled batches cancel each other's noise over a pass, which these methods do not allow for.
        independent = isinstance(self.settings.kernel, CorrectedKernel) or bool(self.settings.kernel.noise_estimate)
        chains, device = len(self.weights.position), self.weights.position.device
        order = BatchOrder(len(data), self.workload.batch_size, self.seed, chains, independent, device)
        return ResidentTarget(self.module, self.weights, data.to(device), order)

    def _equip(self) -> Tuner | None:
        settings, chain, target = self.settings, self.chain, self.target
        epoch = self.workload.steps_per_epoch
        if settings.kernel.approximation:  # The baselines leave precisions at their starting values.
            attach_collector(chain, target, settings.burn_in)
            return None
        if isinstance(self.prior, GaussianGamma):
            chain.add_gibbs_step(self.prior, partial(chain.potential.gibbs, chain.position), epoch)
        if isinstance(noise_prior := getattr(self.likelihood, "sigma", None), GaussianGamma):
            assert target
            chain.add_gibbs_step(noise_prior, target.redraw_noise_level, epoch)
        tuner, learned_mass = None, settings.mass if isinstance(settings.mass, str) else None
        if isinstance(kernel := settings.kernel, Auto):
            batches = self.workload.batches
            tuner = GaussianTuner(kernel) if self.gaussian else OnlineTuner(kernel, learned_mass, batches, self._style)
            chain.quiet_until = 0 if self.gaussian else self.plan.warm_up // DESCENT
            chain.warm_ups.append(tuner)
            chain.recover = tuner.recover
        elif learned_mass:
            chain.warm_ups.append(LearnMass(learned_mass))
        if target and settings.control_variates and not self.gaussian:
            chain.warm_ups.append(LearnAnchor(target))
        if target and settings.kernel.noise_estimate == "fisher":
            chain.warm_ups.append(LearnNoise(target))
        if (chain.warm_ups or getattr(settings.kernel, "adapts", False)) and self.plan.warm_up < LEAST_STEPS:
            raise SettingError(
                f"This sampler learns its settings in burn-in, which has {self.plan.warm_up} steps and "
                f"needs {LEAST_STEPS}: run longer or raise burn_in."
            )
        return tuner

    def _start_kernel(self, laplace: Laplace | None) -> None:
        mass, estimate = self.settings.mass, self.settings.kernel.noise_estimate
        if not isinstance(mass, str | None):
            self.chain.set_mass(*given_root(mass, self.weights))
        if laplace:
            assert isinstance(self.tuner, GaussianTuner) and self.target
            self.tuner.start(self.chain, self.target, laplace, self.settings.control_variates)
        if estimate and not isinstance(estimate, str):
            if isinstance(mass, str):
                raise SettingError("A given noise_estimate does not go with a learned mass: use 'fisher'.")
            discount_noise(self.chain, torch.full_like(self.weights.position, estimate))
