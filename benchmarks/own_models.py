"""Python models for benchmarks/python_models.py, and as a program the script beside them.

The script takes ROWS.npy RESULTS.npy BATCH. Each rank maps its part, and writes its own results.
"""

import sys
from itertools import pairwise

import numpy as np

WIDTHS = (64, 512, 512, 16)


class Network:
    def __init__(self):
        rng = np.random.default_rng(0)
        shapes = pairwise(WIDTHS)
        self.weights = [rng.standard_normal(each, np.float32) / each[0] ** 0.5 for each in shapes]

    def __call__(self, batch):
        values = batch["data"]
        for weight in self.weights:
            values = np.tanh(values @ weight)
        return values


def nothing(batch):
    return np.zeros(len(next(iter(batch.values()))), np.float32)


def main(inputs, results, size):
    from mpi4py import MPI

    world, rows, model = MPI.COMM_WORLD, np.load(inputs, mmap_mode="r"), Network()
    if world.rank == 0:
        np.lib.format.open_memmap(results, "w+", np.float32, (len(rows), WIDTHS[-1]))
    world.Barrier()
    out = np.load(results, mmap_mode="r+")
    start, stop = (len(rows) * rank // world.size for rank in (world.rank, world.rank + 1))
    for first in range(start, stop, size):
        span = slice(first, min(first + size, stop))
        out[span] = model({"data": np.asarray(rows[span])})


if __name__ == "__main__":
    main(*sys.argv[1:3], int(sys.argv[3]))
