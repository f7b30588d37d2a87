"""A fault in the middle of the work ends every rank, and leaves earlier results alone."""

import signal

import pytest

from tests.support import faults
from tests.support.commands import ENDLESS, calling


@pytest.mark.parametrize("failing", [[0], [2], [1, 2], [0, 1, 2]], ids=str)
def test_an_exception(job, files, failing):
    program = calling(faults.timed_pass.raise_while_timed, failing)
    assert "fan fell off" in job.fail(*files, ENDLESS, status=1, ranks=3, program=program)


@pytest.mark.exhaustive
@pytest.mark.parametrize(("ranks", "failing"), [(3, [1, 2]), (3, [0, 2]), (8, [4, 5, 6, 7])])
def test_failures_while_the_other_ranks_are_stuck(job, files, ranks, failing):
    program = calling(faults.timed_pass.raise_while_timed, failing, others_hang=True)
    assert "fan fell off" in job.fail(*files, ENDLESS, status=1, ranks=ranks, program=program)


@pytest.mark.exhaustive
def test_a_busy_root_answers_just_as_a_failed_rank_is_about_to_speak_for_it(job, files):
    program = calling(faults.timed_pass.raise_until_a_rank_speaks_for_the_root, [4, 5, 6, 7])
    assert "fan fell off" in job.fail(*files, ENDLESS, status=1, ranks=8, program=program)


def test_one_gpu_runs_out_of_memory(job, files, machine):
    machine(cards=[{}, {}])
    no_room = calling(faults.devices.run_out_of_gpu_memory, rank=1)
    message = job.fail(*files, ENDLESS, status=1, ranks=2, gpus="stand-in", program=no_room)
    assert "GPU 1 (Stand-in GPU) has no room for 10 rows" in message
    assert "rank 1" in message


@pytest.mark.parametrize("killed", [0, 1])
def test_a_killed_rank(job, files, killed):
    before = job.contents()
    program = calling(faults.timed_pass.kill_while_timed, killed)
    assert job.finish(job.start(*files, ENDLESS, ranks=3, program=program)).returncode != 0
    assert job.contents() == before
    job.assert_no_process_is_left()


@pytest.mark.parametrize(
    ("ranks", "number"), [(2, signal.SIGINT), (None, signal.SIGTERM), (None, signal.SIGHUP)]
)
def test_an_interrupt(job, files, ranks, number):
    program = calling(faults.timed_pass.touch_while_timed, "started")
    process = job.start(*files, ENDLESS, ranks=ranks, program=program)
    job.wait_for("started", process)
    process.send_signal(number)
    done = job.finish(process)
    assert done.returncode != 0
    assert done.stderr.count("mpiinfer: interrupted") == 1
    assert job.read() == b"earlier"
    job.assert_no_process_is_left()


def test_an_interrupt_while_the_ranks_join_up(job, files):
    program = calling(faults.mpi.interrupt_rank_1_while_ranks_join)
    assert "interrupted" in job.fail(*files, ENDLESS, status=1, ranks=2, program=program)


def test_an_interrupt_of_a_call_that_never_returns(job, files):
    program = calling(faults.mpi.interrupt_a_call_that_never_returns)
    assert "interrupted" in job.fail(status=1, program=program)
