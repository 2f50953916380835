"""Base classes that suit both `pytorch_lightning` and, where installed, `lightning.pytorch`.

The two packages hold the same code, but each Trainer accepts only its own classes.
"""

from importlib import import_module
from importlib.util import find_spec
from types import ModuleType
from typing import TYPE_CHECKING

import pytorch_lightning

PACKAGES = [pytorch_lightning, *([import_module("lightning.pytorch")] if find_spec("lightning") else [])]

if TYPE_CHECKING:
    from pytorch_lightning import Callback as Callback
    from pytorch_lightning import LightningDataModule as LightningDataModule
    from pytorch_lightning import LightningModule as LightningModule
else:
    Callback, LightningDataModule, LightningModule = (
        type(name, tuple(getattr(package, name) for package in PACKAGES), {"__module__": __name__})
        for name in ("Callback", "LightningDataModule", "LightningModule")
    )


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
