"""The ranges of common settings. They need no torch, so the command line can refuse a value at once."""

from collections.abc import Callable
from functools import partial

from sgmcmc.errors import check_count, check_number

USUAL_ESS, MOST_STEPS = 2000, 80_000  # For a small model whose run is given no length.

_POSITIVE, _NOT_NEGATIVE = partial(check_number, above=0), partial(check_number, least=0)
_FRACTION = partial(check_number, least=0, below=1)

LIMITS: dict[str, Callable[[str, object], None]] = {
    **dict.fromkeys(["lr", "epsilon", "scale", "initial_sd", "sd_rate"], _POSITIVE),
    **dict.fromkeys(["temperature", "checkpoint_seconds", "b_hat"], _NOT_NEGATIVE),
    **dict.fromkeys(["momentum", "holdout"], _FRACTION),
    **dict.fromkeys(["until_ess", "num_data", "batch_size", "leapfrog_steps", "resample_every"], check_count),
    "chains": partial(check_count, most=100_000),
    "samples": partial(check_count, most=1_000_000),
    "burn_in": lambda name, value: _FRACTION(f"{name}, a fraction of the run,", value),
    "seed": partial(check_count, least=0),
}


def check_limits(**settings: object) -> None:
    for name, value in settings.items():
        LIMITS[name](name, value)


def check_given(**settings: object) -> None:
    """Of those that are not None and have a limit."""
    check_limits(**{name: value for name, value in settings.items() if name in LIMITS and value is not None})
