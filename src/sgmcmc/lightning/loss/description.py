"""What a run stores about a module's own step: enough to predict with it, and to tell it from another."""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from functools import partial
from itertools import product
from typing import Any

import numpy as np
import torch
from torch import Tensor

from sgmcmc.functional import call_with, evaluating, seeded, working_copy
from sgmcmc.lightning.loss.graph import NEGATIVE_LOGS, kind, parts_of
from sgmcmc.lightning.loss.reading import Reading
from sgmcmc.lightning.loss.structure import Structure
from sgmcmc.posterior.step.facts import StepFacts
from sgmcmc.posterior.step.heads import Divisor, Head
from sgmcmc.posterior.step.hooks import TRANSFER_HOOKS, has_method
from sgmcmc.posterior.step.probing import find_facts
from sgmcmc.posterior.step.runner import METHODS, Step

FEW_ROWS = 7  # Unlike the size of most other axes.
_HALF_TYPES = {"bf16-mixed": "bfloat16", "16-mixed": "float16"}


def step_facts(reading: Reading | None) -> StepFacts | None:
    """None where the module's step cannot be run outside training."""
    if reading is None:
        return None
    rows, module = reading.rows, working_copy(reading.trial.module).eval()
    owners = [module, reading.trial.trainer.datamodule]
    if rows.transferred and any(has_method(owner, hook) for owner in owners for hook in TRANSFER_HOOKS):
        return None  # What the batch was before these hooks is not known.
    autocast = _HALF_TYPES.get(reading.trial.trainer.precision) if _has_half_weights(module) else None
    few = rows.batch_size if rows.transferred else min(rows.batch_size, FEW_ROWS)
    # Noise, so that a layer that starts at zero hides no input.
    with evaluating(module), seeded(0):
        sampled = {name: p + 0.01 * torch.randn_like(p) for name, p in module.named_parameters() if p.requires_grad}
    methods = [method for method in METHODS if has_method(module, method)]
    for method, count in product(methods, dict.fromkeys([few, rows.batch_size])):
        with suppress(Exception), StepFacts(autocast=autocast).running(module), seeded(0):
            indices, step = rows.indices[:count], Step(module, list(sampled), method, "terms")
            batch = rows.collate(rows.load(indices))
            if not step.is_random(step.transferred(batch)):
                step.divisor = step.divisor and _divisor(reading, indices, step.heads(step.transferred(batch)))
                facts = call_with(module, sampled, partial(find_facts, step, batch, len(indices)))
                return replace(facts, autocast=autocast)
    return None


def _divisor(reading: Reading, indices: list[int], heads: list[Head]) -> Divisor:
    """What the loss divides its squared errors by, as the sampler has read it."""
    errors = [head for head in heads if head.sigma is not None]
    if not errors or reading.as_written or (loss := reading.trial.loss(reading.rows, indices)) is None:
        return None
    parts = parts_of(loss.grad_fn, loss.device)
    structure = reading.known_structure(parts) or Structure()
    own = [head for head in structure.heads if kind(parts[min(head.uses)].node) not in NEGATIVE_LOGS]
    if len(own) != len(errors):
        return None
    divisors = sorted(head.divisor(parts) for head in own)
    counts: dict[Divisor, list[int]] = {"terms": [int(head.counted.sum()) for head in errors]}  # type: ignore[union-attr]
    counts |= {axes: [head.shape[:axes].numel() for head in errors] for axes in range(1, 6)}
    return next((way for way, found in counts.items() if np.allclose(sorted(found), divisors, rtol=1e-3)), None)


def loss_values(reading: Reading) -> list[float | None]:
    """The loss on a few fixed rows at two fixed sets of weights, by which runs are compared before they are pooled.

    Empty if another run of the same module could find other values, as it could on a shuffled batch.
    """
    rows, module = reading.rows, working_copy(reading.trial.module).eval()
    has_statistics = dict(module.named_buffers()).keys() & module.state_dict().keys()  # They depend on the start.
    if rows.transferred or has_statistics or _has_half_weights(module):
        return []
    sampled = {name: p for name, p in module.named_parameters() if p.requires_grad}
    indices, step = rows.indices[:FEW_ROWS], Step(module, list(sampled))

    def value(draw: Callable[..., Tensor]) -> float | None:
        weights = {name: draw(p.shape).to(p) / (2 * p.shape[1:].numel() ** 0.5) for name, p in sampled.items()}
        loss = call_with(module, {name: w.requires_grad_() for name, w in weights.items()}, weighted_loss)
        return loss.item() if loss.isfinite() else None

    with suppress(Exception), StepFacts().running(module, gradients=True), seeded(0):
        batch = step.transferred(rows.collate(rows.load(indices)))
        step.prepare(batch)
        weighted_loss = partial(reading.weighted, partial(step.run, batch), batch, len(indices))
        if not (step.is_random(batch) or reading.carries_state):
            return [value(torch.randn), value(torch.rand)]  # A scale that must be positive is so in the second.
    return []


def _has_half_weights(module: Any) -> bool:
    return any(parameter.element_size() == 2 for parameter in module.parameters())
