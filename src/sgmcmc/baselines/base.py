"""What the baselines share: their draws are weights that the chain never visited, made in the run's last steps."""

from functools import partial

import numpy as np
from torch import Tensor

from sgmcmc.engine.listeners import Adapter, Setup
from sgmcmc.errors import SettingError
from sgmcmc.functional import Tensors, call_with
from sgmcmc.kernels import Kernel
from sgmcmc.model.layers import random_layers
from sgmcmc.seeds import numpy_generator, preserved_randomness

REFRESH_BATCHES = 60  # At BatchNorm's usual momentum, 0.2 % of the old statistics remains.


class Collector(Adapter):
    """Makes a baseline's draws: by default the chain's own position, with BatchNorm's statistics refreshed for it."""

    def __init__(self, setup: Setup, refreshing: bool = True) -> None:
        self._refreshes = refreshing and "BatchNorm" in random_layers(setup.weights.module)
        if self._refreshes and not setup.target:
            raise SettingError(
                f"{type(setup.kernel).__name__} must refresh BatchNorm's statistics, "
                "which needs one device and a loader that can be read again."
            )

    def next_look(self, setup: Setup, step: int) -> int:
        return setup.plan.warm_up

    def position(self, setup: Setup, random: np.random.Generator) -> Tensor:
        return setup.weights.position

    def draw(self, setup: Setup, index: int) -> tuple[Tensor, Tensors]:
        weights, target = setup.weights, setup.target
        position = self.position(setup, numpy_generator(setup.seed, "collector", index))
        buffers = {name: buffer.clone() for name, buffer in weights.buffers().items()}
        for row in range(len(position) if self._refreshes else 0):
            assert target
            tensors = weights.values(position[row]) | {name: buffer[row] for name, buffer in buffers.items()}
            with preserved_randomness():
                for number in range(REFRESH_BATCHES):
                    call_with(weights.module, tensors, partial(target.forward, number, row))
        return position, buffers


class Baseline(Kernel):
    """An optimiser whose draws approximate a posterior. It is for comparison, and targets nothing exactly."""

    def collector(self, setup: Setup, burn_in: float | None) -> Collector:
        return Collector(setup)
