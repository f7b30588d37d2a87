"""Whatever ends a job, `--resume` gives the bytes of one that ran through."""

import json
import os
import random
import shutil
import signal
from pathlib import Path

import numpy as np
import pyarrow.parquet as pq
import pytest

from mpiinfer.model.network import classifier
from tests.support import faults
from tests.support.bf16 import emulating_library
from tests.support.commands import calling
from tests.support.networks import model_text, random_network, random_rows
from tests.support.tables import save

NETWORK, ROWS = random_network((5, 20, 3)), random_rows(600, 5)
ROWS[::100, 0] = np.nan


def killed_at(number, **options):
    return calling(faults.writing.kill_at_step, number, **options)


class Scene:
    """A job, and what it gives when nothing interrupts it."""

    def __init__(self, job, suffix="csv", inputs="rows.npy", more=()):
        self.job, self.output = job, f"out.{suffix}"
        model, _ = job.files(NETWORK, ROWS)
        save(job.folder / inputs, ROWS, id=[f"u{n}" for n in range(len(ROWS))])
        self.words = (model, inputs, "--emit", "scores", "-o", self.output, *more)
        job.run(*self.words)
        self.expected, self.names = job.read(self.output), set(job.folder.iterdir())
        (job.folder / self.output).write_text("earlier")

    def interrupt(self, *words, **launch):
        done = self.job.finish(self.job.start(*self.words, *words, **launch))
        self.job.assert_no_process_is_left()
        assert done.returncode != 0, done.stderr
        assert self.job.read(self.output) in (b"earlier", self.expected)
        return done.stderr

    def pause(self, *words, **launch):
        program = calling(faults.writing.pause_after_100_rows)
        process = self.job.start(*self.words, *words, program=program, **launch)
        self.job.wait_for("paused", process)
        self.names |= {self.job.folder / "paused"}
        return process

    def kept_rows(self):
        journals = (
            path.read_text().split("\n")[:-1] for path in self.job.folder.glob(".*/journal")
        )
        return sum(json.loads(line).get("rows", 0) for lines in journals for line in lines)

    def resume(self, ranks=None, kept=None):
        kept = self.kept_rows() if kept is None else kept
        report = self.job.run(*self.words, "--resume", ranks=ranks)
        assert self.job.read(self.output) == self.expected
        assert set(self.job.folder.iterdir()) == self.names
        record = self.job.record("out.timing.json")
        assert record["invalid_rows"] == 6
        if "nothing to resume" not in report:
            assert (record["resumed_rows"], record["inferences"]) == (kept, len(ROWS) - kept)
        return report


@pytest.mark.exhaustive
@pytest.mark.parametrize(
    ("suffix", "inputs", "more"),
    [
        ("npy", "rows.npy", ()),
        ("csv", "rows.csv", ("--keep", "id")),
        ("parquet", "rows.parquet", ("--keep", "id")),
    ],
)
def test_kills_at_random_points_on_any_rank_count(job, suffix, inputs, more):
    scene, rng = Scene(job, suffix, inputs, more), random.Random(suffix)
    for ranks in (3, 2):
        program = killed_at(rng.randint(2, 4), rank=rng.randrange(ranks))
        scene.interrupt("--resume", ranks=ranks, program=program)
    scene.interrupt("--resume", program=killed_at(rng.randint(4, 8)))
    assert scene.kept_rows() > 0
    assert "were finished before" in scene.resume(ranks=rng.randint(2, 4))


@pytest.mark.exhaustive
@pytest.mark.parametrize(("suffix", "steps"), [("npy", 5), ("csv", 6)])
def test_a_kill_at_each_step_from_the_final_rename_on(job, suffix, steps):
    scene = Scene(job, suffix)
    for number in range(1, steps + 1):
        (job.folder / scene.output).write_text("earlier")
        scene.interrupt(program=killed_at(number, only_final_steps=True))
        assert (job.read(scene.output) == b"earlier") == (number == 1)
        assert ("nothing to resume" in scene.resume()) == (number > 1)


def test_a_schedulers_sigterm(job):
    scene = Scene(job)
    process = scene.pause(ranks=2)
    process.send_signal(signal.SIGTERM)
    message = job.finish(process).stderr
    job.assert_no_process_is_left()
    assert f"interrupted. {scene.kept_rows()} of 600 rows are kept" in message
    assert scene.kept_rows() >= 100
    assert "nothing to resume" not in scene.resume(ranks=3)
    scene.interrupt("--emit", "labels", program=killed_at(9))
    assert "out.csv is complete" in job.run(*scene.words, "--resume")
    assert scene.kept_rows() > 0  # of that other job


@pytest.mark.parametrize("when", ["writing", "joining"])
def test_a_full_disk(job, when):
    scene = Scene(job)
    small_disk = calling(faults.writing.fill_the_disk, when, 9000)
    (message,) = scene.interrupt(ranks=2, program=small_disk).splitlines()
    assert "out.csv: writing failed" in message
    assert message.endswith(f". {scene.kept_rows()} of 600 rows are kept for --resume")
    assert (scene.kept_rows() == 600) == (when == "joining")
    scene.resume()


def test_what_changed_is_refused_and_the_work_is_kept(job, machine):
    scene = Scene(job)
    scene.interrupt(program=killed_at(9))
    (job.folder / "other.txt").write_text(model_text(random_network((5, 20, 3), seed=1)))
    (job.folder / "names.txt").write_text("a\nb\nc\n")
    scene.names |= {job.folder / "other.txt", job.folder / "names.txt"}

    def refusal(*words, **options):
        done = job.finish(job.start(*words, "--resume", **options))
        assert (done.returncode, job.read("out.csv")) == (2, b"earlier")
        return done.stderr

    assert "out.csv: the model changed" in refusal("other.txt", *scene.words[1:])
    assert "--precision (then fp32) changed" in refusal(*scene.words, "--precision", "bf16")
    assert "the labels changed" in refusal(*scene.words, "--labels", "names.txt")
    machine(cards=[{}])
    assert "ran on a CPU in fp32, and this one on a GPU" in refusal(*scene.words, gpus="stand-in")
    date = (job.folder / "rows.npy").stat().st_mtime_ns
    os.utime(job.folder / "rows.npy")
    assert "the inputs changed" in refusal(*scene.words)
    os.utime(job.folder / "rows.npy", ns=(date, date))
    (journal,) = job.folder.glob(".*/journal")
    journal.write_text((text := journal.read_text()).replace('"format": 1', '"format": 2'))
    assert "a later release wrote it" in refusal(*scene.words)
    journal.write_text(text)
    scene.resume()


def test_a_job_that_forgot_resume_loses_nothing(job):
    scene = Scene(job)
    scene.interrupt(program=killed_at(21))
    kept = scene.kept_rows()
    assert f"an interrupted job finished {kept} rows" in scene.interrupt(program=killed_at(6))
    scene.resume(kept=kept)


def test_two_jobs_aimed_at_one_output(job):
    scene = Scene(job)
    first = scene.pause()
    impatient = calling(faults.sizes.wait_for_no_lock)
    refused = job.finish(job.start(*scene.words, "--resume", program=impatient))
    assert (refused.returncode, "still running" in refused.stderr) == (2, True)
    second = job.finish(job.start(*scene.words, "--emit", "labels"))
    assert (second.returncode, job.read("out.csv")[:10]) == (0, b"row,label\n")
    assert "another job is writing it too" in second.stderr
    (job.folder / "go").touch()
    assert (job.finish(first).returncode, job.read("out.csv")) == (0, scene.expected)
    assert not list(job.folder.glob(".*"))


def test_no_result_is_kept_of_a_device_that_contradicts_itself(job):
    scene = Scene(job)
    flaky = calling(faults.devices.flip_a_scored_bit, [500])
    assert "checksum mismatch" in scene.interrupt(ranks=2, program=flaky)
    assert 0 < scene.kept_rows() <= 300
    (journal,) = job.folder.glob(".*/journal")
    assert max(json.loads(line).get("start", 0) for line in journal.read_text().splitlines()) < 300
    scene.resume()


@pytest.mark.parametrize(("rows", "kept"), [([500], 300), ([200, 500], 0)])
def test_a_mismatch_that_comes_as_the_root_fails_is_still_heeded(job, rows, kept):
    """The root is interrupted, or has a mismatch of its own."""
    scene = Scene(job)
    program = calling(
        faults.devices.hide_a_mismatch_until_the_root_fails, rows, is_interrupted=kept > 0
    )
    assert "checksum mismatch" in scene.interrupt(ranks=2, program=program)
    assert scene.kept_rows() == kept


def test_a_job_that_asked_for_bf16_and_got_fp32_resumes_in_fp32(job):
    """As one did on any CPU before bf16 ran there, or on a host without the instructions."""
    scene, bf16 = Scene(job), ("--precision", "bf16")
    scene.interrupt(
        *bf16,
        program=calling(
            faults.surroundings.together,
            ["surroundings.offer_no_bf16"],
            ["writing.kill_at_step", 9],
        ),
    )
    kept, on_amx = (
        scene.kept_rows(),
        calling(faults.surroundings.emulate_bf16, emulating_library(), "amx"),
    )
    report = job.run(*scene.words, *bf16, "--resume", ranks=2, program=on_amx)
    assert "computing in fp32: the interrupted job did" in " ".join(report.split())
    assert job.record("out.timing.json")["resumed_rows"] == kept > 0
    assert job.read(scene.output) == scene.expected


def test_a_job_in_bf16_resumes_in_bf16_and_not_on_a_cpu_without_it(job):
    scene, amx = Scene(job), ["surroundings.emulate_bf16", emulating_library(), "amx"]
    words, in_fp32 = (*scene.words, "--precision", "bf16"), scene.expected
    job.run(*words, program=calling(faults.surroundings.together, amx))
    scene.expected = job.read(scene.output)
    scene.interrupt(
        *words[-2:], program=calling(faults.surroundings.together, amx, ["writing.kill_at_step", 9])
    )
    refused = job.finish(
        job.start(*words, "--resume", program=calling(faults.surroundings.offer_no_bf16))
    )
    assert refused.returncode == 2
    assert "ran on a CPU in bf16, and this one on a CPU in fp32" in refused.stderr
    assert "finished before" in job.run(
        *words, "--resume", program=calling(faults.surroundings.together, amx)
    )
    assert job.read(scene.output) == scene.expected != in_fp32


def test_a_wide_network_that_fell_back_to_fp32_on_a_gpu_resumes_in_fp32(job, machine):
    machine(cards=[{"capability": 75}])
    words = (*job.files(random_network((5, 1100, 3)), ROWS[:9]), "--precision", "fp16")
    full_disk = calling(faults.writing.fill_the_disk, "joining", 10)
    assert job.finish(job.start(*words, program=full_disk, gpus="stand-in")).returncode == 1
    machine(cards=[{}])
    job.run(*words, "--resume", gpus="stand-in")
    assert (job.record()["precision"], job.record()["resumed_rows"]) == ("fp32", 9)


def test_several_iterations_run_whole(job, files):
    assert "several iterations are one measurement" in job.run(*files, 2, "--resume")


def test_state_in_format_1(job):
    """As released. Never edit that folder: it stands for what users have stored."""
    shutil.copytree(Path(__file__).with_name("resume-format-1"), job.folder, dirs_exist_ok=True)
    os.utime(job.folder / "rows.csv", (10**9, 10**9))
    for suffix, keep in (("csv", ["--keep", "id"]), ("parquet", ["--keep", "id"]), ("npy", [])):
        words = ("--columns", "a,b", "--truth", "y", "-o", f"out.{suffix}", "--resume", *keep)
        job.run("model.txt", "rows.csv", *words)
        record = job.record("out.timing.json")
        assert (record["resumed_rows"], record["invalid_rows"], record["accuracy"]) == (2, 1, 0.75)
    assert job.read("out.csv") == b"row,id,label\n0,u,1\n1,v,\n2,w,0\n3,x,1\n"
    assert np.load(job.folder / "out.npy").tolist() == [1, -1, 0, 1]
    expected = {"row": [0, 1, 2, 3], "id": [*"uvwx"], "label": ["1", None, "0", "1"]}
    assert pq.read_table(job.folder / "out.parquet").to_pydict() == expected


def test_the_names_in_resume_state_are_those_of_format_1(job, machine):
    """A later release compares these keys, words and digests with its own."""
    np.savez(job.folder / "model.npz", **{"a.weight": np.eye(2), "b.weight": np.ones((3, 2))})
    (job.folder / "rows.csv").write_text("id,a,b,y\n" + "u,1,2,0\n" * 100)
    os.utime(job.folder / "rows.csv", (10**9, 10**9))
    options = {"--activation": "tanh", "--layers": "a,b", "--layout": "out-in"}
    options |= {"--columns": ["a", "b"], "--keep": ["id"], "--header": "yes"}
    options |= {"--empty-rows": "skip", "--emit": "scores", "--precision": "fp16"}
    words = [f"{k}={','.join(v) if isinstance(v, list) else v}" for k, v in options.items()]
    for gpus, device in (("none", "a CPU in fp32"), ("stand-in", "a GPU in fp16")):
        launch = {"program": calling(faults.writing.fill_the_disk, "joining", 10), "gpus": gpus}
        job.finish(job.start("model.npz", "rows.csv", "--truth", "y", *words, **launch))
        (journal,) = job.folder.glob(".*/journal")
        head, devices, piece, *_ = map(json.loads, journal.read_text().splitlines())
        shutil.rmtree(journal.parent)
        digests = {name: head["job"][name] for name in ("the model", "the inputs", "the labels")}
        expected = digests | {"--truth": "y", "ITERATIONS": 1} | options
        assert list(head["job"].items()) == list(expected.items())
        assert digests["the inputs"].startswith("d1364bf5a4354f23")
        assert digests["the labels"].startswith("66c20cd6a318de86")
        assert devices["devices"][0][0] == device
        assert " ".join(piece) == "start rows invalid labelled correct crc at size"


def test_the_fingerprint_of_a_piped_model_is_that_of_format_1():
    layer = np.eye(2, dtype=np.float32), np.ones(2, np.float32)
    assert classifier([layer, layer], ("a", "b")).digest()[:16] == "1e64f21539187625"
