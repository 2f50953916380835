"""The baselines' draws: weights that the chain never visited, made in the run's last steps."""

from itertools import pairwise

import numpy as np
import torch
from torch import Tensor, nn

from sgmcmc.baselines.kernels import SWAG, MCDropout
from sgmcmc.engine.chain import Chain, WarmUp
from sgmcmc.engine.target import ResidentTarget
from sgmcmc.engine.weights import Weights, random_layers
from sgmcmc.errors import SettingError
from sgmcmc.functional import Tensors, call_with
from sgmcmc.seeds import numpy_generator, preserved_randomness

REFRESH_BATCHES = 60  # At BatchNorm's usual momentum, 0.2 % of the old statistics remains.


class Collector:
    """Draws the chain's own position, as variational inference does, with BatchNorm statistics to match."""

    def __init__(self, chain: Chain, target: ResidentTarget | None) -> None:
        self.chain, self.target = chain, target
        self.refreshes = "BatchNorm" in random_layers(chain.weights.module)
        if self.refreshes and not target:
            raise SettingError(
                f"{type(chain.kernel).__name__} must refresh BatchNorm's statistics, "
                "which needs a BayesianModule with its data in tensors."
            )

    def position(self, random: np.random.Generator) -> Tensor:
        return self.chain.position

    def draw(self) -> tuple[Tensor, Tensors]:
        chain, weights, target = self.chain, self.chain.weights, self.target
        position = self.position(numpy_generator(chain.seed, "collector", chain.draws))
        buffers = {name: buffer.clone() for name, buffer in weights.buffers().items()}
        for row in range(len(position) if self.refreshes else 0):
            assert target
            tensors = weights.views(position[row]) | {name: buffer[row] for name, buffer in buffers.items()}
            with preserved_randomness():
                for number in range(REFRESH_BATCHES):
                    inputs, _ = target.data.training_batch(target.order[number][row])
                    call_with(weights.module, tensors, lambda: weights.module(inputs))  # noqa: B023
        return position, buffers


class SwagCollector(Collector, WarmUp):
    def __init__(self, chain: Chain, target: ResidentTarget | None, rank: int, start: int) -> None:
        super().__init__(chain, target)
        self._steps = np.linspace(start, chain.plan.warm_up - 1, rank).astype(int).tolist()
        if chain.plan.warm_up - start < rank:
            raise SettingError(f"SWAG needs {rank} steps between burn-in and its draws: run longer.")

    def next_look(self, chain: Chain) -> int:
        return next(step for step in self._steps if step >= chain.step)

    def observe(self, chain: Chain, gradient: Tensor) -> None:
        chain.tuning.setdefault("iterates", []).append(chain.position.clone())

    def position(self, random: np.random.Generator) -> Tensor:
        iterates = torch.stack(self.chain.tuning["iterates"])
        sd, mean = torch.std_mean(iterates, 0)
        diagonal, low_rank = (
            torch.from_numpy(random.normal(size=size)).to(mean) for size in (mean.shape, (*iterates.shape[:2], 1))
        )
        return mean + (sd * diagonal + ((iterates - mean) * low_rank).sum(0) / (len(iterates) - 1) ** 0.5) / 2**0.5


class DropoutCollector(Collector):
    """A mask on a Linear layer's inputs is a mask on its weight's columns, so a draw is ordinary weights."""

    def __init__(self, chain: Chain) -> None:
        self.chain, self.target, self.refreshes = chain, None, False
        self._rates = _dropout_rates(chain.weights)

    def position(self, random: np.random.Generator) -> Tensor:
        position = self.chain.position.clone()
        views = self.chain.weights.views(position)
        for name, rate in self._rates.items():
            kept = random.random((len(position), 1, views[name].shape[-1])) >= rate
            views[name].mul_(torch.from_numpy(kept / (1 - rate)).to(position))
        return position


def _dropout_rates(weights: Weights) -> dict[str, float]:
    names = {id(parameter): name for name, parameter in weights.parameters.items()}
    modules = list(weights.module.modules())
    pairs = [pair for module in modules if isinstance(module, nn.Sequential) for pair in pairwise(module)]
    rates = {
        names[id(after.weight)]: layer.p
        for layer, after in pairs
        if type(layer) is nn.Dropout and layer.p and isinstance(after, nn.Linear) and id(after.weight) in names
    }
    if not rates or len(rates) != sum(isinstance(m, nn.modules.dropout._DropoutNd) and m.p > 0 for m in modules):
        raise SettingError(
            "sampler=dropout needs a network with dropout, and each nn.Dropout directly before a sampled "
            "nn.Linear in an nn.Sequential."
        )
    return rates


def attach_collector(chain: Chain, target: ResidentTarget | None, burn_in: float | None) -> None:
    kernel = chain.kernel
    collector = DropoutCollector(chain) if isinstance(kernel, MCDropout) else Collector(chain, target)
    if isinstance(kernel, SWAG):
        collector = SwagCollector(
            chain, target, kernel.rank, int((0.5 if burn_in is None else burn_in) * chain.plan.warm_up)
        )
        chain.warm_ups.append(collector)
    chain.sample = collector.draw
