"""R-hat and effective sample sizes (Vehtari et al. 2021) as ArviZ has them, for thousands of quantities at once."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

MOST_DRAWS = 100_000  # For each quantity. More chains than fit add time and no information.
PIECE = 2**20  # Numbers worked on together.


class Mixing(NamedTuple):
    """For each quantity, or NaN from too few draws. `spread_ess` is that of the distance from the median."""

    r_hat: Tensor
    ess: Tensor
    spread_ess: Tensor


def mixing(draws: Tensor) -> Mixing:
    """Of draws [chain, draw, quantity], with each chain split in two and the values replaced by their ranks."""
    chains, length, count = draws.shape
    if length < 8:
        return Mixing(*torch.full([3, count], math.nan, dtype=torch.float64))
    used, half, parts = draws[: max(4, MOST_DRAWS // length)], length // 2, []
    for piece in used.split(max(1, PIECE // (len(used) * length)), 2):
        halves = torch.cat([piece[:, :half], piece[:, -half:]]).movedim(2, 0).double().contiguous()
        folded = (halves - _median(halves.flatten(1))[:, None, None]).abs()
        (bulk_r, bulk_ess), (spread_r, spread_ess) = (_r_hat_and_ess(_normal_scores(x)) for x in (halves, folded))
        parts.append(torch.stack([bulk_r.fmax(spread_r), bulk_ess, spread_ess]))
    r_hat, ess, spread_ess = torch.cat(parts, 1)
    return Mixing(r_hat, ess * chains / len(used), spread_ess * chains / len(used))


def _median(rows: Tensor) -> Tensor:
    return (rows.median(1).values - (-rows).median(1).values) / 2


def _normal_scores(values: Tensor) -> Tensor:
    """Ties, as after a rejected proposal, share their mean rank."""
    ordered, order = values.flatten(1).sort()
    ranks = (torch.searchsorted(ordered, ordered) + torch.searchsorted(ordered, ordered, right=True) + 1).double() / 2
    scores = torch.special.ndtri((ranks - 3 / 8) / (ordered.shape[1] + 1 / 4))
    return torch.empty_like(scores).scatter_(1, order, scores).view_as(values)


def _r_hat_and_ess(values: Tensor) -> tuple[Tensor, Tensor]:
    """Of [quantity, chain, draw]. Autocorrelations are summed in pairs, while those are positive and falling."""
    _, chains, length = values.shape
    means = values.mean(2, keepdim=True)
    power = torch.view_as_real(torch.fft.rfft(values - means, 2 * length)).square().sum((1, 3)) / chains
    covariance = torch.fft.irfft(power)[:, :length] / length
    within = covariance[:, :1] * length / (length - 1)
    total = covariance[:, :1] + means.var(1)
    correlation = 1 - (within - covariance) / total
    correlation[:, 0] = 1
    pairs = correlation[:, : (length - 1) // 2 * 2].unflatten(1, (-1, 2))
    sums = pairs.sum(2)
    summed = (sums > 0).cumprod(1).sum(1, keepdim=True).clamp_max(sums.shape[1] - 1)
    falling = sums.cummin(1).values * (torch.arange(sums.shape[1]) < summed)
    time = 2 * falling.sum(1) - 1 + pairs[..., 0].gather(1, summed)[:, 0].clamp_min(0)
    return (total / within).sqrt()[:, 0], chains * length / time.clamp_min(1 / math.log10(chains * length))
