"""A mass from the user's numbers, or from the gradients' second moments."""

from typing import Any

import torch
from torch import Tensor

from sgmcmc.adapt.windows import Window
from sgmcmc.engine.listeners import Adapter, Changes, Setup, Step
from sgmcmc.engine.weights import Weights
from sgmcmc.errors import SettingError

KINDS = ("tensor", "diagonal", "dense", "kronecker")
DENSE_LIMIT = 1000


def second_moment(kind: str, gradient: Tensor) -> Tensor:
    """Of all chains together for a dense mass, and else of each."""
    return gradient.T @ gradient / len(gradient) if kind == "dense" else gradient.square()


def learned_mass(kind: str, moment: Tensor, weights: Weights, prior: Tensor, floor: float) -> Tensor:
    """A second moment plus the prior's curvature.

    The share `floor` of its tensor's mean keeps a unit that is silent now from taking huge steps when it wakes.
    """
    if kind == "dense":
        return moment + torch.diag(prior.mean(0) + floor * moment.diagonal() + 1e-12)
    means = weights.tensor_means(moment)
    return prior + (means if kind == "tensor" else moment + floor * means) + 1e-6 * moment.mean() + 1e-30


def inverse_root(mass: Tensor) -> Tensor:
    """L for a symmetric positive definite mass."""
    values, vectors = torch.linalg.eigh(mass.double())
    return (vectors * values.rsqrt()).to(mass)


def rmsprop_root(moment: Tensor) -> Tensor:
    """L for a diagonal mass that is the square root of a second moment, scaled to keep the sum of the curvatures."""
    typical = moment.sum(1, keepdim=True) / moment.sqrt().sum(1, keepdim=True)
    return (moment.sqrt() / typical).clamp_min(0.01).rsqrt()


class LearnMass(Adapter):
    """For a kernel whose step is given: scaled to leave the sum of the curvatures, and so `lr`, about as it was.

    A diagonal mass is the square root of the second moment, as in RMSprop (Li et al. 2016).
    """

    def __init__(self, kind: str) -> None:
        self.kind, self.state = kind, Window()

    def observe(self, setup: Setup, step: Step) -> Changes | None:
        moment = self.state.add(setup, step.number, second_moment(self.kind, step.gradient))
        if moment is None or not moment.isfinite().all():
            return None
        mass = learned_mass(self.kind, moment, setup.weights, torch.zeros_like(step.gradient), floor=1e-4)
        if self.kind == "dense":
            return Changes(root=inverse_root(mass / mass.diagonal().mean()), dense=True)
        return Changes(root=rmsprop_root(mass))


def given_root(mass: Any, weights: Weights) -> tuple[Tensor, bool]:
    """L from a mass for each tensor by name, for each coordinate, or as a matrix; and whether it is dense."""
    position = weights.position
    if isinstance(mass, dict):
        if mass.keys() != weights.shapes.keys():
            raise SettingError(f"A mass by name must name exactly: {', '.join(weights.parameters)}.")
        mass = torch.cat([torch.full([shape.numel()], float(mass[name])) for name, shape in weights.shapes.items()])
    mass = torch.as_tensor(mass).to(position)
    if mass.shape not in [(weights.size,), (weights.size, weights.size)]:
        raise SettingError(f"mass must hold {weights.size} numbers, or their square matrix, not {list(mass.shape)}.")
    dense = mass.ndim == 2
    root = inverse_root(mass) if dense else mass.rsqrt()
    if not root.isfinite().all() or (dense and not torch.allclose(mass, mass.T)):
        raise SettingError("mass must be positive, and as a matrix symmetric and positive definite.")
    return root, dense
