"""What a run finds out about its model before the first step: whether it can be sampled, and how to know it again."""

import math
from contextlib import suppress
from functools import partial
from typing import Any, cast

import torch

from sgmcmc.engine.potential import Potential
from sgmcmc.engine.recorded.rehearsal import undone
from sgmcmc.engine.target import ResidentTarget
from sgmcmc.engine.weights import Weights
from sgmcmc.errors import SettingError
from sgmcmc.functional import call_with, eval_mode, moved_to, refuse_stray_parameters
from sgmcmc.model.bayesian import BayesianModule
from sgmcmc.seeds import numpy_generator

FAR = 5  # From a standard scale.


def inspect_model(target: ResidentTarget) -> bool:
    """Refuse impossible targets and parameters that would not be sampled. Returns whether the loss repeats exactly."""
    module, weights = target.module, target.weights
    inputs, targets = target.chunks[0] if target.full_batch else target.data.training_batch(target.order[0][0])
    with undone(module, weights.own_buffers()), torch.enable_grad():
        row = weights.position[0].detach().requires_grad_()
        copies = [inputs.clone(), inputs.clone()]
        losses = [call_with(module, weights.values(row), partial(module.loss, copy, targets)) for copy in copies]
        cure = "read it from the network each time, or have the network return it"
        refuse_stray_parameters(losses[0], [row], module, "loss", cure)
        gradients = [torch.autograd.grad(loss, row)[0] if loss.requires_grad else loss for loss in losses]
        if target.full_batch:
            _refuse_edits(inputs, copies[0])
        with torch.no_grad(), eval_mode(module):
            # An image model's labels are few, and a forward pass over all its data would be slow.
            output = module(copy := inputs.clone())
            _refuse_edits(inputs, copy)
            if isinstance(output, torch.Tensor) and output.shape[:1] == targets.shape[:1] and not target.full_batch:
                output, targets = output[:1].expand(len(target.data), *output.shape[1:]), target.data.targets
            module.likelihood.check(output, targets)
    return all(torch.allclose(first, second, equal_nan=True) for first, second in (losses, gradients))


def _refuse_edits(inputs: torch.Tensor, used: torch.Tensor) -> None:
    """Every chain and every sample reads the same held-out rows, and every step the same full batch."""
    if not torch.equal(used.nan_to_num(), inputs.nan_to_num()):
        raise SettingError(
            "The network changes its input in place, which would change the data each time that they are read. Write "
            "x = x / 2 for x /= 2, and leave inplace=True out of the first layer."
        )


def scale_advice(target: ResidentTarget) -> str | None:
    """A network starts with outputs near 0, and takes long to reach targets that are far from that."""
    likelihood, values = target.module.likelihood, target.data.targets
    if (getattr(likelihood, "offset", None), getattr(likelihood, "unit", None)) != (0, 1) or values.numel() < 2:
        return None
    sd, mean = (part.item() for part in torch.std_mean(values.double()))
    if not sd or (abs(mean) < FAR and 1 / FAR**2 < sd < FAR):
        return None
    return (
        f"The targets have a mean of {mean:.3g} and an sd of {sd:.3g}, and a network converges far sooner on a "
        f"standard scale: pass {type(likelihood).__name__}(offset={mean:.3g}, unit={sd:.3g})."
    )


def log_densities(weights: Weights, potential: Potential, batches: dict[str, Any]) -> dict[str, list[float | None]]:
    """The prior, and the loss on each batch, at two points that are the same in every run."""
    module, random = cast(BayesianModule, weights.module), numpy_generator(0, "probe")
    points = torch.from_numpy(random.normal(size=(2, weights.size)) * [[0.02], [0.7 if weights.size < 5000 else 0.05]])
    points, found = points.to(weights.position), {}
    with undone(module, weights.own_buffers()), torch.no_grad(), eval_mode(module):
        gaussian = potential.fixed_prior_energy(points).tolist()
        found["prior"] = [
            float(weights.log_prior(point)) - energy for point, energy in zip(points, gaussian, strict=True)
        ]
        for name, batch in batches.items():
            with suppress(Exception):  # A model may rely on its hooks, or refuse weights that it would never reach.
                loss = partial(module.loss, moved_to(module, batch[0]), batch[1].to(points.device))
                found[name] = [float(call_with(module, weights.values(point), loss)) for point in points]
    return {part: [value if math.isfinite(value) else None for value in values] for part, values in found.items()}
