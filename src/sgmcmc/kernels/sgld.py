"""Stochastic-gradient Langevin dynamics."""

from torch import Tensor

from sgmcmc.kernels.base import Kernel, State, check_noise_estimate, injected_sd


class SGLD(Kernel):
    """Stochastic-gradient Langevin dynamics (Welling and Teh 2011, https://dl.acm.org/doi/10.5555/3104482.3104568).

        θ ← θ − η·∇U + sqrt(2ηT − η²V̂)·z

    It targets exp(−U / T) as η → 0.

    Args:
        lr: The step size, as in `torch.optim.SGD` on the mean loss: η = lr / N.
        noise_estimate: V̂, the variance of ∇U's minibatch noise, or "fisher" to measure it in the warm-up.
    """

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
