"""Open a job's inputs and true labels. Each file is surveyed by one rank, or in parts by all."""

import os
from collections.abc import Callable, Sequence
from itertools import chain
from typing import Any

from mpiinfer.data.inputs import Inputs, sample_digest, survey
from mpiinfer.data.locate import has_known_suffix, locate, would_take
from mpiinfer.data.shard import Wanted
from mpiinfer.data.truth import survey_truth
from mpiinfer.errors import InputError
from mpiinfer.job.options import Options
from mpiinfer.job.preflight import check_agreement
from mpiinfer.job.world import World
from mpiinfer.network import Network
from mpiinfer.report.progress import Progress
from mpiinfer.stopwatch import Stopwatch


def open_sources(
    options: Options, network: Network, classes: Sequence[str], world: World, clock: Stopwatch
) -> tuple[Inputs, Inputs | None]:
    """The rows, and the true labels if they have a file of their own."""

    def share_out(tasks: Sequence[Callable[[], Any]]) -> list[Any]:
        first, stop = (-(-len(tasks) * r // world.size) for r in (world.rank, world.rank + 1))
        answers: list[Any] = []
        with Progress(stop - first, "the inputs surveyed", has_rate=False) as bar:
            for task in tasks[first:stop]:
                world.check()
                answers.append(task())
                if world.is_root:  # the other ranks have as much to do
                    bar.show(len(answers))
        with clock.phase("wait"):
            return list(chain(*world.broadcast([part for part in world.gather(answers) if part])))

    rows, notes = locate(options.inputs)
    if rows[0].format != "tensors" and (name := would_take(options.inputs, options.output)):
        raise InputError(
            f"{options.output}: in {name} it would be one of the job's inputs; "
            "name a file elsewhere with -o"
        )
    truth, is_table = options.truth, rows[0].format in ("csv", "parquet")
    is_column = truth and is_table and not (os.path.lexists(truth) or has_known_suffix(truth))
    labels = locate([truth], "csv")[0] if truth and not is_column else []
    samples = sample_digest(rows), sample_digest(labels) if labels else 0
    with clock.phase("wait"):
        check_agreement(options, world, network, samples)
    column = str(truth) if is_column else None
    wanted = Wanted(
        network.inputs, network.row_shape, options.table, column, input_names=network.input_names
    )
    inputs = Inputs(survey(rows, wanted, share_out), notes, samples[0])
    if not labels:
        return inputs, None
    return inputs, survey_truth(labels, classes, inputs.count, share_out, samples[1])
