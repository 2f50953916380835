"""A function of tensors that comes to be traced, for as long as the trace gives what the model gives."""

from collections.abc import Callable
from contextlib import suppress
from typing import Any

import torch
from torch import Tensor

from sgmcmc.engine.recorded.rehearsal import agree, record, rehearsal, undone
from sgmcmc.engine.recorded.rewrites import rewrites
from sgmcmc.engine.weights import Weights

TRACED_AT = 24  # The call from which tracing repays its cost.
RECHECK = 1024  # The most calls between checks. Until then they come at each power of two.


class Traced:
    """Returns None once the model is seen to need its rows one by one: it cannot be batched, or it has a state."""

    def __init__(self, weights: Weights, batched: Callable[..., tuple[Tensor, ...]]) -> None:
        self._weights, self._batched = weights, batched
        self._calls, self._usable = 0, True
        self._graph: Callable[..., Any] | None = None

    def __call__(self, *arguments: Tensor) -> tuple[Tensor, ...] | None:
        self._calls += 1
        is_early = self._calls > TRACED_AT and self._calls < RECHECK and self._calls.bit_count() == 1
        if self._usable and (self._calls in (1, TRACED_AT) or is_early or self._calls % RECHECK == 0):
            self._usable = self._check(*arguments)
        if not self._usable:
            return None
        return self._graph(*arguments, *self._weights.own_buffers()) if self._graph else self._batched(*arguments)

    def _check(self, position: Tensor, *batch: Tensor) -> bool:
        module, buffers = self._weights.module, self._weights.own_buffers()
        if self._calls == TRACED_AT:
            # Traced at another point, so that the check shows if it has frozen something that depends on the weights.
            with suppress(Exception), rehearsal(module, buffers):
                faster = rewrites(1, compiled=False) if position.is_cpu else None
                traced = record(lambda *given: self._batched(*given[:3]), [position + 0.01, *batch, *buffers], faster)
                self._graph = without_overhead(traced)
        try:
            with rehearsal(module, buffers):
                expected = self._batched(position, *batch)
        except Exception:  # A fault of the model's own shows again when the rows take turns.
            return False
        graph, self._graph = self._graph, None
        with suppress(Exception), undone(module, buffers):
            self._graph = graph if graph and agree(graph(position, *batch, *buffers), expected) else None
        return True


def without_overhead(traced: torch.fx.GraphModule) -> Callable[..., Any]:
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
    *("add_", "sub_", "mul_", "addcmul_", "copy_", "sqrt", "select", "clamp_min", "clamp_max", "minimum"),
    *("view", "expand", "squeeze", "unsqueeze", "transpose", "permute", "t", "sum", "mean", "split_with_sizes"),
}
