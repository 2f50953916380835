"""Sampling in one call, with no Trainer to write."""

import os
import warnings
from collections.abc import Callable, Sequence, Sized
from functools import partial
from typing import Any, TypedDict, Unpack

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.parameter import is_lazy
from torch.utils.data import DataLoader, IterableDataset, TensorDataset

from sgmcmc.adapt.choices import usual_batch_size
from sgmcmc.adapt.start import Start
from sgmcmc.compat import overrides, package_of, quiet_lightning
from sgmcmc.engine.listeners import Adapter
from sgmcmc.engine.schedules import Schedule
from sgmcmc.errors import SettingError, VerdictWarning, check_count
from sgmcmc.functional import moved_to
from sgmcmc.kernels import MCLMC, SGD, Auto, CorrectedKernel, Kernel
from sgmcmc.lightning.callback import Sampler
from sgmcmc.limits import MOST_STEPS, USUAL_ESS
from sgmcmc.model.density import Density
from sgmcmc.model.distribution_priors import PriorLike
from sgmcmc.model.layers import MOST_JUDGED, has_hidden_units, random_layers
from sgmcmc.model.likelihoods import LikelihoodLike
from sgmcmc.model.pretrained import has_backbone
from sgmcmc.posterior.posterior import Posterior

USUAL_EPOCHS, LEAST_STEPS = 40, 5000  # For a network.
FULL_BATCH_STEPS = 10_000  # For one whose steps read all the data.
USUAL_BATCH = 128


class SamplerKeywords(TypedDict, total=False):
    """As `Sampler` documents them."""

    kernel: Kernel | None
    schedule: Schedule | None
    temperature: float | None
    burn_in: float | None
    samples: int | None
    until_ess: int | None
    chains: int | None
    same_start: bool | None
    starts: Sequence[Start] | None
    mass: Any
    control_variates: bool | None
    adapters: Sequence[Adapter]
    compile: bool | None
    prior: PriorLike | None
    likelihood: LikelihoodLike | None
    num_data: int | None
    generalised: bool
    parameters: str | Sequence[str] | None
    directory: str | os.PathLike[str] | None
    seed: int | None
    checkpoint_seconds: float
    verbose: bool


def sample(
    model: nn.Module,
    x: Any = None,
    y: Any = None,
    *,
    steps: int | None = None,
    epochs: int | None = None,
    batch_size: int | None = None,
    validation: Any = None,
    **keywords: Unpack[SamplerKeywords],
) -> Posterior:
    """Sample a model's posterior, and return it. The run's folder is under `logs`, unless `directory` is given.

    With no length given, a small model runs until it has 2,000 effective draws, and a network for 40 epochs or 5,000
    steps, whichever is more; or for 10,000 steps that read all the data. A small model runs on the device that it is
    on, and a network on a GPU if there is one.

    Args:
        model: A `BayesianModule`, a `Density`, or any LightningModule.
        x: The inputs, as a tensor or an array with one row for each datum; or a DataLoader. A `Density` needs none.
        y: The targets.
        steps: The run's length, or with `until_ess` the most that it may take.
        epochs: The same, in passes over the data.
        batch_size: By default all the rows where that is cheap; and else 128, or for a small model 1,024.
        validation: A pair (x, y) or a DataLoader, on which a network is scored and its convergence judged.
        keywords: Those of `Sampler`.
    """
    if not (package := package_of(model)):
        raise SettingError(
            f"A {type(model).__name__} is no model yet: pass BayesianModule(network, likelihood, prior)."
        )
    for name, value in [("steps", steps), ("epochs", epochs), ("batch_size", batch_size)]:
        if value is not None:
            check_count(name, value)
    if steps and epochs:
        raise SettingError("Give the length as steps or as epochs, not both.")
    kernel, lazy = keywords.get("kernel") or Auto(), any(map(is_lazy, model.parameters()))
    size = 0 if lazy else sum(parameter.numel() for parameter in model.parameters() if parameter.requires_grad)
    small = not lazy and size <= MOST_JUDGED and not has_hidden_units(model)
    all_automatic = isinstance(kernel, Auto) and not (kernel.lr or keywords.get("schedule") or epochs)
    may_read_all = small or (all_automatic and not (lazy or random_layers(model) or has_backbone(model)))
    usual = partial(_usual_batch_size, size, not small) if may_read_all else lambda inputs: USUAL_BATCH
    loader = _loader(model, x, y, batch_size, usual)
    if not (steps or epochs):
        if small and not kernel.approximation and keywords.get("temperature") != 0 and not isinstance(kernel, SGD):
            keywords["until_ess"] = keywords.get("until_ess") or USUAL_ESS
            steps = MOST_STEPS // (4 if isinstance(kernel, CorrectedKernel) else 1)
        else:
            is_sized = not isinstance(getattr(loader, "dataset", None), IterableDataset) and isinstance(loader, Sized)
            steps = max(LEAST_STEPS, USUAL_EPOCHS * len(loader) if is_sized else 0)
            if isinstance(kernel, MCLMC) or (may_read_all and not small and is_sized and len(loader) == 1):
                steps = FULL_BATCH_STEPS
    if isinstance(validation, tuple):
        inputs, targets = validation
        validation = _loader(model, inputs, targets, 1024, len, shuffle=False)
    sampler, on_gpu = Sampler(**keywords), next(model.parameters()).is_cuda or (not small and torch.cuda.is_available())
    off = dict.fromkeys(["logger", "enable_checkpointing", "enable_progress_bar", "enable_model_summary"], False)
    with quiet_lightning():
        trainer = package.Trainer(
            max_steps=steps or -1,
            max_epochs=epochs or -1,
            accelerator="cuda" if on_gpu else "cpu",
            devices=1,
            default_root_dir="logs",
            callbacks=[sampler],
            **off,
        )
        trainer.fit(model, loader, validation)
    with warnings.catch_warnings():
        if sampler.verbose:  # It has just printed the verdict.
            warnings.simplefilter("ignore", VerdictWarning)
        return Posterior.load(sampler.directory)


def _loader(
    model: nn.Module, x: Any, y: Any, batch_size: int | None, usual: Callable[[Tensor], int], shuffle: bool = True
) -> Any:
    """`usual` gives the batch size for the inputs, where none is given."""
    if isinstance(model, Density) and not (x is None and y is None and batch_size is None):
        raise SettingError("A Density takes no data and no batch_size.")
    if x is None and y is None and overrides(model, "train_dataloader", "DataHooks"):
        return None
    if isinstance(x, DataLoader):
        if y is not None or batch_size:
            raise SettingError("A DataLoader brings its own targets and batch size: leave y and batch_size out.")
        return x
    inputs, targets = moved_to(model, _tensor("x", x)), _tensor("y", y)
    if len(inputs) != len(targets) or not len(targets):
        raise SettingError(f"x has {len(inputs):,} rows and y has {len(targets):,}: they need one for each datum.")
    batch_size = batch_size or usual(inputs)  # One batch keeps its order, for a model with a parameter for each row.
    return DataLoader(TensorDataset(inputs, targets), batch_size, shuffle and batch_size < len(targets))


def _usual_batch_size(size: int, network: bool, inputs: Tensor) -> int:
    return usual_batch_size(len(inputs), max(size, inputs[0].numel()), network)


def _tensor(name: str, given: Any) -> Tensor:
    try:
        tensor = given.detach() if isinstance(given, Tensor) else torch.tensor(np.array(given))
    except (TypeError, ValueError, RuntimeError):
        tensor = torch.zeros(())
    if not tensor.ndim or (isinstance(given, tuple) and any(getattr(part, "ndim", 0) for part in given)):
        raise SettingError(
            f"{name} must be numbers, with one row for each datum, not {type(given).__name__}. Join several inputs as "
            "the columns of one tensor, or pass a DataLoader. A model with no inputs can take torch.arange(len(y))."
        )
    if tensor.is_floating_point() and not tensor.isfinite().all():
        raise SettingError(f"{name} is not finite in row {int(tensor.isfinite().logical_not().nonzero()[0, 0])}.")
    return tensor
