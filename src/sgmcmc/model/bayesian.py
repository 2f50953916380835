"""A network, a likelihood and a prior, as a LightningModule."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributions import Distribution

from sgmcmc.batches import called
from sgmcmc.compat import LightningModule
from sgmcmc.errors import SettingError
from sgmcmc.model.distribution_priors import PriorLike, by_pattern
from sgmcmc.model.distributions import unvalidated
from sgmcmc.model.likelihoods import Likelihood, LikelihoodLike, as_likelihood


class BayesianModule(LightningModule):
    """A model whose batches are (input, target).

    Args:
        network: Any module. A tuple of inputs is spread over a `forward(a, b)`, and a dict over the parameters that it
            names. Its output may be a tensor, or whatever the likelihood takes.
        likelihood: A named one, such as `Categorical()`, or a function from the output to a torch distribution.
        prior: A named one, a torch distribution, a function from the named parameters to one, or a dict of
            these by name pattern. By default the network's `log_prior()`, or else a standard normal.
    """

    same_start = False  # Whether the model itself asks that all chains start where it is.

    def __init__(self, network: nn.Module, likelihood: LikelihoodLike, prior: PriorLike | None = None) -> None:
        super().__init__()
        if not isinstance(network, nn.Module):
            raise SettingError(f"network must be an nn.Module, which holds the parameters, not {network!r}.")
        if prior is not None:
            by_pattern(prior)
        self.network = network
        self.likelihood: Likelihood = as_likelihood(likelihood)
        self.prior = prior
        if any(parameter.dtype == torch.float64 for parameter in network.parameters()):
            self.likelihood.double()

    def forward(self, inputs: Any) -> Any:
        return self.likelihood.taken_from(called(self.network, inputs))

    def predictive(self, inputs: Any) -> Distribution:
        """Of new targets, under the present weights."""
        output = self(inputs)
        with unvalidated():
            return self.likelihood.distribution(output)

    def loss(self, inputs: Any, targets: Tensor) -> Tensor:
        """The mean negative log-likelihood."""
        return self.likelihood.nll(self(inputs), targets).mean()

    def quantities(self, draws: dict[str, Tensor]) -> dict[str, Tensor]:
        """What to report besides the raw tensors, from draws [draw, chain, ...] by tensor name."""
        own = {name.removeprefix("likelihood."): draw for name, draw in draws.items() if name.startswith("likelihood.")}
        return self.likelihood.quantities(own)

    def training_step(self, batch: Sequence[Any], batch_idx: int) -> Tensor | None:
        if not self.automatic_optimization:
            return None  # The Sampler holds the data, and has just taken a block of steps itself.
        return self.loss(*batch)

    def validation_step(self, batch: Sequence[Any], batch_idx: int) -> None:
        self.log("val_loss", self.loss(*batch), batch_size=len(batch[1]), sync_dist=True)

    def configure_optimizers(self) -> torch.optim.Optimizer:
        """Maximum likelihood, for a Trainer that has no Sampler."""
        return torch.optim.Adam(self.parameters())
