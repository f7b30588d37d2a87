"""Every row once and in order, and every text file parsed once, on any number of ranks."""

from collections import Counter

import numpy as np
import pytest

from tests.support.commands import with_patch
from tests.support.networks import network_of

ROWS = 11
ECHO = network_of((np.eye(ROWS), np.zeros(ROWS)))  # row n has the label n
# Each rank lists the folder in an order of its own, and logs the files that it parses.
WATCHED = with_patch(
    "import pathlib, random; from mpiinfer import textfiles\n"
    "listed, read = pathlib.Path.iterdir, textfiles.read_lines\n"
    "shuffle = random.Random(rank).sample\n"
    "pathlib.Path.iterdir = lambda self: shuffle(paths := list(listed(self)), len(paths))\n"
    "def logged(path, *arguments):\n"
    "    with open('parsed', 'a') as log: log.write(path.name + '\\n')\n"
    "    return read(path, *arguments)\n"
    "textfiles.read_lines = logged\n"
    "from mpiinfer.job import transfer; transfer.MESSAGE_BYTES = 100"
)


@pytest.mark.parametrize(("ranks", "iterations"), [(1, 2), (2, 1), (3, 2), (4, 9)])
def test_a_folder_of_tensors(job, ranks, iterations):
    rows = np.eye(ROWS)
    model, _ = job.files(ECHO, rows)
    (job.folder / "tensors").mkdir()
    names = [f"{number}out.txt" for number in range(ROWS)]
    for name, row in zip(names, rows, strict=True):
        np.savetxt(job.folder / "tensors" / name, [row], delimiter=",")
    job.run(model, "tensors", iterations, "-o", "ids.npy", ranks=ranks, program=WATCHED)
    assert np.load(job.folder / "ids.npy").tolist() == list(range(ROWS))
    assert Counter(job.read("parsed").decode().split()) == Counter([model, *names])
