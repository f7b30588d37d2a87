"""The HTML page's charts, as SVG: a timeline, rates by rank and over time, and scaling."""

import math
import re
from collections.abc import Callable
from statistics import median_high
from xml.etree.ElementTree import Element

from mpiinfer.report.analysis import (
    Interval,
    after_barrier,
    before_barrier,
    fades,
    stalls,
    stragglers,
    total,
)
from mpiinfer.report.comparison import Run, baseline, does_the_same_work
from mpiinfer.report.record import JobRecord, RankRecord
from mpiinfer.support.formatting import counted, duration, printable, rate, shortened

WIDTH, LEFT, RIGHT, TOP, _BOTTOM = 880, 72, 856, 24, 44
MAX_DRAWN = 1024
_ROW_HEIGHT, _MAX_HEIGHT = 30, 512
_STRAGGLER = ("slow", "straggler")  # its key in a legend
_MAX_LABELLED, _MAX_BARS = 16, 64
_LEAST_WIDTH = 0.2  # of an interval that is worth drawing, in pixels
_MARGIN, _LABEL_WIDTH, _MAX_TICKS = 40, 44, 8


def element(tag: str, *content: Element | str, **attributes: str | float) -> Element:
    """Make an element that holds text or elements. Text stays text: ElementTree escapes it.

    An attribute's `_` is written as `-`.
    """
    made = Element(tag)
    for name, value in attributes.items():
        text = printable(value) if isinstance(value, str) else f"{value:.6g}"
        made.set(name.rstrip("_").replace("_", "-"), text)
    made.text = "\n".join(printable(line) for line in content if isinstance(line, str))
    made.extend(child for child in content if not isinstance(child, str))
    return made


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

    def seconds_axis(self, end: float) -> float:
        """Draws it from 0, and returns the pixels for a second."""
        scale = (RIGHT - LEFT) / end
        for tick in round_ticks(end):
            if tick <= end:
                self.x_grid(LEFT + tick * scale)
                self.x_label(f"{tick:g}", LEFT + tick * scale)
        return scale

    def rate_axis(self, highest: float) -> Callable[[float], float]:
        """Draws it from 0, and returns where a value lies."""
        ticks = round_ticks(highest)

        def y_of(value: float) -> float:
            return self.bottom - (self.bottom - TOP) * value / ticks[-1]

        for tick in ticks:
            self.rate_tick(tick, y_of(tick))
        return y_of


def drawn_ranks(record: JobRecord) -> list[RankRecord]:
    """All ranks or, past the limit, the slowest of each few neighbours."""
    ranks = record.ranks
    size = -(-len(ranks) // MAX_DRAWN)
    return [
        max(ranks[at : at + size], key=lambda rank: rank.pass_seconds)
        for at in range(0, len(ranks), size)
    ]


def timeline(record: JobRecord) -> list[Element]:
    """The chart and its legend. Ranks share no clock, so their bars are lined up at the barrier."""
    ranks = drawn_ranks(record)
    befores = [before_barrier(rank) for rank in ranks]
    afters = [after_barrier(record, rank) for rank in ranks]
    barrier = max(map(total, befores))
    end = max(barrier + max(map(total, afters)), 1e-6)
    pitch = min(_ROW_HEIGHT, _MAX_HEIGHT / len(ranks))
    chart = Chart("Timeline by phase", pitch * len(ranks), "seconds", "rank")
    scale = chart.seconds_axis(end)

    slow, shown = {each.rank.rank for each in stragglers(record)}, set()
    # Stragglers come last and are never too thin to see.
    for row in sorted(range(len(ranks)), key=lambda row: ranks[row].rank in slow):
        rank, middle = ranks[row], TOP + (row + 0.5) * pitch
        height = max(0.8 * pitch if pitch > 4 else pitch, 2 if rank.rank in slow else 0)
        x, bars = LEFT + (barrier - total(befores[row])) * scale, []
        intervals = befores[row] + afters[row]
        for phase, seconds in intervals:
            if (width := seconds * scale) >= _LEAST_WIDTH:
                y = middle - height / 2
                bars.append(element("rect", x=x, y=y, width=width, height=height, class_=phase))
                shown.add(phase)
            x += width
        chart.add("g", _tip(rank, *_named(intervals)), *bars, class_="rank")
        if rank.rank in slow:
            chart.add(
                "circle", _tip(rank, "a straggler"), cx=RIGHT + 10, cy=middle, r=4, class_="slow"
            )
    for row in _labelled_rows(len(ranks)):
        chart.y_label(str(ranks[row].rank), TOP + (row + 0.5) * pitch)
    chart.x_grid(LEFT + barrier * scale, "mark")
    chart.text("barrier", LEFT + barrier * scale, TOP - 10, "middle")
    keys: list[tuple[str, str]] = [
        (phase, phase) for phase in dict(befores[0] + afters[0]) if phase in shown
    ]
    return [chart.svg, legend([*keys, _STRAGGLER] if slow else keys)]


def rates(record: JobRecord) -> list[Element]:
    ranks = drawn_ranks(record)
    chart = Chart("Rates by rank", 150, "rank", "inferences/s")
    y_of = chart.rate_axis(max(rank.inferences_per_second for rank in ranks))
    pitch, slow = (RIGHT - LEFT) / len(ranks), [each.rank.rank for each in stragglers(record)]
    for column in sorted(range(len(ranks)), key=lambda column: ranks[column].rank in slow):
        rank, middle = ranks[column], LEFT + (column + 0.5) * pitch
        is_slow, y = rank.rank in slow, y_of(rank.inferences_per_second)
        tip = _tip(rank, f"{rate(rank.inferences_per_second)} inferences/s")
        kind, width = "slow" if is_slow else "inference", min(0.8 * pitch, 120)
        if len(ranks) > _MAX_BARS:
            chart.add("circle", tip, cx=middle, cy=y, r=4 if is_slow else 1.5, class_=kind)
        else:
            x, height = middle - width / 2, chart.bottom - y
            chart.add("rect", tip, x=x, y=y, width=width, height=height, class_=kind)
        if slow[:1] == [rank.rank]:
            anchor = ("start", "middle", "end")[3 * (2 * column + 1) // (2 * len(ranks))]
            name = shortened(f"rank {rank.rank}: {rank.place}", 60)
            chart.text(name, middle, y - 8, anchor, "callout")
    for column in _labelled_rows(len(ranks)):
        chart.x_label(str(ranks[column].rank), LEFT + (column + 0.5) * pitch)
    working = [rank.inferences_per_second for rank in record.ranks if rank.inferences]
    usual = median_high(working or [0])
    chart.y_grid(y_of(usual), "mark")
    keys = [("mark", f"median, {rate(usual)}/s")]
    return [chart.svg, legend([*keys, _STRAGGLER] if slow else keys)]


def rates_over_time(record: JobRecord) -> list[Element]:
    """A line for each rank, or for some of very many. Empty if the record has no history."""
    faulty = [each.rank.rank for each in (*stalls(record), *fades(record))][:_MAX_BARS]
    stride = -(-len(record.ranks) // _MAX_BARS)
    ranks = [rank for rank in record.ranks if rank.rank in faulty or rank.rank % stride == 0]
    lines = [(rank, rank.history) for rank in ranks if rank.history and len(rank.history.rates) > 1]
    if not lines:
        return []
    chart = Chart("Rates over time", 150, "seconds", "inferences/s")
    y_of = chart.rate_axis(max(max(history.rates) for _, history in lines))
    end = max(1e-6, *(history.sample_seconds * len(history.rates) for _, history in lines))
    scale = chart.seconds_axis(end)
    for rank, history in sorted(lines, key=lambda line: line[0].rank in faulty):
        points = " ".join(
            f"{LEFT + (index + 0.5) * history.sample_seconds * scale:.1f},{y_of(value):.1f}"
            for index, value in enumerate(history.rates)
        )
        kind = "slow" if rank.rank in faulty else "inference"
        chart.add("polyline", _tip(rank), points=points, class_=f"history {kind}")
    return [
        chart.svg,
        legend([("inference", "a rank"), *[("slow", "stalled or slowed")] * bool(faulty)]),
    ]


def legend(keys: list[tuple[str, str]]) -> Element:
    """Each key is a class of the style sheet, and its meaning."""
    return element(
        "ul", *(element("li", text, class_=name) for name, text in keys), class_="legend"
    )


def _labelled_rows(count: int) -> range:
    return range(0, count, 1 if count <= _MAX_LABELLED else int(round_ticks(count, 1)[1]))


def _named(intervals: list[Interval]) -> list[str]:
    return [f"{phase}: {duration(seconds)}" for phase, seconds in intervals if seconds >= 0.0005]


def _tip(rank: RankRecord, *lines: str) -> Element:
    return element("title", f"rank {rank.rank} on {rank.place}", *lines)


def scaling(runs: list[Run]) -> list[Element]:
    """The rate over the count of ranks, on logarithmic axes. Empty if all have one count."""
    base, runs = baseline(runs), [run for run in runs if run.rate]
    counts = sorted({run.ranks for run in runs})
    if len(counts) < 2:
        return []
    ideal = [(count, base.rate * count / base.ranks) for count in (counts[0], counts[-1])]
    levels = [math.log2(value) for value in (*(run.rate for run in runs), *dict(ideal).values())]
    low, high = min(levels) - 0.25, max(levels) + 0.25
    chart = Chart("Scaling", 240, "ranks", "inferences/s, on logarithmic axes")

    def x_of(count: int) -> float:
        along = math.log(count / counts[0]) / math.log(counts[-1] / counts[0])
        return LEFT + _MARGIN + along * (RIGHT - LEFT - 2 * _MARGIN)

    def y_of(value: float) -> float:
        return chart.bottom - (chart.bottom - TOP) * (math.log2(value) - low) / (high - low)

    def line(points: list[tuple[int, float]], class_: str) -> None:
        places = " ".join(f"{x_of(count):.1f},{y_of(value):.1f}" for count, value in points)
        chart.add("polyline", points=places, class_=class_)

    for tick in _rate_ticks(2**low, 2**high):
        chart.rate_tick(tick, y_of(tick))
    labelled_at = -math.inf
    for count in counts:
        chart.x_grid(x_of(count))
        if x_of(count) - labelled_at > _LABEL_WIDTH:
            chart.x_label(f"{count:,}", labelled_at := x_of(count))

    alike = [run for run in runs if does_the_same_work(run, base)]
    line(ideal, "mark")
    line(sorted(dict(sorted((run.ranks, run.rate) for run in alike)).items()), "trend")
    for run in runs:
        tip = element("title", run.label, f"{counted(run.ranks, 'rank')}: {rate(run.rate)}/s")
        kind = "inference" if does_the_same_work(run, base) else "load"
        chart.add("circle", tip, cx=x_of(run.ranks), cy=y_of(run.rate), r=5, class_=kind)
    keys = [("inference", "measured"), ("mark", f"perfect scaling from {base.label}")]
    if len(alike) < len(runs):
        keys.append(("load", "other work"))
    return [chart.svg, legend(keys)]


def _rate_ticks(low: float, high: float) -> list[float]:
    powers = range(math.floor(math.log10(low)), math.ceil(math.log10(high)) + 1)
    for steps in ((1, 1.2, 1.5, 2, 2.5, 3, 4, 5, 6, 8), (1, 2, 5), (1,)):
        ticks = [step * 10.0**power for power in powers for step in steps]
        ticks = [tick for tick in ticks if low <= tick <= high]
        if len(ticks) <= _MAX_TICKS:
            break
    return ticks
