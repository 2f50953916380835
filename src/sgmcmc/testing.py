"""`check_kernel` tells a kernel's author whether it samples the right law."""

import copy
import math
from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves

from sgmcmc.kernels import CorrectedKernel, Kernel, State

SHAPE = (10_000, 2)
STANDARD_ERRORS = 4.5


@dataclass
class _Target:
    """Independent coordinates. `variance` is the exact one at temperature T."""

    name: str
    coordinate_energy: Callable[[Tensor], Tensor]
    slope: Callable[[Tensor], Tensor]
    variance: Callable[[float], float]

    def energy(self, position: Tensor) -> Tensor:
        return self.coordinate_energy(position).double().sum(1)

    def gradient(self, position: Tensor, exact: bool = True) -> Tensor:
        return self.slope(position)


_GAUSSIAN = _Target("U = θ²/2", lambda x: x * x / 2, torch.clone, lambda temperature: temperature)
_QUARTIC = _Target(
    "U = θ⁴/4", lambda x: x**4 / 4, lambda x: x**3, lambda t: 2 * t**0.5 * math.gamma(0.75) / math.gamma(0.25)
)


def check_kernel(
    kernel: Kernel, *, step_size: float = 0.01, steps: int = 600, bias: float = 0.02, seed: int = 0
) -> None:
    """Raise an AssertionError that says what is wrong, if anything is.

    Ten thousand chains start away from targets whose curvature is about 1, and take `steps` steps with
    exact gradients and η = `step_size`, whatever the kernel's `lr`. They must then have the target's mean
    and variance, within 4.5 standard errors plus the fraction `bias` that a finite step may cost.
    """
    random = torch.Generator().manual_seed(seed)
    if not kernel.proposes:
        _check_manners(kernel, step_size, random)
    for target, temperature in [(_GAUSSIAN, 1.0), (_GAUSSIAN, 0.25), (_QUARTIC, 1.0)]:
        sd = target.variance(temperature) ** 0.5
        state = kernel.init(sd * (0.5 + 0.7 * torch.randn(SHAPE, generator=random)))
        numbers = torch.tensor(step_size), torch.tensor(temperature)
        for _ in range(steps):
            if isinstance(kernel, CorrectedKernel):
                kernel.transition(state, target, *numbers, random, 0.0)
            else:
                if state.energy is not None:
                    state.energy.copy_(target.energy(state.position))
                kernel.update(state, target.gradient(state.position), *numbers, torch.randn(SHAPE, generator=random))
        draws = kernel.point(state).flatten().double() / sd
        for moment, values, exact in [("mean", draws, 0), ("variance", draws.square(), 1)]:
            found, error = values.mean().item(), values.std().item() / len(values) ** 0.5
            if not abs(found - exact) <= STANDARD_ERRORS * error + bias:
                raise AssertionError(
                    f"On {target.name} at T = {temperature}, {kernel!r} gives a {moment} of {found:.3f} ± {error:.3f} "
                    f"in units where the target's is {exact}. If the kernel is right but slow, raise `steps`."
                )


def _check_manners(kernel: Kernel, step_size: float, random: torch.Generator) -> None:
    """What resuming, DDP and the schedule rely on."""
    start, gradient, noise = torch.randn(3, 4, 5, generator=random)

    def after_three_steps(kernel: Kernel, temperature: float, noise: Tensor) -> State:
        state = kernel.init(start.clone())
        inputs = gradient.clone(), noise.clone()
        for _ in range(3):
            kernel.update(state, inputs[0], torch.tensor(step_size), torch.tensor(temperature), inputs[1])
        if not (torch.equal(inputs[0], gradient) and torch.equal(inputs[1], noise)):
            raise AssertionError("update changes `gradient` or `noise`, which it may only read.")
        return state

    def same(first: State, second: State) -> bool:
        return all(map(torch.equal, *(filter(torch.is_tensor, tree_leaves(vars(s))) for s in (first, second))))

    used = copy.deepcopy(kernel)
    if not same(after_three_steps(used, 1, noise), after_three_steps(used, 1, noise)):
        raise AssertionError(
            "update gives different results from the same arguments, so a run could not be resumed. "
            "Take all randomness from `noise`, and keep all memory in `state`."
        )
    if not same(after_three_steps(used, 0, noise), after_three_steps(used, 0, -noise)):
        raise AssertionError("At temperature 0, update must be finite and must not depend on `noise`.")
