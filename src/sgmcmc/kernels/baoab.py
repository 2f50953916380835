"""Langevin dynamics by the BAOAB splitting."""

from torch import Tensor

from sgmcmc.kernels.base import Kernel, State, injected_sd
from sgmcmc.limits import check_limits


class BAOAB(Kernel):
    """Langevin dynamics with little bias from the step (Leimkuhler and Matthews 2013, https://arxiv.org/abs/1203.5428).

        v ← v − η·∇U,    θ ← θ + v/2,    v ← μ·v + sqrt(η(1 − μ²)T)·z,    θ ← θ + v/2

    It targets exp(−U / T) as η → 0, and with exact gradients a Gaussian at any stable step.

    Args:
        lr: The step size, as in `torch.optim.SGD` on the mean loss: η = lr / N.
        momentum: μ, the share of the velocity that a step keeps.
    """

    def __init__(self, lr: float, momentum: float = 0.9) -> None:
        super().__init__(lr)
        check_limits(momentum=momentum)
        self.momentum = momentum

    def update(self, state: State, gradient: Tensor, step_size: Tensor, temperature: Tensor, noise: Tensor) -> None:
        momentum = self.retention(state, step_size, temperature)
        # In all, a kick moves θ by (1 + μ) / 2 times as much as injected noise of its size does.
        sd = injected_sd(state, (1 - momentum**2) * step_size * temperature, step_size * (1 + momentum) / 2)
        state.position.add_(state.momentum.addcmul_(gradient, step_size, value=-1), alpha=0.5)
        state.position.add_(state.momentum.mul_(momentum).addcmul_(noise, sd), alpha=0.5)

    def retention(self, state: State, step_size: Tensor, temperature: Tensor) -> Tensor | float:
        """μ"""
        return self.momentum

    def kinetic_energy(self, state: State, move: Tensor, step_size: Tensor) -> Tensor:
        return state.momentum.square() / step_size
