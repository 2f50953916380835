"""The loss and its gradient for every chain at once, by the fastest way that suits the model."""

from collections.abc import Callable, Iterable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from sgmcmc.engine.recorded.traced import Traced
from sgmcmc.engine.weights import Weights
from sgmcmc.functional import BATCHED_SIZE, Tensors, call_with

Loss = Callable[[Tensor, Tensor], Tensor]


class Gradients:
    """Called with positions [K, D], and a batch for each of them or one `shared` by all.

    A small model's time is Python's overhead, so its rows are batched with `vmap` and the result is
    traced into a plain list of tensor operations. A large model's rows take turns.
    """

    def __init__(self, weights: Weights, loss: Loss, num_data: int, batchable: bool = True) -> None:
        self.weights, self.loss, self.num_data = weights, loss, num_data
        self._batchable, self._small = batchable, weights.size <= BATCHED_SIZE
        self._ways: dict[tuple[Any, ...], Traced] = {}

    def __call__(
        self, position: Tensor, inputs: Tensor, targets: Tensor, shared: bool, differentiate: bool
    ) -> tuple[Tensor, ...]:
        """The losses [K] and, if `differentiate`, their gradients [K, D]."""
        if self._batchable and (self._small or (position.is_cuda and len(position) > 1)):
            key = (len(position), targets.shape, shared, differentiate, self.weights.module.training)
            if key not in self._ways:
                batched = partial(self.batched, shared=shared, differentiate=differentiate)
                self._ways[key] = Traced(self.weights, batched)
            if found := self._ways[key](position, inputs, targets):
                return found

        def loss(row: int) -> Tensor:
            return self.loss(inputs, targets) if shared else self.loss(inputs[row], targets[row])

        weights, losses = self.weights, []
        if differentiate:
            return in_turn(weights, self.num_data, position, lambda row: [loss(row)])
        for row in range(len(position)):
            weights.bind(row, position)
            with torch.no_grad():
                of_prior = 0 if weights.prior.is_plain else weights.log_prior(position[row]) / self.num_data
                losses.append(loss(row).detach() - of_prior)
            weights.keep_buffers(row)
        return (torch.stack(losses),)

    def batched(
        self, position: Tensor, inputs: Tensor, targets: Tensor, shared: bool, differentiate: bool
    ) -> tuple[Tensor, ...]:
        """The same, as tensor operations alone, which can be traced."""

        def one(tensors: Tensors, inputs: Tensor, targets: Tensor) -> Tensor:
            prior = self.weights.prior
            values, density = prior.values({n: tensors[n] for n in self.weights.shapes}, self.weights.temperature)

            def loss() -> Tensor:
                value = self.loss(inputs, targets)
                value = value if prior.is_plain else value - (density + prior.own_log_prior()) / self.num_data
                if any(self.weights.module.get_buffer(name) is not tensors[name] for name in buffers):
                    raise RuntimeError("the model replaces a buffer instead of changing it in place")
                return value

            return call_with(self.weights.module, tensors | self.weights.typed(values), loss)

        buffers, chains = self.weights.buffers(), len(self.weights.position)
        if len(position) != chains:
            rows = torch.arange(len(position), device=position.device) % chains
            buffers = {name: buffer[rows] for name, buffer in buffers.items()}
        position = position.detach().requires_grad_(differentiate)
        with torch.enable_grad():
            if len(position) == 1:
                tensors = self.weights.views(position.squeeze(0)) | {name: b[0] for name, b in buffers.items()}
                losses = one(tensors, *((inputs, targets) if shared else (inputs[0], targets[0]))).unsqueeze(0)
            else:
                axes = (0, None, None) if shared else 0
                losses = torch.vmap(one, axes, randomness="different")(
                    self.weights.views(position) | buffers, inputs, targets
                )
            gradients = torch.autograd.grad(losses.sum(), position) if differentiate else ()
        return losses.detach(), *(gradient.contiguous() for gradient in gradients)


def in_turn(
    weights: Weights,
    num_data: int,
    position: Tensor,
    losses: Callable[[int], Iterable[Tensor]],
    first: int = 0,
    loss_scale: float = 1.0,
    factor: float = 1.0,
) -> tuple[Tensor, Tensor]:
    """For each row from the `first`, the sum of the `losses` of the module at that row, and `factor` × its gradient.

    The backward pass is multiplied by `loss_scale`, or by less where float16 overflows.
    """
    parameters, totals, gradient = list(weights.parameters.values()), [], torch.empty_like(position[first:])
    for row, out in enumerate(gradient, first):
        weights.bind(row, position)
        scale = loss_scale
        while True:
            total, parts = 0.0, None  # type: Any, Any
            with torch.enable_grad():
                for loss in losses(row):
                    found = torch.autograd.grad(loss if scale == 1 else loss * scale, parameters, allow_unused=True)
                    total, parts = total + loss.detach(), list(map(_sum, parts, found)) if parts else found
            parts = parts or [None] * len(parameters)
            total = total + weights.gather_gradient(position[row], parts, num_data, out, factor / scale)
            if scale <= 1 or out.isfinite().all():
                break
            scale /= 16
        totals.append(torch.as_tensor(total, device=out.device))
        weights.keep_buffers(row)
    return torch.stack(totals), gradient


def _sum(first: Tensor | None, second: Tensor | None) -> Tensor | None:
    return first if second is None else second if first is None else first + second
