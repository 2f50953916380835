"""Log-densities of the source papers' toy problems."""

import torch
from torch import Tensor, nn

from sgmcmc.errors import check_number


class DoubleWell(nn.Module):
    """U = θ⁴ − 2θ²."""

    def forward(self, theta: Tensor) -> Tensor:
        return 2 * theta**2 - theta**4


class CorrelatedGaussian(nn.Module):
    """Unit variances, and the same correlation between all coordinates."""

    def __init__(self, correlation: float = 0.0) -> None:
        super().__init__()
        check_number("correlation", correlation, least=0, below=1)
        self.correlation = correlation

    def extra_repr(self) -> str:
        return f"correlation={self.correlation}"

    def forward(self, theta: Tensor) -> Tensor:
        shared = self.correlation / (1 + (len(theta) - 1) * self.correlation)
        return (shared * theta.sum() - theta) * theta / (2 * (1 - self.correlation))


class GaussianGrid(nn.Module):
    """Equal Gaussians of variance 0.03 with means on {−4, −2, 0, 2, 4} in each coordinate."""

    def forward(self, theta: Tensor) -> Tensor:
        means = torch.arange(-4, 5, 2, device=theta.device)
        return ((theta.unsqueeze(-1) - means).square() / (-2 * 0.03)).logsumexp(-1)
