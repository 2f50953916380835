"""Errors whose message is meant for the user, and the checks that raise them."""

import math
from collections.abc import Collection, Mapping
from numbers import Integral, Real


class SgmcmcError(Exception):
    """The base class of this package's errors. The command line shows them without a traceback."""


class SettingError(SgmcmcError, ValueError):
    """A setting, or a combination of settings, that cannot give the intended distribution."""


class DataError(SgmcmcError):
    """Data that are missing or cannot be read."""


class StoreError(SgmcmcError):
    """A run folder that cannot be read or written."""


class DivergenceError(SgmcmcError):
    """The chain's weights or loss have blown up, and it will not come back. A smaller `lr` is the usual cure."""


def check_number(
    name: str, value: object, *, least: float = -math.inf, above: float = -math.inf, below: float = math.inf
) -> None:
    if isinstance(value, bool) or not isinstance(value, Real) or not math.isfinite(value):
        raise SettingError(f"{name} must be a finite number, not {value!r}.")
    if not (least <= float(value) < below and float(value) > above):
        limits = {"at least": least, "above": above, "below": below}
        wanted = " and ".join(f"{word} {limit:g}" for word, limit in limits.items() if math.isfinite(limit))
        raise SettingError(f"{name} must be {wanted}, not {value}.")


def check_count(name: str, value: object, least: int = 1, most: float = math.inf) -> None:
    if isinstance(value, bool) or not isinstance(value, Integral) or int(value) < least:
        raise SettingError(f"{name} must be a whole number of at least {least}, not {value!r}.")
    if int(value) > most:
        raise SettingError(f"{name} must be at most {most:,}, not {value:,}.")


def check_choice(name: str, value: object, choices: Collection[object]) -> None:
    if value not in choices:
        raise SettingError(f"{name} must be one of {', '.join(map(str, choices))}, not {value!r}.")


def check_unchanged(before: Mapping[str, object], now: Mapping[str, object]) -> None:
    for name, value in before.items():
        if now.get(name) != value:
            raise SettingError(
                f"Cannot resume with a different {name}: the run has {value}, and now it is {now.get(name)}. "
                "Leave it as it was, or start a new run in another folder."
            )


class VerdictWarning(UserWarning):
    """Given on using the draws of an `unreliable` run, or of one at another temperature than 1."""
