"""`Gaussian(std="auto")`: each layer's scale, from the directions of its weights that the data inform.

The other directions only echo the present prior, which is why Gibbs steps on a precision move so slowly. In the
layer's Kronecker eigenbasis, a direction with Fisher information F gets the weight (F / (F + λ))², for precision λ.
"""

from dataclasses import dataclass, field

import torch
from torch import Tensor

from sgmcmc.adapt.kronecker import Moments, unit_basis
from sgmcmc.adapt.tuner import next_multiple
from sgmcmc.engine.listeners import Adapter, Changes, Setup, Step
from sgmcmc.engine.mass import Basis

LOOKS, LOOKS_PER_UPDATE, UPDATES_PER_BASIS = 240, 8, 5
LAST = 0.8  # The share of the warm-up after which the chains settle under the final scales.
FEWEST = 8  # Fewer loose numbers, such as a log noise sd, would be pinned near zero by a scale fitted to them.


@dataclass
class ScalesState:
    moments: Moments = field(default_factory=Moments)
    basis: Basis | None = None
    updates: int = 0


class LearnScales(Adapter):
    """`batches` is N / batch size."""

    def __init__(self, batches: float) -> None:
        self.batches, self.state = batches, ScalesState()

    def start(self, setup: Setup) -> Changes:
        return Changes(scales=[1.0] * len(setup.potential.learned))

    def next_look(self, setup: Setup, step: int) -> int:
        look = next_multiple(step, _stride(setup))
        return look if look < LAST * setup.plan.warm_up else setup.plan.warm_up

    def observe(self, setup: Setup, step: Step) -> Changes | None:
        state, potential, changes = self.state, setup.potential, None
        state.basis = (
            Basis(**state.basis) if isinstance(state.basis, dict) else state.basis or unit_basis(setup.weights)
        )
        offsets = potential.offsets(step.position)
        if step.gradient.norm().isfinite():
            state.moments.add(state.basis, step.gradient, rate=1 / (2 * LOOKS_PER_UPDATE))
            if state.moments.count % LOOKS_PER_UPDATE == 0:
                if state.updates % UPDATES_PER_BASIS == 0:
                    state.basis = state.moments.new_basis(state.basis)[0]
                state.updates += 1
                changes = Changes(scales=self._scales(setup, state.basis, offsets)) if state.updates > 1 else None
        if self.next_look(setup, step.number + 1) == setup.plan.warm_up:
            self.state, last = ScalesState(), (changes and changes.scales) or potential.state.scales
            return Changes(scales=[float(f"{scale:.2g}") for scale in last])  # Rounded, so that they can be typed.
        return changes

    def _scales(self, setup: Setup, basis: Basis, offsets: Tensor) -> list[float]:
        """Halfway to the estimate."""
        assert self.state.moments.squares is not None
        parts = self.state.moments.squares / (setup.temperature or 1), basis.inward(offsets)
        moments, coordinates = (setup.weights.views(part) for part in parts)
        scales = []
        for layer, old in zip(setup.potential.learned, setup.potential.state.scales, strict=True):
            squares, values = (torch.cat([part[name].flatten() for name in layer]) for part in (moments, coordinates))
            fisher = (squares - old**-2).clamp_min(0) / self.batches  # The gradient's variance is T·(batches·F + λ).
            weight = (fisher / (fisher + old**-2)).square()
            estimate = ((weight * values.square()).sum() / weight.sum()).sqrt().item()
            has_scale = len(values) >= FEWEST * len(offsets) or len(setup.weights.shapes[layer[0]]) > 1
            scales.append((old * estimate) ** 0.5 if has_scale and estimate > 0 else old)
        return scales


def _stride(setup: Setup) -> int:
    return max(1, setup.plan.warm_up // LOOKS)
