"""A trace compiled by torch's Inductor, in such a way that later runs find it in the cache on disk."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, fx

aten = torch.ops.aten
_SCATTERS = ("index_add", "index_put", "scatter", "embedding", "gather")
_ARITHMETIC = {getattr(aten, f"{name}{form}").Tensor for name in ("add", "sub", "mul") for form in ("", "_")}
_NUMBER_AT = dict.fromkeys(_ARITHMETIC, 1) | {aten._to_copy.default: 0}  # The argument that may be a tensor instead.


def compiled(graph: fx.GraphModule, inputs: list[Tensor]) -> Callable[..., Any]:
    """Unlike `torch._inductor.compile`, this entry point uses the cache."""
    options: dict[str, Any] = {"fallback_random": True, "pattern_matcher": False}  # Its patterns are slow to load.
    # Scattered sums keep their order only on one thread, and a resumed run must repeat them exactly.
    if any(name in graph.code for name in _SCATTERS):
        options["cpp.threads"] = 1
    numbers = _numbers_as_inputs(graph)
    function = torch._inductor.standalone_compile(
        graph, [*numbers, *inputs], dynamic_shapes="from_example_inputs", options={"config_patches": options}
    )
    return lambda *given: function(*numbers, *given)


def _numbers_as_inputs(graph: fx.GraphModule) -> list[Tensor]:
    """Take numbers such as the momentum, or the target's mean, out of the code. Returns its new first inputs."""
    users: dict[torch.dtype, list[fx.Node]] = {}
    for node in graph.graph.nodes:
        if node.target in _NUMBER_AT and isinstance(node.args[_NUMBER_AT[node.target]], float) and "val" in node.meta:
            users.setdefault(node.meta["val"].dtype, []).append(node)
    numbers: list[Tensor] = []
    for dtype, nodes in users.items():
        numbers.insert(0, torch.tensor([node.args[_NUMBER_AT[node.target]] for node in nodes], dtype=dtype))
        with graph.graph.inserting_before():
            vector = graph.graph.placeholder(f"numbers_{len(numbers)}")
        for index, node in enumerate(nodes):
            with graph.graph.inserting_before(node):
                number = graph.graph.call_function(aten.select.int, (vector, 0, index))
            node.update_arg(_NUMBER_AT[node.target], number)
    graph.recompile()
    return numbers
