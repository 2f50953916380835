"""The user's on_train_batch_start hooks. One that edits the batch is a part of the step, for every chain's batches."""

import copy
from collections.abc import Callable
from contextlib import AbstractContextManager, ExitStack, suppress
from functools import partial
from types import MethodType
from typing import Any

from sgmcmc.batches import tensors_in
from sgmcmc.functional import patched, seeded
from sgmcmc.lightning.loss.trial import REPEATS
from sgmcmc.posterior.step.hooks import has_method

HOOK = "on_train_batch_start"


class BatchHooks:
    """Their owners are the user's callbacks and then the module, in the order in which Lightning calls them.

    The `editors` among them are those that have been seen to edit a batch: in a trial, or later in Lightning's loop.
    """

    def __init__(self, trainer: Any, module: Any) -> None:
        self.trainer, self.module = trainer, module
        owners = [*filter(_is_users, trainer.callbacks), *[module] * has_method(module, HOOK)]
        self._hooks = {id(owner): (owner, getattr(owner, HOOK)) for owner in owners}
        self.editors: set[int] = set()
        self.late_editor: str | None = None  # One that the trial missed.
        self.already_applied: set[int] = set()  # To batches that come from Lightning's loop.
        self.is_tried = not owners

    def try_on(self, batch: Callable[[], Any], stand_in: Any) -> None:
        """`stand_in` is a copy of the module, so that the trial leaves no trace."""
        self.is_tried = True
        for key, (owner, _) in self._hooks.items():
            hook, data = getattr(stand_in, HOOK) if owner is self.module else self._copied(key, stand_in), batch()
            for seed in range(REPEATS):
                with seeded(seed), suppress(AttributeError):  # It needs what an earlier hook sets up.
                    self.editors |= {key} if _changes(data, partial(hook, data, 0))[0] else set()

    def apply(self, batch: Any, index: int) -> None:
        for key, (owner, hook) in self._hooks.items():
            if key in self.editors and key not in self.already_applied:
                (hook if owner is self.module else self._copied(key, self.module))(batch, index)

    def watching_callbacks(self) -> AbstractContextManager:
        stack = ExitStack()
        for key, (owner, _) in self._hooks.items():
            if owner is not self.module:
                stack.enter_context(patched(owner, **{HOOK: partial(self._watched, key)}))
        return stack

    def watch_module_once(self) -> None:
        """Only until its next call, since a module may be copied or pickled at other times."""
        if id(self.module) in self._hooks.keys() - self.editors:

            def once(*arguments: Any) -> Any:
                stack.close()
                return self._watched(id(self.module), *arguments)

            stack = ExitStack()
            stack.enter_context(patched(self.module, **{HOOK: once}))

    def _watched(self, key: int, *arguments: Any) -> Any:
        owner, hook = self._hooks[key]
        changed, result = _changes(arguments[-2], partial(hook, *arguments))
        if changed and key not in self.editors:
            self.editors.add(key)
            self.late_editor = type(owner).__name__ if self.is_tried else None
        return result

    def _copied(self, key: int, module: Any) -> Callable[[Any, int], Any]:
        """A callback's hook, on a copy of the callback whose counters and lists are its own."""
        callback, hook = self._hooks[key]
        if getattr(hook, "__self__", None) is callback:
            other = copy.copy(callback)
            vars(other).update({n: copy.copy(part) for n, part in vars(other).items() if type(part) in (list, dict)})
            hook = MethodType(hook.__func__, other)
        return partial(hook, self.trainer, module)


def _is_users(callback: Any) -> bool:
    package = getattr(getattr(callback, HOOK), "__module__", "").partition(".")[0]
    return package not in ("sgmcmc", "lightning", "pytorch_lightning")


def _changes(batch: Any, call: Callable[[], Any]) -> tuple[bool, Any]:
    """Whether the call changes the batch, and what it returns."""
    before = [(tensor, tensor._version) for tensor in tensors_in(batch)]
    result = call()
    return [(id(t), t._version) for t in tensors_in(batch)] != [(id(t), version) for t, version in before], result
