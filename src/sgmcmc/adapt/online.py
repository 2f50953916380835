"""Tuning for any model, from the training gradients alone.

A batch's ∇U has a second moment of about (N / batch size) × the Fisher information, which is near the
Hessian of U. So the same squares give the mass, the gradient noise and a bound on the largest curvature.
"""

import math
from typing import Any

import torch
from torch import Tensor

from sgmcmc.adapt.choices import Style
from sgmcmc.adapt.steps import BACK_OFF, Geometry, Tuner, next_multiple
from sgmcmc.engine.chain import Chain
from sgmcmc.engine.mass import inverse_root
from sgmcmc.kernels import Auto

EXCESS_LOSS = 0.3  # Nats for each datum that the heat may cost, which binds where weights outnumber data.
UPDATES, LOOKS = 30, 1000
GROWTH = 8  # Of the step size, from one update to the next.
DESCENT = 6  # The first sixth of the warm-up looks for a start.


class OnlineTuner(Tuner):
    """`mass` is the kind to learn, or None if the user gave the mass itself. `batches` is N / batch size."""

    def __init__(self, kernel: Auto, mass: str | None, batches: float, style: Style) -> None:
        super().__init__(kernel)
        self.mass, self.batches, self.style = mass, batches, style

    def next_look(self, chain: Chain) -> int:
        """Every step of the descent, and enough of the others."""
        since = chain.step + 1 - chain.quiet_until
        if since <= 0 or not chain.coordinates:
            return chain.step
        return min(super().next_look(chain), chain.step - since + next_multiple(since, _stride(chain)))

    def observe(self, chain: Chain, gradient: Tensor) -> None:
        if not math.isfinite(gradient.norm().item()):
            if self.recover(chain):
                gradient.zero_()
            return
        super().observe(chain, gradient)
        tuning, warm_up = chain.tuning, chain.plan.warm_up
        stride = 1 if chain.step < chain.quiet_until else _stride(chain)
        self._measure(chain, gradient, rate=max(min(stride * UPDATES / 2 / warm_up, 0.2), 1 / (chain.step + 1)))
        if chain.step < chain.quiet_until:
            _descend(chain, gradient)
            gradient.zero_()  # The kernel then stands still.
        since, every = chain.step + 1 - chain.quiet_until, stride * max(1, warm_up // UPDATES // stride)
        if since >= 0 and since % every == 0 and since <= 0.95 * (warm_up - chain.quiet_until):
            descent = tuning.pop("descent", None)
            # Near a mode the gradients are small whatever the curvature, so the step starts low and grows by stages.
            length = descent["length"].median().item() if descent else 1e-3
            self._update(chain, GROWTH * (chain.step_size or (length / 30) ** 2 / chain.temperature))
        if chain.step == warm_up - 1:
            for name in ("squares", "previous", "trace", "overlap", "overlap²"):
                del tuning[name]

    def recover(self, chain: Chain) -> bool:
        if recovered := super().recover(chain):
            chain.tuning.pop("descent", None)
        return recovered

    def _measure(self, chain: Chain, gradient: Tensor, rate: float) -> None:
        """Running means. For independent gradients with covariance C, g·g′ has a variance of tr(C²)."""
        tuning, coordinates = chain.tuning, chain.coordinates
        dense = self.mass == "dense"
        squares = gradient.T @ gradient / len(gradient) if dense else gradient.square()
        tuning.setdefault("squares", squares).lerp_(squares, rate)
        white = coordinates.pull_back(gradient.clone()) if coordinates else gradient.clone()
        trace = torch.linalg.vector_norm(white, dim=1).double().square().mean().item()
        tuning["trace"] = (1 - rate) * tuning.get("trace", trace) + rate * trace
        # As a share of the trace, which carries over to a new mass.
        overlap = (white * tuning.get("previous", 0)).sum(1).double() / max(tuning["trace"], 1e-300)
        # Batches of one pass share no datum and those of two passes may, which would read as variance.
        straddles = self.style.reshuffled and chain.step % math.ceil(self.batches) < _stride(chain) < self.batches / 2
        for name, value in [("overlap", overlap), ("overlap²", overlap.square())]:
            mean = tuning.setdefault(name, 0.0)
            if not straddles:
                tuning[name] = mean + rate * (value.mean().item() - mean)
        tuning["previous"] = white

    def _update(self, chain: Chain, limit: float) -> None:
        tuning, size, prior = chain.tuning, chain.weights.size, chain.potential.precision_of_all(chain.position)
        rank = min(max(1 / max(tuning["overlap²"] - tuning["overlap"] ** 2, 1e-300), 1.0), size)
        if self.mass:
            chain.set_mass(self._root(chain, tuning["squares"] / self.batches, prior), self.mass == "dense")
        assert chain.coordinates
        root, trace = chain.coordinates.root, tuning["trace"]
        if self.mass:
            whitened = root.T @ tuning["squares"] @ root if self.mass == "dense" else tuning["squares"] * root.square()
            trace = (whitened.trace() if self.mass == "dense" else whitened.sum(1).mean()).item()
            tuning["trace"] = trace
        variances = root.square().sum(1) if chain.coordinates.dense else root.square()
        data_curvature, prior_curvature = trace / size / self.batches, (prior * variances).mean().item()
        # The Frobenius norm bounds the largest curvature, loosely where many directions share it.
        stiffest = trace / self.batches / rank**0.75 + (prior * variances).max().item()
        heat = min(self.style.heat, 2 * EXCESS_LOSS * chain.potential.num_data / size)
        noise = trace / size * (1 - 1 / self.batches)
        geometry = Geometry(data_curvature + prior_curvature, min(0.5 / max(stiffest, 1e-30), limit), noise, heat)
        if self.style.reshuffled:
            geometry = geometry.reshuffled(self.batches, chain.temperature, self.kernel.given_momentum)
        self.apply(chain, geometry)

    def _root(self, chain: Chain, fisher: Tensor, prior: Tensor) -> Tensor:
        """Of Fisher + prior precision, scaled so that lr keeps about its meaning."""
        if self.mass == "dense":
            mass = fisher + torch.diag(prior.mean(0) + 0.05 * fisher.diagonal() + 1e-12)
            return inverse_root(mass / mass.diagonal().mean())
        means = chain.weights.tensor_means(fisher)
        # The floor keeps a unit that is silent now from taking huge steps when it wakes.
        mass = prior + (means if self.mass == "tensor" else fisher + 0.05 * means) + 1e-6 * fisher.mean() + 1e-30
        mass = mass**self.style.mass_power
        return (mass.mean(1, keepdim=True) / mass).sqrt()


def _stride(chain: Chain) -> int:
    return max(1, chain.plan.warm_up // LOOKS)


def _descend(chain: Chain, gradient: Tensor) -> None:
    """Adam with a step length that grows to the distance from the start (Prodigy; Mishchenko and Defazio 2024)."""
    position = chain.position
    state: dict[str, Any] = chain.tuning.setdefault("descent", {})
    if not state:
        state |= {name: torch.zeros_like(position) for name in ("mean", "squares", "sum")}
        state |= {"start": position.clone(), "progress": position.new_zeros(len(position), 1)}
        state["length"] = state["progress"] + 1e-5
    length, decay = state["length"], 0.995
    rate = min(1, 2 * (1 - chain.step / chain.quiet_until)) * BACK_OFF ** chain.tuning.get("retries", 0)
    scaled = gradient * length
    state["mean"].lerp_(scaled, 0.1)
    state["squares"].mul_(decay**2).addcmul_(scaled, scaled, value=1 - decay**2)
    state["progress"].mul_(decay).add_((scaled * (state["start"] - position)).sum(1, keepdim=True) * length)
    state["sum"].mul_(decay).addcmul_(scaled, length)
    position.addcdiv_(state["mean"] * length, state["squares"].sqrt().add_(1e-20), value=-rate)
    state["length"] = torch.fmax(length, state["progress"] / state["sum"].abs().sum(1, keepdim=True))
    if chain.coordinates:
        chain.set_mass(chain.coordinates.root, chain.coordinates.dense)
