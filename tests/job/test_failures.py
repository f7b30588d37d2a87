"""Every failure gives one message, ends all ranks and leaves earlier results alone."""

import signal
import time

import pytest

from tests.support.commands import with_patch
from tests.support.networks import model_text, random_network, random_rows

NETWORK = random_network((33, 20, 3))
ENDLESS = 10**15  # iterations: a job that is not stopped fails the test by its time limit


@pytest.fixture
def files(job):
    (job.folder / "results.csv").write_text("earlier")
    return job.files(NETWORK, random_rows(10, 33))


def in_the_timed_pass(statement):
    """The command, with `statement` run after each timed slice. It may change `done`."""
    return with_patch(
        "from mpiinfer.engines.cpu import CpuBackend, Pass\n"
        "run = CpuBackend.run\n"
        "def patched(self, held, first, count, emit, out):\n"
        "    done = run(self, held, first, count, emit, out)\n"
        "    if out is None:\n"
        f"        {statement}\n"
        "    return done\n"
        "CpuBackend.run = patched"
    )


@pytest.mark.parametrize(
    ("words", "complaint"),
    [
        (["0"], "ITERATIONS is '0'"),
        ([2**63 // 10 + 1], "past the limit"),
        ([ENDLESS, "--frobnicate"], "unrecognized arguments: --frobnicate"),
        ([ENDLESS, "-o", "missing/results.csv"], "cannot write there (No such file"),
        ([ENDLESS, "-o", "/proc/results.csv"], "cannot write there"),
        ([ENDLESS, "--report", "."], "not an ordinary file"),
        ([ENDLESS, "--report", "results.csv"], "named for the results too"),
        ([ENDLESS, "-o", "results.xlsx"], "use .csv or .npy"),
        ([ENDLESS, "-o", "./rows.npy"], "one of the job's inputs"),
        ([ENDLESS, "--labels", "model.txt"], "holds 8 labels, but the model has 3"),
        ([ENDLESS, "--labels", "\x1b[2J"], r"\x1b[2J: cannot read it"),
    ],
)
def test_bad_usage_is_refused_before_the_work(job, files, words, complaint):
    assert complaint in job.fail(*files, *words, status=2, ranks=2)


def test_a_bad_tensor_that_only_the_last_rank_reads(job, files):
    (job.folder / "tensors").mkdir()
    for number, width in enumerate((33, 33, 32)):
        (job.folder / "tensors" / f"{number}out.txt").write_text("1," * width)
    message = job.fail(files[0], "tensors", status=2, ranks=3)
    assert "2out.txt: holds 32 values, but the model takes 33" in message


def test_swapped_arguments(job, files):
    assert "give the weights file first" in job.fail(*reversed(files), status=2)


def test_no_message_is_left_unread_when_one_arrives_as_the_root_stops(job, files):
    late_data = with_patch(
        "import mpiinfer.job.world as world\n"
        "stop, take = world.MpiWorld.stop, world.MpiWorld._take\n"
        "def checked(self, *arguments):\n"
        "    if rank: time.sleep(0.2 * rank); self.send('late')\n"
        "    status = stop(self, *arguments)\n"
        "    assert not self._comm.iprobe()\n"
        "    return status\n"
        "world.MpiWorld.stop = checked\n"
        "def slow_after_an_alarm(self, tag):\n"
        "    value = take(self, tag)\n"
        "    for _ in range(40 if self._stopped and not rank else 0):\n"
        "        time.sleep(0.01); self._comm.iprobe(tag=99)  # lets MPI make progress\n"
        "    return value\n"
        "world.MpiWorld._take = slow_after_an_alarm"
    )
    job.fail(*files, "-o", "missing/results.csv", status=2, ranks=3, program=late_data)


def test_a_truncated_model_on_every_rank(job, files):
    (job.folder / "model.txt").write_text(model_text(NETWORK)[:-400])
    assert "cut short" in job.fail(*files, status=2, ranks=4)


def test_ranks_that_see_different_weights(job, files):
    (job.folder / "other.txt").write_text(model_text(random_network((33, 20, 3), seed=1)))
    swap = with_patch("if rank == 1: sys.argv[1] = 'other.txt'")
    assert "different weights on rank 1" in job.fail(*files, status=2, ranks=2, program=swap)


def test_rows_past_the_memory_of_the_host(job, files):
    small_host = with_patch(
        "from mpiinfer.job import preflight; preflight.memory_bytes = lambda: 8"
    )
    assert "split the inputs" in job.fail(*files, status=2, program=small_host)


def test_device_gpu_with_none(job, files):
    assert "no usable GPU" in job.fail(*files, "--device", "gpu", status=1, ranks=3)


@pytest.mark.parametrize("failing", ["rank == 0", "rank == 2", "rank > 0", "True"])
def test_an_exception_in_the_middle_of_the_work(job, files, failing):
    program = in_the_timed_pass(f"if {failing}: raise OSError('fan fell off')")
    assert "fan fell off" in job.fail(*files, ENDLESS, status=1, ranks=3, program=program)


@pytest.mark.parametrize("stuck", [0, 1])
def test_a_failure_while_another_rank_is_stuck(job, files, stuck):
    program = in_the_timed_pass(f"time.sleep(999) if rank == {stuck} else 1 / 0")
    assert "ZeroDivisionError" in job.fail(*files, ENDLESS, status=1, ranks=3, program=program)


@pytest.mark.parametrize("root_delay", [3.7, 999])
def test_many_failures_while_the_root_is_busy(job, files, root_delay):
    program = in_the_timed_pass(f"time.sleep({root_delay}) if rank < 4 else 1 / 0")
    assert "ZeroDivisionError" in job.fail(*files, ENDLESS, status=1, ranks=8, program=program)


def test_an_interrupt_while_the_ranks_join_up(job, files):
    program = with_patch(
        "import mpiinfer.job.world as world; meet = world._meet_on_host\n"
        "def interrupted(*arguments):\n"
        "    if rank == 1: os.kill(os.getpid(), 2)\n"
        "    return meet(*arguments)\n"
        "world._meet_on_host = interrupted"
    )
    assert "interrupted" in job.fail(*files, ENDLESS, status=1, ranks=2, program=program)


def test_a_log_on_a_full_disk_keeps_the_results(job, files):
    program = with_patch("os.dup2(os.open('/dev/full', os.O_WRONLY), 1)")
    done = job.finish(job.start(*files, program=program))
    (message,) = done.stderr.splitlines()
    assert (done.returncode, job.read()[:9]) == (1, b"row,label")
    assert "cannot print the report" in message


def test_a_wrong_timed_result_fails_the_run(job, files):
    program = in_the_timed_pass("if rank == 1: done = Pass(done.checksum ^ 1, done.seconds)")
    message = job.fail(*files, 5, status=1, ranks=2, program=program)
    assert "checksum mismatch" in message
    assert "rank 1" in message


def test_a_full_disk_while_ranks_are_still_sending(job, files):
    job.files(NETWORK, random_rows(100_000, 33))
    small_disk = with_patch(
        "import resource, mpiinfer.job.run as run; write = run.write_results\n"
        "def limited(*arguments):\n"
        "    resource.setrlimit(resource.RLIMIT_FSIZE, (4096, 4096)); write(*arguments)\n"
        "run.write_results = limited"
    )
    message = job.fail(*files, status=1, ranks=3, program=small_disk)
    assert "results.csv: writing failed" in message


def test_a_killed_rank(job, files):
    program = in_the_timed_pass("if rank == 1: os.kill(os.getpid(), 9)")
    assert job.finish(job.start(*files, ENDLESS, ranks=2, program=program)).returncode != 0
    assert job.read() == b"earlier"


@pytest.mark.parametrize(
    ("ranks", "number"), [(2, signal.SIGINT), (None, signal.SIGTERM), (None, signal.SIGHUP)]
)
def test_an_interrupt(job, files, ranks, number):
    program = in_the_timed_pass("open('started', 'w').close()")
    process = job.start(*files, ENDLESS, ranks=ranks, program=program)
    while not (job.folder / "started").exists() and process.poll() is None:
        time.sleep(0.05)
    process.send_signal(number)
    done = job.finish(process)
    assert done.returncode != 0
    assert done.stderr.count("mpiinfer: interrupted") == 1
    assert job.read() == b"earlier"


def test_a_launcher_with_no_mpi_library(job, files):
    broken = {"MPI4PY_LIBMPI": "/no/such/libmpi.so"}
    assert "MPI cannot be loaded" in job.fail(*files, status=1, ranks=2, env=broken)


def test_ranks_that_mpi_did_not_join_up_do_not_each_act_as_the_root(job, files):
    message = job.fail(*files, status=1, env={"SLURM_STEP_NUM_TASKS": "4"})
    assert "started 4 ranks" in message
