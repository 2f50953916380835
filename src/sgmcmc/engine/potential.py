"""U(θ) = N · mean loss − log prior: the one place where N and the Gaussian priors are applied.

Gradient sources add the other priors to their loss, divided by N, since those need autograd too.
"""

import numpy as np
import torch
from torch import Tensor

from sgmcmc.engine.state import PriorState
from sgmcmc.engine.weights import Weights
from sgmcmc.functional import Tensors
from sgmcmc.model.priors import GaussianGamma, layers_of
from sgmcmc.seeds import preserved_randomness


class Potential:
    """`precision` is one number, or one for each weight from the first to the last that has a Gaussian prior."""

    def __init__(self, weights: Weights, num_data: int) -> None:
        self.weights, self.num_data, position = weights, num_data, weights.position
        groups = weights.prior.groups
        forms = {name: form for group in groups for name, form in (group.gaussian or {}).items()}
        laws = {name: law for group in groups if (law := group.prior.gibbs) for name in group.names}
        self.gibbs_laws = {name: laws[name] for name in weights.shapes if name in laws}
        self._learning = [layers_of(group.names) for group in groups if getattr(group.prior, "std", 0) == "auto"]
        self.learned = [layer for layers in self._learning for layer in layers]  # Those whose scale is learned.
        names = list(weights.shapes)
        held = [place for place, name in enumerate(names) if torch.as_tensor(forms.get(name, (0, 0))[1]).any()]
        first, stop = (held[0], held[-1] + 1) if held else (0, 0)
        self._names, self._sizes = names[first:stop], weights.sizes[first:stop]
        self._covered = slice(sum(weights.sizes[:first]), sum(weights.sizes[:stop]))
        mean, precision = (self._joined({name: form[part] for name, form in forms.items()}) for part in (0, 1))
        shape = len(position) if laws else 1, sum(self._sizes)
        self.precision = precision.expand(shape).clone() if laws or self.learned else precision
        precisions = position.new_tensor([[law.precision for law in self.gibbs_laws.values()]] * len(position))
        self.state = PriorState(mean if mean.any() else None, precisions)

    def gradient(self, position: Tensor, loss_gradient: Tensor) -> Tensor:
        """∇U, written over the gradient of the mean loss."""
        loss_gradient.mul_(self.num_data)
        if self._names:
            loss_gradient[:, self._covered].addcmul_(self._offsets(position), self.precision)
        return loss_gradient

    def energy(self, position: Tensor, loss: Tensor) -> Tensor:
        """U, in float64."""
        energy = self.num_data * loss.double()
        return (
            energy + (self._offsets(position).double().square() * self.precision).sum(1) / 2 if self._names else energy
        )

    def fixed_prior_energy(self, position: Tensor) -> Tensor:
        """The Gaussian priors' part of U, or 0 if their precisions change."""
        zero = position.new_zeros(len(position))
        return zero if self.gibbs_laws or self.learned else self.energy(position, zero)

    def prior_text(self) -> str:
        """With the learned scales, once there are any, in place of each "auto"."""
        text, scales = self.weights.prior.text, iter(self.state.scales)
        for layers in self._learning if self.state.scales else []:
            text = text.replace("std='auto'", f"std={tuple(next(scales) for _ in layers)}", 1)
        return text

    def offsets(self, position: Tensor) -> Tensor:
        """From the Gaussian priors' means, at every coordinate."""
        offsets = position.clone()
        offsets[:, self._covered] = self._offsets(position)
        return offsets

    def prior_curvature(self, position: Tensor) -> Tensor:
        """The whole prior's curvature at every coordinate: exact for Gaussians, and estimated for the rest."""
        curvature = torch.zeros_like(position)
        curvature[:, self._covered] = self.precision
        if not self.weights.prior.is_plain:
            curvature += torch.cat([self._estimated_curvature(row) for row in position[:4]]).mean(0)
        return curvature

    def redraw(self, law: GaussianGamma, position: Tensor, temperature: float, random: np.random.Generator) -> None:
        """The Gibbs step of the tensors under one law."""
        views, columns = self.weights.views(position), [own is law for own in self.gibbs_laws.values()]
        parts = [views[name].reshape(len(position), -1) for name, own in self.gibbs_laws.items() if own is law]
        squares = torch.stack([part.square().sum(1) for part in parts], 1).cpu().numpy()
        redrawn = law.redraw(np.array([part.shape[1] for part in parts]), squares, temperature, random)
        self.state.precisions[:, columns] = torch.from_numpy(redrawn).to(position)
        self.spread_precisions()

    def quantities(self) -> Tensors:
        return {f"precision/{n}": value for n, value in zip(self.gibbs_laws, self.state.precisions.T, strict=True)}

    def spread_precisions(self) -> None:
        if self.gibbs_laws or self.state.scales:
            parts = dict(zip(self._names, self.precision.split(self._sizes, 1), strict=True))
            for name, value in zip(self.gibbs_laws, self.state.precisions.T, strict=True):
                parts[name].copy_(value.unsqueeze(1))
            for layer, scale in zip(self.learned, self.state.scales, strict=False):
                for name in layer:
                    parts[name].fill_(scale**-2)

    def _offsets(self, position: Tensor) -> Tensor:
        covered = position[:, self._covered]
        return covered if self.state.mean is None else covered - self.state.mean

    def _joined(self, values: dict[str, Tensor | float]) -> Tensor:
        """The covered tensors' values end to end, or as one number if they are all that."""
        like = self.weights.position
        parts = {name: torch.as_tensor(values.get(name, 0.0), dtype=like.dtype).to(like) for name in self._names}
        if all(not part.ndim for part in parts.values()) and len({part.item() for part in parts.values()}) <= 1:
            return next(iter(parts.values()), like.new_zeros(())).clone()
        return torch.cat([part.expand(self.weights.shapes[name]).flatten() for name, part in parts.items()])

    def _estimated_curvature(self, row: Tensor) -> Tensor:
        """Hutchinson's estimate; or for a prior with a kink, such as Laplace's, the square of the slope's change."""
        with torch.enable_grad(), preserved_randomness():
            rows = [point.detach().requires_grad_() for point in (row, -row)]
            log_priors = [self.weights.log_prior(point) + 0 * point.square().sum() for point in rows]
            slope, opposite = torch.autograd.grad(log_priors, rows, create_graph=True)
            signs = torch.randint(2, row.shape, generator=torch.Generator().manual_seed(0)).to(row) * 2 - 1
            second = torch.autograd.grad(slope @ signs, rows[0])[0].abs().nan_to_num(0, 0)[None]
        change = (slope - opposite).detach().square().nan_to_num(0, 0)[None] / 4
        second = second.maximum(self.weights.tensor_means(second))
        return torch.where(second > 0, second, self.weights.tensor_means(change))
