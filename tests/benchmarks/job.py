"""Whole jobs under mpirun: two ranks beside one, and the time of the shortest job."""

import statistics
import tempfile
from functools import partial
from pathlib import Path

from tests.benchmarks.common import interleaved_seconds, median_ratio
from tests.support.commands import Job
from tests.support.samples import sample_files

ITERATIONS = 50_000
ROUNDS = 9


def main():
    title, files = next(iter(sample_files().items()))
    print(f"The {title} model, one thread a rank, medians of {ROUNDS} interleaved rounds\n")
    with tempfile.TemporaryDirectory() as folder:
        job = Job(Path(folder))
        rates = {1: [], 2: []}
        for _ in range(ROUNDS):
            for ranks, found in rates.items():
                job.run(*files, ITERATIONS, "--device", "cpu", "--threads", 1, ranks=ranks)
                found.append(job.record()["inferences_per_second"])
        for ranks, found in rates.items():
            print(
                f"  -np {ranks}, {ITERATIONS:,} iterations: {statistics.median(found) / 1e6:.2f} "
                f"M inferences/s, {median_ratio(found, rates[1]):.2f} x one rank"
            )
        launches = {"no launcher": None, "-np 2": 2}
        runs = {name: partial(job.run, *files, ranks=ranks) for name, ranks in launches.items()}
        for name, seconds in interleaved_seconds(runs, ROUNDS).items():
            print(f"  {name}, one iteration: {statistics.median(seconds):.2f} s, start to exit")


if __name__ == "__main__":
    main()
