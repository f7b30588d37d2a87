"""The page, as an HTML parser sees it."""

from html.parser import HTMLParser

import pytest

from mpiinfer.report.page import render_page
from tests.support.records import STORED, record_of, runs_of, slow_down, totalled

HOSTILE = "</title></svg><script>alert(1)</script>\"'><img src=x onerror=alert(1)>&amp;"


class Page(HTMLParser):
    def __init__(self, **records):
        super().__init__()
        self.tags, self.texts = [], []
        self.feed(render_page(runs_of(records)).decode())

    def handle_starttag(self, tag, attributes):
        self.tags.append((tag, dict(attributes)))

    def handle_data(self, text):
        self.texts.append(text)

    def all(self, tag, kind=None):
        return [
            found for name, found in self.tags if name == tag and kind in (None, found.get("class"))
        ]

    def charts(self):
        return [svg["aria-label"] for svg in self.all("svg")]


def test_names_stay_text_and_nothing_is_loaded():
    record = record_of(2) | dict.fromkeys(("model", "input_path"), HOSTILE + "\x1b\udcff")
    record["ranks"][1] |= dict.fromkeys(("host", "device"), HOSTILE)
    slow_down(record["ranks"][1], 2)
    plain = record_of(2)
    slow_down(plain["ranks"][1], 2)
    page = Page(**{HOSTILE: record_of(1), "b": totalled(record)})
    assert HOSTILE in page.texts
    assert HOSTILE + r"\x1b\udcff" in page.texts
    expected = Page(a=record_of(1), b=totalled(plain) | {"input_path": "other"})
    assert page.tags == expected.tags
    assert not {"script", "link", "img"} & {tag for tag, _ in page.tags}
    assert all(link["href"].startswith("#") for link in page.all("a"))
    assert not any("url(" in text or "@import" in text for text in page.texts)


def test_bars_are_as_long_as_their_seconds_and_as_high_as_their_rates():
    record = record_of(2, read=1)
    slow_down(record["ranks"][1], 1.5)
    page = Page(run=totalled(record))
    fast, slow, fast_rate = page.all("rect", "inference")
    (wait,), (slow_rate,) = page.all("rect", "wait"), page.all("rect", "slow")
    second = float(page.all("rect", "read")[0]["width"])
    assert [float(bar["width"]) / second for bar in (fast, slow, wait)] == pytest.approx(
        [4, 6, 2], 1e-4
    )
    assert fast["x"] == slow["x"]
    assert float(fast_rate["height"]) / float(slow_rate["height"]) == pytest.approx(1.5, 1e-4)


def test_scaling_is_plotted_only_where_rank_counts_differ():
    assert Page(a=STORED, b=record_of(2)).charts() == ["Timeline by phase", "Rates by rank"] * 2
    page = Page(a=record_of(1), b=record_of(4), c=record_of(16, inference=16))
    assert page.charts()[0] == "Scaling"
    one, four, sixteen = [(float(c["cx"]), float(c["cy"])) for c in page.all("circle", "inference")]
    assert four[0] - one[0] == pytest.approx(sixteen[0] - four[0])
    assert one[1] > four[1] == sixteen[1]


@pytest.mark.parametrize("hosts", [128, 384])
def test_a_straggler_shows_among_thousands(hosts):
    record = record_of(hosts, [{}] * 8, 8)
    slow_down(record["ranks"][701], 2)
    page = Page(run=totalled(record))
    assert len(page.all("g", "rank")) == 1024
    longest = max(page.all("rect", "inference"), key=lambda bar: float(bar["width"]))
    assert float(longest["height"]) >= 2
    assert "rank 701: node87, GPU 5 (Card)" in page.texts
