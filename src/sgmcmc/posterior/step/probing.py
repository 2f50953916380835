"""Finding a step's `StepFacts`, by trying it on one training batch and on changed copies of that."""

import math
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import replace
from itertools import starmap
from typing import Any

import torch
from torch import Tensor, distributions

from sgmcmc.batches import arrays_in, called, is_tuple, mapped, tensors_in
from sgmcmc.functional import moved_to, uncompiled
from sgmcmc.model.distributions import elementwise, unvalidated
from sgmcmc.posterior.matching import plain_name
from sgmcmc.posterior.step.facts import LINKS, StepFacts
from sgmcmc.posterior.step.heads import Head, distributions_of
from sgmcmc.posterior.step.hooks import has_method
from sgmcmc.posterior.step.intercepting import layer_outputs
from sgmcmc.posterior.step.runner import Step, are_close


def find_facts(step: Step, batch: Any, rows: int) -> StepFacts:
    """`batch` has so many rows, and has not been transferred. The step must not be random."""
    entries, ready = _entries(batch), step.transferred(batch)
    kind = "dict" if isinstance(batch, Mapping) else "tuple" if is_tuple(batch) else "other"
    facts = StepFacts("tensor" if torch.is_tensor(batch) else kind, method=step.method, divisor=step.divisor)
    facts.data_hooks = step.has_data_hooks
    facts.entries = {key: torch.is_tensor(value) for key, value in entries.items()}
    facts.rows_first = bool(entries) and all(
        torch.is_tensor(value) and value.shape[:1] == (rows,) and rows not in value.shape[1:]
        for value in entries.values()
    )
    outputs, heads = step.outputs(ready), [replace(head, shortcut=None) for head in step.heads(ready)]
    if not outputs:
        return facts
    network, output = outputs[-1]
    names = {layer: plain_name(name) for name, layer in step.module.named_modules()}
    facts.prepares = _prepares(step, batch, tensors_in(output))
    facts.network = [names[network], sum(layer is network for layer, _ in outputs) - 1]
    scored = [next(((names[layer], link) for layer, out in outputs for link in _links(out, h)), None) for h in heads]
    facts.layers = dict(filter(None, scored)) if all(scored) else {}
    if heads:
        facts.scored_output = next((i for i, out in enumerate(arrays_in(output)) if any(_links(out, heads[0]))), None)
    unused = _unused_entries(step, batch, heads)
    inputs = {key: value for key, value in entries.items() if key not in unused and torch.is_tensor(value)}
    facts.targets = {key: _form(entries[key], inputs) for key in unused if len(unused) < len(entries)}
    return facts


def _unused_entries(step: Step, batch: Any, heads: list[Head]) -> list[str]:
    """Those on which no predictive distribution depends, so that they may be made up."""

    def predictions(batch: Any) -> list[Tensor]:
        ready = step.transferred(batch)
        if not heads:
            return arrays_in(step.outputs(ready)[-1].output)
        with unvalidated():
            return [_centre(each) for each in distributions_of(lambda: step.run(ready), heads)]

    def parameters(batch: Any) -> list[Tensor]:
        """A known noise level leaves the mean alone. The heads are read again, as they hold a squared error's σ."""
        if all(head.is_of_classes for head in heads):
            return []
        again = step.heads(step.transferred(batch), labelled=False)
        return tensors_in([vars(elementwise(head.found)) for head in again if head.found])

    def agrees(found: Tensor, expected: Tensor) -> bool:
        return are_close(found.where(~expected.isnan(), math.nan), expected)  # A masked term may have no σ.

    expected, expected_parameters, unused = predictions(batch), parameters(batch), []
    for key, value in _entries(batch).items():
        with suppress(Exception):
            others = [torch.zeros_like(value), torch.ones_like(value)] if torch.is_tensor(value) else [None]
            changed = [_with(batch, key, other) for other in others]  # The last is what would be made up.
            if all(_all_close(predictions(each), expected) for each in changed) and all(
                starmap(agrees, zip(parameters(changed[-1]), expected_parameters, strict=True))
            ):
                unused.append(key)
    return unused


def _all_close(found: list[Tensor], expected: list[Tensor]) -> bool:
    return len(found) == len(expected) and all(map(are_close, found, expected))


def _entries(batch: Any) -> dict[str, Any]:
    pairs = batch.items() if isinstance(batch, Mapping) else enumerate(batch) if is_tuple(batch) else ()
    return {str(key): value for key, value in pairs}


def _with(batch: Any, key: str, value: Any) -> Any:
    if is_tuple(batch):
        items = [value if str(place) == key else item for place, item in enumerate(batch)]
        return type(batch)(*items) if hasattr(batch, "_fields") else items
    changed = mapped(lambda tensor: tensor, batch)
    changed[key] = value
    return changed


def _form(target: Any, inputs: dict[str, Tensor]) -> list[Any]:
    """Its type and shape, as `StepFacts.targets` holds them."""
    if not torch.is_tensor(target):
        return [None, []]
    axes: list[Any] = [(size, [key, axis]) for key, tensor in inputs.items() for axis, size in enumerate(tensor.shape)]
    shape = []
    for size in target.shape:  # The rows are tied to the inputs' rows, a length to their length, and so on.
        tie = next((each for each in axes if each[0] == size > 1), None)
        axes = [each for each in axes if not tie or each[1][0] != tie[1][0] or each[1][1] > tie[1][1]]
        shape.append(tie[1] if tie else size)
    return [str(target.dtype).removeprefix("torch."), shape]


def _prepares(step: Step, batch: Any, expected: list[Tensor]) -> bool | None:
    """Whether `forward(batch[0])` fails to give the output that the network has in the step."""
    module = step.module
    if not (is_tuple(batch) and has_method(module, "forward")):
        return None
    try:
        with uncompiled():
            outputs = layer_outputs(
                module, lambda: called(module, mapped(Tensor.clone, moved_to(module, batch[0]))), []
            )
    except Exception:
        return None
    return not any(_all_close(tensors_in(output), expected) for _, output in outputs)


def _centre(distribution: distributions.Distribution) -> Tensor:
    """Class probabilities, or the mean, or else all its parameters."""
    core = elementwise(distribution)
    if isinstance(core, distributions.Categorical):
        return core.probs
    with suppress(NotImplementedError):
        return core.mean
    return torch.cat([tensor.flatten() for tensor in tensors_in(vars(core))])


def _links(output: Any, head: Head) -> Iterator[list[Any]]:
    """The ways in which this output is the head's prediction."""
    assert head.found
    wanted = _centre(head.found).float()
    if not (torch.is_tensor(output) and output.is_floating_point() and wanted.numel()):
        return
    if isinstance(elementwise(head.found), distributions.Categorical):
        for axis in range(-1, -output.ndim, -1):
            if output.shape[axis] == wanted.shape[-1]:
                # The loss may take only some of the rows, as it does of a graph's nodes.
                rows = output.float().softmax(axis).movedim(axis, -1).flatten(0, -2)
                few = wanted.flatten(0, -2)[:: max(1, wanted[..., 0].numel() // 4)]
                if all(torch.isclose(rows, row, 1e-4, 1e-9).all(1).any() for row in few):
                    yield ["softmax", axis]
    elif output.numel() == wanted.numel():
        for name in list(LINKS)[1:]:
            if are_close(LINKS[name][0](output.float(), -1).flatten(), wanted.flatten()):
                yield [name, -1]
