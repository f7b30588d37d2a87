import copy

from mpiinfer.support.formatting import number_ranges
from tests.support.records import STORED, report_of
from tests.support.samples import sample_files


def test_a_stored_record_renders():
    report = report_of(STORED)
    assert "1,000 iterations x 52 rows = 52,000 inferences, 2 ranks, 1 host" in report
    assert "225-98-65-50-30-25-40-52, fp32, 37,000 multiply-adds" in report
    assert f"{STORED['total_seconds']:.3f} s on the root" in report
    assert "verified: every timed result" in report


def test_the_stored_fields_on_precision_render():
    gap = {"rows": 52, "changed_answers": 0, "largest_difference": 0.1}  # as released
    gap |= {"relative_difference": 0.002, "worst_column": 0}
    fields = {"precision_asked": "fp16", "redone_inferences": 26, "gap_from_fp32": gap}
    report = " ".join(report_of(STORED | fields).split())
    assert "26 inferences (0.05%) had values too large or too small for fp16" in report
    assert "fp16 changed 0 labels, and moved scores by at most 0.2% of their size" in report


def test_a_new_record_has_every_released_field(job):
    job.run(*sample_files()["bundled"])
    new = job.record()
    assert set(STORED) <= set(new)
    assert set(STORED["ranks"][0]) <= set(new["ranks"][0])
    assert set(STORED["ranks"][0]["seconds"]) <= set(new["ranks"][0]["seconds"])


def test_long_names_and_large_figures_fit_80_columns_and_stay_text():
    record = copy.deepcopy(STORED)
    record["model"] = "/very/long/" * 20 + "\x1b[2J\n"
    for rank in record["ranks"]:
        rank |= {"host": "\x07" + "node." * 12, "inferences": 2**62, "iterations": 2**55}
        rank["seconds"] = dict.fromkeys(rank["seconds"], 86_400.0)
    lines = report_of(record).splitlines()
    assert all(len(line) <= 80 and line.isprintable() for line in lines)
    assert sum(line.count("86400.000") for line in lines) == 2 * len(rank["seconds"])
    assert sum(f"{2**62:,}" in line for line in lines) == 2


def test_ranks_are_listed_as_ranges():
    assert number_ranges([0, 1, 2, 5, 7, 8]) == "0-2, 5, 7-8"
