"""Charts of one record: its timeline, and its rates by rank."""

from statistics import median_high
from xml.etree.ElementTree import Element

from mpiinfer.report.findings import stragglers
from mpiinfer.report.hosts import Record
from mpiinfer.report.layout import duration, rate, shortened
from mpiinfer.report.page.axes import LEFT, RIGHT, TOP, Chart, round_ticks
from mpiinfer.report.page.markup import element
from mpiinfer.report.timeline import Stretch, after_barrier, before_barrier, pass_seconds, total
from mpiinfer.report.verdict import place

MAX_DRAWN = 1024
_ROW_HEIGHT, _MAX_HEIGHT = 30, 512
_MAX_LABELLED, _MAX_BARS = 16, 64
_LEAST_WIDTH = 0.2  # of a stretch that is worth drawing, in pixels


def drawn_ranks(record: Record) -> list[Record]:
    """All, or the slowest of each few neighbours."""
    ranks = record["ranks"]
    size = -(-len(ranks) // MAX_DRAWN)
    return [max(ranks[at : at + size], key=pass_seconds) for at in range(0, len(ranks), size)]


def timeline(record: Record) -> list[Element]:
    """The chart and its legend. Ranks share no clock, so their bars are lined up at the barrier."""
    ranks = drawn_ranks(record)
    befores = [before_barrier(record, rank) for rank in ranks]
    afters = [after_barrier(record, rank) for rank in ranks]
    barrier = max(map(total, befores))
    end = max(barrier + max(map(total, afters)), 1e-6)
    scale, pitch = (RIGHT - LEFT) / end, min(_ROW_HEIGHT, _MAX_HEIGHT / len(ranks))
    chart = Chart("Timeline by phase", pitch * len(ranks), "seconds", "rank")
    for tick in round_ticks(end):
        if tick <= end:
            chart.x_grid(LEFT + tick * scale)
            chart.x_label(f"{tick:g}", LEFT + tick * scale)

    slow, shown = {each.rank["rank"] for each in stragglers(record)}, set()
    # Stragglers come last and are never too thin to see.
    for row in sorted(range(len(ranks)), key=lambda row: ranks[row]["rank"] in slow):
        rank, middle = ranks[row], TOP + (row + 0.5) * pitch
        height = max(0.8 * pitch if pitch > 4 else pitch, 2 * (rank["rank"] in slow))
        x, bars = LEFT + (barrier - total(befores[row])) * scale, []
        stretches = befores[row] + afters[row]
        for phase, seconds in stretches:
            if (width := seconds * scale) >= _LEAST_WIDTH:
                y = middle - height / 2
                bars.append(element("rect", x=x, y=y, width=width, height=height, class_=phase))
                shown.add(phase)
            x += width
        chart.add("g", _tip(rank, *_named(stretches)), *bars, class_="rank")
        if rank["rank"] in slow:
            chart.add(
                "circle", _tip(rank, "a straggler"), cx=RIGHT + 10, cy=middle, r=4, class_="slow"
            )
    for row in _labelled_rows(len(ranks)):
        chart.y_label(str(ranks[row]["rank"]), TOP + (row + 0.5) * pitch)
    chart.x_grid(LEFT + barrier * scale, "mark")
    chart.text("barrier", LEFT + barrier * scale, TOP - 10, "middle")
    keys = [(phase, phase) for phase in dict(befores[0] + afters[0]) if phase in shown]
    return [chart.svg, legend(keys + [("slow", "straggler")] * bool(slow))]


def rates(record: Record) -> list[Element]:
    ranks = drawn_ranks(record)
    chart = Chart("Rates by rank", 150, "rank", "inferences/s")
    y_of = chart.rate_axis(max(rank["inferences_per_second"] for rank in ranks))
    pitch, slow = (RIGHT - LEFT) / len(ranks), [each.rank["rank"] for each in stragglers(record)]
    for column in sorted(range(len(ranks)), key=lambda column: ranks[column]["rank"] in slow):
        rank, middle = ranks[column], LEFT + (column + 0.5) * pitch
        is_slow, y = rank["rank"] in slow, y_of(rank["inferences_per_second"])
        tip = _tip(rank, f"{rate(rank['inferences_per_second'])} inferences/s")
        kind, width = "slow" if is_slow else "inference", min(0.8 * pitch, 120)
        if len(ranks) > _MAX_BARS:
            chart.add("circle", tip, cx=middle, cy=y, r=4 if is_slow else 1.5, class_=kind)
        else:
            x, height = middle - width / 2, chart.bottom - y
            chart.add("rect", tip, x=x, y=y, width=width, height=height, class_=kind)
        if slow[:1] == [rank["rank"]]:
            anchor = ("start", "middle", "end")[3 * (2 * column + 1) // (2 * len(ranks))]
            name = shortened(f"rank {rank['rank']}: {place(rank)}", 60)
            chart.text(name, middle, y - 8, anchor, "callout")
    for column in _labelled_rows(len(ranks)):
        chart.x_label(str(ranks[column]["rank"]), LEFT + (column + 0.5) * pitch)
    working = [rank["inferences_per_second"] for rank in record["ranks"] if rank["inferences"]]
    usual = median_high(working or [0])
    chart.y_grid(y_of(usual), "mark")
    keys = [("mark", f"median, {rate(usual)}/s")] + [("slow", "straggler")] * bool(slow)
    return [chart.svg, legend(keys)]


def legend(keys: list[tuple[str, str]]) -> Element:
    """Each is a class of the style sheet, and its meaning."""
    return element(
        "ul", *(element("li", text, class_=name) for name, text in keys), class_="legend"
    )


def _labelled_rows(count: int) -> range:
    return range(0, count, 1 if count <= _MAX_LABELLED else int(round_ticks(count, 1)[1]))


def _named(stretches: list[Stretch]) -> list[str]:
    return [f"{phase}: {duration(seconds)}" for phase, seconds in stretches if seconds >= 0.0005]


def _tip(rank: Record, *lines: str) -> Element:
    return element("title", f"rank {rank['rank']} on {place(rank)}", *lines)
