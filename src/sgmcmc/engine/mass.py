"""A mass matrix as a change of variables, which gives it to every kernel.

The kernel moves u, with unit mass. The weights are θ = centre + L·u, where L·Lᵀ is the inverse mass.
"""

from dataclasses import dataclass

import torch
from torch import Tensor


@dataclass
class Basis:
    """An orthogonal basis in which each layer's matrix W has the coordinates leftᵀ·W·right.

    `layout` holds each layer's rows and columns, and whether a bias follows as one more column. Each of `left` and
    `right` is [chains, n, n]; or None for a side that keeps its own axes; or, for one that turns only k of them,
    [chains, n, 2k], whose halves A and B stand for the matrix I + A·Bᵀ.
    """

    layout: list[tuple[int, int, bool]]
    left: list[Tensor | None]
    right: list[Tensor | None]

    def tensors(self) -> list[Tensor]:
        return [side for side in self.left + self.right if side is not None]

    def matrices(self, flat: Tensor, joined: bool = False) -> list[Tensor]:
        """[chains, D] as [chains, rows, columns] for each layer. Coordinates have their bias `joined` already."""
        parts, matrices = flat.split([rows * (columns + bias) for rows, columns, bias in self.layout], -1), []
        for part, (rows, columns, bias) in zip(parts, self.layout, strict=True):
            pieces = part.split(rows * columns, -1) if bias and not joined else [part]
            views = [piece.unflatten(-1, (rows, -1)) for piece in pieces]
            matrices.append(torch.cat(views, -1) if len(views) > 1 else views[0])
        return matrices

    def inward(self, flat: Tensor, joined: bool = False) -> Tensor:
        """The coordinates of a vector of weights."""
        parts = []
        for matrix, left, right in zip(self.matrices(flat, joined), self.left, self.right, strict=True):
            parts.append(_turned(matrix, left, right, back=False).flatten(-2))
        return torch.cat(parts, -1)

    def outward(self, flat: Tensor) -> Tensor:
        """The inverse of `inward`."""
        parts = []
        layers = zip(self.matrices(flat, joined=True), self.left, self.right, self.layout, strict=True)
        for matrix, left, right, (_, columns, _) in layers:
            parts += [piece.flatten(-2) for piece in _turned(matrix, left, right, back=True).split(columns, -1)]
        return torch.cat(parts, -1)

    def squared(self) -> "Basis":
        """Its `inward` carries the variances of independent numbers."""
        left, right = ([None if s is None else _whole(s).square() for s in sides] for sides in (self.left, self.right))
        return Basis(self.layout, left, right)

    def seen_from(self, old: "Basis") -> "Basis":
        """Its `inward`, with `joined`, takes coordinates in the old basis to coordinates in this one."""
        left, right = (
            [None if a is None or b is None else _whole(a).mT @ _whole(b) for a, b in zip(*sides, strict=True)]
            for sides in ((old.left, self.left), (old.right, self.right))
        )
        return Basis(self.layout, left, right)


def _turned(matrix: Tensor, left: Tensor | None, right: Tensor | None, back: bool) -> Tensor:
    """leftᵀ·matrix·right, or if `back` left·matrix·rightᵀ."""
    if left is not None and _is_whole(left):
        matrix = (left if back else left.mT) @ matrix
    elif left is not None:
        matrix = _turned(matrix.mT, None, left, back).mT
    if right is None or _is_whole(right):
        return matrix if right is None else matrix @ (right.mT if back else right)
    first, second = right.chunk(2, -1)[:: -1 if back else 1]
    return (matrix @ first @ second.mT).add_(matrix)


def _is_whole(side: Tensor) -> bool:
    return side.shape[-1] == side.shape[-2]


def _whole(side: Tensor) -> Tensor:
    first, second = side.tensor_split(2, -1)
    return side if _is_whole(side) else first @ second.mT + torch.eye(side.shape[-2]).to(side)


@dataclass
class Coordinates:
    """`root` is L: a matrix if `dense`, else its diagonal for one chain or for each, along the axes of any `basis`."""

    centre: Tensor
    root: Tensor
    dense: bool
    basis: Basis | None = None

    def __post_init__(self) -> None:
        if isinstance(self.basis, dict):  # From a checkpoint.
            self.basis = Basis(**self.basis)

    def tensors(self) -> list[Tensor]:
        return [self.centre, self.root, *(self.basis.tensors() if self.basis else [])]

    def weights(self, u: Tensor) -> Tensor:
        if self.dense:
            return torch.addmm(self.centre, u, self.root.T)
        if self.basis:
            return self.basis.outward(u * self.root).add_(self.centre)
        return torch.addcmul(self.centre, u, self.root)

    def pull_back(self, gradient: Tensor) -> Tensor:
        if self.dense:
            return gradient @ self.root
        return (self.basis.inward(gradient) if self.basis else gradient).mul_(self.root)

    def rotate(self, basis: Basis, momentum: Tensor) -> None:
        """Take a new basis, in place since a recording holds the tensors. The momentum keeps its direction."""
        if not self.basis:
            self.basis = basis
            return
        if momentum.shape == self.centre.shape:
            momentum.copy_(basis.inward(self.basis.outward(momentum)))
        for own, new in zip(self.basis.tensors(), basis.tensors(), strict=True):
            own.copy_(new)
