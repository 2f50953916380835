"""Base classes that suit both `pytorch_lightning` and, where installed, `lightning.pytorch`.

The two packages hold the same code, but each Trainer accepts only its own classes.
"""

import logging
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from importlib import import_module
from importlib.util import find_spec
from inspect import getmembers, isfunction
from types import ModuleType
from typing import TYPE_CHECKING, Any

import pytorch_lightning

PACKAGES = [pytorch_lightning, *([import_module("lightning.pytorch")] if find_spec("lightning") else [])]


class _OfTrainersPackage:
    """A method as the attached Trainer's package has it, or that Trainer would take it for overridden."""

    def __init__(self, class_name: str, name: str) -> None:
        self.versions = [getattr(getattr(package, class_name), name) for package in PACKAGES]

    def __get__(self, instance: object, owner: type) -> Any:
        state = getattr(instance, "__dict__", {})
        trainer = state.get("_trainer") or state.get("trainer")
        return self.versions[isinstance(trainer, PACKAGES[-1].Trainer) * (len(PACKAGES) - 1)].__get__(instance, owner)


def _for_both(class_name: str) -> type:
    bases = tuple(getattr(package, class_name) for package in PACKAGES)
    differing = {
        name: _OfTrainersPackage(class_name, name)
        for name, method in getmembers(bases[0], isfunction)
        if name[0] != "_" and method.__code__ != getattr(bases[-1], name, method).__code__
    }
    return type(class_name, bases, {"__module__": __name__, **differing})


if TYPE_CHECKING:
    from pytorch_lightning import Callback as Callback
    from pytorch_lightning import LightningDataModule as LightningDataModule
    from pytorch_lightning import LightningModule as LightningModule
else:
    Callback = pytorch_lightning.Callback  # Either Trainer takes it.
    LightningDataModule, LightningModule = _for_both("LightningDataModule"), _for_both("LightningModule")


def package_of(module: object) -> ModuleType | None:
    """The package whose Trainer takes this module."""
    return next((package for package in PACKAGES if isinstance(module, package.LightningModule)), None)


def is_a(value: object, *class_names: str) -> bool:
    """`isinstance` for a Lightning class of either package."""
    return any(base.__name__ in class_names for base in type(value).__mro__)


def overrides(value: object, method: str, *base_names: str) -> bool:
    """Whether `method` comes from the instance or from a class other than the named ones."""
    owner = next((base for base in type(value).__mro__ if method in vars(base)), None)
    return method in vars(value) or (owner is not None and owner.__name__ not in base_names)


@contextmanager
def quiet_lightning() -> Iterator[None]:
    """For a Trainer that the user did not make, and whose advice they could not follow."""
    names = ["pytorch_lightning", "lightning.pytorch", "lightning_fabric", "lightning.fabric"]
    loggers = [logging.getLogger(f"{name}{part}") for name in names for part in ("", ".utilities.rank_zero")]
    loggers.append(logging.getLogger("torch.utils.cpp_extension"))
    levels = [logger.level for logger in loggers]
    texts = ["have no `val_dataloader`", "does not have many workers", "smaller than the logging interval", "LeafSpec"]
    with warnings.catch_warnings():
        for text in [*texts, "GPU available but not used", "`srun` command is available"]:
            warnings.filterwarnings("ignore", f".*{text}")
        for logger in loggers:
            logger.setLevel(logging.ERROR if "torch.utils" in logger.name else max(logger.level, logging.WARNING))
        try:
            yield
        finally:
            for logger, level in zip(loggers, levels, strict=True):
                logger.setLevel(level)
