import csv
import json
import shlex
import shutil
import signal
import sys
from pathlib import Path

import pytest

from mpiinfer.errors import DeviceError
from mpiinfer.sweep import run
from mpiinfer.sweep.run import run_command
from tests.support.commands import ENDLESS, command
from tests.support.machine import BUSY, discovery_of
from tools.scaling_plan import rank_counts

NOTE = "import sys; print(*sys.argv[1:], file=open('ran', 'a'))"


def note(*words):
    return [sys.executable, "-c", NOTE, *words]


def plan(job, **rows):
    with (job.folder / "plan.csv").open("w") as file:
        csv.writer(file).writerows((label, shlex.join(words)) for label, words in rows.items())


def sweep(job, *words, **options):
    done = job.finish(job.start("sweep", "plan.csv", *words, **options))
    return done.returncode, " ".join(done.stdout.split()), done.stderr


def test_it_goes_on_past_failures_and_then_runs_only_those(job, files):
    rows = {
        "one": command(*files, 9),
        "bad": command(files[0], "later.npy"),
        "../2 <ranks>": command(*files, 9, "--report", "own.json", ranks=2),
        "text": note("$HOME", ";", "touch", "x", ">", "y"),
        "lost": ["./later"],
    }
    plan(job, **rows)
    status, summary, log = sweep(job)
    assert status == 1
    assert " one 1 " in summary
    assert " ../2 <ranks> 2 " in summary
    assert "Failed bad: exit status 2, later.npy: " in summary
    assert "Failed lost: cannot start './later'" in summary
    assert "No record text: " in summary
    assert "no shell is used, so '$HOME' goes" in log
    assert job.read("ran") == b"$HOME ; touch x > y\n"
    assert b"Verdict" in job.read("plan-runs/one.log")
    (copy,) = job.folder.glob("plan-runs/2_ranks*.timing.json")
    assert job.record(copy) == job.record("own.json") | {"label": "../2 <ranks>"}

    first = job.read("plan-runs/one.timing.json")
    shutil.copy(job.folder / files[1], job.folder / "later.npy")
    (job.folder / "later").symlink_to(shutil.which("true"))
    status, summary, log = sweep(job)
    assert (status, log.count("skipped"), log.count("running")) == (0, 3, 2)
    assert "5 of 5 rows finished" in summary
    assert job.read("plan-runs/one.timing.json") == first
    assert job.read("ran").count(b"\n") == 1
    assert "../2 <ranks>" in job.run("report", "plan-runs")

    plan(job, one=["false"])  # a changed command runs again, and the old figures are not its
    status, summary, _ = sweep(job)
    assert (status, "Failed one: exit status 1;" in summary) == (1, True)
    assert f"Left out in the folder, but of no row: {copy.name}, bad.timing.json" in summary
    sweep(job)
    assert job.read("plan-runs/one.timing.json.old") == first
    assert b"Verdict" in job.read("plan-runs/one.log.old")


def test_a_row_runs_again_once_its_model_or_inputs_have_changed(job, files):
    plan(job, a=command(*files), b=command(*files, "--emit", "scores"))
    assert [sweep(job)[2].count("running") for _ in range(2)] == [2, 0]
    for name in files:
        (job.folder / name).write_bytes(job.read(name))
        assert sweep(job)[2].count("running") == 2


def test_a_row_with_nothing_to_resume_does_not_take_another_s_record(job, files):
    plan(job, a=command(*files, "--resume"), b=command(*files, "--resume", "--threads", 1))
    assert "No record b: " in sweep(job)[1]


def test_a_launcher_s_help_text_is_quoted_from_its_start(tmp_path):
    script = "printf '%s\\n' ------ 'Not enough' slots. 'Use fewer.' ------; exit 3"
    assert (
        run_command(["sh", "-c", script], {}, tmp_path / "log")
        == "exit status 3, Not enough slots."
    )


def test_nothing_runs_from_a_malformed_plan_or_under_a_launcher(job):
    plan(job, good=note("ran"), empty=[])
    assert "plan.csv, line 2: 'empty' has no command" in job.fail("sweep", "plan.csv", status=2)
    assert "with no launcher" in job.fail("sweep", "plan.csv", status=2, ranks=2)


def test_a_signal_ends_the_job_too_and_a_second_sweep_is_refused(job, files):
    script = shlex.join(command(*files, ENDLESS, ranks=2)) + "; echo over"
    plan(job, first=note("first"), long=["sh", "-c", script], last=note("last"))
    process = job.start("sweep", "plan.csv", "-o", "a/b")
    job.wait_for("a/b/long.log", process)
    status, _, log = sweep(job, "-o", "a/b")
    assert (status, "another sweep is using it" in log) == (2, True)
    process.send_signal(signal.SIGTERM)
    done = job.finish(process)
    assert (done.returncode, "mpiinfer: interrupted" in done.stderr) == (1, True)
    job.assert_no_process_is_left()
    assert [path.name for path in job.folder.glob("a/b/*.done")] == ["first.done"]
    assert job.read("ran") == b"first\n"


def test_a_released_sweep_is_still_finished(job):
    shutil.copytree(Path(__file__).with_name("format-1"), job.folder, dirs_exist_ok=True)
    status, summary, log = sweep(job)
    assert (status, log.count("skipped")) == (0, 2)
    assert "two ranks 2 " in summary


def test_each_command_is_shown_only_its_idle_gpus(job, machine):
    machine(cards=[BUSY, {}, BUSY, {}, {}])
    plan(job, shown=["printenv", "CUDA_VISIBLE_DEVICES"])
    assert sweep(job, "--idle-gpus", 2, gpus="stand-in")[0] == 0
    assert job.read("plan-runs/shown.log").endswith(b"\n1,3\n")
    assert json.loads(job.read("plan-runs/shown.done"))["command"][0] == "printenv"
    assert not machine.attempts()


def test_it_waits_for_busy_gpus_but_not_for_missing_ones(monkeypatch):
    busy, said = {"utilisation": 90}, []
    looks = iter([[busy, busy, {}], [busy, busy, {}], [{}, busy, {}], [busy, busy, {}]])
    monkeypatch.setattr(run, "discover_gpus", lambda: discovery_of(next(looks)))
    monkeypatch.setattr(run, "RETRY_SECONDS", 0)
    assert run.await_idle_gpus(2, said.append) == "0,2"
    (message,) = said
    assert message.startswith("waiting for 2 idle GPUs")
    with pytest.raises(DeviceError, match="has 3 GPUs that could become idle"):
        run.await_idle_gpus(4, said.append)


def test_scaling_doubles_the_ranks_up_to_all():
    assert [rank_counts(most) for most in (1, 6, 8)] == [[1], [1, 2, 4, 6], [1, 2, 4, 8]]
