"""Print the plan of `make scaling`: MPIRUN MOST_RANKS [the job's arguments]."""

import csv
import shlex
import sys

from mpiinfer.cli.arguments import ShowText, parse
from mpiinfer.errors import InputError
from mpiinfer.support.resources import BUNDLED_MODEL


def rank_counts(most: int) -> list[int]:
    return sorted({*(2**power for power in range(most.bit_length())), most})


def main(mpirun: str, most: str, *arguments: str) -> None:
    try:
        config = getattr(parse(arguments), "config", None)
    except InputError as error:
        sys.exit(f"ARGS: {error}")
    except ShowText:
        config = None
    if config is None:
        sys.exit("ARGS: give a job's files or options")
    defaults = ["--threads", "1", "-o", "build/scaling-results.npy"]
    if config.model is BUNDLED_MODEL:
        defaults += ["--seconds", "2", "--repeat", "3"]
    job = [sys.executable, "-m", "mpiinfer", *defaults, *arguments]
    plan = csv.writer(sys.stdout, lineterminator="\n")
    plan.writerow(["label", "command"])
    for ranks in rank_counts(int(most)):
        plan.writerow([f"np-{ranks}", shlex.join([mpirun, "-np", str(ranks), *job])])


if __name__ == "__main__":
    main(*sys.argv[1:])
