"""Tuning for a small posterior with one nearly Gaussian mode, whose curvature there is the mass."""

import math
from dataclasses import dataclass

import numpy as np
import torch
from scipy import optimize
from torch import Tensor

from sgmcmc.adapt.steps import Geometry, Tuner
from sgmcmc.engine.chain import Chain
from sgmcmc.engine.potential import Potential
from sgmcmc.engine.target import ResidentTarget
from sgmcmc.seeds import numpy_generator

HEAT = 0.04  # The share of the variance that gradient noise may add.
LARGEST_STEP = 0.1  # η × curvature. Larger is stable, but biased where the posterior is skewed.


@dataclass
class Laplace:
    """`root` is L with L·Lᵀ the inverse Hessian of U at `mode` [1, D]."""

    mode: Tensor
    root: Tensor

    def draws(self, count: int, temperature: float, random: np.random.Generator) -> tuple[Tensor, Tensor]:
        """Draws from the Gaussian, and their energies above its mode."""
        white = torch.from_numpy(random.normal(0, temperature**0.5, (count, len(self.root)))).to(self.mode)
        return self.mode + white @ self.root.T, white.square().sum(1) / 2


class _Exact:
    def __init__(self, target: ResidentTarget, potential: Potential) -> None:
        self.target, self.potential = target, potential

    def __call__(self, position: Tensor) -> tuple[Tensor, Tensor]:
        loss, gradient = self.target.full(position)
        return self.potential.energy(position, loss), self.potential.gradient(position, gradient)


def fit_laplace(target: ResidentTarget, potential: Potential, temperature: float, seed: int) -> Laplace | None:
    """None unless the chains' starts all lead to one mode, around which U is close to quadratic."""
    exact, num_data = _Exact(target, potential), potential.num_data
    starts = target.weights.position.unique(dim=0)
    starts = starts[:: math.ceil(len(starts) / (8 if num_data * starts.shape[1] < 1e6 else 2))]
    modes = torch.cat([_descend(exact, start[None], num_data) for start in starts])
    laplace = _curvature(exact, modes[:1], num_data)
    if laplace is None or torch.linalg.solve(laplace.root, (modes - modes[0]).T).norm(dim=0).max() > 2:
        return None
    draws, expected = laplace.draws(16, temperature, numpy_generator(seed, "laplace"))
    energies = exact(torch.cat([laplace.mode, draws]))[0]
    return laplace if 0.5 < ((energies[1:] - energies[0]) / expected).median() < 2 else None


def _descend(exact: _Exact, start: Tensor, num_data: int) -> Tensor:
    def objective(point: np.ndarray) -> tuple[float, np.ndarray]:
        energy, gradient = exact(torch.from_numpy(point).to(start)[None])
        if not (energy.isfinite() and gradient.isfinite().all()):
            return 1e30, np.zeros_like(point)
        return energy.item() / num_data, gradient[0].double().cpu().numpy() / num_data

    found = optimize.minimize(
        objective, start[0].double().cpu().numpy(), jac=True, method="L-BFGS-B", options={"maxiter": 300, "ftol": 1e-12}
    )
    return torch.from_numpy(found.x).to(start)[None]


def _curvature(exact: _Exact, mode: Tensor, num_data: int) -> Laplace | None:
    """Newton steps, with the Hessian from differences along the last estimate's own axes until it is I there."""
    size, reach = mode.shape[1], 0.05
    root = torch.eye(size).to(mode) / num_data**0.5
    for _ in range(12):
        gradients = exact(torch.cat([mode, mode + reach * root.T, mode - reach * root.T]))[1] @ root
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
        mode = trials[exact(trials)[0].nan_to_num(math.inf).argmin()][None]
    return None


class GaussianTuner(Tuner):
    """All is measured before the first step; the warm-up only watches for divergence."""

    def start(self, chain: Chain, target: ResidentTarget, laplace: Laplace, control_variates: bool | None) -> None:
        chain.position.copy_(
            laplace.draws(len(chain.position), chain.temperature, numpy_generator(chain.seed, "start"))[0]
        )
        # Scaled to leave the mean curvature as it is, so that lr keeps about its meaning.
        curvature = laplace.root.inverse().square().sum().item() / len(laplace.root)
        chain.set_mass(laplace.root * curvature**0.5, dense=True)

        def geometry() -> Geometry:
            return Geometry(
                curvature, LARGEST_STEP / curvature, curvature * _largest_noise(chain, target, laplace.root), HEAT
            )

        best = geometry()
        if control_variates is not False and not target.full_batch:
            target.set_anchor(laplace.mode, len(chain.position))
            # They double a step's cost.
            if control_variates or (anchored := geometry()).step(chain.temperature) > 4 * best.step(chain.temperature):
                best = geometry() if control_variates else anchored
            else:
                target.anchor = None
        self.apply(chain, best)


def _largest_noise(chain: Chain, target: ResidentTarget, root: Tensor) -> float:
    """The gradient noise's variance in its worst whitened direction, from batches that cover the data."""
    exact, chains = target.full(chain.position)[1], len(chain.position)
    batches = min(max(10 * len(root), 400, target.order.per_pass) // chains + 1, 2000)
    errors = torch.cat([target.minibatch(chain.position)[1] - exact for _ in range(batches)])
    return torch.linalg.matrix_norm(errors @ root * chain.potential.num_data, 2).item() ** 2 / len(errors)
