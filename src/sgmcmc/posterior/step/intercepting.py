"""Hearing the calls by which a loss compares predictions with targets, while a module's own step runs."""

import threading
from collections import Counter
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.distributions import Distribution
from torch.overrides import TorchFunctionMode

from sgmcmc.batches import mapped
from sgmcmc.functional import MODULE_LOCK, tapped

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


class Stopped(NamedTuple):
    """At a layer's output; or with no layer, at the function's result."""

    layer: nn.Module | None
    output: Any


def until_call(function: Callable[[], Any], layers: Collection[nn.Module], known: Sequence[Any]) -> Stopped:
    """The first calls of these layers return what is `known` (for None, their own output). The next is the last."""
    outputs, stops = iter(known), []

    def tap(layer: nn.Module, output: Any) -> Any:
        for replacement in outputs:
            return output if replacement is None else replacement.to(getattr(output, "dtype", None), copy=True)
        stops.append(Stopped(layer, output))
        if torch.compiler.is_exporting():  # It cannot follow an exception, and drops what is not used.
            return mapped(Tensor.clone, output)
        raise StopStep

    try:
        with tapped(layers, tap):
            stops.append(Stopped(None, function()))
    except StopStep:
        if not stops:  # It is for a caller.
            raise
    return stops[0]


class Interceptor(TorchFunctionMode):
    """`hear` is given each call of the `watched` functions, and returns its result. It hears nothing inside them."""

    def __init__(self, watched: Collection[Any], hear: Callable[[Intercepted], Any]) -> None:
        super().__init__()
        self.watched, self._hear, self._counts, self._busy = watched, hear, Counter[Any](), False
        self.families: set[type] = set()  # The classes whose `log_prob` was heard.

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
            return self._hear(Intercepted(site, function, arguments, keywords))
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
