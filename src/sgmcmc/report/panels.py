"""Pictures as small panels that fit a phone. Words are left to the page, where they wrap and any script has a font."""

import colorsys
import io
from dataclasses import dataclass, field
from typing import Any

from matplotlib import color_sequences
from matplotlib.colors import to_hex
from matplotlib.figure import Figure
from matplotlib.ticker import LogLocator, MaxNLocator

STYLE: Any = {"font.size": 9.5, "axes.spines.top": False, "axes.spines.right": False, "axes.formatter.useoffset": False}
GREY = "#555555"
_PALETTE = [*map(to_hex, color_sequences["tab10"]), "#000080", "#ffc800", "#004d40", "#ff00ff", "#7fff00", "#600000"]


def colour(place: int) -> str:
    """No two are the same: after the palette, hues go round by the golden angle."""
    return _PALETTE[place] if place < len(_PALETTE) else to_hex(colorsys.hsv_to_rgb(place * 0.382 % 1, 0.7, 0.75))


class Panel:
    def __init__(self, x: str = "", y: str = "", title: str = "", size: tuple[float, float] = (3.4, 2.4)) -> None:
        self.x, self.y, self.title, self.width = x, y, title, round(100 * size[0])
        self.figure = Figure(figsize=size, layout="constrained")
        self.axes: Any = self.figure.subplots()
        self.axes.xaxis.set_major_locator(MaxNLocator(4, steps=[1, 2, 5, 10]))

    def logarithmic(self, axis: str) -> None:
        self.axes.set(**{f"{axis}scale": "log"})
        low, high = getattr(self.axes, f"get_{axis}lim")()
        ticks = LogLocator(subs=(1, 2, 5) if high < 100 * low else (1,), numticks=6)
        getattr(self.axes, f"{axis}axis").set(major_locator=ticks, major_formatter="{x:g}", minor_formatter="")

    def png(self) -> bytes:
        content = io.BytesIO()
        self.figure.savefig(content, format="png", dpi=180)
        return content.getvalue()


@dataclass
class Picture:
    """`legend` gives each label its colour and its mark: `line`, `dashes`, `dots` or `band`."""

    title: str
    caption: str
    panels: list[Panel] = field(default_factory=list)
    legend: dict[str, tuple[str, str]] = field(default_factory=dict)
