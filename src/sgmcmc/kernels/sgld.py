"""θ ← θ − η·∇U + sqrt(2ηT − η²V̂)·z

Targets exp(−U / T) as η → 0 (Welling and Teh 2011).
"""

from torch import Tensor

from sgmcmc.kernels.base import Kernel, State, check_noise_estimate, injected_sd


class SGLD(Kernel):
    """`noise_estimate` is V̂, the variance of ∇U's minibatch noise, or "fisher" to measure it in burn-in."""

    def __init__(self, lr: float, *, noise_estimate: float | str = 0.0) -> None:
        super().__init__(lr)
        check_noise_estimate(noise_estimate)
        self.noise_estimate = noise_estimate

    def init(self, position: Tensor) -> State:
        return State(position, position.new_zeros(0))

    def update(self, state: State, gradient: Tensor, step_size: Tensor, temperature: Tensor, noise: Tensor) -> None:
        state.position.addcmul_(gradient, step_size, value=-1)
        state.position.addcmul_(noise, injected_sd(state, 2 * step_size * temperature, step_size))

    def kinetic_energy(self, state: State, move: Tensor, step_size: Tensor) -> Tensor:
        return move.square() / (2 * step_size)
