"""Whole jobs under mpirun: two ranks beside one, and the time of the shortest job."""

import statistics
import tempfile
from functools import partial
from pathlib import Path

from benchmarks.common import interleaved_seconds, median_ratio
from tests.support.commands import Job
from tests.support.samples import sample_files

ITERATIONS = 50_000
ROUNDS = 9
ONE_THREAD = ("--device", "cpu", "--threads", 1)


def under_mpirun(job, files, ranks):
    job.run(*files, ITERATIONS, *ONE_THREAD, ranks=ranks)
    return job.record()["inferences_per_second"]


def side_by_side(job, files):
    """Half the work each, with no MPI: all that the machine's two cores can give just now."""
    started = [job.start(*files, ITERATIONS // 2, *ONE_THREAD, "-o", f"{n}.csv") for n in "ab"]
    for process in started:
        job.finish(process).check_returncode()
    return 2 * min(job.record(f"{n}.timing.json")["inferences_per_second"] for n in "ab")


def main():
    title, files = next(iter(sample_files().items()))
    print(f"The {title} model, one thread a rank, medians of {ROUNDS} interleaved rounds\n")
    with tempfile.TemporaryDirectory() as folder:
        job = Job(Path(folder))
        ways = {
            "-np 1": partial(under_mpirun, job, files, 1),
            "-np 2": partial(under_mpirun, job, files, 2),
            "two separate processes": partial(side_by_side, job, files),
        }
        rates = {name: [] for name in ways}
        for _ in range(ROUNDS):
            for name, measure in ways.items():
                rates[name].append(measure())
        for name, found in rates.items():
            print(
                f"  {name}, {ITERATIONS:,} iterations: {statistics.median(found) / 1e6:.2f} "
                f"M inferences/s, {median_ratio(found, rates['-np 1']):.2f} x one rank"
            )
        launches = {"no launcher": None, "-np 2": 2}
        runs = {name: partial(job.run, *files, ranks=ranks) for name, ranks in launches.items()}
        for name, seconds in interleaved_seconds(runs, ROUNDS).items():
            print(f"  {name}, one iteration: {statistics.median(seconds):.2f} s, start to exit")


if __name__ == "__main__":
    main()
