"""Stochastic-gradient Hamiltonian Monte Carlo, and the optimiser that it becomes at T = 0."""

from torch import Tensor

from sgmcmc.errors import SettingError, check_number
from sgmcmc.kernels.base import Kernel, State, check_noise_estimate, injected_sd
from sgmcmc.limits import check_given


class SGHMC(Kernel):
    """Stochastic-gradient Hamiltonian Monte Carlo (Chen, Fox and Guestrin 2014, https://arxiv.org/abs/1402.4102).

        v ← μ·v − η·∇U + sqrt(2η(1 − μ)T − η²V̂)·z,    θ ← θ + v

    It targets exp(−U / T) as η → 0. Give `lr` and `momentum`, or the paper's `epsilon` and `friction`.

    Args:
        lr: The step size, as in `torch.optim.SGD` on the mean loss: η = lr / N.
        momentum: μ, the share of the velocity that a step keeps; 0.9 by default.
        noise_estimate: V̂, the variance of ∇U's minibatch noise, or "fisher" to measure it in the warm-up.
        resample_every: The steps after which the velocity is drawn afresh; by default never.
        epsilon: The paper's ε, with η = ε².
        friction: The paper's C, with 1 − μ = εC.
        b_hat: The paper's B̂, with V̂ = 2B̂ / ε.
    """

    def __init__(
        self,
        lr: float | None = None,
        momentum: float | None = None,
        *,
        noise_estimate: float | str = 0.0,
        resample_every: int | None = None,
        epsilon: float | None = None,
        friction: float | None = None,
        b_hat: float | None = None,
    ) -> None:
        self._set_step(lr, epsilon)
        check_noise_estimate(noise_estimate)
        check_given(momentum=momentum, b_hat=b_hat, resample_every=resample_every)
        if friction is not None:
            if epsilon is None or momentum is not None:
                raise SettingError("friction goes with epsilon, in place of momentum = 1 − epsilon·friction.")
            check_number("friction", friction, least=0, below=1 / epsilon)
            momentum = 1 - epsilon * friction
        if b_hat is not None:
            if epsilon is None or noise_estimate:
                raise SettingError("b_hat goes with epsilon, in place of noise_estimate = 2·b_hat / epsilon.")
            noise_estimate = 2 * b_hat / epsilon
        self.momentum = 0.9 if momentum is None else momentum
        self.noise_estimate, self.resample_every = noise_estimate, resample_every

    def update(self, state: State, gradient: Tensor, step_size: Tensor, temperature: Tensor, noise: Tensor) -> None:
        sd = injected_sd(state, 2 * (1 - self.momentum) * step_size * temperature, step_size)
        state.momentum.mul_(self.momentum).addcmul_(gradient, step_size, value=-1).addcmul_(noise, sd)
        state.position.add_(state.momentum)

    def kinetic_energy(self, state: State, move: Tensor, step_size: Tensor) -> Tensor:
        return (1 + self.momentum) * state.momentum.square() / (2 * step_size)

    @property
    def caveat(self) -> str | None:
        return "Without friction nothing removes the gradient noise's heat." if self.momentum == 1 else None


class SGD(SGHMC):
    """`torch.optim.SGD` on U / N, which is `SGHMC` at T = 0. It finds a mode, and does not sample.

        v ← μ·v − η·∇U,    θ ← θ + v

    Args:
        lr: The step size, as in `torch.optim.SGD` on the mean loss: η = lr / N.
        momentum: μ, the share of the velocity that a step keeps.
    """

    def __init__(self, lr: float, momentum: float = 0.0) -> None:
        super().__init__(lr, momentum)
