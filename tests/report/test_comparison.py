import copy
import json

import numpy as np
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from mpiinfer.cli.report import report
from mpiinfer.errors import InputError
from mpiinfer.report.comparison import render_comparison
from mpiinfer.report.record import from_json, to_json
from mpiinfer.report.stored import read_run
from mpiinfer.report.text import render
from tests.support.records import STORED, STORED_PATH, record_of, runs_of


def lines_of(text):
    return [" ".join(line.split()) for line in text.splitlines()]


def compared(**records):
    return lines_of(render_comparison(runs_of(records)))


def test_speed_up_and_efficiency_are_from_the_fewest_ranks():
    lines = compared(eight=record_of(8, inference=5), two=record_of(2))
    assert lines[1:3] == [
        "eight 8 8.32 M 3.20 80% 5.5 s compute",
        "two 2 2.60 M 1.00 100% 4.5 s compute",
    ]
    assert not any(line.startswith("Unlike") for line in lines)


def test_other_work_gets_no_efficiency_and_other_threads_a_remark():
    lines = compared(a=record_of(1), b=record_of(2) | {"precision": "fp16"})
    assert lines[2].startswith("b 2 2.60 M 2.00 - ")
    assert "Unlike it b: another precision" in lines
    alone = STORED | {"ranks": [STORED["ranks"][0] | {"device": "CPU, 2 threads"}]}
    assert any("b: another count of threads" in line for line in compared(a=alone, b=STORED))


def test_each_short_run_gets_its_own_count_and_an_unsteady_one_a_remark():
    unsteady = record_of(1) | {"repeat_seconds": [4, 3, 5]}
    lines = compared(a=record_of(1, inference=0.5), b=record_of(1, inference=0.05), c=unsteady)
    assert lines[-3:] == [
        "Unsteady c: look for other work on the hosts",
        "Too short a: 500,000 iterations would do",
        "Too short b: 5,000,000 iterations would do",
    ]


def test_a_job_that_computed_nothing_is_no_baseline():
    idle = record_of(1) | {"inferences": 0, "inferences_per_second": 0.0}
    assert compared(idle=idle, busy=record_of(2))[1].startswith("idle 1 0 - - ")


def test_the_command_prints_a_report_again_and_compares_it_with_a_stored_one(job, files):
    printed = job.run(*files, 3, "-o", "report.csv", ranks=2)
    (job.folder / "report").write_text(printed)  # a file of that name is no model here
    assert job.run("report", "report.timing.json") == printed
    lines = lines_of(job.run("report", "report.timing.json", STORED_PATH, "--html", ranks=2))
    assert [line.split()[:2] for line in lines[1:3]] == [["report", "2"], ["schema-1", "2"]]
    assert lines[-1] == "Page report.html"
    assert job.read("report.html").startswith(b"<!DOCTYPE html>")
    (job.folder / "report").unlink()
    assert "would replace it" in job.fail("report", "--html", "report.timing.json", ".", status=2)


def test_folders_are_in_natural_order_and_namesakes_keep_their_paths(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name in ("a/np-16", "a/np-2", "b/np-2"):
        path = tmp_path / f"{name}.timing.json"
        path.parent.mkdir(exist_ok=True)
        path.write_text(json.dumps(STORED), "utf-8-sig")
    text, _ = report(list(map(type(tmp_path), "ab")), None, None, None)
    names = [line.split()[0] for line in text.splitlines()[1:4]]
    assert names == ["a/np-2.timing.json", "np-16", "b/np-2.timing.json"]


def test_a_record_with_only_its_figures_is_enough(tmp_path):
    of_a_rank = ("rank", "host", "local_rank", "backend", "device", "iterations", "inferences")
    totals = ("total_seconds", "inference_seconds", "inferences_per_second")
    names = ("schema", "inputs", "iterations", "inferences", "verified", *totals)
    ranks = [{n: r[n] for n in of_a_rank} | {"seconds": {"inference": 2}} for r in STORED["ranks"]]
    path = tmp_path / "small.json"
    path.write_text(json.dumps({name: STORED[name] for name in names} | {"ranks": ranks}))
    assert "bound by compute" in report([path], None, None, tmp_path / "page.html")[0]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("row,label\n0,A\n", "line 1, column 1: not JSON"),
        (STORED_PATH.read_text()[:900], "cut short"),
        ("[" * 100_000, "not JSON"),
        ('{"schema": 1, "hosts": []}', "not a timing record"),
        (json.dumps(STORED | {"schema": 2}), "upgrade mpiinfer"),
        (json.dumps(STORED | {"ranks": [{"rank": 0}]}), r"'ranks\[0\].host' is missing"),
        (json.dumps(STORED | {"total_seconds": "1"}), "total_seconds is not a number"),
        (json.dumps(STORED | {"total_seconds": float("nan")}), "total_seconds is negative or out"),
    ],
    ids=range(8),
)
def test_what_is_no_record_is_refused_by_name(tmp_path, content, message):
    (tmp_path / "bad.json").write_text(content)
    with pytest.raises(InputError, match=f"bad.json.*{message}"):
        read_run(tmp_path / "bad.json")


@settings(max_examples=60, suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(st.data(), st.sampled_from([None, 0, -1, 1e308, 10**400, float("nan"), "x", [], {}, [0]]))
def test_any_damage_gives_a_page_or_one_message(tmp_path, data, value):
    record = copy.deepcopy(STORED)
    part = data.draw(st.sampled_from([record, record["ranks"][0], record["ranks"][1]["seconds"]]))
    part[data.draw(st.sampled_from(sorted(part)))] = value
    path, page = tmp_path / "damaged.json", tmp_path / "page.html"
    path.write_text(json.dumps(record))
    try:
        outcome, _ = report([path, STORED_PATH], None, 10, page)
    except InputError as error:
        outcome = str(error)
    assert outcome.startswith((str(path), "Run "))


def test_a_released_record_reads_whole():
    record = read_run(STORED_PATH).record
    again = json.loads(to_json(record))
    assert render(record) == STORED_PATH.with_name("schema-1.txt").read_text()
    for old, new in zip([STORED, *STORED["ranks"]], [again, *again["ranks"]], strict=True):
        for name in old.keys() - {"ranks"}:
            assert (
                old[name].items() <= new[name].items()
                if name == "seconds"
                else old[name] == new[name]
            )


def test_a_new_record_comes_back_from_its_json_unchanged(job, files, machine):
    machine(cards=[{}, {"fault": "claim"}])
    np.save(job.folder / "truth.npy", np.zeros(10, int))
    words = ("--truth", "truth.npy", "--precision", "fp16", "--gpus", "0,1", "--wait", 0)
    job.run(*files, *words, ranks=2, gpus="stand-in")
    assert to_json(from_json(job.record())) == job.read("results.timing.json")


def test_figures_that_may_be_negative_or_tiny_are_no_damage():
    loss = {"rows": 1, "changed_answers": 0, "worst_column": 0}
    loss |= {"largest_difference": 1e-45, "relative_difference": 1e-40}
    assert from_json(STORED | {"imbalance": -1e-16, "gap_from_fp32": loss}).imbalance < 0
