"""The frame that the charts share."""

import math
import re
from collections.abc import Callable
from xml.etree.ElementTree import Element

from mpiinfer.report.layout import rate
from mpiinfer.report.page.markup import element

WIDTH, LEFT, RIGHT, TOP, _BOTTOM = 880, 72, 856, 24, 44


def round_ticks(highest: float, least_step: float = 0) -> list[float]:
    """From 0 to `highest` or just past it, in steps of 1, 2 or 5 times a power of ten."""
    rough = max(highest / 8, least_step, 1e-9)
    power = 10.0 ** math.floor(math.log10(rough))
    step = next(power * each for each in (1, 2, 5, 10) if power * each >= rough)
    return [step * index for index in range(max(1, math.ceil(highest / step)) + 1)]


class Chart:
    def __init__(self, title: str, height: float, x_title: str, y_title: str) -> None:
        self.bottom = TOP + height
        box = f"0 0 {WIDTH} {self.bottom + _BOTTOM:.0f}"
        self.svg = element("svg", viewBox=box, role="img", aria_label=title)
        self.text(x_title, (LEFT + RIGHT) / 2, self.bottom + 38, "middle")
        self.text(y_title, 0, 11, "start")

    def add(self, tag: str, *content: Element | str, **attributes: str | float) -> None:
        self.svg.append(element(tag, *content, **attributes))

    def text(self, text: str, x: float, y: float, anchor: str, class_: str = "axis") -> None:
        self.add("text", text, x=x, y=y, text_anchor=anchor, class_=class_)

    def x_label(self, text: str, x: float) -> None:
        self.text(text, x, self.bottom + 18, "middle")

    def y_label(self, text: str, y: float) -> None:
        self.text(text, LEFT - 8, y + 4, "end")

    def x_grid(self, x: float, class_: str = "grid") -> None:
        self.add("line", x1=x, x2=x, y1=TOP - 4, y2=self.bottom + 4, class_=class_)

    def y_grid(self, y: float, class_: str = "grid") -> None:
        self.add("line", x1=LEFT, x2=RIGHT, y1=y, y2=y, class_=class_)

    def rate_tick(self, value: float, y: float) -> None:
        self.y_grid(y)
        self.y_label(re.sub(r"\.00|(?<=\.\d)0", "", rate(value)), y)

    def rate_axis(self, highest: float) -> Callable[[float], float]:
        """Draws it from 0, and returns where a value lies."""
        ticks = round_ticks(highest)

        def y_of(value: float) -> float:
            return self.bottom - (self.bottom - TOP) * value / ticks[-1]

        for tick in ticks:
            self.rate_tick(tick, y_of(tick))
        return y_of
