"""The loss and its gradient for every chain at once, by the fastest way that suits the model."""

from collections.abc import Callable
from contextlib import suppress
from typing import Any

import torch
from torch import Tensor

from sgmcmc.engine.recorded.rehearsal import agree, record, rehearsal, undone
from sgmcmc.engine.weights import Weights
from sgmcmc.functional import BATCHED_SIZE, Tensors, call_with

Loss = Callable[[Tensor, Tensor], Tensor]
HEAVY = 2**17  # Rows × data, past which tracing takes longer than the overhead that it saves.
RECHECK = 1024  # The most calls between checks.


def is_check_due(calls: int, longest: int) -> bool:
    """Often at first, then after each `longest`."""
    return calls % longest == 0 or (calls < longest and calls.bit_count() == 1)


class Gradients:
    """Called with positions [K, D], and a batch for each of them or one `shared` by all.

    A small model's time is Python's overhead, so its rows are batched with `vmap` and the result is
    traced once into a plain list of tensor operations. A large model's rows take turns.
    The trace is checked against the model on later batches, and gives way as soon as they differ.
    """

    def __init__(self, weights: Weights, loss: Loss, num_data: int) -> None:
        self.weights, self.loss, self.num_data = weights, loss, num_data
        self._calls = 0
        self._small = weights.size <= BATCHED_SIZE
        self._ways: dict[tuple[Any, ...], Callable[..., Any] | None] = {}

    def __call__(
        self, position: Tensor, inputs: Tensor, targets: Tensor, shared: bool, differentiate: bool
    ) -> tuple[Tensor, ...]:
        """The losses [K] and, if `differentiate`, their gradients [K, D]."""
        if self._small or (position.is_cuda and len(position) > 1):
            key = (len(position), targets.shape, shared, differentiate, self.weights.module.training)
            if key not in self._ways:
                self._ways[key] = self._traced(position, inputs, targets, shared, differentiate)
            self._calls += 1
            if is_check_due(self._calls, RECHECK) and not self._agrees(key, position, inputs, targets):
                self._ways[key] = None
            if way := self._ways[key]:
                return way(position, inputs, targets, *self.weights.own_buffers())
        return self._in_turn(position, inputs, targets, shared, differentiate)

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

            return call_with(self.weights.module, tensors | values, loss)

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

    def _in_turn(
        self, position: Tensor, inputs: Tensor, targets: Tensor, shared: bool, differentiate: bool
    ) -> tuple[Tensor, ...]:
        parameters, losses = list(self.weights.parameters.values()), []
        gradient = torch.empty_like(position if differentiate else position[:0])
        for row in range(len(position)):
            self.weights.bind(row, position)
            with torch.set_grad_enabled(differentiate):
                loss = self.loss(inputs, targets) if shared else self.loss(inputs[row], targets[row])
            if differentiate:
                parts = torch.autograd.grad(loss, parameters, allow_unused=True)
                loss = loss + self.weights.gather_gradient(position[row], parts, self.num_data, gradient[row])
            elif not self.weights.prior.is_plain:
                loss = loss - self.weights.log_prior(position[row]) / self.num_data
            losses.append(loss.detach())
            self.weights.keep_buffers(row)
        return (torch.stack(losses), gradient) if differentiate else (torch.stack(losses),)

    def _agrees(self, key: tuple[Any, ...], position: Tensor, inputs: Tensor, targets: Tensor) -> bool:
        way, buffers, module = self._ways[key], self.weights.own_buffers(), self.weights.module
        if not way:
            return False
        try:
            with undone(module, buffers):
                traced = way(position, inputs, targets, *buffers)
            with rehearsal(module, buffers):
                return agree(traced, self.batched(position, inputs, targets, *key[2:4]))
        except Exception:  # A fault of the model's own shows again when the rows take turns.
            return False

    def _traced(
        self, position: Tensor, inputs: Tensor, targets: Tensor, shared: bool, differentiate: bool
    ) -> Callable[..., Any] | None:
        """The trace, if it gives what the model gives; or else the batched model; or None if it cannot be batched."""
        buffers = self.weights.own_buffers()

        def plain(position: Tensor, inputs: Tensor, targets: Tensor, *buffers: Tensor) -> tuple[Tensor, ...]:
            return self.batched(position, inputs, targets, shared, differentiate)

        def attempt(function: Callable[..., Any], shift: float) -> Any:
            with rehearsal(self.weights.module, buffers):
                return function(position + shift, inputs, targets, *buffers)

        try:
            # A second point shows whether the trace has frozen something that depends on the weights.
            expected = attempt(plain, 0.01)
        except Exception:  # A fault of the model's own shows again when the rows take turns.
            return None
        with suppress(Exception):
            if len(position) * targets.numel() <= HEAVY:
                graph = _without_overhead(attempt(lambda *given: record(plain, given), 0))
                if agree(attempt(graph, 0.01), expected):
                    return graph
        return plain if len(position) > 1 else None


def _without_overhead(traced: torch.fx.GraphModule) -> Callable[..., Any]:
    """Drop what autograd left behind, and call operators without their Python wrappers."""
    for node in traced.graph.nodes:
        if node.target in _SAME_VALUES and _shape(node) == _shape(node.args[0]):
            node.replace_all_uses_with(node.args[0])
    traced.graph.eliminate_dead_code()
    for node in traced.graph.nodes:
        if isinstance(node.target, torch._ops.OpOverload) and node.target.namespace == "aten":
            name = node.target.overloadpacket.__name__
            if name in _METHODS and isinstance(node.args[0], torch.fx.Node):
                node.op, node.target = "call_method", name
    traced.recompile()
    return torch.no_grad()(traced.forward)


def _shape(node: torch.fx.Node) -> Any:
    return getattr(node.meta.get("val"), "shape", object())


_SAME_VALUES = {getattr(torch.ops.aten, name).default for name in ("detach", "alias", "view", "expand")}
# Tensor methods that take their operator's arguments as they are, at a third of the cost of a call.
_METHODS = {
    *("add", "sub", "mul", "div", "neg", "pow", "exp", "log", "bmm", "mm", "relu", "sigmoid", "clone"),
    *("view", "expand", "squeeze", "unsqueeze", "transpose", "permute", "t", "sum", "mean", "split_with_sizes"),
}
