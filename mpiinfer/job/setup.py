"""Set up a job: all that is settled, or refused, before any GPU is claimed."""

import hashlib
import os
import pkgutil
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from itertools import chain
from pathlib import Path
from typing import Any

from mpiinfer.arrays import Ranges, Results, empty_results
from mpiinfer.config import Emit, JobConfig
from mpiinfer.console import Progress
from mpiinfer.devices.host import fair_threads
from mpiinfer.errors import InputError
from mpiinfer.job.agreement import check_same_job
from mpiinfer.models import is_text_model, read_model
from mpiinfer.models.labels import read_labels
from mpiinfer.models.text import MAX_FILE_MIB
from mpiinfer.mpi.launcher import was_launched
from mpiinfer.mpi.world import World
from mpiinfer.network import Network, require_classes
from mpiinfer.readers import CSV, TENSOR_FOLDER
from mpiinfer.readers.base import Chunk, ReadSpec
from mpiinfer.readers.inputs import Inputs, open_shards, sample_digest
from mpiinfer.readers.locate import has_known_suffix, locate, would_take
from mpiinfer.readers.truth import TrueLabels, TruthColumn, TruthFile, open_truth
from mpiinfer.results import output_format
from mpiinfer.results.base import Batch, ResultColumns, Writer
from mpiinfer.results.files import check_apart, check_outputs
from mpiinfer.resume.identity import Identity, identify
from mpiinfer.timing import Stopwatch

Predict = Callable[[Any, Emit, Results], object]  # as a backend's `predict` or `submit`


@dataclass(frozen=True)
class Job:
    """A job as one rank sees it."""

    config: JobConfig
    world: World
    clock: Stopwatch
    network: Network
    emit: Emit
    classes: tuple[str, ...]
    inputs: Inputs
    truth_file: Inputs | None
    writer: Writer
    threads: int  # of the CPU, for this rank
    identity: Identity  # what --resume compares; only the root has it

    def true_labels(self, ranges: Ranges) -> TrueLabels | None:
        """A reader of --truth for these rows."""
        if self.truth_file:
            return TruthFile(self.truth_file, self.classes, ranges)
        return TruthColumn(self.classes, self.inputs.name) if self.config.truth else None

    def make_batch(
        self, start: int, chunk: Chunk, results: Results, truth: TrueLabels | None, predict: Predict
    ) -> Batch:
        """A chunk's results, with its kept columns and any labels to compare with --truth."""
        kept, predicted = chunk.carried[: len(self.inputs.kept_names)], results
        if truth is None:
            return Batch(start, results, kept)
        true = truth.indices(start, chunk)
        if self.emit == "scores":  # the largest score is not always the predicted class
            predicted = empty_results(self.network, len(results), "labels")
            predict(chunk.rows, "labels", predicted)
        return Batch(start, results, kept, (predicted, true))


def set_up(config: JobConfig, world: World, clock: Stopwatch) -> Job:
    results_format = output_format(config.output, bool(config.keep))
    if world.is_root:
        check_outputs(config.output, config.report, was_launched())
    with clock.phase("load"):
        network = _load_network(config, world, clock)
        emit = _choose_emit(config, network)
        config = replace(config, emit=emit)
        names = _read_names(config, network) if world.is_root else None
    with clock.phase("wait"):
        labels, classes = world.broadcast(names)
    identity = {}
    with clock.phase("read"):
        inputs, truth = _open_inputs(config, network, classes, world, clock)
        if world.is_root:
            files = [config.model, *network.other_files, *inputs.files, config.labels]
            files += truth.files if truth else []
            check_apart(config.output, config.report, [path for path in files if path])
            identity = identify(config, network, labels + classes, inputs, truth)
    with clock.phase("setup"):
        columns = ResultColumns(
            inputs.count, emit, labels, inputs.numbers, inputs.kept_names, inputs.kept_types
        )
        writer = pkgutil.resolve_name(results_format.writer)(columns)
        threads = config.threads or fair_threads(os.sched_getaffinity(0), world.cores_by_local_rank)
    return Job(
        config, world, clock, network, emit, classes, inputs, truth, writer, threads, identity
    )


def _load_network(config: JobConfig, world: World, clock: Stopwatch) -> Network:
    """Read the model. Text is slow to parse, so ranks with the root's very file take its result."""
    read = partial(read_model, config.model, *config.model_options)
    if world.size == 1:
        return read()
    digest = _text_digest(config.model)
    source = (digest, config.model_options) if digest else None
    network = read() if world.is_root or not source else None
    with clock.phase("wait"):
        root_source, root_network = world.broadcast((source, network if source else None))
    return network or (root_network if source == root_source else read())


def _text_digest(path: Path) -> bytes | None:
    """A text model's digest. None for a pipe, which can be read only once, and for a bad file."""
    with suppress(OSError):
        if is_text_model(path) and path.is_file() and path.stat().st_size <= MAX_FILE_MIB * 2**20:
            with path.open("rb") as file:
                return hashlib.file_digest(file, "sha256").digest()
    return None


def _choose_emit(config: JobConfig, network: Network) -> Emit:
    has_classes = network.class_buffer or (config.labels and network.outputs > 1)
    emit = config.emit or ("labels" if has_classes else "scores")
    if emit == "labels":
        require_classes(network, f"{config.model}: it", "use --emit scores")
    if config.truth:
        require_classes(network, f"{config.model}: it", "leave --truth out, take the scores")
    return emit


def _read_names(config: JobConfig, network: Network) -> tuple[tuple[str, ...], tuple[str, ...]]:
    """The names to write (of classes, or of outputs for scores), and the classes for --truth."""
    written = network.labels if config.emit == "labels" else network.output_names
    if config.labels:
        written = read_labels(config.labels, len(written))
    are_classes = config.emit == "labels" or (config.labels and len(written) == len(network.labels))
    return written, written if are_classes else network.labels


def _open_inputs(
    config: JobConfig, network: Network, classes: Sequence[str], world: World, clock: Stopwatch
) -> tuple[Inputs, Inputs | None]:
    """The rows, and the true labels if they have a file of their own."""
    rows, notes = locate(config.inputs)
    truth, is_table = config.truth, rows[0].format.has_columns
    if rows[0].format != TENSOR_FOLDER and (name := would_take(config.inputs, config.output)):
        raise InputError(
            f"{config.output}: in {name} it would be one of the job's inputs; "
            "name a file elsewhere with -o"
        )
    is_file = truth and (os.path.lexists(truth) or has_known_suffix(truth) or not is_table)
    truth_files = locate([truth], CSV)[0] if truth and is_file else []
    samples = sample_digest(rows), sample_digest(truth_files) if truth_files else 0
    with clock.phase("wait"):
        check_same_job(config, world, network, *samples)
    spec = ReadSpec(
        network.inputs,
        network.row_shape,
        columns=config.columns,
        keep=config.keep,
        header=config.header,
        empty_rows=config.empty_rows,
        truth=str(truth) if truth and not is_file else None,
        input_names=network.input_names,
    )
    share_out = partial(_share_out, world, clock)
    inputs = Inputs(open_shards(rows, spec, share_out), notes, samples[0])
    if not truth_files:
        return inputs, None
    return inputs, open_truth(truth_files, classes, inputs.count, share_out, samples[1])


def _share_out(world: World, clock: Stopwatch, tasks: Sequence[Callable[[], Any]]) -> list[Any]:
    """Run each task on one rank, and give every rank all the results."""
    first, stop = (-(-len(tasks) * rank // world.size) for rank in (world.rank, world.rank + 1))
    results: list[Any] = []
    with Progress(stop - first, "the inputs surveyed", has_rate=False) as bar:
        for task in tasks[first:stop]:
            world.check()
            results.append(task())
            if world.is_root:  # the other ranks have as much to do
                bar.show(len(results))
    with clock.phase("wait"):
        return list(chain(*world.broadcast_each([part for part in world.gather(results) if part])))
