"""v ← μ·v − η·∇U + sqrt(2η(1 − μ)T − η²V̂)·z,  θ ← θ + v

Targets exp(−U / T) as η → 0 (Chen, Fox and Guestrin 2014). In the paper's symbols η = ε²,
1 − μ = εC and V̂ = 2B̂ / ε.
"""

from torch import Tensor

from sgmcmc.errors import SettingError, check_number
from sgmcmc.kernels.base import Kernel, State, check_noise_estimate, injected_sd
from sgmcmc.limits import check_given


class SGHMC(Kernel):
    """Give `lr` and `momentum` (0.9 by default) as in `torch.optim.SGD`, or the paper's `epsilon`,
    `friction` (C) and `b_hat`. `noise_estimate` is as for SGLD. The momentum is redrawn
    every `resample_every` steps, if that is given.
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
    """The same rule at T = 0, which is `torch.optim.SGD` on U / N."""

    def __init__(self, lr: float, momentum: float = 0.0) -> None:
        super().__init__(lr, momentum)
