"""A network, a likelihood and a prior, as a LightningModule."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from sgmcmc.errors import SettingError
from sgmcmc.flavours import LightningModule
from sgmcmc.model.likelihoods import Likelihood, Normal
from sgmcmc.model.priors import Prior


class BayesianModule(LightningModule):
    """Batches are (input, target). The prior covers the network; a likelihood brings its own."""

    def __init__(self, network: nn.Module, likelihood: Likelihood, prior: Prior | None = None) -> None:
        super().__init__()
        if not isinstance(likelihood, Likelihood):
            raise SettingError(f"likelihood must be such as Categorical() or Normal(), not {likelihood!r}.")
        self.network, self.likelihood, self.prior = network, likelihood, prior

    def forward(self, inputs: Any) -> Tensor:
        return self.network(inputs)

    def loss(self, inputs: Any, targets: Tensor) -> Tensor:
        """The mean negative log-likelihood."""
        return self.likelihood.nll(self(inputs), targets).mean()

    def quantities(self, draws: dict[str, Tensor]) -> dict[str, Tensor]:
        """What to report besides the raw tensors, from draws [draw, chain, ...] by tensor name."""
        if isinstance(self.likelihood, Normal) and "likelihood.log_sigma" in draws:
            return {"sigma": draws["likelihood.log_sigma"].exp() * self.likelihood.unit}
        return {}

    def training_step(self, batch: Sequence[Any], batch_idx: int) -> Tensor:
        return self.loss(*batch)

    def validation_step(self, batch: Sequence[Any], batch_idx: int) -> None:
        self.log("val_loss", self.loss(*batch), batch_size=len(batch[1]), sync_dist=True)

    def configure_optimizers(self) -> torch.optim.Optimizer:
        """Maximum likelihood, for a Trainer that has no Sampler."""
        return torch.optim.Adam(self.parameters())
