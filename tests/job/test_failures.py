"""Bad input, or a full disk, gives one message, ends all ranks and keeps earlier results."""

import pytest

from tests.support import faults
from tests.support.commands import ENDLESS, calling
from tests.support.networks import model_text, random_network, random_rows

NETWORK = random_network((33, 20, 3))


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
        ([ENDLESS, "-o", "results.xlsx"], "format comes from the name; use .csv, .npy"),
        ([ENDLESS, "-o", "results.npy", "--keep", "id"], "no room for --keep"),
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
    late_data = calling(faults.mpi.send_data_as_the_root_stops)
    job.fail(*files, "-o", "missing/results.csv", status=2, ranks=3, program=late_data)


def test_a_truncated_model_on_every_rank(job, files):
    (job.folder / "model.txt").write_text(model_text(NETWORK)[:-400])
    assert "cut short" in job.fail(*files, status=2, ranks=4)


def test_rows_past_the_memory_of_the_host(job, files):
    small_host = calling(faults.surroundings.set_host_memory, 8)
    assert "split the inputs" in job.fail(
        *files, 2, "--emit", "scores", status=2, program=small_host
    )


def test_device_gpu_with_none(job, files):
    assert "no usable GPU" in job.fail(*files, "--device", "gpu", status=1, ranks=3)


def test_a_log_on_a_full_disk_keeps_the_results(job, files):
    program = calling(faults.surroundings.fill_standard_output)
    done = job.finish(job.start(*files, program=program))
    (message,) = done.stderr.splitlines()
    assert (done.returncode, job.read()[:9]) == (1, b"row,label")
    assert "cannot print the report" in message


def test_a_full_disk_while_ranks_are_still_sending(job, files):
    job.files(NETWORK, random_rows(100_000, 33))
    small_disk = calling(faults.writing.fill_the_disk, "writing", 4096, has_small_pieces=False)
    message = job.fail(*files, 2, status=1, ranks=3, program=small_disk)
    assert "results.csv: writing failed" in message
