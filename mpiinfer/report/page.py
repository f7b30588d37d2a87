"""Records as one HTML page. It has no script, and loads nothing."""

from collections.abc import Sequence
from pathlib import Path
from xml.etree.ElementTree import Element, tostring

from mpiinfer.report import comparison
from mpiinfer.report.charts import MAX_DRAWN, element, rates, rates_over_time, scaling, timeline
from mpiinfer.report.comparison import Run
from mpiinfer.report.layout import Remark
from mpiinfer.report.text import describe_work, render, speed_figures, verdict
from mpiinfer.support.formatting import counted

_POLICY = "default-src 'none'; style-src 'unsafe-inline'"


def render_page(runs: list[Run], checks: Sequence[Remark] = ()) -> bytes:
    subject = runs[0].label if len(runs) == 1 else counted(len(runs), "run")
    head = element(
        "head",
        element("meta", charset="utf-8"),
        element("meta", http_equiv="Content-Security-Policy", content=_POLICY),
        element("meta", name="viewport", content="width=device-width, initial-scale=1"),
        element("title", f"mpiinfer: {subject}"),
        element("style", *Path(__file__).with_name("style.css").read_text().splitlines()),
    )
    sections = [element("section", element("h2", "Check"), _remarks(checks))] if checks else []
    sections += [_comparison(runs)] if len(runs) > 1 else []
    sections += [_run(run, f"run-{number}") for number, run in enumerate(runs, 1)]
    body = element("body", element("h1", "mpiinfer timing report"), *sections)
    page = tostring(element("html", head, body, lang="en"), encoding="unicode", method="html")
    return f"<!DOCTYPE html>\n{page}\n".encode()


def _comparison(runs: list[Run]) -> Element:
    columns = comparison.columns(runs)
    kinds = ["text" if column.is_text else "number" for column in columns]
    titles = (element("th", c.title, class_=kind) for c, kind in zip(columns, kinds, strict=True))
    rows = [element("tr", element("th", "Run", class_="text"), *titles)]
    for row, run in enumerate(runs):
        link = element("td", element("a", run.label, href=f"#run-{row + 1}"), class_="text")
        cells = (element("td", c.cells[row], class_=k) for c, k in zip(columns, kinds, strict=True))
        rows.append(element("tr", link, *cells))
    plot = scaling(runs)
    return element(
        "section",
        element("h2", "Comparison"),
        element("div", element("table", *rows), class_="wide"),
        _remarks(comparison.remarks(runs)),
        *([element("h3", "Scaling"), *plot] if plot else []),
    )


def _run(run: Run, anchor: str) -> Element:
    record, history = run.record, rates_over_time(run.record)
    thinned = f"Past {MAX_DRAWN:,} ranks, each bar is the slowest of a few neighbours."
    return element(
        "section",
        element("h2", run.label, id=anchor),
        element("p", record.model),
        element("p", describe_work(record)),
        _remarks([*speed_figures(record), *verdict(record)]),
        element("h3", "Timeline"),
        *([element("p", thinned)] if run.ranks > MAX_DRAWN else []),
        *timeline(record),
        element("h3", "Rates by rank"),
        *rates(record),
        *([element("h3", "Rates over time"), *history] if history else []),
        element(
            "details",
            element("summary", "The whole report"),
            element("pre", *render(record).splitlines()),
        ),
    )


def _remarks(remarks: Sequence[Remark]) -> Element:
    pairs = ((element("dt", label), element("dd", text)) for label, text in remarks if text)
    return element("dl", *(each for pair in pairs for each in pair))
