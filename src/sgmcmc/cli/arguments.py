"""A typed command in the form that Hydra's parser needs."""

import re

from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.core.override_parser.types import Quote, QuotedString
from hydra.errors import HydraException

_TAKE_A_VALUE = re.compile(r"--(config-(dir|path|name)|cfg|package|info)|-(c[dpn]?|p|i)")
_NAMES = re.compile(r"\+*(data\.(path|target|ignore|categorical|keep)|data_dir|init_from|hydra\.(run|sweep)\.dir)")


def quoted(text: str) -> str:
    return QuotedString(text, Quote.single).with_quotes()


def with_quotes(argument: str) -> str:
    """A file's or a column's name as it was typed, such as `Größe` or `a(1).csv`, where Hydra needs quotes."""
    key, _, value = argument.partition("=")
    if not _NAMES.fullmatch(key) or _parses(argument):
        return argument
    if value.startswith("[") and value.endswith("]"):
        names = [name.strip() for name in value[1:-1].split(",")]
        return f"{key}=[{','.join(name if _parses(f'a={name}') else quoted(name) for name in names)}]"
    return f"{key}={quoted(value)}"


def overrides_together(arguments: list[str]) -> list[str]:
    """Hydra's parser takes the overrides only as one unbroken list."""
    follows = ["", *arguments]
    is_option = [
        a.startswith("-") or (bool(_TAKE_A_VALUE.fullmatch(before)) and "=" not in a)
        for a, before in zip(arguments, follows, strict=False)
    ]
    return [a for _, a in sorted(zip(is_option, arguments, strict=True), key=lambda pair: pair[0])]


def _parses(argument: str) -> bool:
    try:
        OverridesParser.create().parse_overrides([argument])
    except HydraException:
        return False
    return True
