"""The loss and its gradient for every chain at once, by the fastest way that suits the model."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.fx.experimental.proxy_tensor import make_fx

from sgmcmc.engine.recorded.rehearsal import rehearsal
from sgmcmc.engine.weights import Weights
from sgmcmc.functional import BATCHED_SIZE, Tensors, call_with

Loss = Callable[[Tensor, Tensor], Tensor]
HEAVY = 2**17  # Rows × data, past which tracing takes longer than the overhead that it saves.


class Gradients:
    """Called with positions [K, D], and a batch for each of them or one `shared` by all.

    A small model's time is Python's overhead, so its rows are batched with `vmap` and the result is
    traced once into a plain list of tensor operations. A large model's rows take turns.
    """

    def __init__(self, weights: Weights, loss: Loss) -> None:
        self.weights, self.loss = weights, loss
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
            if way := self._ways[key]:
                return way(position, inputs, targets, *self.weights.own_buffers())
        return self._in_turn(position, inputs, targets, shared, differentiate)

    def batched(
        self, position: Tensor, inputs: Tensor, targets: Tensor, shared: bool, differentiate: bool
    ) -> tuple[Tensor, ...]:
        """The same, as tensor operations alone, which can be traced."""

        def one(tensors: Tensors, inputs: Tensor, targets: Tensor) -> Tensor:
            def loss() -> Tensor:
                value = self.loss(inputs, targets)
                if any(self.weights.module.get_buffer(name) is not tensors[name] for name in buffers):
                    raise RuntimeError("the model replaces a buffer instead of changing it in place")
                return value

            return call_with(self.weights.module, tensors, loss)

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
            losses.append(loss.detach())
            if differentiate:
                parts = torch.autograd.grad(loss, parameters, materialize_grads=True)
                torch.cat([part.to_dense().flatten() for part in parts], out=gradient[row])
            self.weights.keep_buffers(row)
        return (torch.stack(losses), gradient) if differentiate else (torch.stack(losses),)

    def _traced(
        self, position: Tensor, inputs: Tensor, targets: Tensor, shared: bool, differentiate: bool
    ) -> Callable[..., Any] | None:
        """None for a model that cannot be batched, or whose trace does not give what it gives."""
        buffers = self.weights.own_buffers()

        def plain(position: Tensor, inputs: Tensor, targets: Tensor, *buffers: Tensor) -> tuple[Tensor, ...]:
            return self.batched(position, inputs, targets, shared, differentiate)

        def attempt(function: Callable[..., Any], shift: float) -> Any:
            with rehearsal(self.weights.module, buffers):
                return function(position + shift, inputs, targets, *buffers)

        try:
            if len(position) * targets.numel() > HEAVY:
                attempt(plain, 0)
                return plain
            graph = _without_overhead(attempt(make_fx(plain), 0))
            # A second point shows whether the trace has frozen something that depends on the weights.
            torch.testing.assert_close(attempt(graph, 0.01), attempt(plain, 0.01), equal_nan=True)
        except Exception:  # A fault of the model's own shows again when the rows take turns.
            return None
        return graph


def _without_overhead(traced: torch.fx.GraphModule) -> Callable[..., Any]:
    """Drop what autograd left behind, and call operators without their Python wrappers."""
    for node in traced.graph.nodes:
        if node.target is torch.ops.aten.detach.default:
            node.replace_all_uses_with(node.args[0])
    traced.graph.eliminate_dead_code()
    for node in traced.graph.nodes:
        if isinstance(node.target, torch._ops.OpOverload) and node.target.namespace == "aten":
            name = node.target.overloadpacket.__name__
            if name in _METHODS and isinstance(node.args[0], torch.fx.Node):
                node.op, node.target = "call_method", name
    traced.recompile()
    return torch.no_grad()(traced.forward)


# Tensor methods that take their operator's arguments as they are, at a third of the cost of a call.
_METHODS = {
    *("add", "sub", "mul", "div", "neg", "pow", "exp", "log", "bmm", "mm", "relu", "sigmoid", "clone"),
    *("view", "expand", "squeeze", "unsqueeze", "transpose", "permute", "t", "sum", "mean", "split_with_sizes"),
}
