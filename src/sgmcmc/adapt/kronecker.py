"""A mass that is diagonal in each layer's Kronecker eigenbasis (George et al. 2018), from gradients alone.

For a layer's gradient G, the basis is the eigenvectors of E[G·Gᵀ] and E[Gᵀ·G], as in SOAP (Vyas et al. 2024).
"""

from dataclasses import dataclass, field

import torch
from torch import Tensor, nn

from sgmcmc.adapt.mass import learned_mass, rmsprop_root
from sgmcmc.adapt.windows import window_ends
from sgmcmc.engine.listeners import Adapter, Changes, Setup, Step
from sgmcmc.engine.mass import Basis
from sgmcmc.engine.weights import Weights

LONGEST_SIDE = 2048  # An eigendecomposition costs its cube.
SHORT_SIDE, ASPECT = 512, 128  # A longer side is factored only if it is at most so many times the other.
LEADING, LEADING_SHARE = 128, 6  # A long side turns so many of its directions, or one in so many if that is more.
FACTOR_EVERY = 4  # Gradients, since the factors cost more than the squares and change more slowly.


def layers(weights: Weights) -> list[tuple[tuple[int, int, bool], list[int]]]:
    """Each layer's entry of `Basis.layout`, and the sizes of its two factors: 0 for a side that stays diagonal."""
    tables = {id(m.weight) for m in weights.module.modules() if isinstance(m, nn.Embedding | nn.EmbeddingBag)}
    shapes, found = {name: shape for name, shape in weights.shapes.items() if shape.numel()}, []
    names = list(shapes)
    while names:
        name = names.pop(0)
        rows = shapes[name][0] if shapes[name] else 1
        columns, own_bias = shapes[name].numel() // rows, name.removesuffix("weight") + "bias"
        bias = names[:1] == [own_bias] and shapes[own_bias] == (rows,)
        del names[:bias]
        sides = [(rows, columns + bias), (columns + bias, rows)]
        sizes = [side * (1 < side <= min(LONGEST_SIDE, max(SHORT_SIDE, ASPECT * other))) for side, other in sides]
        if id(weights.parameters.get(name)) in tables:  # A batch sees too few of its rows to relate them.
            sizes[0] = 0
        found.append(((rows, columns, bias), sizes))
    return found


def kronecker_bytes(weights: Weights) -> int:
    """Of the bases and, in the warm-up, the factors; and of the five numbers that each weight gets."""
    numbers = sum(size * (size + _width(size)) for _, sizes in layers(weights) for size in sizes) + 5 * weights.size
    return numbers * len(weights.position) * weights.position.element_size()


def _unit_side(size: int) -> Tensor:
    return torch.eye(size) if _width(size) == size else torch.zeros(size, _width(size))


def _width(size: int) -> int:
    """Of a side in a `Basis`. Turning all of a long side's directions would cost more than the gradient."""
    return size if size <= 3 * LEADING else 2 * max(LEADING, size // LEADING_SHARE)


def _eigenvectors(factor: Tensor, like: Tensor) -> Tensor:
    """As a side of a `Basis`. A long side has only the leading ones, reflected from the axes that are nearest them."""
    if like.shape == factor.shape:
        return torch.linalg.eigh(factor.double())[1].to(like).contiguous()
    size, rank = like.shape[-2], like.shape[-1] // 2
    leading = torch.linalg.eigh(factor.double())[1][..., -rank:].flip(-1)
    order = leading.square().sum(-1, keepdim=True).argsort(dim=-2, descending=True, stable=True)
    reflectors, sizes = torch.geqrf(leading.take_along_dim(order, -2))
    moved = torch.linalg.qr(reflectors.tril(-1) + torch.eye(size, rank).to(leading)).Q  # All else stays in place.
    side = torch.cat([torch.ormqr(reflectors, sizes, moved) - moved, moved], -1)
    return side.take_along_dim(order.argsort(dim=-2), -2).to(like).contiguous()


def unit_basis(weights: Weights) -> Basis:
    position, (layout, sizes) = weights.position, zip(*layers(weights), strict=True)
    left, right = (
        [_unit_side(size).to(position).repeat(len(position), 1, 1) if size else None for size in side]
        for side in zip(*sizes, strict=True)
    )
    return Basis(list(layout), left, right)


def unit_mass(weights: Weights) -> Changes:
    """The coordinates to start from, which have their final shapes so that steps can be recorded."""
    return Changes(root=torch.ones_like(weights.position), basis=unit_basis(weights))


def basis_of(step: Step) -> Basis:
    assert step.coordinates and step.coordinates.basis
    return step.coordinates.basis


@dataclass
class Moments:
    """Running means of each chain's gradients: the `factors` G·Gᵀ then Gᵀ·G, and the `squares` in the basis."""

    factors: list[Tensor] = field(default_factory=list)
    squares: Tensor | None = None
    count: int = 0

    def add(self, basis: Basis, gradient: Tensor, rate: float) -> Tensor:
        """Returns the gradient in the basis."""
        if self.squares is None:
            self.factors = [side.new_zeros(*side.shape[:-1], side.shape[-2]) for side in basis.tensors()]
            self.squares = torch.zeros_like(gradient)
        self.count += 1
        rate, every = max(rate, 1 / self.count), 1 if self.count <= 50 else FACTOR_EVERY
        if self.count % every == 0:
            matrices, share = basis.matrices(gradient), min(rate * every, 1)
            sides = zip(matrices + [matrix.mT for matrix in matrices], basis.left + basis.right, strict=True)
            for factor, matrix in zip(self.factors, (m for m, side in sides if side is not None), strict=True):
                factor.baddbmm_(matrix, matrix.mT, beta=1 - share, alpha=share)
        rotated = basis.inward(gradient)
        self.squares.lerp_(rotated.square(), rate)
        return rotated

    def new_basis(self, old: Basis) -> tuple[Basis, Basis]:
        """The factors' eigenvectors, to which the squares are carried; and that basis as seen from the old one."""
        assert self.squares is not None
        vectors = map(_eigenvectors, self.factors, old.tensors())
        left, right = ([None if side is None else next(vectors) for side in sides] for sides in (old.left, old.right))
        basis = Basis(old.layout, left, right)
        change = basis.seen_from(old)
        self.squares = change.squared().inward(self.squares, joined=True)
        return basis, change


class LearnKronecker(Adapter):
    """For a kernel whose step is given: `LearnMass("diagonal")` in the eigenbasis, which is fixed a window earlier."""

    def __init__(self) -> None:
        self.state = Moments()

    def start(self, setup: Setup) -> Changes:
        return unit_mass(setup.weights)

    def next_look(self, setup: Setup, step: int) -> int:
        return step if step <= window_ends(setup)[-1] else setup.plan.warm_up

    def observe(self, setup: Setup, step: Step) -> Changes | None:
        if not step.gradient.norm().isfinite():
            return None
        moments, ends = self.state, window_ends(setup)
        moments.add(basis_of(step), step.gradient, rate=0)
        if step.number not in ends:
            return None
        basis = moments.new_basis(basis_of(step))[0] if step.number < ends[-1] else None
        assert moments.squares is not None
        mass = learned_mass("diagonal", moments.squares, setup.weights, torch.zeros_like(step.gradient), floor=1e-4)
        self.state = Moments()
        return Changes(root=rmsprop_root(mass), basis=basis)
