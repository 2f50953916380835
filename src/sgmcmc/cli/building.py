"""A config's data, model and sampler as objects."""

import inspect
import sys
from functools import partial
from pathlib import Path
from typing import Any

import torch
from hydra.utils import instantiate
from safetensors.torch import load_file
from torch import nn

from sgmcmc.cli.config import Config
from sgmcmc.data.tensors import TensorData
from sgmcmc.errors import SettingError, SgmcmcError
from sgmcmc.flavours import package_of
from sgmcmc.runs.store import Reader


def build(config: Config, group: str, **offered: Any) -> Any:
    """Instantiate a group, with those of the `offered` arguments that it takes and does not set itself."""
    factory = _factory(config[group], group)
    signature = inspect.signature(factory.func)
    extra = {k: v for k, v in offered.items() if k in signature.parameters and factory.keywords.get(k) is None}
    try:
        signature.bind(*factory.args, **factory.keywords | extra)
    except TypeError as error:
        raise SettingError(f"{group}: {factory.func.__name__}: {error}.") from error
    try:
        return factory(**extra)
    except SettingError as error:
        raise SettingError(f"{group}: {error}") from error


def _factory(node: Any, group: str) -> partial:
    if not isinstance(node, dict) or "_target_" not in node:
        raise SettingError(f"The {group} config has no _target_: choose one with {group}=NAME.")
    if str(Path.cwd()) not in sys.path:
        sys.path.append(str(Path.cwd()))  # A user's `_target_` is often a file beside their configs.
    return instantiate({group: node | {"_partial_": True}}, _convert_="all")[group]


def build_model(config: Config) -> tuple[Any, Any]:
    """The module, and `model.prior` if the module does not take that itself."""
    model, prior = dict(config["model"]), None
    if "prior" in model and "prior" not in inspect.signature(_factory(model, "model").func).parameters:
        prior = instantiate(model.pop("prior"))
    module = build({"model": model}, "model", schema=config.get("schema"))
    if not package_of(module):
        raise SettingError(f"model is a {type(module).__name__}, not a LightningModule: wrap it in a BayesianModule.")
    return module, prior


def build_data(config: Config) -> Any:
    """Bundled data are read at once, and their schema is added to the config for the model."""
    data = build(config, "data", data_dir=config["data_dir"]) if config.get("data") else None
    if isinstance(data, TensorData):
        data.seed = config["seed"]
        data.setup()
        config["schema"] = data.schema
    return data


def rebuild(config: Config) -> tuple[Any, Any]:
    data = build_data(config)
    return build_model(config)[0], data


def load_weights(module: nn.Module, source: str) -> list[str]:
    """From a checkpoint, a state dict or a run's last sample. Returns the parameters that it lacks."""
    path = Path(source).expanduser()
    try:
        if path.is_dir():
            run = Reader(path)
            found = run.fixed() | {name: tensor[0] for name, tensor in next(run.states()).items()}
        else:
            loaded: Any = (
                load_file(path) if path.suffix == ".safetensors" else torch.load(path, "cpu", weights_only=True)
            )
            found = loaded.get("state_dict", loaded)
        own = module.state_dict().keys()
        found = {name if name in own else f"network.{name}": tensor for name, tensor in found.items()}
        missing = module.load_state_dict(found, strict=False).missing_keys
    except SgmcmcError:
        raise
    except Exception as error:  # Each reader has errors of its own.
        reason = " ".join(str(error).split())[:300] or "it has no samples"
        raise SettingError(f"init_from={source} cannot be loaded as plain weights for this model: {reason}") from error
    if not own & found.keys():
        raise SettingError(f"init_from={source} has none of the model's tensors, such as {next(iter(own))}.")
    return missing
