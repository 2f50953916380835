"""A config's data, model and sampler as objects."""

import copy
import inspect
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file
from torch import nn

from sgmcmc.cli.config import Config
from sgmcmc.cli.instantiating import call, factory_of, value_of
from sgmcmc.compat import package_of
from sgmcmc.data.tensors import TensorData
from sgmcmc.errors import SettingError, SgmcmcError
from sgmcmc.runs.files import verify_checkpoint
from sgmcmc.runs.store import Reader


def build_model(config: Config) -> tuple[Any, Any]:
    """The module, and `model.prior` if the module does not take that itself."""
    model, prior = dict(config["model"]), None
    if "prior" in model and "prior" not in inspect.signature(factory_of(model, "model").func).parameters:
        prior = value_of(model.pop("prior"), "model.prior")
    module = call(model, "model", schema=config.get("schema"))
    if not package_of(module):
        raise SettingError(f"model is a {type(module).__name__}, not a LightningModule: wrap it in a BayesianModule.")
    return module, prior


def build_data(config: Config, stored: Config | None = None) -> Any:
    """Bundled data are read at once, and their schema is added to the config for the model.

    A table is encoded as it was for the `stored` run, whatever this release would make of it.
    """
    known = {"schema": copy.deepcopy(stored["schema"])} if stored and stored.get("schema") else {}
    data = call(config["data"], "data", data_dir=config["data_dir"], **known) if config.get("data") else None
    if isinstance(data, TensorData):
        data.seed = config["seed"]
        data.setup()
        checksums = {name: split.fingerprint() for name, split in data.splits.items()}
        config["schema"] = data.schema | {"checksums": checksums}
    return data


def rebuild(config: Config) -> tuple[Any, Any]:
    data = build_data(config, stored=config)
    return build_model(config)[0], data


def load_weights(module: nn.Module, source: str) -> list[str]:
    """From a checkpoint, a state dict or a run's last sample. Returns the parameters that it lacks."""
    path = Path(source).expanduser()
    try:
        if path.is_dir():
            run = Reader(path)
            found = run.fixed() | {name: tensor[0] for name, tensor in next(run.states()).items()}
        else:
            verify_checkpoint(path)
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
