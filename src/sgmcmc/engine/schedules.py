"""Pure functions of the step: how large it is, and whether the noise is on.

Steps count from 0. The horizon is the run's length as first planned; an extended run goes on past it.
"""

import math
from dataclasses import dataclass
from itertools import pairwise

import numpy as np

from sgmcmc.errors import SettingError, check_choice, check_count, check_number


@dataclass(frozen=True, kw_only=True)
class Constant:
    """A step size of `lr` throughout: the default schedule, and the base class of the others.

    Args:
        warm_start: So many first steps have no noise, and so optimise.
    """

    warm_start: int = 0

    def __post_init__(self) -> None:
        check_count("warm_start", self.warm_start, least=0)

    def scale(self, steps: np.ndarray, horizon: int) -> np.ndarray:
        """The factor on `lr`."""
        return np.ones(len(steps))

    def cycle(self, step: int, horizon: int) -> int:
        return 0

    def noisy_spans(self, stop: int, horizon: int) -> list[range]:
        """The steps before `stop` that have noise."""
        return self.sampling_spans(stop, horizon)

    def sampling_spans(self, stop: int, horizon: int) -> list[range]:
        """The steps before `stop` from which draws may be kept."""
        return [range(self.warm_start, stop)]


Schedule = Constant


@dataclass(frozen=True)
class Polynomial(Constant):
    """A step size that decays as `lr · (1 + step / offset)^−power` (Welling and Teh 2011).

    Args:
        power: The decay's exponent. For the bias to vanish in the limit, it lies above 0.5 and at most at 1.
        offset: The number of steps over which the decay sets in.
        warm_start: So many first steps have no noise, and so optimise.
    """

    power: float = 0.55
    offset: float = 1000.0

    def __post_init__(self) -> None:
        super().__post_init__()
        check_number("power", self.power, above=0)
        check_number("offset", self.offset, above=0)

    def scale(self, steps: np.ndarray, horizon: int) -> np.ndarray:
        return (1 + steps / self.offset) ** -self.power


@dataclass(frozen=True)
class Cyclical(Constant):
    """In each cycle the step falls from `lr` towards `floor · lr` (Zhang et al. 2020).

    Large steps carry the chain to another mode, and small ones sample it.

    Args:
        cycles: Their number in the run.
        cycle_steps: Their length, in place of their number.
        exploration: The first fraction of each cycle, which keeps no draw.
        shape: Of the fall: "cosine" or "linear".
        floor: The last step size of a cycle, as a fraction of `lr`.
        noise_throughout: Whether exploration has noise too. By default only for a model with Gibbs steps, which would
            take the shrunken weights for draws.
        warm_start: So many first steps have no noise, and so optimise.
    """

    cycles: int = 4
    cycle_steps: int | None = None
    exploration: float = 0.5
    shape: str = "cosine"
    floor: float = 0.0
    noise_throughout: bool | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        check_count("cycles", self.cycles, most=100_000)
        if self.cycle_steps is not None:
            check_count("cycle_steps", self.cycle_steps)
        check_number("exploration", self.exploration, least=0, below=1)
        check_number("floor", self.floor, least=0, below=1)
        check_choice("noise_throughout", self.noise_throughout, [True, False, None])
        check_choice("shape", self.shape, ["cosine", "linear"])

    def scale(self, steps: np.ndarray, horizon: int) -> np.ndarray:
        cycles, length = self._rate(horizon)
        cycle = steps * cycles // length
        start, stop = -(-cycle * length // cycles), -(-(cycle + 1) * length // cycles)
        progress = (steps - start) / (stop - start)
        height = (1 + np.cos(np.pi * progress)) / 2 if self.shape == "cosine" else 1 - progress
        return self.floor + (1 - self.floor) * height

    def cycle(self, step: int, horizon: int) -> int:
        cycles, length = self._rate(horizon)
        return step * cycles // length

    def noisy_spans(self, stop: int, horizon: int) -> list[range]:
        return [range(self.warm_start, stop)] if self.noise_throughout else self.sampling_spans(stop, horizon)

    def sampling_spans(self, stop: int, horizon: int) -> list[range]:
        cycles, length = self._rate(horizon)
        starts = [-(-cycle * length // cycles) for cycle in range(self.cycle(stop - 1, horizon) + 2)]
        return [
            range(max(start + math.ceil(self.exploration * (end - start)), self.warm_start), min(end, stop))
            for start, end in pairwise(starts)
        ]

    def _rate(self, horizon: int) -> tuple[int, int]:
        """So many cycles in so many steps: whole numbers, so that no step is lost to rounding."""
        if self.cycle_steps is None and self.cycles > horizon:
            raise SettingError(f"{self.cycles} cycles do not fit in {horizon} steps: run longer or use fewer.")
        return (self.cycles, horizon) if self.cycle_steps is None else (1, self.cycle_steps)
