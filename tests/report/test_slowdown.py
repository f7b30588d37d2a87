"""`mpiinfer report --baseline` and `--max-slowdown`."""

import json
import os
import re
import sys
from pathlib import Path
from unittest.mock import patch

import pytest
from hypothesis import given
from hypothesis import strategies as st

from mpiinfer.cli import main
from mpiinfer.errors import InputError
from mpiinfer.mpi.world import SingleProcess
from mpiinfer.report.comparison import Run
from mpiinfer.report.record import from_json
from mpiinfer.report.slowdown import check_slowdown
from mpiinfer.support.timing import Stopwatch
from tests.support.machine import pci_id
from tests.support.networks import model_text, random_network
from tests.support.records import STORED, STORED_PATH, record_of, slow_down, totalled


@pytest.fixture(autouse=True)
def _in_a_folder_of_its_own(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def cluster(slow=(), hosts=2, has_uuids=True):
    """Two GPUs a host, each at 1.3 M/s unless `slow` gives its rank's factor."""
    record = record_of(hosts, [{}] * 2, 2)
    for host in record["hosts"] if has_uuids else []:
        for gpu in host["gpus"]:
            gpu["uuid"] = f"GPU-{host['host']}-{gpu['index']}"
    for rank, factor in dict(slow).items():
        slow_down(record["ranks"][rank], factor)
    return totalled(record)


def renumbered(record, numbers):
    """The same devices and rates, as if the launcher had given them other ranks."""
    for rank in record["ranks"]:
        rank["rank"] = numbers[rank["rank"]]
    for part in (each for host in record["hosts"] for each in (host, *host["gpus"])):
        part["ranks"] = [numbers[rank] for rank in part["ranks"]]
    record["ranks"].sort(key=lambda rank: rank["rank"])
    return record


def run(*words, **records):
    for name, record in records.items():
        Path(f"{name}.timing.json").write_text(json.dumps(record))
    with patch.object(sys, "argv", ["mpiinfer", "report", *map(str, words)]):
        text, status = main._run(SingleProcess(), Stopwatch())
    return " ".join(text.split()), status


def checked(new, old=None, limit=10):
    baseline = ["--baseline", "old.timing.json"] if old else []
    return run("new.timing.json", *baseline, "--max-slowdown", limit, new=new, old=old)


def test_a_gpu_below_the_median_of_its_kind_fails_and_is_named():
    text, status = checked(cluster({3: 1.25}))
    slow = f"node1, GPU 1 (Card) at {pci_id(1)}, rank 3"
    assert f"Slow {slow}: 1.04 M/s is 20.0% below the median of its kind, 1.30 M/s" in text
    assert (text.endswith(f"FAILED new: more than 10% slower: {slow}"), status) == (True, 1)
    text, status = checked(cluster({3: 1.25}), limit="20%")
    assert status == 0
    assert (
        f"Passed new: 4 devices, and nothing is more than 20% slower. The nearest is {slow}" in text
    )


def test_a_slower_model_of_gpu_is_no_fault_and_a_lone_one_is_not_checked():
    record = cluster({2: 3, 3: 3})
    for rank in record["ranks"][2:]:
        rank["gpu"]["name"] = "Small"
    assert checked(record)[1] == 0
    record["ranks"][3]["gpu"]["name"] = "Smaller"
    assert re.search("Unchecked node1, GPU 0 .*; node1, GPU 1 .* Passed", checked(record)[0])


def test_a_check_that_could_not_fail_is_refused():
    with pytest.raises(
        InputError, match=r"new.timing.json: no two .* nothing to compare; give --baseline"
    ):
        checked(record_of(1))
    with pytest.raises(InputError, match="json: it is its own baseline"):
        checked(cluster(), cluster())


def test_ranks_that_share_a_gpu_count_as_that_gpu():
    record = record_of(1, [{}] * 2, 3)
    for rank in record["ranks"][::2]:
        slow_down(rank, 2)
    assert "Passed new: 2 devices" in checked(totalled(record))[0]


def test_a_rank_that_fell_back_to_the_cpu_fails():
    record = cluster({1: 50})
    record["ranks"][1] |= {"gpu": None, "backend": "cpu", "device": "CPU, 8 threads"}
    record["ranks"][1]["fallback_reason"] = "GPU 1 failed"
    text, status = checked(record)
    assert "No GPU node0, rank 1: GPU 1 failed" in text
    assert (text.endswith("FAILED new: no GPU: node0, rank 1"), status) == (True, 1)


@pytest.mark.parametrize(
    "fault", [{"cards": [{"fault": "claim"}] * 2}, {"cuda_error": 35}], ids=["claim", "driver"]
)
def test_a_host_whose_gpus_are_all_dead_fails(job, files, machine, fault):
    machine(**fault)
    job.run(*files, 50, "--wait", 0, ranks=2, gpus="stand-in")
    text, status = run(job.folder, "--max-slowdown", 99)
    assert (bool(re.search("FAILED results: no GPU: .*, ranks? 0", text)), status) == (True, 1)
    job.run(*files, 50, "--device", "cpu", ranks=2, gpus="stand-in")
    assert run(job.folder, "--max-slowdown", 99)[1] == 0


def test_a_pass_says_what_it_could_not_see():
    text, status = checked(cluster(dict.fromkeys(range(3), 2)))
    assert ("Uneven the median Card is 50.0% below node1, GPU 1" in text, status) == (True, 0)
    text, status = run(".", "--max-slowdown", 10, new=cluster(), old=cluster())
    assert "Unchecked the runs were not held to one another; give --baseline" in text


def test_a_cluster_that_is_slower_all_over_fails_only_against_its_baseline():
    slower = cluster(dict.fromkeys(range(4), 1.25))
    assert checked(slower)[1] == checked(cluster(), slower)[1] == 0
    text, status = checked(slower, cluster())
    assert (status, text.count("20.0% below its own in old")) == (1, 4)
    assert "Slow the total: 4.16 M/s is 20.0% below that of old, 5.20 M/s" in text


@given(st.permutations(range(4)), st.booleans(), st.booleans())
def test_devices_are_matched_by_identity_whatever_their_ranks(numbers, has_uuids, had_uuids):
    """All are of different kinds and speeds, so only a GPU's own past can pass it."""

    def scene(slow, uuids):
        record = cluster(slow, has_uuids=uuids)
        for rank in record["ranks"]:
            rank["gpu"]["name"] += str(rank["rank"])
        return record

    speeds = {1: 2, 2: 4, 3: 8}
    old = Run("old", from_json(scene(speeds, had_uuids)))
    same, slower = (renumbered(scene(speeds | s, has_uuids), numbers) for s in ({}, {1: 2.5}))
    assert check_slowdown(Run("new", from_json(same)), old, 1)[1]
    remarks, has_passed = check_slowdown(Run("new", from_json(slower)), old, 1)
    (slow,) = (text for label, text in remarks if label == "Slow")
    assert slow.startswith(
        f"node0, GPU 1 (Card) at {pci_id(1)}, rank {numbers[1]}: 520.00 k/s is 20"
    )
    assert not has_passed


def test_a_gpu_is_followed_to_another_host_and_a_new_one_is_not_taken_for_it():
    old, new = cluster({0: 1.05}), cluster({2: 1.05})
    first, second = (host["gpus"][0] for host in new["hosts"])
    first["uuid"], second["uuid"] = "GPU-new", first["uuid"]
    text, _ = checked(new, old, limit=1)
    assert "its own" not in text
    assert f"New not in old: node0, GPU 0 (Card) at {pci_id(0)}, rank 0" in text
    assert f"Missing only in old: node1, GPU 0 (Card) at {pci_id(0)}, rank 2" in text


def test_a_lost_host_fails_the_total():
    text, status = checked(cluster(hosts=1), cluster())
    assert re.search("Slow the total: .* 50.0% .* Missing .* Ranks 2, against 4 in old", text)
    assert status == 1


@pytest.mark.parametrize(
    ("change", "difference"),
    [
        ({"widths": [225, 52]}, "another network"),
        ({"model_digest": "b"}, "another model"),
        ({"inputs_digest": "b"}, "other inputs"),
        ({"emit": "scores"}, "another --emit"),
        ({"precision": "fp16", "precision_asked": "fp16"}, "another -*precision"),
    ],
)
def test_other_work_is_named_and_gets_no_pass_or_fail(change, difference):
    old = cluster() | {"model_digest": "a", "inputs_digest": "a"}
    with pytest.raises(InputError, match=f"new.timing.json: other work .* old.*{difference}"):
        checked(old | change, old)
    text, status = run("new.timing.json", "--baseline", "old.timing.json")
    assert (bool(re.search(f"Unlike it new: {difference}", text)), status) == (True, 0)


def test_a_run_that_lost_its_gpus_or_its_precision_fails_and_is_not_refused():
    old = cluster() | {"precision": "fp16", "precision_asked": "fp16"}
    assert checked(STORED | {"precision_asked": "fp16"}, old)[1] == 1


def test_a_released_record_serves_as_a_baseline_wherever_its_files_lay():
    new = STORED | {"input_path": "/opt/tensors", "inputs_digest": "a", "model_digest": "a"}
    text, status = checked(new, STORED, limit=50)
    assert (status, "Unlike" in text, "Noisy new, old" in text) == (0, False, True)
    assert "Unsure new: its files have other paths" in text
    with pytest.raises(InputError, match="another model"):
        checked(new | {"model": "other.txt"}, STORED)
    with pytest.raises(InputError, match="other inputs"):
        checked(new | {"inputs": 53}, STORED)


def test_a_folder_s_baseline_is_its_earliest_run_and_not_its_first_name():
    after = cluster(dict.fromkeys(range(4), 1.39)) | {"started": "2026-03-02T08:00:00.000+00:00"}
    before = cluster() | {"started": "2026-03-02T08:30:00+01:00"}
    text, _ = run(".", after=after, before=before)
    assert "after 4 3.74 M 0.72 72% " in text
    assert "Baseline before, started 2026-03-02 07:30:00 UTC." in text
    text, _ = run("after.timing.json", "before.timing.json")
    assert re.search("Baseline after, .* It is newer than before; mpiinfer report --baseline", text)
    text, _ = run(".", "--baseline", "after.timing.json")
    assert (text.count("compute"), "before 4 5.20 M 1.39 139% " in text) == (2, True)

    run(".", after=cluster({0: 2}), before=cluster())  # as an earlier release wrote them
    os.utime("before.timing.json", (0, 0))
    assert "Baseline before." in run(".")[0]


def test_each_of_several_runs_is_checked_and_the_page_has_the_outcome():
    words = (".", "--baseline", "old.timing.json", "--max-slowdown", "5", "--html")
    text, status = run(*words, old=cluster(), monday=cluster({0: 2}), tuesday=cluster({0: 1.01}))
    assert (status, re.findall(r"(FAILED|Passed) (\w+)", text)) == (
        1,
        [("Passed", "tuesday"), ("FAILED", "monday")],
    )
    assert "<dt>FAILED</dt>" in Path("report.html").read_text()
    with pytest.raises(InputError, match="its own baseline"):
        run("old.timing.json", *words[1:5])


@pytest.mark.parametrize(
    ("words", "complaint"),
    [
        (["--max-slowdown", "100"], "give a percentage below 100"),
        (["--max-slowdown=-5"], "--max-slowdown is '-5'"),
        (["--max-slowdown", "nan"], "--max-slowdown is 'nan'"),
        (["--baseline", "."], "holds several records"),
        (["--baseline", "gone.json"], "gone.json: cannot read it"),
        (["--baseline", "idle.timing.json"], "idle.timing.json: its job computed nothing"),
        (["idle.timing.json", "--max-slowdown", "5"], "idle.timing.json: its job computed nothing"),
    ],
)
def test_bad_usage(words, complaint):
    idle = cluster() | {"inferences": 0, "inferences_per_second": 0.0}
    with pytest.raises(InputError, match=complaint):
        run("new.timing.json", *words, new=cluster(), idle=idle)


def test_real_records_through_the_command(job, files):
    job.run(*files, 50, "-o", "old.csv", ranks=2)
    (job.folder / "copy").mkdir()
    for name in files:
        (job.folder / "copy" / name).write_bytes(job.read(name))
    job.run(*(f"copy/{name}" for name in files), 90, "-o", "new.csv", ranks=2)
    new = job.record("new.timing.json")
    slow_down(new["ranks"][1], 1e6)
    (job.folder / "new.timing.json").write_text(json.dumps(totalled(new)))
    words = ("report", "new.timing.json", "--baseline", "old.timing.json", "--max-slowdown", 99.9)
    done = job.finish(job.start(*words))
    assert (done.returncode, done.stderr) == (1, "")
    assert re.search(r"FAILED .*, rank 1", " ".join(done.stdout.split()))
    assert max(map(len, done.stdout.splitlines())) <= 80

    (job.folder / "model.txt").write_text(model_text(random_network((33, 20, 3), seed=1)))
    job.run(*files, 50, "-o", "new.csv")
    assert "(another model)" in job.fail(*words, status=2)
    assert "Passed" in job.run("report", STORED_PATH, "--max-slowdown", 30)
