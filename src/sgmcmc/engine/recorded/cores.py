"""Steps with no matrix product wait mostly for their noise, so half of a CPU's cores draw it ahead of them."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch.utils.flop_counter import FlopCounterMode

from sgmcmc.engine.chain import Chain
from sgmcmc.engine.recorded.rehearsal import undone
from sgmcmc.engine.target import ResidentTarget

LARGE = 2**15  # Weights of all chains, from which their noise costs more than a step's overhead.


def share_cores(chain: Chain, target: ResidentTarget) -> int:
    """Returns the threads that are left for the steps."""
    threads = torch.get_num_threads()
    if (
        threads == 1
        or not chain.setup.temperature
        or chain.state.position.numel() < LARGE
        or _multiplies_matrices(target)
    ):
        return threads
    chain.noise.draw_ahead(threads - threads // 2)
    return threads // 2


@contextmanager
def limited_to(threads: int) -> Iterator[None]:
    before = torch.get_num_threads()
    try:
        if threads != before:
            torch.set_num_threads(threads)
        yield
    finally:
        if threads != before:
            torch.set_num_threads(before)


def _multiplies_matrices(target: ResidentTarget) -> bool:
    try:
        with undone(target.module, target.weights.own_buffers()), FlopCounterMode(display=False) as counter:
            target.module.loss(*target.data.training_batch(target.order[0][0]))
    except Exception:  # A fault of the model's own shows in its first step.
        return True
    return counter.get_total_flops() > 0
