"""One run: settings made into a plan and a chain, new or resumed."""

import copy
from dataclasses import replace
from functools import cached_property, partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_map_only

from sgmcmc.adapt import start
from sgmcmc.adapt.gaussian import Laplace
from sgmcmc.adapt.gradient_noise import discounting
from sgmcmc.adapt.mass import given_root
from sgmcmc.baselines.base import Baseline
from sgmcmc.data.tensors import BatchOrder, Split, checksum
from sgmcmc.engine.chain import Chain
from sgmcmc.engine.listeners import Changes, Setup
from sgmcmc.engine.potential import Potential
from sgmcmc.engine.recorded.steps import RecordedSteps
from sgmcmc.engine.schedules import Constant
from sgmcmc.engine.state import as_data, restore
from sgmcmc.engine.target import Rereadable, ResidentTarget, Target
from sgmcmc.engine.weights import Weights, joint_prior
from sgmcmc.engine.workload import Workload
from sgmcmc.errors import SettingError, check_unchanged
from sgmcmc.kernels import Auto, CorrectedKernel
from sgmcmc.model.bayesian import BayesianModule
from sgmcmc.model.joint_prior import JointPrior
from sgmcmc.model.layers import MOST_JUDGED, has_hidden_units, random_layers
from sgmcmc.model.likelihoods import likelihood_of
from sgmcmc.model.pretrained import has_backbone, pretrained_prior
from sgmcmc.model.priors import Flat, Gaussian
from sgmcmc.posterior.pooling import differing_density
from sgmcmc.sampling import tuning
from sgmcmc.sampling.inspection import inspect_model, log_densities, scale_advice
from sgmcmc.sampling.migration import migrated
from sgmcmc.sampling.planning import first_horizon, make_plan
from sgmcmc.sampling.refusals import refuse_unsuitable
from sgmcmc.sampling.rereading import Use, use_of
from sgmcmc.sampling.settings import Settings
from sgmcmc.sampling.spread import RunningMoments


class Run:
    """`data` are resident, or can be read again, or are None where only Lightning's loop can read them.

    `saved` is an earlier `state_dict`, and `log_every` is in steps.
    """

    def __init__(
        self,
        settings: Settings,
        module: nn.Module,
        workload: Workload,
        data: Split | Rereadable | None,
        seed: int,
        saved: dict[str, Any],
        log_every: int = 50,
    ) -> None:
        saved = migrated(saved)
        self.settings, self.module, self.workload, self.seed = settings, module, workload, seed
        self.automatic = isinstance(settings.kernel, Auto)
        self.recorded: RecordedSteps | None = None  # The resident source's.
        self._read_model(data, saved)
        potential = Potential(self.weights, workload.num_data)
        self.has_gibbs_steps = bool(potential.gibbs_laws or (self.likelihood and self.likelihood.gibbs))
        repeats = inspect_model(self.target) if isinstance(self.target, ResidentTarget) else self.rereading.exact
        self.is_steady = repeats and not (self.has_gibbs_steps or self.randomness)
        workload, is_network = self.workload, not self.identifiable and has_hidden_units(module)
        self.advice = scale_advice(self.target) if is_network and isinstance(self.target, ResidentTarget) else None
        laplace = None if saved else self._scatter(potential)
        self.tuning = saved["tuning"] if saved else tuning.choose(self, laplace)
        horizon = first_horizon(settings, workload, quick=bool(laplace and laplace.fits) and self.tuning == "adjusted")
        self.settings = tuning.completed(self, saved, saved["plan"]["segments"][0][0] if saved else horizon)
        if saved:
            check_unchanged(saved["method"], self._method())
        self.plan = make_plan(
            self.settings, workload, horizon, self.weights, self.identifiable, self.has_gibbs_steps, saved
        )
        kernel = tuning.kernel(self)
        setup = Setup(kernel, self.plan, self.weights, potential, self.target, settings.temperature, seed)
        collector = kernel.collector(setup, settings.burn_in) if isinstance(kernel, Baseline) else None
        adapters = [collector] if collector else tuning.adapters(self, potential, laplace)
        adapters += copy.deepcopy(list(settings.adapters))
        refuse_unsuitable(self.settings, setup, self.randomness, bool(adapters) and not collector, self.has_gibbs_steps)
        every = max(log_every, self.plan.horizon // 500)
        self.chain = Chain(setup, adapters, collector, workload.steps_per_epoch, every, centred=self.identifiable)
        watched = self.identifiable and settings.temperature and not (self.is_steady or self.is_exact or collector)
        self.moments = RunningMoments(self.plan, self.weights.size) if watched else None
        self.chain.observers += [self.moments] if self.moments else []
        if saved:
            self._load(saved)
        else:
            self._start()
        self.weights.bind()

    @property
    def is_exact(self) -> bool:
        """Whether an accept step leaves no error from the step size."""
        return self.chain.setup.kernel.proposes and self.chain.setup.kernel.correction

    @property
    def momentum(self) -> float:
        chosen = self.chain.state.kernel.extra.get("momentum") if self.automatic else None
        return float(getattr(self.settings.kernel, "momentum", 0) if chosen is None else chosen)

    @property
    def noise_limited(self) -> bool:
        return any(getattr(adapter.state, "noise_limited", False) for adapter in self.chain.adapters)

    @property
    def gradients(self) -> int:
        return self.chain.state.data.gradients if self.target else self.chain.step * len(self.weights.position)

    @property
    def prior_text(self) -> str:
        """With any scales that the warm-up has learned."""
        if self.workload.loss_holds_prior:
            return "the penalty in the training loss"
        is_frozen = self.chain.step >= self.plan.warm_up
        return self.chain.setup.potential.prior_text() if is_frozen else self.weights.prior.text

    @cached_property
    def identity(self) -> dict[str, Any]:
        """What fixes the target distribution. Runs are pooled or resumed only where it, and `log_density`, agree."""
        mean = self.chain.state.prior.mean
        return {
            "temperature": float(self.settings.temperature),
            "num_data": self.workload.num_data,
            "prior": self.prior_text if self.workload.loss_holds_prior else self.weights.prior.text,
            "prior mean": None if mean is None else checksum(mean),
            "likelihood": repr(self.module.likelihood) if isinstance(self.module, BayesianModule) else None,
            "approximation": self.settings.kernel.approximation,
            "density": getattr(self.module, "density_name", None),
            "parameters": {name: list(p.shape) for name, p in self.weights.parameters.items()},
            "frozen weights": checksum(*(p for p in self.module.parameters() if not p.requires_grad)),
            "data": self.workload.fingerprint,
        }

    @cached_property
    def log_density(self) -> dict[str, list[float | None]]:
        """The two sources probe other rows, so their values have other names."""
        batches, target = {}, self.target
        if isinstance(target, ResidentTarget) and self.is_steady:
            batches["likelihood"] = [part[: None if target.full_batch else 256] for part in target.chunks[0]]
        elif self.workload.probe is not None and not self.weights.buffers():
            batches["model"] = self.workload.probe
        return log_densities(self.weights, self.chain.setup.potential, batches)

    def state_dict(self) -> dict[str, Any]:
        return {
            "seed": self.seed,
            "tuning": self.tuning,
            "holds_padding": bool(self.weights.prior.padding),
            "backbone_std": self._backbone_std,
            "starts": self.starts,
            "rereading": tuple(self.rereading),
            "method": self._method(),
            "identity": self.identity,
            "log_density": self.log_density,
            "plan": {"burn_in": self.plan.burn_in, "segments": self.plan.segments},
            "chain": self.chain.state_dict(),
            "adapters": {name: as_data(part.state) for name, part in self._stateful().items()},
        }

    def _read_model(self, data: Split | Rereadable | None, saved: dict[str, Any]) -> None:
        settings, module, batch_size = self.settings, self.module, self.workload.batch_size
        given = Flat() if self.workload.loss_holds_prior else settings.prior
        # They depend on the first weights, which a resumed module no longer has.
        self._backbone_std = (
            saved.get("backbone_std") if saved else has_backbone(module) and pretrained_prior(module).std
        )
        self.on_backbone = bool(self._backbone_std)
        default = Gaussian(self._backbone_std, "initial") if self._backbone_std else tuning.default_prior(self, saved)
        make = partial(JointPrior, module, given, saved.get("holds_padding", True), default)
        prior = joint_prior(module, make, takes_half=self.on_backbone)
        self.likelihood = likelihood_of(module, settings.likelihood)
        size = sum(free.numel() for free in prior.start.values())
        self.identifiable = size <= MOST_JUDGED and not has_hidden_units(module, prior.constrained)
        self.randomness = random_layers(module) + ["augmentation"] * self.workload.augmented
        self.is_resident = isinstance(data, Split)
        self.rereading = Use() if isinstance(data, Split | None) else use_of(self, data, size, saved)
        chains = saved["method"]["chains"] if saved else max(tuning.usual_chains(self, size), self.rereading.chains)
        self.weights = Weights(prior, settings.chains or chains, settings.temperature)
        settings = self.settings = tuning.with_mass(self, saved)
        self.target: Target | None = None
        # Reshuffled batches cancel each other's noise over an epoch, which these methods do not allow for.
        independent = isinstance(settings.kernel, CorrectedKernel) or bool(settings.kernel.noise_estimate)
        if self.automatic and settings.learned_mass == "kronecker":
            independent |= self.is_resident or self.rereading.own_batches
        if isinstance(data, Split):
            assert isinstance(module, BayesianModule) and batch_size
            position = self.weights.position
            order = BatchOrder(len(data), batch_size, self.seed, len(position), independent, position.device)
            self.target = ResidentTarget(module, self.weights, data.to(position.device), order)
        elif data and self.rereading.target:
            use = self.rereading
            self.target = data.target(self.weights, self.seed, independent, use.every_step, use.exact)
            if use.every_step:
                self.workload = replace(self.workload, batch_size=self.workload.rows)
            if settings.needs_target and not self.randomness:
                self.randomness = [] if use.exact else data.randomness

    def _scatter(self, potential: Potential) -> Laplace | None:
        """Start the chains apart, unless the weights are trained ones. Returns the one mode that they all lead to."""
        weights, target, settings = self.weights, self.target, self.settings
        frozen = any(not parameter.requires_grad for parameter in self.module.parameters())
        centred = any(getattr(group.prior, "mean", 0) == "initial" for group in weights.prior.groups)
        trained = frozen or centred or getattr(self.module, "same_start", False)
        starts = plain = weights.position
        can_settle = self.identifiable and (self.is_resident or self.rereading.exact)
        if settings.starts:
            starts = plain = start.given(settings.starts, weights)
        elif len(starts) > 1 and not (trained if settings.same_start is None else settings.same_start):
            plain = starts if frozen else start.reinitialised(weights, self.seed)
            starts = start.scattered(plain, weights, self.seed, can_settle or (self.identifiable and self.automatic))
        if target and self.identifiable and self.is_steady:
            with target.uncounted():
                starts = start.within_support(starts, target, potential, self.seed)
        if target and can_settle and not (tuning.finds_start(self) or torch.equal(starts, plain)):
            with target.uncounted():
                starts = start.settled(starts, target, potential)
        weights.position.copy_(starts)
        self.starts = [checksum(row) for row in starts[:16]]
        return tuning.laplace(self, potential)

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
            "adapters": [type(adapter).__name__ for adapter in settings.adapters],
            "seed": self.seed,
        }

    def _stateful(self) -> dict[str, Any]:
        """By class name, with a mark for each further one of a class."""
        named: dict[str, Any] = {}
        for part in [*self.chain.adapters, self.moments]:
            if part and part.state is not None:
                name = type(part).__name__
                named[name + "′" * sum(known.rstrip("′") == name for known in named)] = part
        return named

    def _start(self) -> None:
        chain, mass, estimate = self.chain, self.settings.mass, self.settings.kernel.noise_estimate
        if not isinstance(mass, str | None):
            root, dense = given_root(mass, self.weights)
            chain.apply(Changes(root=root, dense=dense))
        if estimate and not isinstance(estimate, str):
            variance = torch.full_like(self.weights.position, estimate)
            chain.apply(discounting(variance, chain.setup, chain.state.step_size, chain.state.coordinates))
        for adapter in chain.adapters:
            chain.apply(adapter.start(chain.setup))

    def _load(self, saved: dict[str, Any]) -> None:
        chain, device, self.starts = self.chain, self.weights.position.device, saved["starts"]
        check_unchanged(saved["identity"] | {"prior mean": None}, self.identity | {"prior mean": None})
        saved = tree_map_only(Tensor, lambda tensor: tensor.to(device), saved)
        chain.load_state_dict(saved["chain"])
        for name, part in self._stateful().items():
            restore(part.state, saved["adapters"].get(name, {}))
        for adapter in chain.adapters:
            chain.apply(adapter.resume(chain.setup))
        del self.identity  # A prior's mean may be the first run's weights, which have now been loaded.
        check_unchanged(saved["identity"], self.identity)
        if part := differing_density(saved.get("log_density"), self.log_density):
            raise SettingError(
                f"Cannot resume with a different {part}: it has other values than the run's at the same weights. "
                "Leave it as it was, or start a new run in another folder."
            )
