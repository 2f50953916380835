"""The table of bundled parts. A config names one as `sgmcmc.NAME`, wherever its code lies. Imports no torch."""

from collections.abc import Callable
from importlib import import_module
from typing import Any

import sgmcmc

TARGET = "_target_"
_ZOO_AND_DATA = {
    "zoo.densities": ["CorrelatedGaussian", "DoubleWell", "GaussianGrid"],
    "zoo.images": ["cifar_cnn", "cifar_resnet18", "mnist_bnn"],
    "zoo.pmf": ["pmf"],
    "zoo.tabular": ["linear_model", "mlp"],
    "data.generated": ["Blobs", "Line"],
    "data.images": ["CIFAR10", "FashionMNIST", "MNIST"],
    "data.movielens": ["MovieLens"],
    "data.table": ["Table"],
}
# From a part's name to its import path. Of the public names, the classes are parts; a function would start work.
PARTS = {f"sgmcmc.{name}": f"sgmcmc.{name}" for name in dir(sgmcmc) if name[0].isupper()} | {
    f"sgmcmc.{name}": f"sgmcmc.{module}.{name}" for module, names in _ZOO_AND_DATA.items() for name in names
}


def is_part(name: object) -> bool:
    return isinstance(name, str) and name in PARTS


def find(name: str) -> Callable[..., Any]:
    module, _, attribute = PARTS[name].rpartition(".")
    return getattr(import_module(module), attribute)


def with_names(config: Any) -> Any:
    """With `sgmcmc.NAME` for each part that is given by a module path, as in format 1."""

    def name_of(target: str) -> str:
        name = f"sgmcmc.{target.rpartition('.')[2]}"
        return name if target.startswith("sgmcmc.") and name in PARTS else target

    return _retargeted(config, name_of)


def with_paths(config: Any) -> Any:
    """With the import path of each part, which Hydra needs."""
    return _retargeted(config, lambda target: PARTS.get(target, target))


def _retargeted(node: Any, change: Callable[[str], str]) -> Any:
    if isinstance(node, dict):
        return {
            key: change(value) if key == TARGET and isinstance(value, str) else _retargeted(value, change)
            for key, value in node.items()
        }
    return [_retargeted(value, change) for value in node] if isinstance(node, list) else node
