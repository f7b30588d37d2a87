"""Print the plan of `make scaling`: MPIRUN MOST_RANKS [the job's arguments]."""

import csv
import shlex
import sys

from mpiinfer.cli.arguments import parse
from mpiinfer.devices.cards import survey
from mpiinfer.errors import InputError
from mpiinfer.job.options import Options
from mpiinfer.resources import BUNDLED_INPUTS, BUNDLED_MODEL

_ON_A_CORE, _ON_A_GPU = 100_000, 20_000_000  # iterations a rank, for a pass of seconds


def rank_counts(most: int) -> list[int]:
    return sorted({*(2**power for power in range(most.bit_length())), most})


def main(mpirun: str, most: str, *arguments: str) -> None:
    try:
        options = parse(arguments)
    except InputError as error:
        sys.exit(f"ARGS: {error}")
    if not isinstance(options, Options):
        sys.exit("ARGS: give a job's files or options")
    each = _ON_A_GPU if options.device != "cpu" and survey().cards else _ON_A_CORE
    has_files = options.model is not BUNDLED_MODEL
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
