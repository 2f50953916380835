"""Tuning for `AdjustedLangevin`: the step from the acceptance, and the mass from the chains' draws and gradients."""

import math
from dataclasses import dataclass, field

import torch
from torch import Tensor

from sgmcmc.adapt.gaussian import Laplace
from sgmcmc.engine.listeners import Adapter, Changes, Setup, Step

ACCEPTANCE = 0.92  # Each rejection reverses the momentum, so this is higher than for HMC.
WINDOWS = (0.04, 0.09, 0.16, 0.26, 0.4, 0.58, 0.85)  # Their ends, as shares of the warm-up. Each gives a new mass.
MOST_DENSE = 256
MOST_CHAINS, LOOKS = 64, 60  # That a window remembers.


@dataclass
class AdjustedState:
    """`points` and `gradients` are this window's. `width` is the sd of the widest direction under the present mass."""

    points: list[Tensor] = field(default_factory=list)
    gradients: list[Tensor] = field(default_factory=list)
    log_scale_sum: Tensor | float = 0.0
    width: float = 1.0
    starts_near: bool = False  # With a good mass from the start, the short early windows would only add noise.


class AdjustedTuner(Adapter):
    """Each chain has its own step until the warm-up ends, so that one which starts on a steep slope can leave it.

    `mass` is the kind to learn, or None if the mass is another's to set.
    """

    def __init__(self, laplace: Laplace | None, momentum: float | None, mass: str | None) -> None:
        self.laplace, self.momentum, self.mass, self.state = (
            laplace,
            momentum,
            mass,
            AdjustedState(starts_near=bool(laplace and laplace.fits)),
        )

    def start(self, setup: Setup) -> Changes:
        position, dense = setup.weights.position, self.mass == "dense"
        scale = _first_scale(setup) if self.state.starts_near else 0.01
        extra: dict[str, Tensor | float] = {"scale": scale, "momentum": self._retention(setup, 0.5)}
        if self.laplace:
            return Changes(1.0, self.laplace.root, True, extra, self.laplace.starts(setup))
        if not self.mass:
            return Changes(1.0, extra=extra)
        root = position.new_ones(position.shape[1])
        return Changes(1.0, root.diag() if dense else root, dense, extra)

    def observe(self, setup: Setup, step: Step) -> Changes:
        assert step.outcome
        state, warm_up, extra = self.state, setup.plan.warm_up, step.kernel.extra
        ends = [int(share * warm_up) for share in WINDOWS[-2 * state.starts_near :]]
        rise = step.outcome.acceptance - ACCEPTANCE
        if step.number < ends[-2]:  # The acceptance cannot show by how much a step is too small.
            rise = 3 * rise + 1.5 * (step.outcome.energy_error.abs() < 1e-3)
        scale = extra["scale"] * (0.12 * rise[:, None]).exp()
        if step.number == warm_up - 1:
            size = (state.log_scale_sum / max(step.number - ends[-1] - 1, 1) + 0 * scale).exp().median().item()
            return Changes(size**2, extra={"scale": 1.0, "momentum": self._retention(setup, size)})
        if step.number > ends[-1]:
            state.log_scale_sum = state.log_scale_sum + scale.log()
        elif step.number % max(1, step.number // (3 * LOOKS)) == 0:
            state.points.append(extra["point"][:MOST_CHAINS].clone())
            state.gradients.append(extra["gradient"][:MOST_CHAINS].clone())
        if step.number not in ends or len(state.points) < 6:
            return Changes(extra={"scale": scale})
        # The first entries still hold the last mass's gradients.
        points, gradients = (torch.stack(rows[2:]).double() for rows in (state.points, state.gradients))
        state.points, state.gradients = [], []
        if not (self.mass and step.coordinates):
            state.width = _largest_sd((points - points.mean(0)).flatten(0, 1), least=1e-12)
            return Changes(extra={"scale": scale, "momentum": self._retention(setup, scale.median().item())})
        root = step.coordinates.root
        turn, state.width = _whitening(points, gradients / setup.temperature, step.coordinates.dense)
        root = root @ turn.to(root) if turn.ndim == 2 else root * turn.to(root)
        if step.number < ends[-2]:  # A chain that is still falling needs friction, and its path is no width.
            state.width = min(state.width, 3.0)
        first = _first_scale(setup) * setup.temperature**-0.5
        extra_now = {"scale": first * (scale / scale.median()).clamp_max(4), "momentum": self._retention(setup, first)}
        return Changes(root=root, dense=step.coordinates.dense, extra=extra_now)

    def _retention(self, setup: Setup, step: float) -> float:
        """The momentum lasts about as long as it takes to cross the widest direction."""
        crossed = step * setup.temperature**0.5 / self.state.width
        return math.exp(-crossed) if self.momentum is None else self.momentum


def _first_scale(setup: Setup) -> float:
    return 0.6 * setup.weights.size**-0.125


def _whitening(points: Tensor, gradients: Tensor, dense: bool) -> tuple[Tensor, float]:
    """L for [draw, chain, D] points and gradients of −log p, and the points' largest sd once they are divided by it.

    L·Lᵀ is the geometric mean of the points' covariance and the inverse of the gradients'. On a Gaussian that is its
    covariance, even from chains that have not mixed. Each chain is centred by itself, as they may be in separate modes.
    """
    points, gradients = points - points.mean(0), gradients - gradients.mean(0)
    steepness = gradients.square().mean((0, 2), keepdim=True).sqrt()
    weight = (3 * steepness.median() / steepness).nan_to_num(1).clamp_max(1)  # A far chain must not set the mass.
    points, gradients = ((rows * weight).flatten(0, 1) for rows in (points, gradients))
    spread, slope = points.square().mean(0), gradients.square().mean(0)
    # Where the density is flat, the points' spread alone decides; it may grow a hundredfold at a time.
    scale = (spread / torch.where(slope > 0, slope, 0.3 / spread)).pow(0.25).nan_to_num(1, 1).clamp(1e-6, 100)
    scale = torch.where(spread > 0, scale, 0.1)
    points, gradients = points / scale, gradients * scale
    if not dense or points.shape[1] > MOST_DENSE:
        return scale, _largest_sd(points)
    of_points, of_gradients = (rows.T @ rows / len(rows) for rows in (points, gradients))
    ridge = torch.diag(of_points.diagonal() + 1e-12)
    share = (
        1e-5 + (points.shape[1] / len(points)) ** 2
    )  # Few points for their dimension leave the mass nearly as it is.
    of_points = of_points + share * ridge
    of_gradients = of_gradients + torch.where(slope > 0, share, 1) * ridge
    half = _power(of_gradients, 0.5)
    turn = torch.linalg.solve(half, _power(half @ of_points @ half, 0.25))
    return scale[:, None] * turn, _largest_sd(torch.linalg.solve(turn, points.T).T)


def _power(matrix: Tensor, exponent: float) -> Tensor:
    values, vectors = torch.linalg.eigh(matrix)
    return vectors * values.clamp_min(1e-14 * values[-1]) ** exponent @ vectors.T


def _largest_sd(points: Tensor, least: float = 1.0) -> float:
    """At least `least`, since chains that have not mixed understate it."""
    direction = points.new_ones(points.shape[1])
    for _ in range(20):
        direction = torch.nn.functional.normalize(points.T @ (points @ direction), dim=0)
    return max((points @ direction).square().mean().sqrt().item(), least)
