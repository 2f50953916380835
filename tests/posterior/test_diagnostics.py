import pytest
import torch
from arviz_stats.base import array_stats
from hypothesis import given
from hypothesis import strategies as st

from sgmcmc.posterior.diagnostics import mixing


@given(st.integers(2, 5), st.integers(30, 90), st.floats(-0.5, 0.99), st.booleans(), st.integers(0, 99))
def test_r_hat_and_effective_draws_are_arvizs(chains, length, memory, ties, seed):
    draws = torch.randn(chains, length, 2, generator=torch.Generator().manual_seed(seed), dtype=torch.float64)
    for index in range(1, length):
        draws[:, index] += memory * draws[:, index - 1]
    draws = draws.round(decimals=1) if ties else draws
    found, axes = mixing(draws), {"chain_axis": 0, "draw_axis": 1}
    assert found.r_hat.numpy() == pytest.approx(array_stats.rhat(draws.numpy(), **axes), rel=2e-3)
    assert found.ess.numpy() == pytest.approx(array_stats.ess(draws.numpy(), **axes), rel=0.02)
