"""The point around which control variates are taken."""

from sgmcmc.adapt.windows import Window
from sgmcmc.engine.listeners import Adapter, Changes, Setup, Step


class LearnAnchor(Adapter):
    """Each chain's mean position stands in for the mode. Any anchor leaves the gradient unbiased."""

    def __init__(self) -> None:
        self.state = Window()

    def observe(self, setup: Setup, step: Step) -> Changes | None:
        mean = self.state.add(setup, step.number, step.position)
        return None if mean is None else Changes(anchor=mean)
