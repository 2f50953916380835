"""The model and the training rows of a run on a table, made again from its config. Only bundled parts are called."""

import warnings
from typing import Any

from torch import Tensor, nn

from sgmcmc.errors import SgmcmcError
from sgmcmc.runs import files, parts
from sgmcmc.runs.store import Reader


def fitted_table(run: Reader) -> tuple[nn.Module, tuple[Tensor, Tensor]] | None:
    """None for any other run, and with a warning if the table is gone or has changed."""
    config = files.read_config(run.directory) if (run.directory / files.CONFIG).exists() else {}
    data, model = dict(config.get("data") or {}), dict(config.get("model") or {})
    targets = [data.get(parts.TARGET), model.get(parts.TARGET), (model.get("prior") or {}).get(parts.TARGET)]
    priors = ("sgmcmc.Flat", "sgmcmc.Gaussian", "sgmcmc.GaussianGamma")
    if not (
        targets[0] == "sgmcmc.Table" and targets[1] in ("sgmcmc.linear_model", "sgmcmc.mlp") and targets[2] in priors
    ):
        return None
    try:
        table = _made(data, schema=config["schema"])
        train = table.load()["train"]
        if train.fingerprint() != run.manifest["target"]["data"]:
            raise SgmcmcError(f"{table.path} has changed since the run.")
    except SgmcmcError as error:
        warnings.warn(f"The pointwise groups are left out. {error}", stacklevel=3)
        return None
    return _made(model, schema=config["schema"], prior=_made(model["prior"])), (train.inputs, train.targets)


def _made(node: dict[str, Any], **more: Any) -> Any:
    return parts.find(node[parts.TARGET])(**{key: value for key, value in node.items() if key != parts.TARGET} | more)
