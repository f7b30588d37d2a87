"""The rate over the count of ranks, beside perfect scaling."""

import math
from xml.etree.ElementTree import Element

from mpiinfer.report.comparison import Run, baseline, does_the_same_work
from mpiinfer.report.layout import counted, rate
from mpiinfer.report.page.axes import LEFT, RIGHT, TOP, Chart
from mpiinfer.report.page.markup import element
from mpiinfer.report.page.ranks import legend

_MARGIN, _LABEL_WIDTH, _MAX_TICKS = 40, 44, 8


def scaling(runs: list[Run]) -> list[Element]:
    """Both axes are logarithmic, so perfect scaling is a straight line. Empty for one count."""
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
    return [chart.svg, legend(keys + [("load", "other work")] * (len(alike) < len(runs)))]


def _rate_ticks(low: float, high: float) -> list[float]:
    powers = range(math.floor(math.log10(low)), math.ceil(math.log10(high)) + 1)
    for steps in ((1, 1.2, 1.5, 2, 2.5, 3, 4, 5, 6, 8), (1, 2, 5), (1,)):
        ticks = [step * 10.0**power for power in powers for step in steps]
        ticks = [tick for tick in ticks if low <= tick <= high]
        if len(ticks) <= _MAX_TICKS:
            break
    return ticks
