"""What Lightning is given in place of the module's own optimiser and scheduler."""

from collections.abc import Callable
from typing import Any

import torch


class ChainOptimizer(torch.optim.Optimizer):
    """A real optimiser to Lightning. Its state is the Sampler's, and its `lr` is only for show."""

    def __init__(self, parameters: list[torch.nn.Parameter]) -> None:
        super().__init__(parameters, {"lr": 0.0})
        self.transition: Callable[[], None] | None = None

    def step(self, closure: Any = None) -> Any:
        loss = closure() if closure else None  # A gradient scaler has called it already.
        if self.transition:
            self.transition()
        return loss

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        pass


class ChainScheduler(torch.optim.lr_scheduler.LRScheduler):
    """Shows the chain's `lr` to a step that logs its scheduler's, and changes nothing."""

    def __init__(self, optimizer: ChainOptimizer) -> None:
        self.optimizer, self.last_epoch = optimizer, 0

    def get_last_lr(self) -> list[Any]:
        return [group["lr"] for group in self.optimizer.param_groups]

    get_lr = get_last_lr

    def step(self, *arguments: Any, **keywords: Any) -> None:
        pass

    def state_dict(self) -> dict[str, Any]:
        return {}
