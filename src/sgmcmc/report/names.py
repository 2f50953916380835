"""Short names for configurations, made of the values that set them apart."""

import re
from collections.abc import Iterator
from typing import Any

from sgmcmc.runs.parts import TARGET

Settings = dict[str, str]


def settings_of(node: Any, key: str = "") -> Iterator[tuple[str, str]]:
    """A config's values as a user would type them. A part stands under its own key, as in `model.prior=gaussian`."""
    if not isinstance(node, dict):
        yield key, _typed(node)
        return
    for name, value in node.items():
        if name == TARGET:
            yield key, re.sub(r"(?<=[a-z])(?=[A-Z])", "_", str(value).rpartition(".")[2]).lower()
        else:
            yield from settings_of(value, f"{key}.{name}" if key else name)


def differences(group: list[Settings]) -> list[list[str]]:
    """For each member, as few `key=value` as tell it from the others. What follows from another value is left out."""
    keys = list(dict.fromkeys(key for settings in group for key in settings))
    keys.sort(key=lambda key: key.startswith(("trainer.", "data.", "path")))  # These say least, or follow from others.
    swept = [key for key in keys if len({settings.get(key) for settings in group}) > 1]
    ends = [key.rpartition(".")[2] for key in swept]
    names = []
    for own in group:
        rivals, words = group, []
        for key, end in zip(swept, ends, strict=True):
            alike = [other for other in rivals if other.get(key) == own.get(key)]
            if len(alike) < len(rivals) and key in own:
                words.append(f"{end if ends.count(end) == 1 else key}={own[key]}")
            rivals = alike
        names.append(words)
    return names


def _typed(value: Any) -> str:
    if isinstance(value, list):
        return f"[{','.join(map(_typed, value))}]"
    if value is None or isinstance(value, bool):
        return {None: "null", True: "true", False: "false"}[value]
    return f"{value:.12g}" if isinstance(value, float) else str(value)
