"""A config's nodes as objects. Bundled parts are looked up in their table; only other code goes through Hydra."""

import inspect
import sys
from functools import partial
from pathlib import Path
from typing import Any

from hydra.utils import instantiate

from sgmcmc.errors import SettingError, SgmcmcError
from sgmcmc.runs import parts


def is_foreign(node: Any) -> bool:
    """Whether a node asks for more than a bundled part, called with keywords. Hydra's own keys start with `_`."""
    return isinstance(node, dict) and any(
        str(key).startswith("_") and not (key == parts.TARGET and parts.is_part(value)) for key, value in node.items()
    )


def value_of(node: Any, place: str) -> Any:
    """`node`, with each `_target_` in it called. `place` is its dotted key, for messages."""
    if isinstance(node, list):
        return [value_of(value, f"{place}.{index}") for index, value in enumerate(node)]
    if not isinstance(node, dict):
        return node
    if is_foreign(node):
        return _through_hydra(node, place)
    if parts.TARGET in node:
        return call(node, place)
    return {key: value_of(value, f"{place}.{key}") for key, value in node.items()}


def call(node: Any, place: str, **offered: Any) -> Any:
    """Call a node's `_target_`, with those of the `offered` arguments that it takes and does not set itself."""
    factory = factory_of(node, place)
    signature = inspect.signature(factory.func)
    extra = {k: v for k, v in offered.items() if k in signature.parameters and factory.keywords.get(k) is None}
    try:
        signature.bind(*factory.args, **factory.keywords | extra)
    except TypeError as error:
        raise SettingError(f"{place}: {factory.func.__name__}: {error}.") from error
    try:
        return factory(**extra)
    except SettingError as error:
        raise SettingError(f"{place}: {error}") from error
    except Exception as error:
        if isinstance(error, SgmcmcError) or is_foreign(node):  # A user's own code keeps its traceback.
            raise
        raise SettingError(f"{place}: {factory.func.__name__} cannot be made from these settings: {error}") from error


def factory_of(node: Any, place: str) -> partial:
    if not isinstance(node, dict) or parts.TARGET not in node:
        raise SettingError(f"The {place} config has no _target_: choose one with {place}=NAME.")
    if is_foreign(node):
        return _through_hydra(node | {"_partial_": True}, place)
    keywords = value_of({key: value for key, value in node.items() if key != parts.TARGET}, place)
    return partial(parts.find(node[parts.TARGET]), **keywords)


def _through_hydra(node: dict[str, Any], place: str) -> Any:
    if str(Path.cwd()) not in sys.path:
        sys.path.append(str(Path.cwd()))  # A user's `_target_` is often a file beside their configs.
    return instantiate({place: parts.with_paths(node)}, _convert_="all")[place]
