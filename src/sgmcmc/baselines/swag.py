"""A Gaussian fitted to an optimiser's iterates."""

from dataclasses import dataclass, field

import numpy as np
import torch
from torch import Tensor

from sgmcmc.baselines.base import Baseline, Collector
from sgmcmc.engine.listeners import Setup, Step
from sgmcmc.errors import SettingError, check_count
from sgmcmc.kernels import SGD


class SWAG(SGD, Baseline):
    """A Gaussian, diagonal plus low rank, fitted to `rank` iterates after burn-in (Maddox et al. 2019).

    A baseline to compare samplers with. Its draws are made in the run's last steps.

    Args:
        lr: As in `torch.optim.SGD`. It also sets how far the iterates spread.
        momentum: As in `torch.optim.SGD`.
        rank: How many iterates are kept, evenly from the end of the burn-in (by default half the run).
    """

    approximation = "a Gaussian fitted to SGD's iterates"

    def __init__(self, lr: float, momentum: float = 0.9, rank: int = 20) -> None:
        super().__init__(lr, momentum)
        check_count("rank", rank, least=2)
        self.rank = rank

    def collector(self, setup: Setup, burn_in: float | None) -> Collector:
        return SwagCollector(setup, self.rank, int((0.5 if burn_in is None else burn_in) * setup.plan.warm_up))


@dataclass
class SwagState:
    iterates: list[Tensor] = field(default_factory=list)


class SwagCollector(Collector):
    def __init__(self, setup: Setup, rank: int, start: int) -> None:
        super().__init__(setup)
        self.state, self._steps = SwagState(), np.linspace(start, setup.plan.warm_up - 1, rank).astype(int).tolist()
        if setup.plan.warm_up - start < rank:
            raise SettingError(f"SWAG needs {rank} steps between burn-in and its draws: run longer.")

    def next_look(self, setup: Setup, step: int) -> int:
        return next(later for later in self._steps if later >= step)

    def observe(self, setup: Setup, step: Step) -> None:
        self.state.iterates.append(step.position.clone())

    def position(self, setup: Setup, random: np.random.Generator) -> Tensor:
        iterates = torch.stack(self.state.iterates)
        sd, mean = torch.std_mean(iterates, 0)
        diagonal, low_rank = (
            torch.from_numpy(random.normal(size=size)).to(mean) for size in (mean.shape, (*iterates.shape[:2], 1))
        )
        return mean + (sd * diagonal + ((iterates - mean) * low_rank).sum(0) / (len(iterates) - 1) ** 0.5) / 2**0.5
