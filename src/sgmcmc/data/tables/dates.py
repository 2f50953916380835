"""Dates, with or without a time of day, as days since 1970. Times alone, as hours."""

import math
import re
from contextlib import suppress
from datetime import date, datetime
from functools import lru_cache

import numpy as np

from sgmcmc.data.tables.file import Column, matches
from sgmcmc.data.tables.numbers import CURE, MISSING, PRESENT

LAST_YEAR = 2039  # That two digits can stand for.
_MONTH = r"(?:jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)[a-z]*\.?"
_DAY, _YEAR, _GAP = r"\d\d?(?:st|nd|rd|th|\.)?", r"(?:\d{4}|\d\d)", "[-/ ,]+"
_SPELLINGS = [
    r"\d{4}[-/.年]\d\d?[-/.月]\d\d?日?",
    rf"\d\d?[-/]\d\d?[-/]{_YEAR}",
    r"\d\d?\.\d\d?\.\d{4}|\d\d\.\d\d\.\d\d",  # 1.2.10 is a version.
    rf"{_DAY}[-/ ]?{_MONTH}[-/ ,]*{_YEAR}",
    rf"{_MONTH}{_GAP}{_DAY}{_GAP}{_YEAR}",
    rf"\d{{4}}{_GAP}{_MONTH}{_GAP}{_DAY}",
    rf"{_MONTH}{_GAP}\d{{4}}",
    r"(?:19|20)\d\d[-/](?:0[1-9]|1[0-2])",
    r"(?:0?[1-9]|1[0-2])/(?:19|20)\d\d",
    r"(?:19|20)\d\d(?:0[1-9]|1[0-2])(?:0[1-9]|[12]\d|3[01])",
]
_CLOCK = r":(\d\d)(?::(\d\d(?:\.\d+)?))?" + "[ \u202f]?([ap]m)?"
_TIME = rf"[T ,]+(\d\d?){_CLOCK} ?(?:z|utc|[a-z]{{2,3}}t)?(?:([+-])(\d\d?):?(\d\d)?)?"
_HOURS = re.compile(rf"(?i)(?:(\d+) days?,? )?(\d+){_CLOCK}")
IS_TIME = matches(_HOURS.pattern)
_MOMENT = re.compile(rf"(?i)(?:(?:mon|tue|wed|thu|fri|sat|sun)[a-z]*,? )?({'|'.join(_SPELLINGS)})(?:{_TIME})?")
IS_DATE = matches(_MOMENT.pattern)
_YEAR_LAST = re.compile(r"(?:[A-Za-z]+,? )?(\d\d?)([-/.])(\d\d?)[-/.]")
_YEAR_FIRST = r"(1[3-9]|[23]\d)[-/.](0[1-9]|1[0-2])[-/.](0[1-9]|[12]\d|3[01])( .*)?"
_CLEAR_FORMATS = ["%Y %m %d", "%Y %b %d", "%Y %m", "%b %Y", "%d %b %Y", "%b %d %Y", "%d %b %y", "%b %d %y"]
_CLEAR_FORMATS += ["%m %Y", "%Y%m%d"]
SHORT_YEAR = rf"{IS_DATE} AND NOT regexp_matches(cell, '^[^:]*\d{{4}}')"


def holds_dates(column: Column) -> bool:
    """2011-12 is a month, unless 2012-13 shows that it is a season."""
    seasons = f"{matches('[0-9]{4}[-/][0-9]{2}')} AND NOT {IS_DATE}"
    return 2 * column.count(IS_DATE) > column.count(PRESENT) and not column.first(seasons)


def shown_order(column: Column) -> bool | None:
    """Whether the day comes before the month in dates such as 31/01/2024, if the column shows it."""
    parts = [found.groups() for text in column.distinct[0] if (found := _YEAR_LAST.match(text))]
    if any(int(first) > 12 for first, _, _ in parts):
        return True
    if any(int(second) > 12 for _, _, second in parts):
        return False
    return True if parts and all(mark == "." for _, mark, _ in parts) else None


def refuse_year_first(column: Column) -> None:
    """24-01-31 and its like, where the supposed day hardly changes and the supposed year does."""
    firsts, lasts = (column.count(SHORT_YEAR, f"DISTINCT regexp_extract_all(cell, '[0-9]+')[{k}]") for k in (1, 3))
    if 4 * firsts < lasts and not column.first(rf"{PRESENT} AND NOT {matches(_YEAR_FIRST)}"):
        cure = "Write it like 2024-01-31, or say that it has not: data.day_first=true"
        column.refuse_first(SHORT_YEAR, f"may have the year first. {cure}")


def read_hours(column: Column) -> np.ndarray:
    """Floats, with NaN where a cell is missing."""
    column.refuse_first(f"{PRESENT} AND NOT {IS_TIME}", f"is not a time. {CURE}")
    if column.first("cell LIKE '%:%:%'"):  # 59:30 beside 1:02:10 is in minutes.
        column.refuse_first(f"{PRESENT} AND cell NOT LIKE '%:%:%'", f"has two parts, and other times three. {CURE}")
    texts, codes = column.distinct
    parts = [found and found.groups("") for found in map(_HOURS.fullmatch, texts)]
    return 24 * np.array([int(p[0] or 0) + _part_of_day(*p[1:]) if p else math.nan for p in parts])[codes]


def read_dates(column: Column, day_first: bool | None, last_year: int) -> np.ndarray:
    """Floats, with NaN where a cell is missing."""
    column.refuse_first(f"{PRESENT} AND NOT {IS_DATE}", f"is not a date. {CURE}")
    texts, codes = column.distinct
    days = np.full(len(texts), math.nan)
    for place, text in enumerate(texts):
        if not (found := _MOMENT.fullmatch(text)):
            continue
        if day_first is None and _YEAR_LAST.match(text):
            cure = "Write it like 2024-01-31, or say which: data.day_first=true or data.day_first=false"
            column.refuse_text(text, f"may have the day or the month first. {cure}")
        if (day := _day(found[1], bool(day_first), last_year)) is None:
            column.refuse_text(text, f"is not a date like the column's others. {CURE}")
        days[place] = day + (_part_of_day(*found.groups("")[1:]) if found[2] else 0)
    return np.where(column.values(MISSING), math.nan, days[codes])


@lru_cache(2**16)
def _day(text: str, day_first: bool, last_year: int) -> int | None:
    order = "%d %m" if day_first else "%m %d"
    words = [word[:3] if word.isalpha() else word for word in re.findall(r"\d+|[A-Za-z]{3,}", text)]
    for layout in [f"{order} %Y", f"{order} %y"] if _YEAR_LAST.match(text) else _CLEAR_FORMATS:
        with suppress(ValueError):
            day = datetime.strptime(" ".join(words), layout).date()
            if "%y" in layout and day.year > last_year:
                day = day.replace(day.year - 100)
            return (day - date(1970, 1, 1)).days
    return None


def _part_of_day(
    hour: str, minute: str, second: str, half: str, sign: str = "", hours: str = "", minutes: str = ""
) -> float:
    """In UTC, if the time has an offset."""
    clock = int(hour) % 12 + 12 * (half.lower() == "pm") if half else int(hour)
    ahead = int(f"{sign}1") * (60 * int(hours or 0) + int(minutes or 0))
    return (60 * clock + int(minute) - ahead + float(second or 0) / 60) / 1440
