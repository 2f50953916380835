import numpy as np
import pytest
import torch
from hypothesis import assume, given
from hypothesis import strategies as st

from sgmcmc import Constant, Cyclical, Polynomial
from sgmcmc.data.tensors import BatchOrder
from sgmcmc.engine.plan import Plan
from sgmcmc.errors import SettingError

fractions = st.floats(0, 0.9)
schedules = st.one_of(
    st.builds(Constant, warm_start=st.integers(0, 30)),
    st.builds(Cyclical, cycles=st.integers(1, 9), exploration=fractions),
    st.builds(Cyclical, cycle_steps=st.integers(1, 90), exploration=fractions),
)


@given(schedules, st.integers(10, 400), fractions, st.integers(1, 40), st.integers(1, 200))
def test_a_plan_keeps_exactly_what_was_asked_and_extending_moves_nothing(schedule, steps, burn_in, samples, more):
    try:
        plan = Plan.new(schedule, steps, burn_in, samples, None)
    except SettingError:
        assume(False)
    assert len(plan.kept) == samples and plan.kept == sorted(set(plan.kept))
    assert all(plan.has_noise(step) and int(burn_in * steps) <= step < steps for step in plan.kept)
    longer = plan.extended(steps + more, None)
    assert longer.kept[:samples] == plan.kept and all(step >= steps for step in longer.kept[samples:])
    assert all(longer.has_noise(step) == plan.has_noise(step) for step in range(steps))


def test_cycles_that_do_not_divide_the_budget_end_in_a_draw_each():
    plan = Plan.new(Cyclical(cycles=3, exploration=0.5), 100, None, 3, None)
    assert plan.kept == [33, 66, 99]
    assert [step for step in range(34) if plan.has_noise(step)] == list(range(17, 34))


def test_schedules_have_their_formulas():
    steps = np.array([0, 25, 50, 100])
    assert Cyclical(2).scale(steps, 200) == pytest.approx([1, 0.853553, 0.5, 1])
    assert Cyclical(2, shape="linear", floor=0.2).scale(steps, 200) == pytest.approx([1, 0.8, 0.6, 1])
    assert Polynomial(0.55, offset=1).scale(steps, 200) == pytest.approx((steps + 1) ** -0.55)


def test_plans_that_cannot_keep_their_samples_are_refused():
    with pytest.raises(SettingError, match="keeps no sample"):
        Plan.new(Constant(warm_start=50), 50, None, None, 10)
    with pytest.raises(SettingError, match="only 8 steps"):
        Plan.new(Constant(), 10, None, 9, 10)


@given(st.integers(1, 70), st.integers(1, 80), st.integers(1, 3), st.integers(0, 2000))
def test_every_pass_visits_every_row_in_any_order_of_asking(rows, batch_size, chains, epoch):
    order = BatchOrder(rows, batch_size, 0, chains)
    first = epoch * order.per_pass
    visited = order.span(first, order.per_pass).transpose(0, 1).flatten(1)
    assert all(set(chain.tolist()) == set(range(rows)) for chain in visited)
    assert torch.equal(BatchOrder(rows, batch_size, 0, chains)[first], order[first])
