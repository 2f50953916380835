"""The interface of a transition rule."""

from dataclasses import dataclass, field
from typing import NamedTuple

import torch
from torch import Tensor

from sgmcmc.errors import SettingError, check_number
from sgmcmc.limits import check_limits


@dataclass
class State:
    """All that a kernel remembers between steps; it is checkpointed. Tensors have the chain as first axis.

    Attributes:
        position: The chains' coordinates, [chains, D], in which the mass is 1.
        momentum: Of the same shape, or empty for a kernel that has none.
        extra: Any other tensors, by name.
        energy: To ask for U, make this a float64 tensor [chains]. Before each `update` it is then filled with U at
            `position`, from the same batch as the gradient.
    """

    position: Tensor
    momentum: Tensor
    extra: dict[str, Tensor] = field(default_factory=dict)
    energy: Tensor | None = None


class Outcome(NamedTuple):
    """What a kernel that proposes moves returns from a step, for each chain.

    Attributes:
        acceptance: The proposal's chance of being accepted.
        energy_error: The rise in total energy, in units of T.
    """

    acceptance: Tensor
    energy_error: Tensor


class Kernel:
    """One transition, from one gradient, that leaves exp(−U / T) (nearly) unchanged.

    A subclass defines `update`, and `init` if it needs more state than a position and a momentum.

    Args:
        lr: The step size, as in `torch.optim.SGD` on the mean loss: η = lr / N.
    """

    lr: float | None = None
    epsilon: float | None = None
    resample_every: int | None = None
    noise_estimate: float | str = 0.0
    approximation: str | None = None  # What a baseline draws from, in place of the target.
    needs_noise = False  # Whether it cannot run while the schedule has the noise off.
    proposes = False  # Whether `update` returns an Outcome.
    divergent_error = 10.0  # An energy error that shows a place which the step is too large to enter.
    correction = True  # Whether it rejects proposals by that.

    def __init__(self, lr: float) -> None:
        check_limits(lr=lr)
        self.lr = lr

    def init(self, position: Tensor) -> State:
        return State(position, torch.zeros_like(position))

    def update(
        self, state: State, gradient: Tensor, step_size: Tensor, temperature: Tensor, noise: Tensor
    ) -> Outcome | None:
        """Change the state's tensors in place.

        `gradient` estimates ∇U at `state.position`, and `noise` is standard normal; both are
        [chains, D] and only to be read. `step_size` is η = lr / N times the schedule's factor.
        `temperature` is T, or 0 while the schedule has the noise off.
        """
        raise NotImplementedError

    def point(self, state: State) -> Tensor:
        """Where the chains are, for a kernel whose `position` is a proposal that it has yet to judge."""
        return state.position

    def restart(self, state: State) -> None:
        """Forget what depends on the position, the mass or U: one of them has been changed from outside."""

    def step_size(self, num_data: int) -> float:
        """η, before the schedule."""
        return self.epsilon**2 if self.epsilon else (self.lr or 0) / num_data

    def kinetic_energy(self, state: State, move: Tensor, step_size: Tensor) -> Tensor | None:
        """For each coordinate, a quantity that averages T on target. `move` is the last change of position."""
        return None

    @property
    def caveat(self) -> str | None:
        """Why these settings do not sample the target, if they are known not to."""
        return None

    def __repr__(self) -> str:
        settings = {name: value for name, value in vars(self).items() if name[0] != "_" and value is not None}
        return f"{type(self).__name__}({', '.join(f'{name}={value!r}' for name, value in settings.items())})"

    def _set_step(self, lr: float | None, epsilon: float | None, required: bool = True) -> None:
        """Take the step as `lr`, or as Chen et al.'s ε = sqrt(lr / N)."""
        given = {name: value for name, value in [("lr", lr), ("epsilon", epsilon)] if value is not None}
        if len(given) > 1 or (required and not given):
            raise SettingError(f"{type(self).__name__} takes either lr or epsilon = sqrt(lr / N).")
        check_limits(**given)
        self.lr, self.epsilon = lr, epsilon


def check_noise_estimate(value: float | str) -> None:
    if value != "fisher":
        check_number("noise_estimate, unless it is 'fisher',", value, least=0)


def injected_sd(state: State, variance: Tensor, step_size: Tensor) -> Tensor:
    """The sd of noise that adds up to `variance` together with the η²·V̂ that the gradient brings."""
    if "gradient_variance" in state.extra:
        variance = (variance - step_size.square() * state.extra["gradient_variance"]).clamp_min(0)
    return variance.sqrt()
