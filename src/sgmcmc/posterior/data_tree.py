"""A posterior as an ArviZ DataTree."""

import warnings
from typing import TYPE_CHECKING, Any

from torch import Tensor, nn

from sgmcmc.errors import SgmcmcError
from sgmcmc.model.likelihoods import LikelihoodLike
from sgmcmc.posterior import results
from sgmcmc.posterior.predictor import Predictor
from sgmcmc.runs import files, parts
from sgmcmc.runs.store import Reader

if TYPE_CHECKING:
    from sgmcmc.posterior.posterior import Posterior

MOST_POINTWISE = 5 * 10**7  # Samples × rows, up to which a table's rows are included unasked.


def data_tree(
    posterior: "Posterior", draws: range, module: nn.Module | None, data: Any, likelihood: LikelihoodLike | None
) -> Any:
    from arviz_base import from_dict

    names = posterior.names + posterior.quantities
    # A slash would be read as a path in the tree.
    groups = {"posterior": {name.replace("/", ":"): posterior.draws(name).numpy() for name in names}}
    if module is None and (table := _fitted_table(posterior.runs[0])):
        if posterior.num_chains * len(draws) * posterior.target["num_data"] <= MOST_POINTWISE:
            module, data = table
        else:
            warnings.warn("The pointwise groups would be too large: call thinned() first.", stacklevel=3)
    if module is not None:
        predictor = Predictor(posterior.runs, draws, module, data, "score", likelihood)
        nll, new, targets = results.for_each_draw(predictor, len(draws), results.pointwise)
        groups["log_likelihood"], groups["observed_data"] = {"y": -nll.numpy()}, {"y": targets[0, 0].numpy()}
        groups["posterior_predictive"] = {"y": new.numpy()}
    return from_dict(groups)


def _fitted_table(run: Reader) -> tuple[nn.Module, tuple[Tensor, Tensor]] | None:
    """The model and the training rows of a run on a table, made again from its config by bundled parts alone.

    None for any other run, and with a warning if the table is gone or has changed.
    """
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
        warnings.warn(f"The pointwise groups are left out. {error}", stacklevel=4)
        return None
    return _made(model, schema=config["schema"], prior=_made(model["prior"])), (train.inputs, train.targets)


def _made(node: dict[str, Any], **more: Any) -> Any:
    return parts.find(node[parts.TARGET])(**{key: value for key, value in node.items() if key != parts.TARGET} | more)
