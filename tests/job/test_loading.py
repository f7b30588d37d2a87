"""Every row once and in order, and every text file parsed once, on any number of ranks."""

from collections import Counter

import numpy as np
import pytest

from tests.support import faults
from tests.support.commands import calling
from tests.support.networks import network_of

ROWS = 11
ECHO = network_of((np.eye(ROWS), np.zeros(ROWS)))  # row n has the label n
WATCHED = calling(faults.reading.log_parsed_files)
ON_A_COPY = calling(faults.surroundings.replace_word_on_rank_1, "tensors", "copy")


def write_tensors(folder, labels):
    folder.mkdir()
    names = [f"{number}out.txt" for number in range(len(labels))]
    for name, label in zip(names, labels, strict=True):
        np.savetxt(folder / name, [np.eye(ROWS)[label]], delimiter=",")
    return names


@pytest.mark.parametrize(("ranks", "iterations"), [(1, 2), (2, 1), (3, 2), (4, 9)])
def test_a_folder_of_tensors(job, ranks, iterations):
    model, _ = job.files(ECHO, np.eye(ROWS))
    names = write_tensors(job.folder / "tensors", range(ROWS))
    job.run(model, "tensors", iterations, "-o", "ids.npy", ranks=ranks, program=WATCHED)
    assert np.load(job.folder / "ids.npy").tolist() == list(range(ROWS))
    assert Counter(job.read("parsed").decode().split()) == Counter([model, *names])


def test_a_stale_copy_of_the_folder_is_refused(job):
    model, _ = job.files(ECHO, np.eye(ROWS))
    write_tensors(job.folder / "tensors", [1, 2, 3])
    write_tensors(job.folder / "copy", [1, 2, 4])
    message = job.fail(model, "tensors", status=2, ranks=2, program=ON_A_COPY)
    assert "different inputs on rank 1" in message


def test_a_stale_file_that_the_sample_misses_is_not_mixed_in(job):
    model, _ = job.files(ECHO, np.eye(ROWS))
    write_tensors(job.folder / "tensors", [1] * 32)
    write_tensors(job.folder / "copy", [1] * 31 + [2])
    job.run(model, "tensors", 2, "-o", "ids.npy", ranks=2, program=ON_A_COPY)
    assert np.load(job.folder / "ids.npy").tolist() == [1] * 32
