"""All that a model can reach in Python: its objects, however deep, and the variables that its code names."""

import gc
import logging
import sys
import sysconfig
from collections.abc import Iterator
from functools import cache
from pathlib import Path
from types import CodeType, FunctionType, ModuleType
from typing import Any

import numpy as np
from torch import Tensor, nn

from sgmcmc.compat import is_a

MOST_OBJECTS = 300_000
_LIBRARIES = (*{sysconfig.get_path(name) for name in ("stdlib", "purelib")}, str(Path(__file__).parents[2]))
_PLAIN = (bool, int, float, complex, str, bytes, type(None), np.generic)


def python_state(module: nn.Module) -> list[tuple[str, Any]]:
    """Each value's mark, with the name of the nearest attribute or variable that leads to it."""
    own = {id(tensor) for tensor in module.state_dict(keep_vars=True).values()}  # A recording follows their values.
    marks: list[tuple[str, Any]] = []
    waiting, seen = [("the model", module)], {}  # type: list[tuple[str, Any]], dict[int, Any]
    while waiting:
        name, value = waiting.pop()
        if isinstance(value, _PLAIN):
            marks.append((name, value))
        elif isinstance(value, Tensor):
            marks.append((name, (id(value), id(value) in own or value.is_inference() or value._version)))
        elif isinstance(value, np.ndarray):
            marks.append((name, hash(value.flat[:100_000].tobytes())))
        elif isinstance(value, Iterator) and not hasattr(value, "fileno"):
            marks.append((name, object()))  # Its place cannot be read, so it counts as changed.
        elif id(value) not in seen:
            seen[id(value)] = value
            waiting += (parts := _parts(name, value))
            marks.append((name, len(parts)))
        if len(marks) > MOST_OBJECTS:
            raise RuntimeError("the model refers to too many Python objects to check")
    return marks


def _parts(name: str, value: Any) -> list[tuple[str, Any]]:
    if isinstance(value, dict):
        return [(key if isinstance(key, str) else name, part) for key, part in value.items()]
    if isinstance(value, FunctionType):
        cells = [(name, part) for part in (value.__closure__, value.__defaults__, vars(value))]
        return [] if _is_library(value.__code__.co_filename) else [*cells, *_named_globals(value)]
    if isinstance(value, type):
        theirs = [base for base in value.__mro__ if not _is_library(_file_of(sys.modules.get(base.__module__)))]
        return [item for base in theirs for item in vars(base).items()]
    if isinstance(value, ModuleType | logging.Logger) or is_a(value, "Trainer"):
        return []
    if isinstance(attributes := getattr(value, "__dict__", None), dict) and not isinstance(value, list | tuple | set):
        return [(name, type(value)), *attributes.items(), *((name, getattr(value, n, None)) for n in _BOUND)]
    return [(name, part) for part in gc.get_referents(value)]


_BOUND = ("__self__", "__func__", "func")  # Of a method and a partial.


def _named_globals(function: FunctionType) -> list[tuple[str, Any]]:
    names = _names(function.__code__)
    found = [(name, function.__globals__[name]) for name in names if name in function.__globals__]
    found += [(name, iter(())) for name in names if name in ("current_epoch", "global_step")]  # They will move on.
    modules = [value for _, value in found if isinstance(value, ModuleType) and not _is_library(_file_of(value))]
    return found + [(name, vars(module)[name]) for module in modules for name in names if name in vars(module)]


def _names(code: CodeType) -> list[str]:
    return [
        *code.co_names,
        *(name for inner in code.co_consts if isinstance(inner, CodeType) for name in _names(inner)),
    ]


def _file_of(module: ModuleType | None) -> str:
    is_theirs = module is None or module.__name__ == "__main__"
    return "" if is_theirs else getattr(module, "__file__", None) or _LIBRARIES[0]


@cache
def _is_library(file: str) -> bool:
    return file.startswith((*_LIBRARIES, "<frozen")) or "site-packages" in file
