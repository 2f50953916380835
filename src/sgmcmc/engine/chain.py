"""The step loop: one transition at a time, whatever the gradient's source."""

import math
from collections.abc import Sequence
from functools import lru_cache
from typing import Any

import numpy as np
import torch
from torch import Tensor

from sgmcmc.engine.gibbs import gibbs_steps
from sgmcmc.engine.listeners import Adapter, Changes, Collector, Observer, Setup, Step
from sgmcmc.engine.mass import Coordinates
from sgmcmc.engine.noise import Noise
from sgmcmc.engine.readings import Readings
from sgmcmc.engine.state import BatchState, ChainState, as_data, restore
from sgmcmc.engine.target import KernelView
from sgmcmc.errors import DivergenceError
from sgmcmc.kernels import CorrectedKernel, Outcome
from sgmcmc.seeds import Seeds, numpy_generator

LOOKAHEAD = 512  # Steps whose sizes are computed together.
_ZERO_DENSITY = (
    "If the density is zero in places, give those parameters a prior with that support, such as Uniform(0, 1); "
    "or use a kernel with an accept step, such as HMC()."
)


class Chain:
    """The only writer of `state`. `epoch` is the usual time between Gibbs steps, and `every` between readings."""

    def __init__(
        self,
        setup: Setup,
        adapters: Sequence[Adapter],
        collector: Collector | None,
        epoch: int,
        every: int,
        centred: bool,
    ) -> None:
        self.setup, self.adapters, self.collector = setup, adapters, collector
        self.every, self._centred = every, centred
        self.observers: list[Observer] = []
        kernel, position = setup.kernel, setup.weights.position
        size, data = kernel.step_size(setup.potential.num_data), setup.target.state if setup.target else BatchState()
        readings = Readings.new(position, kernel.proposes)
        self.state = ChainState(position, kernel.init(position), setup.potential.state, data, readings, size, size)
        self.gibbs_steps = [] if kernel.approximation else gibbs_steps(setup, epoch)
        self.noise = Noise(position, setup.seed)
        self.temperatures = (position.new_zeros(()), position.new_tensor(setup.temperature))  # Noise off, on.
        self._silence = self.temperatures[0].expand_as(position)
        schedule, horizon = setup.plan.schedule, setup.plan.horizon
        self._scales = lru_cache(2)(lambda block: schedule.scale(block * LOOKAHEAD + np.arange(2 * LOOKAHEAD), horizon))
        self._ahead = (-1, 0.0, self._silence)
        self._random, self._seeds = torch.Generator(position.device), Seeds(setup.seed, "proposals")

    @property
    def step(self) -> int:
        return self.state.step

    @property
    def finished(self) -> bool:
        return self.state.step >= self.setup.plan.steps

    @property
    def lr(self) -> float:
        return self.state.step_size * self.setup.potential.num_data

    def point(self) -> Tensor:
        """Where the chains are: `position`, unless that is a proposal which the kernel has yet to judge."""
        state = self.state
        point = self.setup.kernel.point(state.kernel)
        if point is state.kernel.position:
            return state.position
        return state.coordinates.weights(point) if state.coordinates else point

    def scale(self, step: int) -> float:
        return self._scales(step // LOOKAHEAD).item(step % LOOKAHEAD)

    def temperature_at(self, step: int) -> float:
        return self.setup.temperature if step >= self.state.quiet_until and self.setup.plan.has_noise(step) else 0.0

    def step_sizes(self, count: int) -> Tensor:
        """η for the next steps."""
        (block, index), size = divmod(self.state.step, LOOKAHEAD), self.state.step_size
        if self._ahead[:2] != (block, size):
            self._ahead = block, size, torch.from_numpy(self._scales(block) * size).to(self.state.position)
        return self._ahead[2][index : index + count]

    def advance(self) -> None:
        """One transition on resident data."""
        setup, state = self.setup, self.state
        assert setup.target
        if not isinstance(setup.kernel, CorrectedKernel):
            self.transition(*setup.target.minibatch(state.position))
            return
        if looking := self._looking():
            self._adapt(looking, setup.potential.gradient(state.position, setup.target.full(state.position)[1]))
        view = KernelView(setup.target, setup.potential, state.coordinates)
        burn_in_left = max(0.0, 1 - state.step / max(setup.plan.warm_up, 1))
        random, size = self._random.manual_seed(self._seeds[state.step]), self.step_sizes(1)[0]
        self._note(setup.kernel.transition(state.kernel, view, size, self.temperatures[1], random, burn_in_left))
        state.readings.add_loss(view.loss)
        self._follow_kernel()
        self.end_step()

    def transition(self, loss: Tensor, loss_gradient: Tensor) -> None:
        """One transition from the mean loss [chains] and its gradient [chains, D], which is overwritten."""
        state, kernel = self.state, self.setup.kernel
        state.readings.add_loss(loss)
        gradient = self.setup.potential.gradient(state.position, loss_gradient)
        if (looking := self._looking()) and self._adapt(looking, gradient):
            self.end_step()
            return
        for observer in self.observers:
            observer.on_step(self._about_to_step(gradient))
        hot, size = self.temperature_at(state.step) > 0, self.step_sizes(1)[0]
        if hot and kernel.resample_every and state.step % kernel.resample_every == 0:
            random = self._random.manual_seed(self._seeds[state.step])
            state.kernel.momentum.normal_(generator=random).mul_((size * self.setup.temperature).sqrt())
        # Momentum lags a step size that is falling to zero, which would read as heat.
        probing = hot and (state.step + 1) % self.every == 0 and self.scale(state.step) > 0.05
        if probing := probing and not (kernel.proposes and kernel.correction):
            counts, before = state.step >= self.setup.plan.warm_up, state.kernel.position.clone()
            if self._centred and not (counts and state.readings.centre is not None):
                state.readings.centre = state.position.mean(0)
            offset = state.position if state.readings.centre is None else state.position - state.readings.centre
            state.readings.add("configurational", (offset * gradient).mean(), counts)
        self.move(loss, gradient, size, self.temperatures[hot], self.noise[state.step] if hot else self._silence)
        if (
            probing
            and (energy := kernel.kinetic_energy(state.kernel, state.kernel.position - before, size)) is not None
        ):
            state.readings.add("kinetic", energy.mean(), counts)
        self.end_step()

    def move(self, loss: Tensor, gradient: Tensor, step_size: Tensor, temperature: Tensor, noise: Tensor) -> None:
        """The part of a transition that is tensor operations alone, and so can be recorded."""
        state = self.state
        if state.kernel.energy is not None:
            state.kernel.energy.copy_(self.setup.potential.energy(state.position, loss))
        gradient = state.coordinates.pull_back(gradient) if state.coordinates else gradient
        self._note(self.setup.kernel.update(state.kernel, gradient, step_size, temperature, noise))
        self._follow_kernel()

    def plain_steps(self) -> int:
        """How many of the next steps are nothing but `move`, with `end_step` needed only after the last."""
        step, plan, resample = self.state.step, self.setup.plan, self.setup.kernel.resample_every
        if not step or (resample and step % resample == 0):
            return 0
        periods = [every for every, _ in self.gibbs_steps] + ([resample] if resample else [])
        stops = [step - step % every + every for every in periods]
        stops += [kept + 1 for kept in plan.kept[self.state.draws : self.state.draws + 1]]
        if step < plan.warm_up:
            stops += [plan.warm_up, *(adapter.next_look(self.setup, step) for adapter in self.adapters)]
        return min(step - step % self.every + self.every - 1, plan.next_switch(step), *stops) - step

    def end_step(self, count: int = 1) -> None:
        """Move the clock on. On its own, this is a step in which the chain stays where it is."""
        state, setup = self.state, self.setup
        state.step += count
        if state.step == setup.plan.warm_up:
            state.readings.outcomes.zero_()
        for index, (every, redraw) in enumerate(self.gibbs_steps):
            if state.step % every == 0 and self.temperature_at(state.step - 1):
                self.check()
                self._return_to_point()
                redraw(setup.temperature, numpy_generator(setup.seed, f"gibbs {index}", state.step - 1))
        if state.draws < len(setup.plan.kept) and state.step - 1 == setup.plan.kept[state.draws]:
            self._keep()

    def apply(self, changes: Changes | None) -> None:
        if changes is None:
            return
        state, setup = self.state, self.setup
        if changes.scales is not None:
            state.prior.scales = changes.scales
            setup.potential.spread_precisions()
        if changes.position is not None or changes.root is not None or changes.scales is not None:
            state.position.copy_(self.point() if changes.position is None else changes.position)
            self._set_coordinates(changes.root, changes.dense)
            if changes.basis and state.coordinates:
                state.coordinates.rotate(changes.basis, state.kernel.momentum)
        if changes.buffers is not None:
            for buffer, value in zip(setup.weights.own_buffers(), changes.buffers, strict=True):
                buffer.copy_(value)
            state.kernel.momentum.zero_()
            state.readings.take()
        for name, entry in changes.extra.items():  # In place where possible, since a recording holds the tensors.
            if name in state.kernel.extra:
                state.kernel.extra[name][...] = entry
            else:
                state.kernel.extra[name] = torch.as_tensor(entry).to(state.position)
        if changes.anchor is not None and setup.target:
            state.data.anchor = setup.target.anchor_at(changes.anchor)
        state.step_size = state.step_size if changes.step_size is None else changes.step_size
        state.quiet_until = state.quiet_until if changes.quiet_until is None else changes.quiet_until

    def check(self, settled: bool = False) -> None:
        """Recover from a divergence, or raise. Once `settled`, a loss far above the first one counts too."""
        if not (cause := self._fault(settled)):
            return
        for adapter in self.adapters:
            if changes := adapter.recover(self.setup, self.state.step_size):
                self.apply(changes)
                return
        cure = f"The step is too large: lower lr from {self.lr:.3g} to {self.lr / 10:.3g}, say."
        if not self.state.readings.first_loss.isfinite().all():
            cure = "The loss was not finite even at the start: look for NaN in the data and the initial weights."
        elif "loss is" in cause:
            cure = _ZERO_DENSITY + " If it is not, lower lr." * bool(self.state.given_step_size)
        elif not self.state.given_step_size:
            cure = (
                "The warm-up found no stable step. Standardise the inputs, narrow the prior or write a hierarchy in "
                f"its non-centred form. {_ZERO_DENSITY}"
            )
        raise DivergenceError(f"The chain diverged by step {self.state.step}: {cause}. {cure}")

    def poll(self, checking: bool) -> dict[str, float] | None:
        """The readings since the last ones, if they are due."""
        due = self.state.step % self.every == 0 or self.finished
        if due or checking:
            self.check()
        return self.state.readings.take() if due else None

    def state_dict(self) -> dict[str, Any]:
        return as_data(self.state) | {"buffers": self.setup.weights.buffers()}

    def load_state_dict(self, saved: dict[str, Any]) -> None:
        state, given = self.state, self.state.given_step_size
        state.position.copy_(saved["position"])
        for name, buffer in self.setup.weights.buffers().items():
            buffer.copy_(saved["buffers"][name])
        coordinates = saved["coordinates"] and Coordinates(**saved["coordinates"])
        restore(state, saved | {"position": state.position, "coordinates": coordinates})
        state.kernel.position = state.kernel.position if coordinates else state.position
        if given and given != saved.get("given_step_size"):  # The user has changed lr.
            state.step_size = state.given_step_size = given
        self.setup.potential.spread_precisions()

    def _looking(self) -> list[Adapter]:
        step = self.state.step
        if step >= self.setup.plan.warm_up:
            return []
        return [adapter for adapter in self.adapters if adapter.next_look(self.setup, step) == step]

    def _adapt(self, adapters: list[Adapter], gradient: Tensor) -> bool:
        """Whether the chains were moved, so that the gradient is no longer theirs."""
        moved = False
        for adapter in adapters:
            if changes := adapter.observe(self.setup, self._about_to_step(gradient)):
                at_proposal = self.setup.kernel.point(self.state.kernel) is not self.state.kernel.position
                moved |= changes.position is not None or (
                    at_proposal and (changes.root is not None or bool(changes.scales))
                )
                self.apply(changes)
        return moved

    def _about_to_step(self, gradient: Tensor) -> Step:
        state = self.state
        outcome = Outcome(*state.readings.last_outcome) if state.readings.last_outcome else None
        facts = state.step_size, state.coordinates, state.kernel, outcome
        return Step(state.step, state.position, gradient, *facts, lambda: bool(self._fault(settled=True)))

    def _note(self, outcome: Outcome | None) -> None:
        if outcome is not None:
            self.state.readings.add_outcome(outcome, self.setup.kernel.divergent_error)

    def _follow_kernel(self) -> None:
        state = self.state
        if state.coordinates:
            state.position.copy_(state.coordinates.weights(state.kernel.position))
        elif state.kernel.position is not state.position:  # The kernel made a new tensor.
            state.kernel.position = state.position.copy_(state.kernel.position)

    def _set_coordinates(self, root: Tensor | None, dense: bool) -> None:
        """Centre them on the position. They change in place where possible, since a recording holds the tensors."""
        state, old = self.state, self.state.coordinates
        if root is not None and not (old and (old.root.shape, old.dense) == (root.shape, dense)):
            state.coordinates = Coordinates(state.position.clone(), root.clone(), dense)
            state.kernel.position = torch.zeros_like(state.position)
        elif old:
            old.centre.copy_(state.position)
            old.root.copy_(old.root if root is None else root)
            state.kernel.position.zero_()
        self.setup.kernel.restart(state.kernel)

    def _return_to_point(self) -> None:
        if (point := self.point()) is not self.state.position:
            self.apply(Changes(position=point))

    def _fault(self, settled: bool) -> str | None:
        weights, readings = self.setup.weights, self.state.readings
        buffers = weights.own_buffers() if settled else []
        if not math.isfinite(self.point().norm().item()) or any(buffer.isnan().any() for buffer in buffers):
            return "its weights are no longer finite"
        if self.setup.kernel.proposes and self.setup.kernel.correction:
            return None  # Its losses may be those of rejected proposals.
        if settled and readings.loss_ran_away(self.setup.temperature * weights.size / self.setup.potential.num_data):
            finite = math.isfinite(readings.loss_sum.sum().item())
            return "its loss has grown over a hundredfold" if finite else "its loss is no longer finite"
        if self.state.step > self.setup.plan.warm_up and not math.isfinite(readings.loss_sum.sum().item()):
            return "its loss is no longer finite"
        return None

    def _keep(self) -> None:
        self.check(settled=True)
        state, setup, step = self.state, self.setup, self.state.step - 1
        cycle = setup.plan.schedule.cycle(step, setup.plan.horizon)
        facts = [state.step, state.step_size * self.scale(step), setup.temperature, cycle]
        position, buffers = (
            self.collector.draw(setup, state.draws) if self.collector else (self.point(), setup.weights.buffers())
        )
        tensors = {"position": position} | {f"buffer/{name}": buffer for name, buffer in buffers.items()}
        tensors |= {f"quantity/{name}": value for name, value in setup.potential.quantities().items()}
        draw = {key: tensor.clone() for key, tensor in tensors.items()}
        for observer in self.observers:
            observer.on_draw(state.draws, draw | {"facts": torch.tensor(facts, dtype=torch.float64)})
        state.draws += 1
