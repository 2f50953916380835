"""The loss and its gradient for every chain at once, by the fastest way that suits the model."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.fx.experimental.proxy_tensor import make_fx

from sgmcmc.functional import BATCHED_SIZE, Tensors, call_with
from sgmcmc.sampling.weights import Weights
from sgmcmc.seeds import preserved_randomness

Loss = Callable[[Tensor, Tensor], Tensor]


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
        self,
        position: Tensor,
        inputs: Tensor,
        targets: Tensor,
        shared: bool = False,
        differentiate: bool = True,
    ) -> tuple[Tensor, ...]:
        """The losses [K] and, if `differentiate`, their gradients [K, D]."""
        if self._small or (position.is_cuda and len(position) > 1):
            buffers = self.weights.buffers()
            if len(position) != len(self.weights.position):
                chain = torch.arange(len(position)) % len(self.weights.position)
                buffers = {name: buffer[chain] for name, buffer in buffers.items()}
            key = (len(position), targets.shape, shared, differentiate, self.weights.module.training)
            if key not in self._ways:
                self._ways[key] = self._traced((position, buffers, inputs, targets), shared, differentiate)
            if way := self._ways[key]:
                return way(position, inputs, targets, *buffers.values())
        return self._in_turn(position, inputs, targets, shared, differentiate)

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
        return (torch.stack(losses), gradient) if differentiate else (torch.stack(losses),)

    def _traced(
        self, example: tuple[Tensor, Tensors, Tensor, Tensor], shared: bool, differentiate: bool
    ) -> Callable[..., Any] | None:
        """None for a model that cannot be batched, or whose trace does not give what it gives."""
        position, buffers, inputs, targets = example

        def one(tensors: Tensors, inputs: Tensor, targets: Tensor) -> Tensor:
            return call_with(self.weights.module, tensors, lambda: self.loss(inputs, targets))

        axis = None if shared else 0
        batched = torch.vmap(one, (0, axis, axis), randomness="different")

        def every(position: Tensor, inputs: Tensor, targets: Tensor, *values: Tensor) -> tuple[Tensor, ...]:
            position = position.detach().requires_grad_(differentiate)
            with torch.enable_grad():
                losses = batched(
                    self.weights.views(position) | dict(zip(buffers, values, strict=True)), inputs, targets
                )
                gradients = torch.autograd.grad(losses.sum(), position) if differentiate else ()
            return losses.detach(), *(
                gradient.clone() if gradient._base is not None else gradient for gradient in gradients
            )

        def attempt(function: Callable[..., Any], scale: float) -> Any:
            with preserved_randomness():
                return function(
                    position * scale + (1 - scale), inputs, targets, *map(torch.clone, buffers.values())
                )

        try:
            graph = _without_overhead(attempt(make_fx(every), 1))
            # A second point shows whether the trace has frozen something that depends on the weights.
            torch.testing.assert_close(attempt(graph, 0.99), attempt(every, 0.99), equal_nan=True)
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
    *(
        "view",
        "expand",
        "squeeze",
        "unsqueeze",
        "transpose",
        "permute",
        "t",
        "sum",
        "mean",
        "split_with_sizes",
    ),
}
