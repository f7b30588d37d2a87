"""A scoring job's timed pass on two ranks: with a model that costs nothing, and with a slow rank.

It needs about 1 GB in TMPDIR. Files are read from the page cache.
"""

import statistics
import tempfile
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from time import perf_counter

import numpy as np
import onnx

from benchmarks.common import logits_model, require_right_labels
from benchmarks.scoring import ROUNDS, save_tables, succeed
from tests.support import faults
from tests.support.commands import Job, calling
from tests.support.networks import CONTEST_WIDTHS, random_network

ROWS = 400_000
_BUFFER_BYTES = 2**20


def timed_pass(job, network, rows, inputs, **launch):
    words = ("model.onnx", inputs, "-o", "ours.npy", "--emit", "labels", "--device", "cpu")
    succeed(job, *words, "--threads", 1, ranks=2, **launch)
    require_right_labels("mpiinfer", network, rows, np.load(job.folder / "ours.npy"))
    return job.record("ours.timing.json")["inference_seconds"]


def plain_read(path):
    """Seconds for two threads to read a half each."""

    def read(half):
        room, size = bytearray(_BUFFER_BYTES), path.stat().st_size // 2
        with path.open("rb", buffering=0) as file:
            file.seek(half * size)
            for _ in range(0, size, len(room)):
                file.readinto(room)

    began = perf_counter()
    with ThreadPoolExecutor(2) as pool:
        list(pool.map(read, (0, 1)))
    return perf_counter() - began


def medians(*runs):
    rounds = [[run() for run in runs] for _ in range(ROUNDS)]
    return map(statistics.median, zip(*rounds, strict=True))


def ceiling(job, rows):
    network = random_network((rows.shape[1], 2))
    onnx.save(logits_model(network), job.folder / "model.onnx")
    for path in (job.folder / "rows.npy", job.folder / "rows.parquet"):
        runs = partial(timed_pass, job, network, rows, path.name), partial(plain_read, path)
        own, plain = (path.stat().st_size / seconds / 1e9 for seconds in medians(*runs))
        print(f"  {path.name}: {own:.1f} GB/s; a plain read {plain:.1f} GB/s; {own / plain:.0%}")


def slow_rank(job, rows):
    network = random_network((rows.shape[1], 768, 768, 52))  # some seconds of work
    onnx.save(logits_model(network), job.folder / "model.onnx")
    run = partial(timed_pass, job, network, rows, "rows.npy")
    programs = (
        calling(faults.devices.slow_down_rank_1, 1),
        calling(faults.devices.slow_down_rank_1, 4),
        calling(faults.sizes.move_no_rows),
    )
    equal, uneven, fixed = medians(*(partial(run, program=each) for each in programs))
    ideal = equal * 2 / (1 + 1 / 4)
    print(f"  one rank at a quarter speed: {uneven:.2f} s; {uneven / ideal:.2f} times the ideal")
    print(f"  equal ranks: {equal:.2f} s; {fixed:.2f} s if no row may move")


def main():
    print(f"The timed pass of two ranks of one thread, medians of {ROUNDS} interleaved rounds")
    rows = np.random.default_rng(1).standard_normal((ROWS, CONTEST_WIDTHS[0]), np.float32)
    with tempfile.TemporaryDirectory() as folder:
        job = Job(Path(folder))
        np.save(job.folder / "rows.npy", rows)
        save_tables(job.folder, rows, ["parquet"])
        ceiling(job, rows)
        slow_rank(job, rows)


if __name__ == "__main__":
    main()
