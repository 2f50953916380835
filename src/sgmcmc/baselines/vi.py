"""Mean-field variational inference."""

import math

import torch
from torch import Tensor

from sgmcmc.baselines.base import Baseline
from sgmcmc.kernels import SGHMC, State
from sgmcmc.limits import check_limits


class VI(SGHMC, Baseline):
    """Mean-field variational inference: θ = m + s·z, with m and log s descending E[U] − T·entropy.

    m moves by SGD with `lr` and `momentum`. log s takes RMSprop steps of `sd_rate`, under the same schedule.
    A baseline to compare samplers with. Its draws are made in the run's last steps.

    Args:
        lr: Of the means, as in `torch.optim.SGD`.
        momentum: Of the means, as in `torch.optim.SGD`.
        initial_sd: Every s at the start.
        sd_rate: The step of log s.
    """

    approximation = "a mean-field Gaussian"
    needs_noise = True

    def __init__(self, lr: float, momentum: float = 0.9, initial_sd: float = 0.01, sd_rate: float = 0.01) -> None:
        super().__init__(lr, momentum)
        check_limits(initial_sd=initial_sd, sd_rate=sd_rate)
        self.initial_sd, self.sd_rate = initial_sd, sd_rate

    def init(self, position: Tensor) -> State:
        extra = {"mean": position.clone(), "log_sd": torch.full_like(position, math.log(self.initial_sd))}
        extra |= {"squares": torch.ones_like(position), "largest_step": position.new_zeros(())}
        return State(position, torch.zeros_like(position), extra)

    def update(self, state: State, gradient: Tensor, step_size: Tensor, temperature: Tensor, noise: Tensor) -> None:
        mean, log_sd, squares, largest = (state.extra[name] for name in ("mean", "log_sd", "squares", "largest_step"))
        slope = gradient * (state.position - mean) - temperature
        largest.clamp_min_(step_size)
        # Scaling by the past alone keeps the step unbiased; the clamp guards the first steps.
        log_sd.sub_((slope * squares.rsqrt()).clamp_(-30, 30).mul_(self.sd_rate * step_size / largest))
        squares.lerp_(slope.square() + 1e-8, 0.01)
        super().update(State(mean, state.momentum), gradient, step_size, 0 * temperature, noise)
        state.position.copy_(mean.addcmul(log_sd.exp(), noise))

    def kinetic_energy(self, state: State, move: Tensor, step_size: Tensor) -> None:  # type: ignore[override]
        return None
