"""What the samples give on some data: their outputs, their average's predictions, and its scores."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from math import nan
from typing import Any

import torch
from torch import Tensor
from torch.nn.utils.rnn import PackedSequence, pad_packed_sequence

from sgmcmc.batches import joined, mapped, refilled, tensors_in
from sgmcmc.errors import SettingError
from sgmcmc.functional import Tensors
from sgmcmc.model.distributions import drawn
from sgmcmc.model.likelihoods import Likelihood
from sgmcmc.posterior.calls import Call
from sgmcmc.posterior.metrics import Mixture, Scores
from sgmcmc.posterior.predictions import Average, along_rows, average_for
from sgmcmc.posterior.predictor import Predictor
from sgmcmc.runs.store import Reader


def for_each_draw(predictor: Predictor, draws: int, function: Callable[[Call], Any]) -> Any:
    """The function's result, with each tensor as [chain, draw, ...] and the batches joined along the next axis."""
    example, blocks = predictor.example(function), []

    def of_block(block: list[Call]) -> list[Tensor]:
        return [joined(same) for same in _transposed([tensors_in(function(call)) for call in block])]

    for block in predictor.blocks(_numbers(example)):
        groups: dict[Reader, list[list[Tensor]]] = {}
        for run, results in predictor.under_samples(block, partial(of_block, block)):
            groups.setdefault(run, []).append(results)
        runs = ([torch.cat(same).unflatten(0, (draws, -1)) for same in _transposed(each)] for each in groups.values())
        blocks.append([joined(same, 1).transpose(0, 1) for same in _transposed(list(runs))])
    return refilled(example, [joined(same, 2) for same in _transposed(blocks)])


def output_of(call: Any) -> Any:
    """Without a loss, which is of one batch and perhaps of made-up targets, and with sequences unpacked."""
    output = call.output()
    if isinstance(output, Tensor):
        return output
    if isinstance(output, Mapping) and "loss" in output:
        rest = {key: value for key, value in output.items() if key != "loss"}
        output = type(output)(**rest) if hasattr(output, "to_tuple") else rest
    return mapped(lambda packed: pad_packed_sequence(packed, True, nan)[0], output, PackedSequence)


def new_targets(call: Call) -> Any:
    return _one_or_all([drawn(distribution) for distribution in call.distributions()])


def nll_of(call: Call) -> Tensor:
    return torch.cat([values["nll"] for values in call.scored(1)])


def pointwise(call: Call) -> list[Tensor]:
    """Each datum's NLL, a new target for it, and its own; several heads' one after another."""
    columns = [[values["nll"] for values in call.scored(1)], call.new_targets(), call.targets]
    return [(torch.cat([head.flatten() for head in same]) if same[1:] else same[0]).cpu() for same in columns]


def predicted(predictor: Predictor, levels: Sequence[float], verdict: str) -> Any:
    examples, blocks = predictor.example(lambda call: call.distributions()), []

    def new_averages() -> list[Average]:
        return [average_for(example, levels, predictor.samples) for example in examples]

    def summarised(block: list[Call], averages: list[Average], likelihood: Likelihood | None) -> list[Tensors]:
        if likelihood:
            return [averages[0].summarise(likelihood.distribution(joined([call.taken() for call in block])))]
        heads = _transposed([call.distributions() for call in block], len(averages))
        parts = [list(map(average.summarise, same)) for average, same in zip(averages, heads, strict=True)]
        return [{name: joined([part[name] for part in same]) for name in same[0]} for same in parts]

    has_rows = predictor.example(lambda call: bool(call.joinable) and call.taken().shape[:1] > (1,))
    sizes = [max(tensor.numel() for tensor in tensors_in(vars(example)) or [torch.ones(1)]) for example in examples]
    for block in predictor.blocks(sum(sizes), max(average.held for average in new_averages())):
        averages = new_averages()
        likelihood = block[0].joinable if has_rows and all(call.joinable for call in block) else None
        for _, results in predictor.under_samples(block, partial(summarised, block, averages, likelihood)):
            for average, values in zip(averages, results, strict=True):
                average.add(values)
        blocks.append([average.result(verdict) for average in averages])
    return _one_or_all([along_rows(same) for same in _transposed(blocks)])


def scored(predictor: Predictor) -> dict[str, float]:
    total, samples = Scores(), predictor.samples

    def of_block(block: list[Call]) -> list[Tensors]:
        return [values for call in block for values in call.scored(samples)]

    def check(block: list[Call]) -> None:
        for call in block:
            call.check()

    predictor.example(lambda call: call.check())  # Before it is scored.
    for block in predictor.blocks(_numbers(predictor.example(lambda call: call.scored(samples)))):
        predictor.once(partial(check, block))
        targets = [head for call in block for head in call.targets]
        mixtures = [Mixture() for _ in targets]
        for _, results in predictor.under_samples(block, partial(of_block, block)):
            for mixture, values in zip(mixtures, results, strict=True):
                mixture.add(values)
        for mixture, truth in zip(mixtures, targets, strict=True):
            total.add(mixture, truth)
    return total.result()


def _transposed(lists: list[list[Any]], length: int | None = None) -> list[list[Any]]:
    """The first of each list, the second of each, and so on."""
    if len({*map(len, lists), length or len(lists[0])}) > 1:
        raise SettingError(
            "The batches give different numbers of outputs, as they do where the loss is computed step by step along "
            "a sequence. Pass one batch at a time."
        )
    return list(map(list, zip(*lists, strict=True)))


def _one_or_all(heads: list[Any]) -> Any:
    return tuple(heads) if heads[1:] else heads[0]


def _numbers(result: Any) -> int:
    return sum(tensor.numel() for tensor in tensors_in(result))
