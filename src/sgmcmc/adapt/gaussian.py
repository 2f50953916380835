"""Tuning for a small posterior with one nearly Gaussian mode, whose curvature there is the mass."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial

import numpy as np
import torch
from torch import Tensor

from sgmcmc.adapt.tuner import Geometry, Tuner
from sgmcmc.engine.listeners import Changes, Setup
from sgmcmc.engine.potential import Potential
from sgmcmc.engine.target import Anchor, Target, exact
from sgmcmc.kernels import Auto
from sgmcmc.seeds import numpy_generator

HEAT = 0.04  # The share of the variance that gradient noise may add.
LARGEST_STEP = 0.1  # η × curvature. Larger is stable, but biased where the posterior is skewed.


@dataclass
class Laplace:
    """`root` is L with L·Lᵀ the inverse Hessian of U at `mode` [1, D]. `fits` says that U is nearly quadratic there."""

    mode: Tensor
    root: Tensor
    fits: bool = True

    def draws(self, count: int, temperature: float, random: np.random.Generator) -> tuple[Tensor, Tensor]:
        """Draws from the Gaussian, and their energies above its mode."""
        white = torch.from_numpy(random.normal(0, temperature**0.5, (count, len(self.root)))).to(self.mode)
        return self.mode + white @ self.root.T, white.square().sum(1) / 2

    def starts(self, setup: Setup) -> Tensor:
        """One for each chain, moved towards the mode where the density is far lower than the Gaussian's."""
        assert setup.target
        random, energy_of = numpy_generator(setup.seed, "start"), partial(exact, setup.target, setup.potential)
        starts, expected = self.draws(len(setup.weights.position), setup.temperature, random)
        with setup.target.uncounted():
            ceiling = energy_of(self.mode)[0] + 3 * expected + 10 * setup.temperature
            for _ in range(20):
                if (low := energy_of(starts)[0] <= ceiling).all():
                    break
                starts = torch.where(low[:, None], starts, (starts + self.mode) / 2)
        return torch.where(low[:, None], starts, self.mode)


_Exact = Callable[[Tensor], tuple[Tensor, Tensor]]


def fit_laplace(target: Target, potential: Potential, temperature: float, seed: int) -> Laplace | None:
    """None unless the chains' starts all lead to one mode."""
    energy_of, num_data = partial(exact, target, potential), potential.num_data
    starts = target.weights.position.unique(dim=0)
    starts = starts[energy_of(starts)[0].argsort()]
    starts = starts[:: math.ceil(len(starts) / (16 if num_data * starts.shape[1] < 1e5 else 4))]
    unit = torch.eye(starts.shape[1]).to(starts)
    laplace = _curvature(energy_of, _descend(energy_of, starts[:1], unit, num_data), num_data)
    if laplace is None or not energy_of(laplace.mode)[0].isfinite():  # Its last Newton step may leave the support.
        return None
    for start in starts[1:]:  # Along the first mode's axes, a descent is short however the data are scaled.
        mode = _descend(energy_of, start[None], laplace.root * num_data**0.5, num_data)
        if not torch.linalg.solve(laplace.root, (mode - laplace.mode)[0]).norm() <= 2:
            return None
    draws, expected = laplace.draws(16, temperature, numpy_generator(seed, "laplace"))
    energies = energy_of(torch.cat([laplace.mode, draws]))[0]
    return replace(laplace, fits=bool(0.5 < ((energies[1:] - energies[0]) / expected).median() < 2))


def _descend(energy_of: _Exact, start: Tensor, axes: Tensor, num_data: int) -> Tensor:
    """L-BFGS, begun again where it stops short. Energies above the start's are compressed, for its line search."""
    from scipy import optimize

    def at(point: np.ndarray) -> Tensor:
        return start + axes @ torch.from_numpy(point).to(start)

    def objective(point: np.ndarray, level: float) -> tuple[float, np.ndarray]:
        energy, gradient = energy_of(at(point))
        if not (energy.isfinite() and gradient.isfinite().all()):
            return 1e3, np.zeros_like(point)
        rise, slope = (energy.item() - level) / num_data, (gradient[0] @ axes).double().cpu().numpy() / num_data
        return (rise, slope) if rise <= 0 else (math.log1p(rise), slope / (1 + rise))

    for _ in range(5):
        level, options = energy_of(start)[0].item(), {"maxiter": 300, "ftol": 1e-12}
        found = optimize.minimize(objective, np.zeros(len(axes)), (level,), "L-BFGS-B", jac=True, options=options)
        start = at(found.x)
        if np.abs(found.jac).max() < 1e-3 or found.fun > -1e-6:
            break
    return start


def _curvature(energy_of: _Exact, mode: Tensor, num_data: int) -> Laplace | None:
    """Newton steps, with the Hessian from differences along the last estimate's own axes until it is I there."""
    size, reach = mode.shape[1], 0.05
    root = torch.eye(size).to(mode) / num_data**0.5
    for _ in range(12):
        gradients = energy_of(torch.cat([mode, mode + reach * root.T, mode - reach * root.T]))[1] @ root
        hessian = (gradients[1 : size + 1] - gradients[size + 1 :]).double() / (2 * reach)
        if not hessian.isfinite().all():
            return None
        values, vectors = torch.linalg.eigh((hessian + hessian.T) / 2)
        turn = (vectors * values.abs().clamp_min(1e-4).rsqrt()).to(mode)
        root, newton = root @ turn, gradients[0] @ turn
        if 0.5 < values[0] <= values[-1] < 2 and newton.norm() < 0.5:
            return Laplace(mode - root @ newton, root)
        trials = mode - (0.25 ** torch.arange(8).to(mode))[:, None] * (root @ newton)
        trials = torch.cat([mode, trials])
        mode = trials[energy_of(trials)[0].nan_to_num(math.inf).argmin()][None]
    return None


class GaussianTuner(Tuner):
    """All is measured before the first step; the warm-up only watches for divergence."""

    def __init__(self, kernel: Auto, laplace: Laplace | None, control_variates: bool | None) -> None:
        super().__init__(kernel)
        self.laplace, self.control_variates = laplace, control_variates

    def start(self, setup: Setup) -> Changes:
        laplace, target, temperature = self.laplace, setup.target, setup.temperature
        assert laplace and target
        position = laplace.starts(setup)
        # Scaled to leave the mean curvature as it is, so that lr keeps about its meaning.
        curvature = laplace.root.inverse().square().sum().item() / len(laplace.root)

        def geometry(anchor: Anchor | None) -> Geometry:
            noise = _largest_noise(target, position, laplace.root, anchor) * setup.potential.num_data**2
            return Geometry(curvature, LARGEST_STEP / curvature, curvature * noise, HEAT)

        best, anchor = geometry(None), None
        if self.control_variates is not False and not target.full_batch:
            anchored = geometry(target.anchor_at(laplace.mode))
            if self.control_variates or anchored.step(temperature) > 4 * best.step(
                temperature
            ):  # They double the cost.
                best, anchor = anchored, laplace.mode
        root = laplace.root * curvature**0.5
        return replace(self.settings(setup, best), root=root, dense=True, position=position, anchor=anchor)


def _largest_noise(target: Target, position: Tensor, root: Tensor, anchor: Anchor | None) -> float:
    """The variance of the mean loss's gradient in its worst whitened direction, from batches that cover the data."""
    true = target.full(position)[1]
    batches = min(max(10 * len(root), 400, target.order.per_pass) // len(position) + 1, 2000)
    errors = torch.cat([target.minibatch(position, anchor)[1] - true for _ in range(batches)])
    return torch.linalg.matrix_norm(errors @ root, 2).item() ** 2 / len(errors)
