"""With `ddp_notebook` or `ddp_spawn`, a copy of the callback runs in a child process and Lightning discards it."""

import json
import os
import tempfile
import uuid
from collections.abc import Callable
from pathlib import Path
from typing import Any, Generic, TypeVar

Value = TypeVar("Value")


class SharedWithParent(Generic[Value]):
    """An attribute that, set by the first rank in such a child, reaches the parent through a temporary file."""

    def __init__(self, from_json: Callable[[Any], Value]) -> None:
        self.from_json = from_json

    def __set_name__(self, owner: type, name: str) -> None:
        self.name = name

    def __set__(self, instance: object, value: Value) -> None:
        vars(instance)[self.name] = value
        in_parent, file = self._route(instance)
        if not in_parent and os.environ.get("LOCAL_RANK") == "0":
            file.write_text(json.dumps(value, default=str))

    def __get__(self, instance: object, owner: type) -> Value:
        if instance is None:
            return self  # type: ignore[return-value]
        in_parent, file = self._route(instance)
        if in_parent and file.exists():
            vars(instance)[self.name] = self.from_json(json.loads(file.read_text()))
            file.unlink()
        return vars(instance)[self.name]

    def _route(self, instance: object) -> tuple[bool, Path]:
        parent, token = vars(instance).setdefault("_made_in", (os.getpid(), uuid.uuid4().hex))
        return parent == os.getpid(), Path(tempfile.gettempdir(), f"sgmcmc-{token}-{self.name}.json")
