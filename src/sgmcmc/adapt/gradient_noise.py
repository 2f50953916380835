"""V̂, the variance of the gradient noise, which SGLD and SGHMC take off the noise that they inject."""

import torch
from torch import Tensor

from sgmcmc.adapt.windows import window_ends
from sgmcmc.engine.listeners import Adapter, Changes, Setup, Step
from sgmcmc.engine.mass import Coordinates
from sgmcmc.errors import SettingError


class LearnNoise(Adapter):
    def next_look(self, setup: Setup, step: int) -> int:
        return window_ends(setup)[-1] if step <= window_ends(setup)[-1] else setup.plan.warm_up

    def observe(self, setup: Setup, step: Step) -> Changes:
        assert setup.target
        basis = step.coordinates.basis if step.coordinates else None
        variance = setup.target.gradient_variance(step.position, basis) * setup.potential.num_data**2
        return discounting(variance, setup, step.step_size, step.coordinates)


def discounting(variance: Tensor, setup: Setup, step_size: float, coordinates: Coordinates | None) -> Changes:
    """V̂ in the kernel's coordinates. More than the friction can carry is refused."""
    if coordinates:
        variance = variance @ coordinates.root.square() if coordinates.dense else variance * coordinates.root.square()
    friction = 1 - getattr(setup.kernel, "momentum", 0.0)
    ratio, epsilon = step_size * torch.max(variance).item() / 2, step_size**0.5
    if ratio > friction * setup.temperature * (1 + 1e-6):
        raise SettingError(
            f"The gradient noise alone is more than the chain may get: B̂ = {ratio / epsilon:.3g} is above "
            f"C·T = {friction * setup.temperature / epsilon:.3g}. Lower lr or the momentum, or raise the batch size."
        )
    return Changes(extra={"gradient_variance": variance})
