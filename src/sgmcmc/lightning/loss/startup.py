"""The checks of a loss and a likelihood that come before the first step."""

from typing import Any

from sgmcmc.compat import overrides
from sgmcmc.errors import SettingError
from sgmcmc.lightning.data.rows import Rows
from sgmcmc.lightning.loss.likelihood_check import check_likelihood
from sgmcmc.lightning.loss.reading import Reading
from sgmcmc.lightning.loss.trial import Trial
from sgmcmc.model.bayesian import BayesianModule
from sgmcmc.model.likelihoods import likelihood_of
from sgmcmc.model.prior_choice import log_prior_methods
from sgmcmc.model.priors import Prior
from sgmcmc.sampling.settings import Settings


def has_own_loss(module: Any) -> bool:
    return not isinstance(module, BayesianModule) or any(
        overrides(module, method, "BayesianModule") for method in ("training_step", "loss")
    )


def inspect_loss(
    trainer: Any, module: Any, rows: Rows, size: int, settings: Settings, resident: bool = False
) -> Reading | None:
    """None if the loss is a BayesianModule's; or if it cannot be tried, and the user has said what N is."""
    own = has_own_loss(module)
    likelihood = likelihood_of(module, settings.likelihood)
    try:
        trial = Trial(trainer, module)
        reading = Reading(trial, rows, size, settings) if own else None
    except SettingError:
        raise
    except Exception as error:
        # Weights in half precision are refused later, with a better message.
        if settings.num_data or not own or any(p.requires_grad and p.element_size() < 4 for p in module.parameters()):
            return None
        raise SettingError(
            f"The loss's terms could not be counted, because a trial of training_step failed ({type(error).__name__}: "
            f"{error}). If the step itself is right, pass the number of terms that its mean is over, in the whole "
            "training set, as Sampler(num_data=)."
        ) from error
    own_prior = getattr(module, "prior", None)
    has_prior = isinstance(own_prior, Prior) or (isinstance(module, BayesianModule) and own_prior is not None)
    others = settings.prior is not None or has_prior or log_prior_methods(module)
    if reading and reading.structure.penalties and others:
        name = "Sampler(prior=)" if settings.prior else "the module's prior"
        raise SettingError(f"There are two priors, the penalty in the training loss and {name}: remove one.")
    if likelihood:
        check_likelihood(trial, rows, likelihood, reading, resident)
    return reading
