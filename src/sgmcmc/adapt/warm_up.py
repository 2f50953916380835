"""What a named sampler can learn in burn-in: a mass, a control variate's anchor, the gradient noise."""

from dataclasses import dataclass

import torch
from torch import Tensor

from sgmcmc.engine.chain import Chain, WarmUp
from sgmcmc.engine.mass import learned_root
from sgmcmc.engine.target import ResidentTarget
from sgmcmc.errors import SettingError

LEAST_STEPS = 8


def window_ends(chain: Chain) -> list[int]:
    """Each window forgets the one before. The last quarter lets the chain settle under what was learned."""
    return [chain.plan.warm_up * quarter // 4 for quarter in (1, 2, 3)]


def _window_sum(chain: Chain, name: str, value: Tensor) -> tuple[Tensor, int] | None:
    """Add to the window's sum, and return the sum and its count when the window ends."""
    total, count = chain.tuning.pop(name, (None, 0))
    total = value.clone() if total is None else total.add_(value)
    if chain.step in window_ends(chain):
        return total, count + 1
    if chain.step < window_ends(chain)[-1]:
        chain.tuning[name] = total, count + 1
    return None


@dataclass
class LearnMass(WarmUp):
    kind: str

    def observe(self, chain: Chain, gradient: Tensor) -> None:
        dense = self.kind == "dense"
        if window := _window_sum(chain, "squares", gradient.T @ gradient if dense else gradient.square()):
            chain.check()
            chain.set_mass(learned_root(self.kind, window[0], chain.weights), dense)


@dataclass
class LearnAnchor(WarmUp):
    """Each chain's mean position stands in for the mode. Any anchor leaves the gradient unbiased."""

    target: ResidentTarget

    def observe(self, chain: Chain, gradient: Tensor) -> None:
        if window := _window_sum(chain, "positions", chain.position):
            self.target.set_anchor(window[0] / window[1], len(chain.position))


@dataclass
class LearnNoise(WarmUp):
    target: ResidentTarget

    def observe(self, chain: Chain, gradient: Tensor) -> None:
        if chain.step == window_ends(chain)[-1]:
            variance = self.target.gradient_variance(chain.position) * chain.potential.num_data**2
            discount_noise(chain, variance)


def discount_noise(chain: Chain, variance: Tensor) -> None:
    """Tell the kernel V̂, in its own coordinates; refuse more than the friction can carry."""
    if chain.coordinates:
        root = chain.coordinates.root.square()
        variance = variance @ root if chain.coordinates.dense else variance * root
    friction = 1 - getattr(chain.kernel, "momentum", 0.0)
    ratio = chain.step_size * torch.max(variance).item() / 2
    if ratio > friction * chain.temperature * (1 + 1e-6):
        epsilon = chain.step_size**0.5
        raise SettingError(
            f"The gradient noise alone is more than the chain may get: B̂ = {ratio / epsilon:.3g} is above "
            f"C·T = {friction * chain.temperature / epsilon:.3g}. Lower lr or the momentum, or raise the batch size."
        )
    chain.state.extra["gradient_variance"] = variance
