"""The report of thousands of ranks is short, and names the few that matter."""

from mpiinfer.support.formatting import rate
from tests.support.records import record_of, report_of, slow_down


def short_report(record):
    lines = report_of(record).splitlines()
    assert len(lines) < 100
    assert max(map(len, lines)) <= 80
    return [" ".join(line.split()) for line in lines]


def test_one_slow_rank_among_thousands():
    record = record_of(512, [{}] * 8, 8)
    assert any(line.startswith("No rank is more than 10%") for line in short_report(record))
    slow_down(record["ranks"][2405], 2)
    lines = short_report(record)
    slow_host = lines[lines.index("The 8 slowest of 512 hosts") + 2]
    assert slow_host.startswith("node300 8 8 ")
    assert rate(8 * record["ranks"][2405]["inferences_per_second"]) in slow_host
    (outlier,) = [line for line in lines if line.startswith("2405 ")]
    assert outlier.startswith("2405 node300 5 GPU 5 ")
    assert outlier.endswith(" 50.0%")


def test_a_remark_on_every_host_and_a_reason_for_every_other_rank():
    record = record_of(300, [{}] * 2, 4)
    for rank in record["ranks"][::2]:
        rank |= {"backend": "cpu", "gpu": None, "fallback_reason": f"fault {rank['rank']}"}
        slow_down(rank, 100)
    lines = short_report(record)
    assert "Held back rank 0: running on the CPU: fault 0" in lines
    assert "and 594 more ranks; the JSON has them all" in lines
    assert "and 294 more hosts; the JSON has them all" in lines
