"""How much a run asks of data that are not resident, beyond the one gradient a step that Lightning's loop gives."""

from typing import TYPE_CHECKING, Any, NamedTuple

from sgmcmc.baselines.base import Baseline
from sgmcmc.baselines.dropout import MCDropout
from sgmcmc.engine.target import Rereadable
from sgmcmc.kernels import Auto, CorrectedKernel

if TYPE_CHECKING:
    from sgmcmc.sampling.run import Run

# Of a gradient on all the data: up to which every step can afford one, and up to which the start and the verdict can.
STEP_WORK, CHECK_WORK = 2**23, 2**26


class Use(NamedTuple):
    """Whether the run has a `target`, may take `exact` gradients, and does so at `every_step`."""

    target: bool = False
    exact: bool = False
    every_step: bool = False
    chains: int = 1


def use_of(run: "Run", data: Rereadable, saved: dict[str, Any]) -> Use:
    if saved:
        return Use(*saved.get("rereading", ()))
    settings, kernel = run.settings, run.settings.kernel
    several, needed = (settings.chains or 1) > 1, bool(settings.needs_target)
    is_small = run.identifiable and all(parameter.requires_grad for parameter in run.module.parameters())
    pays = is_small and (run.automatic or several) and data.work <= CHECK_WORK
    exact = (needed or pays) and not run.chance and not data.chance
    every_step = kernel.proposes and not isinstance(kernel, CorrectedKernel)
    chains = 1
    if isinstance(kernel, Auto) and exact and pays:
        left_open = not (kernel.lr or settings.schedule or settings.control_variates)
        has_mass = settings.mass is not None and settings.learned_mass not in ("diagonal", "dense")
        every_step = left_open and not has_mass and data.work <= STEP_WORK
        chains = 16 if every_step else 4  # On all the data they are batched, and otherwise they take turns.
    refreshes = isinstance(kernel, Baseline) and not isinstance(kernel, MCDropout) and "BatchNorm" in run.chance
    return Use(needed or exact or refreshes or (several and data.is_quick), exact, every_step, chains)
