"""How much a run asks of data that are not resident, beyond the one gradient a step that Lightning's loop gives."""

import math
from typing import TYPE_CHECKING, Any, NamedTuple

from sgmcmc.adapt import choices
from sgmcmc.baselines.base import Baseline
from sgmcmc.baselines.dropout import MCDropout
from sgmcmc.engine.target import Rereadable
from sgmcmc.kernels import CorrectedKernel
from sgmcmc.model.layers import is_deep
from sgmcmc.sampling import tuning

if TYPE_CHECKING:
    from sgmcmc.sampling.run import Run

# Of a gradient on all the data: up to which every step can afford one, and up to which the start and the verdict can.
STEP_WORK, CHECK_WORK = 2**23, 2**26


class Use(NamedTuple):
    """Whether the run has a `target`, may take `exact` gradients, and does so at `every_step`.

    With `own_batches`, a network's tuner may draw every chain's batches as it does on resident data.
    """

    target: bool = False
    exact: bool = False
    every_step: bool = False
    chains: int = 1
    own_batches: bool = False


def use_of(run: "Run", data: Rereadable, size: int, saved: dict[str, Any]) -> Use:
    if saved:
        return Use(*saved.get("rereading", ()))
    settings, kernel, workload = run.settings, run.settings.kernel, run.workload
    several, needed, tuned = (settings.chains or 1) > 1, bool(settings.needs_target), tuning.finds_start(run)
    is_small = run.identifiable and all(parameter.requires_grad for parameter in run.module.parameters())
    pays = is_small and (tuned or several) and data.work <= CHECK_WORK
    is_network = not (run.identifiable or run.on_backbone) and is_deep(run.module)
    suits = is_network and settings.mass is None and choices.suits_kronecker(run.module, size, workload.steps)
    own_batches = settings.is_left_open and suits and data.is_quick and data.work < math.inf
    own_batches = own_batches and (workload.batches > 1 or not (run.randomness or data.randomness))
    exact = (needed or pays or (own_batches and workload.batches == 1)) and not run.randomness and not data.randomness
    every_step = kernel.proposes and not isinstance(kernel, CorrectedKernel)
    if settings.is_left_open and exact and pays:
        has_mass = settings.mass is not None and settings.learned_mass not in ("diagonal", "dense")
        every_step = not has_mass and data.work <= STEP_WORK
    chains = 1
    if tuned and exact and pays:
        chains = 16 if every_step else 4  # On all the data they are batched, and otherwise they take turns.
    elif tuned and exact and is_network and (every_step or own_batches):
        chains = choices.microcanonical_chains(size, workload.rows or workload.num_data)
    refreshes = isinstance(kernel, Baseline) and not isinstance(kernel, MCDropout) and "BatchNorm" in run.randomness
    target = needed or exact or own_batches or refreshes or (several and data.is_quick)
    return Use(target, exact, every_step, chains, own_batches)
