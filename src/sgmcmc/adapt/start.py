"""Where the chains start. Their agreement is evidence only if they started apart."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from sgmcmc.engine.potential import Potential
from sgmcmc.engine.target import Target, exact
from sgmcmc.engine.weights import Weights
from sgmcmc.errors import SettingError
from sgmcmc.seeds import Seeds, numpy_generator, preserved_randomness

REACH = 2.0  # Of a scattered start, in free numbers, as in Stan.
TRIES = 40

Start = nn.Module | Mapping[str, Any]


def given(starts: Sequence[Start], weights: Weights) -> Tensor:
    """From modules, state dicts or Lightning's checkpoints. Each chain's buffers are set too."""
    own, rows = weights.module.state_dict(keep_vars=True), []
    for chain, start in enumerate(starts):
        if not isinstance(start, nn.Module | Mapping):
            raise SettingError(f"starts[{chain}] must be a module or a state dict, such as torch.load(path) gives.")
        values = start.state_dict() if isinstance(start, nn.Module) else start.get("state_dict", start)
        for name in [*weights.parameters, *values]:
            if name not in values or name not in own:
                raise SettingError(f"starts[{chain}] has {'an unknown' if name in values else 'no'} tensor {name}.")
            if not isinstance(own[name], Tensor):
                continue
            if values[name].shape != own[name].shape:
                raise SettingError(
                    f"{name} is {list(own[name].shape)}, but {list(values[name].shape)} in starts[{chain}]."
                )
            is_frozen = isinstance(own[name], nn.Parameter) and not own[name].requires_grad
            if is_frozen and not torch.equal(values[name].to(own[name]), own[name]):
                raise SettingError(f"starts[{chain}] has another {name}, which is frozen, so that all chains share it.")
        for name, buffer in weights.buffers().items():
            buffer[chain] = values.get(name, buffer[chain])
        rows.append(weights.start_at(dict(values)))
    return torch.stack(rows)


def reinitialised(weights: Weights, seed: int) -> Tensor:
    """Every chain but the first from the layers' own `reset_parameters`."""
    layers = [layer for layer in weights.module.modules() if hasattr(layer, "reset_parameters")]
    starts = weights.position.clone()
    with preserved_randomness():
        torch.manual_seed(Seeds(seed, "start")[0])
        for chain in range(1, len(starts) if layers else 0):
            weights.bind(chain, starts)
            for layer in reversed(layers):  # Containers come last, as they do in construction.
                layer.reset_parameters()  # type: ignore[operator]
            starts[chain] = weights.start_at(dict(weights.parameters))
    weights.bind()
    return starts


def scattered(starts: Tensor, weights: Weights, seed: int, identifiable: bool) -> Tensor:
    """With the tensors that all chains share moved apart, but for the first chain's.

    In a network, a constant bias is meant; and a tensor that no layer resets is drawn again at its own scale.
    """
    starts, random = starts.clone(), numpy_generator(seed, "scatter")
    for shared in starts.split(weights.sizes, 1) if identifiable or _all_alike(starts) else []:
        if _all_alike(shared):
            part = shared[1:]
            uniform = torch.from_numpy(random.uniform(-1, 1, part.shape)).to(part)
            sd, mean = torch.std_mean(part, correction=0)
            part.copy_(part + uniform * (REACH + part.abs()) if identifiable else mean + uniform * sd * 3**0.5)
    return starts


def within_support(starts: Tensor, target: Target, potential: Potential, seed: int) -> Tensor:
    """With any start at which the density is zero drawn again: around the others, or else around itself."""
    starts, random = starts.clone(), numpy_generator(seed, "support")
    around = starts[0].clone()
    for attempt in range(TRIES):
        energy, gradient = exact(target, potential, starts)
        if (inside := energy.isfinite() & gradient.isfinite().all(1)).all():
            return starts
        around, reach = (starts[inside][0], REACH * 0.6**attempt) if inside.any() else (around, REACH * 1.1**attempt)
        starts[~inside] = around + reach * torch.from_numpy(random.uniform(-1, 1, starts[~inside].shape)).to(starts)
    raise SettingError(
        "The loss or its gradient is not finite at the start, nor anywhere near it. Look for NaN in the data and the "
        "initial weights, and start where the density is not zero."
    )


def settled(starts: Tensor, target: Target, potential: Potential) -> Tensor:
    """With each start moved downhill until it is about as likely as the first, since a given step is meant for that.

    Unlike a move towards the first start, this keeps a chain in its own basin.
    """
    energy, gradient = exact(target, potential, starts)
    ceiling, length = energy[0] + 2 * starts.shape[1] + 10, torch.full_like(starts[:, :1], 0.5)
    for attempt in range(2 * TRIES):
        if not (high := energy > ceiling).any():
            break
        downhill = starts - length * gradient / gradient.norm(dim=1, keepdim=True)
        trial = downhill if attempt < TRIES else (starts + starts[0]) / 2
        new_energy, new_gradient = exact(target, potential, trial)
        moves = high & (new_energy < (energy if attempt < TRIES else math.inf))
        starts, gradient = (torch.where(moves[:, None], *pair) for pair in [(trial, starts), (new_gradient, gradient)])
        energy, length = torch.where(moves, new_energy, energy), torch.where(moves[:, None], 1.5 * length, length / 3)
    return starts


def _all_alike(rows: Tensor) -> bool:
    return bool((rows == rows[:1]).all())
