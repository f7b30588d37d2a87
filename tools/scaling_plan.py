"""Print the plan of `make scaling`: MPIRUN MOST_RANKS [the job's arguments]."""

import csv
import shlex
import sys

from mpiinfer.devices.cards import survey
from mpiinfer.resources import BUNDLED_INPUTS, BUNDLED_MODEL

_ON_A_CORE, _ON_A_GPU = 100_000, 20_000_000  # iterations a rank, for a pass of seconds


def rank_counts(most: int) -> list[int]:
    return sorted({*(2**power for power in range(most.bit_length())), most})


def main(mpirun: str, most: str, *arguments: str) -> None:
    each = _ON_A_GPU if survey().cards and "cpu" not in arguments else _ON_A_CORE
    has_files = arguments and not arguments[0].startswith("-")
    plan = csv.writer(sys.stdout, lineterminator="\n")
    plan.writerow(["label", "command"])
    for ranks in rank_counts(int(most)):
        files = [] if has_files else [str(BUNDLED_MODEL), str(BUNDLED_INPUTS), str(each * ranks)]
        defaults = ["--threads", "1", "-o", "build/scaling-results.npy"]
        defaults += ["--repeat", "3"] * (not has_files)
        job = [sys.executable, "-m", "mpiinfer", *files, *defaults, *arguments]
        plan.writerow([f"np-{ranks}", shlex.join([mpirun, "-np", str(ranks), *job])])


if __name__ == "__main__":
    main(*sys.argv[1:])
