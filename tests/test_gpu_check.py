"""The steps of `make gpu-check`, and its first job on the stand-in."""

import sys

import pytest

from tests import gpu_check
from tests.gpu_check import Check, Failed, judge
from tests.support.commands import Job
from tests.support.records import record_of


@pytest.fixture
def log(tmp_path):
    with (tmp_path / "log").open("a") as file:
        yield file


def test_a_step_that_fails_or_hangs_is_logged_and_costs_only_itself(log, tmp_path, monkeypatch):
    monkeypatch.setattr(gpu_check, "_GRACE_SECONDS", 1.1)
    check = Check(log, tmp_path)
    stubborn = "trap '' INT; printf 'so far'; sleep 999 & sleep 999"
    check.step("Fails", lambda: check.run(["sh", "-c", "echo why; exit 3"]), 60)
    check.step("Hangs", lambda: check.run(["sh", "-c", stubborn], tmp_path), 2)
    check.step("Raises", lambda: 1 / 0, 60)
    check.step("Is too late", lambda: check.run(["true"]), 60, spare=gpu_check.TOTAL_SECONDS)
    check.step("Reads", lambda: check.run(["grep", "-c", "so far", log.name]), 60)
    Job(tmp_path).assert_no_process_is_left()
    assert [(line.split(",")[0], line.partition(": ")[2]) for line in check.outcomes] == [
        ("FAILED Fails", "exit status 3"),
        ("FAILED Hangs", "cut short at its time limit"),
        ("FAILED Raises", "ZeroDivisionError: division by zero"),
        ("FAILED Is too late", "no time was left"),
        ("ok     Reads", ""),
    ]
    assert "## Fails\n\nwhy\n" in (tmp_path / "log").read_text()


@pytest.mark.exhaustive
def test_the_main_job_needs_no_mpirun_and_its_labels_are_checked(log, tmp_path, monkeypatch):
    monkeypatch.setattr(gpu_check, "MPIRUN", None)
    check = Check(log, tmp_path, is_rehearsal=True)
    check.step("Machine", check.machine, 120)
    check.step("Job", check.default_job, 120)
    assert check.outcomes[0].endswith(": Stand-in GPU")
    assert check.outcomes[1].endswith(" rows/s in fp32 on 1 x Stand-in GPU")
    assert "Kernel     fused CUDA" in (tmp_path / "log").read_text()
    results = tmp_path / "results.csv"
    results.write_text(results.read_text().replace(", z", ", Z"))
    monkeypatch.setattr(gpu_check, "command", lambda *_, **__: [sys.executable, "-c", ""])
    with pytest.raises(Failed, match="labels differ"):
        check.default_job()


@pytest.mark.exhaustive
def test_a_jacobian_is_checked_and_timed(log, tmp_path):
    check = Check(log, tmp_path, is_rehearsal=True)
    check.step("Jacobian", check.jacobian, 120)
    assert "rows/s of 8-64-64-4 on fused CUDA" in check.outcomes[0]


def test_a_job_is_held_to_the_tuned_kernel_and_on_an_h100_to_its_target():
    record = record_of(2) | {"inferences_per_second": 0.8e9}
    for rank in record["ranks"]:
        rank |= {"gpu": {"name": "NVIDIA H100"}, "kernel_reason": None, "precision_reason": None}
    assert judge(record).endswith("on 2 x NVIDIA H100; the target of 450.00 M a GPU is MISSED")
    assert judge(record | {"inferences_per_second": 1e9}).endswith("is met")
    record["ranks"][1]["kernel_reason"] = "it failed"
    with pytest.raises(Failed, match="rank 1 left the tuned kernel: it failed"):
        judge(record)
