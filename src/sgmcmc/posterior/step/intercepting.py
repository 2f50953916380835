"""Intercepting calls while a module's own step runs: those of its layers, of torch's functions and of `log_prob`."""

import threading
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial, update_wrapper
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.distributions import Distribution
from torch.overrides import TorchFunctionMode

from sgmcmc.batches import mapped
from sgmcmc.functional import MODULE_LOCK, patched

LOG_PROB = "log_prob"  # Stands for that method of any distribution.

Site = tuple[Any, int]  # A function, and how many calls of it came before in the step.


class Intercepted(NamedTuple):
    site: Site
    function: Callable[..., Any]
    arguments: tuple
    keywords: dict[str, Any]

    def result(self) -> Any:
        return self.function(*self.arguments, **self.keywords)


class StopStep(BaseException):
    """Ends a step that has given what was wanted of it, before it logs or updates metrics."""


class LayerOutput(NamedTuple):
    """With no layer, the output is that of the whole function."""

    layer: Any
    output: Any


@contextmanager
def wrapped_forwards(layers: Iterable[nn.Module], wrapper: Callable[..., Any]) -> Iterator[None]:
    """Each layer's forward becomes `wrapper(layer, forward, ...)`. A hook would miss `self.forward(x)`."""
    with ExitStack() as stack:
        for layer in layers:
            forward = update_wrapper(partial(wrapper, layer, layer.forward), layer.forward)
            stack.enter_context(patched(layer, forward=forward))
        yield


def layer_outputs(module: nn.Module, function: Callable[[], Any], found: list[LayerOutput]) -> list[LayerOutput]:
    """Of every layer with parameters, as their calls end. They are added to `found`, also if the function fails."""

    def note(layer: nn.Module, forward: Callable[..., Any], /, *arguments: Any, **keywords: Any) -> Any:
        output = forward(*arguments, **keywords)
        found.append(LayerOutput(layer, output))
        return output

    with wrapped_forwards([layer for layer in module.modules() if next(layer.parameters(), None) is not None], note):
        function()
    return found


def until_call(function: Callable[[], Any], layers: Collection[nn.Module], known: Sequence[Any]) -> LayerOutput:
    """Run the function up to a call of one of these layers.

    The calls before that one, one for each entry of `known`, return that entry; or for None, their own output.
    """
    outputs, stops = iter(known), []

    def replace_or_stop(layer: nn.Module, forward: Callable[..., Any], /, *arguments: Any, **keywords: Any) -> Any:
        output = forward(*arguments, **keywords)
        for replacement in outputs:
            return output if replacement is None else replacement.to(getattr(output, "dtype", None), copy=True)
        stops.append(LayerOutput(layer, output))
        if torch.compiler.is_exporting():  # It cannot follow an exception, and drops what is not used.
            return mapped(Tensor.clone, output)
        raise StopStep

    try:
        with wrapped_forwards(layers, replace_or_stop):
            stops.append(LayerOutput(None, function()))
    except StopStep:
        if not stops:  # It was raised for an outer call of this function.
            raise
    return stops[0]


class Interceptor(TorchFunctionMode):
    """`handle` is given each outermost call of the `watched` functions, and returns its result."""

    def __init__(self, watched: Collection[Any], handle: Callable[[Intercepted], Any]) -> None:
        super().__init__()
        self.watched, self._handle, self._counts, self._busy = watched, handle, Counter[Any](), False
        self.families: set[type] = set()  # The classes whose `log_prob` was called.

    def __torch_function__(self, function: Any, types: Any, arguments: Any = (), keywords: Any = None) -> Any:
        if function in self.watched:
            return self.call(function, function, arguments, keywords or {})
        return function(*arguments, **keywords) if keywords else function(*arguments)

    def call(self, name: Any, function: Callable[..., Any], arguments: tuple, keywords: dict[str, Any]) -> Any:
        if self._busy:
            return function(*arguments, **keywords)
        site, self._busy = (name, self._counts[name]), True
        self._counts[name] += 1
        try:
            return self._handle(Intercepted(site, function, arguments, keywords))
        finally:
            self._busy = False

    @contextmanager
    def with_distributions(self, families: Collection[type] | None = None) -> Iterator[None]:
        """torch offers no hook for `log_prob`, so it is wrapped for the while: in those classes, by default in all."""
        thread = threading.get_ident()

        def wrapped(family: type, method: Callable[..., Any]) -> Callable[..., Any]:
            def log_prob(*arguments: Any, **keywords: Any) -> Any:
                if threading.get_ident() != thread or self._busy or keywords:
                    return method(*arguments, **keywords)
                self.families.add(family)
                return self.call(LOG_PROB, method, arguments, {})

            return log_prob

        with MODULE_LOCK:
            families = _subclasses(Distribution) if families is None else families
            methods = {family: vars(family)[LOG_PROB] for family in families if LOG_PROB in vars(family)}
            try:
                for family, method in methods.items():
                    setattr(family, LOG_PROB, wrapped(family, method))
                with self:
                    yield
            finally:
                for family, method in methods.items():
                    setattr(family, LOG_PROB, method)


def _subclasses(base: type) -> list[type]:
    children: list[type] = base.__subclasses__()
    return [kind for child in children for kind in (child, *_subclasses(child))]
