"""A module's own training_step as the way to run it on a batch, since that alone knows what a batch holds."""

from collections.abc import Collection
from contextlib import suppress
from copy import copy
from functools import partial
from typing import Any
from unittest.mock import MagicMock

import torch
from torch import Tensor, nn

from sgmcmc.batches import mapped, tensors_in
from sgmcmc.errors import SettingError
from sgmcmc.functional import call_with, moved_to, patched, seeded, uncompiled
from sgmcmc.model.distributions import unvalidated
from sgmcmc.posterior.step.heads import Divisor, Head
from sgmcmc.posterior.step.hooks import TRANSFER_HOOKS, has_method, loss_in, run_start_hooks, step_of
from sgmcmc.posterior.step.intercepting import LayerOutput, layer_outputs, until_call
from sgmcmc.posterior.step.reading import read_heads
from sgmcmc.posterior.step.shortcuts import Shortcuts, whole_networks
from sgmcmc.seeds import global_state

METHODS = ("training_step", "validation_step")  # The second serves where the first is random, or takes other batches.
TRIALS = 8  # Of a step that may augment only some of its batches.

LayerCall = tuple[nn.Module, int]  # A layer, and how many calls of it came before in the step.


class _IdleTrainer:
    """What a step sees of its Trainer, if it has one: nothing is being trained or logged."""

    training = testing = sanity_checking = predicting = False
    validating, logger, loggers = True, None, ()

    def __init__(self, trainer: Any) -> None:
        self._real = trainer

    def __getattr__(self, name: str) -> Any:
        if self._real is None and name in ("current_epoch", "global_step", "global_rank"):
            return 0
        return getattr(self._real, name)


class Step:
    """Runs in evaluation mode, with logging off. Metrics and lists do change, so `module` should be a copy.

    `sampled` names its sampled parameters.
    """

    def __init__(self, module: Any, sampled: Collection[str], method: str = METHODS[0], divisor: Divisor = None):
        self.module, self.sampled, self.method = module, sampled, method
        self.divisor = divisor if method == METHODS[0] else None  # Only the training loss has the noise level.
        self._call = step_of(module, method)
        self._logged: list[Any] = []
        self._families: Collection[type] | None = None  # Intercepting all distributions is slow, and is done once.
        self._changes_batches, self._networks = False, whole_networks(module)
        trainer = vars(module).get("_trainer")
        self._datamodule = copy(getattr(trainer, "datamodule", None))
        self._stubs = {
            "_trainer": _IdleTrainer(trainer),
            "log": lambda name, value, *_, **__: self._log(value),
            "log_dict": lambda values, *_, **__: self._log(values),
            "all_gather": lambda data, *_, **__: data,  # Only one rank is here.
            "optimizers": MagicMock,
            "lr_schedulers": MagicMock,
        }
        if self._datamodule is not None:
            self._datamodule.trainer = self._stubs["_trainer"]

    @property
    def has_data_hooks(self) -> bool:
        return any(has_method(self._datamodule, hook) for hook in TRANSFER_HOOKS)

    def silence(self) -> None:
        """Switch logging off for good, since a shortcut calls the network outside `run`."""
        vars(self.module).update(self._stubs)

    def _log(self, value: Any) -> None:
        if torch.is_grad_enabled():
            self._logged.append(value)

    def transferred(self, batch: Any) -> Any:
        """As the step gets it: on the module's device, and past its hooks or its datamodule's."""
        device, batch = next(self.module.parameters()).device, moved_to(self.module, batch, type_only=True)
        with patched(self.module, **self._stubs):
            for hook in TRANSFER_HOOKS:
                owner = self._datamodule if has_method(self._datamodule, hook) else self.module
                batch = mapped(Tensor.clone, batch) if has_method(owner, hook) else batch  # It may work in place.
                batch = getattr(owner, hook)(*((batch, device, 0) if hook.endswith("device") else (batch, 0)))
        return batch

    def run(self, batch: Any, checking: bool = False) -> Tensor | None:
        """The loss. With `checking`, it also finds out for later runs whether the step changes its batch in place."""
        batch = mapped(Tensor.clone if checking or self._changes_batches else _same, batch)
        tensors = tensors_in(batch) if checking else []
        try:
            with patched(self.module, **self._stubs), uncompiled():
                result = self._call(batch, 1, 0)  # A step may do something more on its first batch.
            if self.method == METHODS[0]:
                return loss_in(result)
            # A validation_step may only log its loss.
            values = [value.sum() for value in tensors_in([result, self._logged]) if value.requires_grad]
            return torch.stack(values).sum() if values else None
        finally:
            self._logged.clear()
            self._changes_batches |= any(tensor._version for tensor in tensors if not tensor.is_inference())

    def prepare(self, batch: Any) -> None:
        """A step may need what the module's own hooks set up before training."""
        try:
            self.run(batch, checking=True)
        except (AttributeError, TypeError):
            with suppress(Exception), patched(self.module, **self._stubs):
                run_start_hooks(self.module, batch)
            self.module.eval()
        except Exception:
            pass  # It shows again when the step is used.

    def heads(self, batch: Any, labelled: bool = True) -> list[Head]:
        """Without `labelled`, the batch's targets are made up."""
        with torch.inference_mode(False), torch.enable_grad(), unvalidated():
            # Reading needs a gradient, which frozen weights and tensors made in inference mode cannot have.
            own = dict(self.module.named_parameters()) | dict(self.module.named_buffers())
            weights = {name: tensor.clone() for name, tensor in own.items() if tensor.is_inference()}
            frozen = [name for name in self.sampled if name in weights or not own[name].requires_grad]
            weights |= {name: weights.get(name, own[name]).detach().requires_grad_() for name in frozen}
            run, shortcuts = partial(self.run, batch, True), Shortcuts(self._networks)
            with patched(self.module, **self._stubs):  # Or a shortcut would take these for the step's own changes.
                read = partial(read_heads, run, shortcuts, self.divisor, labelled, self._families)
                heads = call_with(self.module, weights, read)
        self._families = heads[0].families if heads else self._families
        return heads

    def outputs(self, batch: Any) -> list[LayerOutput]:
        """Of every layer with parameters, as their calls end. The last is the network's."""
        found: list[LayerOutput] = []
        try:
            return layer_outputs(self.module, lambda: self.run(batch, checking=True), found)
        except Exception:
            if not self.heads(batch, labelled=False):  # Otherwise only the loss or what follows it has failed.
                raise
            return found

    def network_call(self, batch: Any) -> LayerCall:
        if not (layers := [layer for layer, _ in self.outputs(batch)]):
            raise SettingError(f"{self.method} calls no layer, so it has no output.")
        return layers[-1], layers.count(layers[-1]) - 1

    def output(self, batch: Any, call: LayerCall) -> Any:
        return until_call(lambda: self.run(batch), call[:1], [None] * call[1]).output

    def is_random(self, batch: Any) -> bool:
        """Even in evaluation mode, as a step is that augments its batch."""
        found = []
        for seed in range(TRIALS):
            with seeded(seed):
                before = _random_state()
                found.append(tensors_in([output for _, output in self.outputs(batch)[-1:]]))
                if _random_state() == before:
                    return False
            if len(found[0]) != len(found[-1]) or not all(map(are_close, found[0], found[-1])):
                return True
        return False


def are_close(first: Tensor, second: Tensor) -> bool:
    return first.shape == second.shape and torch.allclose(first.double(), second.double(), 1e-4, 1e-7, equal_nan=True)


def _random_state() -> Any:
    return mapped(lambda tensor: tensor.numpy().tobytes(), global_state())


def _same(tensor: Tensor) -> Tensor:
    return tensor
