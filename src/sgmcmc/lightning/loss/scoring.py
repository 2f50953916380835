"""What scoring needs to know of a loss; and a likelihood that scores a run must be the one that the run samples."""

from contextlib import suppress
from dataclasses import asdict, replace
from functools import partial
from itertools import product
from typing import Any

import numpy as np
import torch
from torch import Tensor

from sgmcmc.compat import is_a
from sgmcmc.errors import SettingError
from sgmcmc.functional import call_with, evaluating, refuse_stray_parameters, seeded, working_copy
from sgmcmc.lightning.data.rows import Rows
from sgmcmc.lightning.loss.graph import NEGATIVE_LOGS, RESHAPES, inputs, kind, parts_of
from sgmcmc.lightning.loss.reading import Reading, apply_factors
from sgmcmc.lightning.loss.rule import Rule
from sgmcmc.lightning.loss.trial import Trial
from sgmcmc.posterior.calls import OutputCall
from sgmcmc.posterior.route import Route
from sgmcmc.posterior.step.facts import StepFacts, find_facts
from sgmcmc.posterior.step.heads import Divisor, Head
from sgmcmc.posterior.step.runner import HOOKS, METHODS, Step, has_method

FEW_ROWS = 7  # Unlike the size of most other axes.


def step_facts(reading: Reading | None) -> dict[str, Any] | None:
    """For the manifest. None where the module's step cannot be run outside training."""
    if reading is None:
        return None
    rows, module = reading.rows, working_copy(reading.trial.module).eval()
    owners = [module, reading.trial.trainer.datamodule]
    if rows.transferred and any(has_method(owner, hook) for owner in owners for hook in HOOKS):
        return None  # What the batch was before these hooks is not known.
    halved = any(parameter.element_size() == 2 for parameter in module.parameters())
    autocast = (
        {"bf16-mixed": "bfloat16", "16-mixed": "float16"}.get(reading.trial.trainer.precision) if halved else None
    )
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
                return asdict(replace(facts, autocast=autocast))
    return None


def _divisor(reading: Reading, indices: list[int], heads: list[Head]) -> Divisor:
    """What the loss divides its squared errors by, as the sampler has read it."""
    errors = [head for head in heads if head.sigma is not None]
    if not errors or reading.as_written or (loss := reading.trial.loss(reading.rows, indices)) is None:
        return None
    parts = parts_of(loss.grad_fn, loss.device)
    own = [h for h in (reading.known_rule(parts) or Rule()).heads if kind(parts[min(h.uses)].node) not in NEGATIVE_LOGS]
    if len(own) != len(errors):
        return None
    divisors = sorted(head.divisor(parts) for head in own)
    counts: dict[Divisor, list[int]] = {"terms": [int(head.counted.sum()) for head in errors]}  # type: ignore[union-attr]
    counts |= {axes: [head.shape[:axes].numel() for head in errors] for axes in range(1, 6)}
    return next((way for way, found in counts.items() if np.allclose(sorted(found), divisors, rtol=1e-3)), None)


def check_likelihood(trial: Trial, rows: Rows, likelihood: Any, reading: Reading | None, resident: bool) -> None:
    """With a `reading` of the module's own loss, the two are compared by gradient, since a loss may drop constants.

    Resident data have their targets checked later, all of them.
    """
    indices, training = rows.indices[: min(rows.batch_size, 16)], [layer.training for layer in trial.module.modules()]
    trial.module.eval()
    try:
        try:
            with trial.running(0):
                output, targets = _scored(trial, rows, indices, likelihood, reading)
        except Exception:  # Then the validation data cannot be scored either, which is said when they are read.
            return
        if isinstance(output, Tensor) and output.grad_fn:
            _refuse_probabilities(output, likelihood)
            if reading and not reading.as_written:
                _compare(trial, rows, indices, reading, likelihood, output, targets)
        if not reading and isinstance(targets, Tensor) and not resident:
            likelihood.check(output, targets)
            refuse_stray_parameters(
                likelihood.nll(output, targets), trial.module.parameters(), trial.module, "loss", ""
            )
    finally:
        for layer, mode in zip(trial.module.modules(), training, strict=True):
            layer.training = mode


def _scored(trial: Trial, rows: Rows, indices: list[int], likelihood: Any, reading: Reading | None) -> tuple[Any, Any]:
    """The output and the targets that the likelihood will be given."""
    if not (facts := step_facts(reading)) or facts["prepares"] is False:
        features, targets = trial.batch(rows, indices)
        return OutputCall(
            trial.module, likelihood, features, place=StepFacts(**facts or {}).scored_output
        ).taken(), targets
    batch, sampled = (
        rows.collate(rows.load(indices)),
        [n for n, p in trial.module.named_parameters() if p.requires_grad],
    )
    call: Any = Route(trial.module, batch, "score", likelihood, StepFacts(**facts), sampled).calls(batch)[0]
    return call.taken(), call.given


def _refuse_probabilities(output: Tensor, likelihood: Any) -> None:
    last = kind(inputs(output.grad_fn)[0] if kind(output.grad_fn) in RESHAPES else output.grad_fn)
    if last in ("Softmax", "Sigmoid") and is_a(likelihood, "Categorical", "Bernoulli"):
        raise SettingError(
            f"The network ends in a {last.lower()}, but {type(likelihood).__name__}() takes logits and would apply "
            f"another, so it does not reproduce the training loss of probabilities. Remove the {last.lower()} from "
            "forward."
        )


def _compare(
    trial: Trial, rows: Rows, indices: list[int], reading: Reading, likelihood: Any, output: Tensor, targets: Any
) -> None:
    loss, again = (trial.loss(rows, indices, seed) for seed in range(2))
    if loss is None or again is None or not torch.allclose(loss, again):
        return  # The step augments its batch at random, so the likelihood is not given the same inputs.
    parts = parts_of(loss.grad_fn, loss.device)
    rule = reading.known_rule(parts)
    if rule is None or len(rule.heads) != 1 or rule.heads[0].copies > 1:
        return
    divisor = rule.heads[0].divisor(parts)
    loss = loss * apply_factors(parts, [divisor * (index not in rule.penalties) for index in range(len(parts))])
    try:
        scored = likelihood.nll(output, targets).sum()
    except (RuntimeError, IndexError, ValueError) as error:
        cause = f"it cannot take forward's output and the targets ({error})"
    else:
        parameters = [parameter for parameter in trial.module.parameters() if parameter.requires_grad]
        own, given = (torch.autograd.grad(value, parameters, allow_unused=True) for value in (loss, scored))
        # A parameter that only the loss has, such as a noise level, cannot be compared.
        pairs = [(a.to_dense(), b.to_dense()) for a, b in zip(own, given, strict=True) if None not in (a, b)]
        size = sum(a.square().sum().item() for a, _ in pairs)
        gap = sum((a - b).square().sum().item() for a, b in pairs)
        if not gap > 0.02**2 * size + 1e-10:
            return
        cause = f"their gradients differ by {100 * (gap / max(size, 1e-30)) ** 0.5:.3g} %"
    raise SettingError(
        f"likelihood={likelihood!r} does not reproduce the training loss: {cause}. Its scores would be those of "
        "another model. Let forward return what the likelihood takes (logits, or the mean), with the loss's own noise "
        "level; or leave likelihood= out."
    )
