"""The chains' state and clock: one transition at a time, whatever the gradient's source."""

import math
from collections.abc import Callable
from functools import lru_cache
from typing import Any

import numpy as np
import torch
from torch import Tensor

from sgmcmc.engine.mass import Coordinates
from sgmcmc.engine.noise import Noise
from sgmcmc.engine.plan import Plan
from sgmcmc.engine.potential import Potential
from sgmcmc.engine.readings import Readings
from sgmcmc.engine.target import ResidentTarget
from sgmcmc.engine.weights import Weights
from sgmcmc.errors import DivergenceError
from sgmcmc.functional import Tensors
from sgmcmc.kernels import CorrectedKernel, Kernel
from sgmcmc.model.priors import GaussianGamma
from sgmcmc.seeds import Seeds, numpy_generator

LOOKAHEAD = 512  # Steps whose sizes are computed together.


class WarmUp:
    def next_look(self, chain: "Chain") -> int:
        """The next step that it must observe. Once it has skipped one, it may change tensors only in place."""
        return chain.step

    def observe(self, chain: "Chain", gradient: Tensor) -> None:
        """See ∇U before a warm-up step. What it remembers goes in `chain.tuning`, which is checkpointed."""
        raise NotImplementedError


class Chain:
    def __init__(
        self, weights: Weights, potential: Potential, kernel: Kernel, plan: Plan, temperature: float, seed: int
    ) -> None:
        self.weights, self.potential, self.kernel, self.plan = weights, potential, kernel, plan
        self.temperature, self.seed = temperature, seed
        self.position = weights.position
        self.state = kernel.init(self.position)
        self.coordinates: Coordinates | None = None
        self.step_size = kernel.step_size(potential.num_data)
        self.step = self.draws = 0
        self.centres = False  # Any fixed centre leaves the configurational temperature unbiased, and less noisy.
        self.quiet_until = 0  # A warm-up may keep the noise off at first.
        self.readings = Readings(self.position)
        self.warm_ups: list[WarmUp] = []
        self.tuning: dict[str, Any] = {}
        self.gibbs_steps: list[tuple[int, Callable[[float, np.random.Generator], None]]] = []
        self.recover: Callable[[Chain], bool] = lambda chain: False
        self.sample: Callable[[], tuple[Tensor, Tensors]] = lambda: (weights.position, weights.buffers())
        self.on_draw: Callable[[int, Tensors], None] = lambda index, draw: None
        self.noise = Noise(self.position, seed)
        self.temperatures = (self.position.new_zeros(()), self.position.new_tensor(temperature))  # Noise off, on.
        self._silence = self.temperatures[0].expand_as(self.position)
        self._scales = lru_cache(2)(
            lambda block: plan.schedule.scale(block * LOOKAHEAD + np.arange(2 * LOOKAHEAD), plan.horizon)
        )
        self._ahead = (-1, 0.0, self._silence)
        self._random, self._seeds = torch.Generator(self.position.device), Seeds(seed, "proposals")

    @property
    def finished(self) -> bool:
        return self.step >= self.plan.steps

    def scale(self, step: int) -> float:
        return self._scales(step // LOOKAHEAD).item(step % LOOKAHEAD)

    def temperature_at(self, step: int) -> float:
        return self.temperature if step >= self.quiet_until and self.plan.has_noise(step) else 0.0

    def advance(self, target: ResidentTarget) -> None:
        """One transition on resident data."""
        if not isinstance(self.kernel, CorrectedKernel):
            self.transition(*target.minibatch(self.position))
            return
        for warm_up in self._looking():
            warm_up.observe(self, self.potential.gradient(self.position, target.full(self.position)[1]))
        view = _KernelView(self, target)
        burn_in_left = max(0.0, 1 - self.step / max(self.plan.warm_up, 1))
        random = self._random.manual_seed(self._seeds[self.step])
        self.kernel.transition(self.state, view, self.step_sizes(1)[0], self.temperatures[1], random, burn_in_left)
        self.readings.add_loss(view.loss)
        self.readings.add("acceptance", self.state.extra["acceptance"].mean(), self.step >= self.plan.warm_up)
        self.end_step()

    def transition(self, loss: Tensor, loss_gradient: Tensor) -> None:
        """One transition from the mean loss [chains] and its gradient [chains, D], which is overwritten."""
        self.readings.add_loss(loss)
        gradient = self.potential.gradient(self.position, loss_gradient)
        for warm_up in self._looking():
            warm_up.observe(self, gradient)
        hot, step_size = self.temperature_at(self.step) > 0, self.step_sizes(1)[0]
        if hot and self.kernel.resample_every and self.step % self.kernel.resample_every == 0:
            sd = (step_size * self.temperature).sqrt()
            self.state.momentum.normal_(generator=self._random.manual_seed(self._seeds[self.step])).mul_(sd)
        # Momentum lags a step size that is falling to zero, which would read as heat.
        probing = hot and self.readings.is_due(self.step + 1) and self.scale(self.step) > 0.05
        if probing:
            counts, before = self.step >= self.plan.warm_up, self.state.position.clone()
            if self.centres and not (counts and "centre" in self.tuning):
                self.tuning["centre"] = self.position.mean(0)
            virial = (self.position - self.tuning.get("centre", 0)) * gradient
            self.readings.add("configurational", virial.mean(), counts)
        self.move(gradient, step_size, self.temperatures[hot], self.noise[self.step] if hot else self._silence)
        if probing:
            energy = self.kernel.kinetic_energy(self.state, self.state.position - before, step_size)
            if energy is not None:
                self.readings.add("kinetic", energy.mean(), counts)
        self.end_step()

    def move(self, gradient: Tensor, step_size: Tensor, temperature: Tensor, noise: Tensor) -> None:
        gradient = self.coordinates.pull_back(gradient) if self.coordinates else gradient
        self.kernel.update(self.state, gradient, step_size, temperature, noise)

    def follow_kernel(self) -> None:
        if self.coordinates:
            self.position.copy_(self.coordinates.weights(self.state.position))
        elif self.state.position is not self.position:  # The kernel made a new tensor.
            self.state.position = self.position.copy_(self.state.position)

    def plain_steps(self) -> int:
        """How many of the next steps are nothing but `move`, with `end_step` needed only after the last."""
        step, resample = self.step, self.kernel.resample_every
        if not step or (resample and step % resample == 0):
            return 0
        periods = [every for every, _ in self.gibbs_steps] + ([resample] if resample else [])
        stops = [step - step % every + every for every in periods]
        stops += [kept + 1 for kept in self.plan.kept[self.draws : self.draws + 1]]
        if step < self.plan.warm_up and self.warm_ups:
            stops += [self.plan.warm_up, *(warm_up.next_look(self) for warm_up in self.warm_ups)]
        probe = step - step % self.readings.every + self.readings.every - 1
        return min(probe, self.plan.next_switch(step), *stops) - step

    def end_step(self, moved: bool = True) -> None:
        """Move the clock on. On its own, this is a step in which the chain stays where it is."""
        if moved:
            self.follow_kernel()
        step, self.step = self.step, self.step + 1
        for index, (every, redraw) in enumerate(self.gibbs_steps):
            if self.step % every == 0 and self.temperature_at(step):
                self.check()
                redraw(self.temperature, numpy_generator(self.seed, f"gibbs {index}", step))
        if self.draws < len(self.plan.kept) and step == self.plan.kept[self.draws]:
            self._keep(step)

    def step_sizes(self, count: int) -> Tensor:
        """η for the next steps."""
        block, index = divmod(self.step, LOOKAHEAD)
        if self._ahead[:2] != (block, self.step_size):
            sizes = torch.from_numpy(self._scales(block) * self.step_size).to(self.position)
            self._ahead = block, self.step_size, sizes
        return self._ahead[2][index : index + count]

    def add_gibbs_step(
        self, prior: GaussianGamma, redraw: Callable[[float, np.random.Generator], None], epoch: int
    ) -> None:
        self.gibbs_steps.append((prior.every or epoch, redraw))

    def set_mass(self, root: Tensor, dense: bool) -> None:
        if self.coordinates and self.coordinates.root.shape == root.shape:
            self.coordinates.centre.copy_(self.position)
            self.coordinates.root.copy_(root)
            self.state.position.zero_()
        else:
            self.coordinates = Coordinates(self.position.clone(), root.clone(), dense)
            self.state.position = torch.zeros_like(self.position)

    def fault(self, settled: bool) -> str | None:
        """How the chain has diverged, if it has. Once `settled`, a loss far above the first one counts too."""
        buffers = self.weights.own_buffers() if settled else []
        if not math.isfinite(self.position.norm().item()) or any(buffer.isnan().any() for buffer in buffers):
            return "its weights are no longer finite"
        if settled and self.readings.loss_ran_away(self.temperature * self.weights.size / self.potential.num_data):
            return "its loss has grown over a hundredfold"
        return None

    def check(self, settled: bool = False) -> None:
        cause = self.fault(settled)
        if not cause or self.recover(self):
            return
        lr = self.step_size * self.potential.num_data
        cure = f"The step is too large: lower lr from {lr:.3g} to {lr / 10:.3g}, say."
        if not self.readings.first_loss.isfinite().all():
            cure = "The loss was not finite even at the start: look for NaN in the data and the initial weights."
        raise DivergenceError(f"The chain diverged by step {self.step}: {cause}. {cure}")

    def poll(self, checking: bool) -> dict[str, float] | None:
        """The readings since the last ones, if they are due."""
        due = self.readings.is_due(self.step) or self.finished
        if due or checking:
            self.check()
        return self.readings.take() if due else None

    def state_dict(self) -> dict[str, Any]:
        return {
            "step": self.step,
            "draws": self.draws,
            "position": self.position,
            "buffers": self.weights.buffers(),
            "kernel": vars(self.state),
            "coordinates": self.coordinates and vars(self.coordinates),
            "potential": self.potential.state_dict(),
            "readings": self.readings.state_dict(),
            "tuning": self.tuning,
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.step, self.draws, self.tuning = state["step"], state["draws"], state["tuning"]
        self.position.copy_(state["position"])
        for name, buffer in self.weights.buffers().items():
            buffer.copy_(state["buffers"][name])
        self.state.momentum, self.state.extra = state["kernel"]["momentum"], state["kernel"]["extra"]
        if state["coordinates"]:
            self.coordinates, self.state.position = (Coordinates(**state["coordinates"]), state["kernel"]["position"])
        self.potential.load_state_dict(state["potential"])
        self.readings.load_state_dict(state["readings"])

    def _looking(self) -> list[WarmUp]:
        warming = self.step < self.plan.warm_up
        return [warm_up for warm_up in self.warm_ups if warming and warm_up.next_look(self) == self.step]

    def _keep(self, step: int) -> None:
        self.check(settled=True)
        cycle = self.plan.schedule.cycle(step, self.plan.horizon)
        facts = [self.step, self.step_size * self.scale(step), self.temperature, cycle]
        position, buffers = self.sample()
        tensors = {"position": position} | {f"buffer/{name}": buffer for name, buffer in buffers.items()}
        tensors |= {f"quantity/{name}": value for name, value in self.potential.quantities().items()}
        draw = {key: tensor.clone() for key, tensor in tensors.items()}
        self.on_draw(self.draws, draw | {"facts": torch.tensor(facts, dtype=torch.float64)})
        self.draws += 1


class _KernelView:
    """The target in the kernel's coordinates. `loss` is the last one computed."""

    loss: Tensor

    def __init__(self, chain: Chain, target: ResidentTarget) -> None:
        self.potential, self.coordinates, self.target = chain.potential, chain.coordinates, target

    def energy(self, position: Tensor) -> Tensor:
        weights = self.coordinates.weights(position) if self.coordinates else position
        (self.loss,) = self.target.full(weights, differentiate=False)
        return self.potential.energy(weights, self.loss)

    def gradient(self, position: Tensor, exact: bool) -> Tensor:
        weights = self.coordinates.weights(position) if self.coordinates else position
        self.loss, loss_gradient = self.target.full(weights) if exact else self.target.minibatch(weights)
        gradient = self.potential.gradient(weights, loss_gradient)
        return self.coordinates.pull_back(gradient) if self.coordinates else gradient
