"""The Gibbs steps of a model: those of its priors' precisions, then that of its likelihood's."""

from collections.abc import Callable
from functools import partial

import numpy as np

from sgmcmc.engine.listeners import Setup
from sgmcmc.engine.target import ResidentTarget

Redraw = Callable[[float, np.random.Generator], None]


def gibbs_steps(setup: Setup, epoch: int) -> list[tuple[int, Redraw]]:
    """Each with the number of transitions between its turns."""
    potential, target = setup.potential, setup.target
    laws = {id(law): law for law in potential.gibbs_laws.values()}.values()
    steps: list[tuple[int, Redraw]] = [
        (law.every or epoch, partial(potential.redraw, law, setup.weights.position)) for law in laws
    ]
    if isinstance(target, ResidentTarget) and (law := target.module.likelihood.gibbs):
        steps.append((law.every or epoch, target.redraw_likelihood))
    return steps
