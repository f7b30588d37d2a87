"""One rank's part in a job, from the files to the record."""

import os
from collections.abc import Callable
from dataclasses import asdict, dataclass, replace
from functools import partial

from mpiinfer.data.inputs import Inputs
from mpiinfer.data.outputs import check_outputs
from mpiinfer.data.truth import Classes, TruthFile
from mpiinfer.data.writers import Columns, Writer, check_format, writer_for
from mpiinfer.devices.host import fair_threads
from mpiinfer.engines.backend import Emit, empty_results, require_classes
from mpiinfer.engines.placement import place
from mpiinfer.errors import InputError
from mpiinfer.job.answers import compare_answers
from mpiinfer.job.attempt import Attempt
from mpiinfer.job.binding import bind
from mpiinfer.job.delivery import Delivery
from mpiinfer.job.identity import Identity, identify, inputs_digest
from mpiinfer.job.loading import load_network, read_share
from mpiinfer.job.options import Options
from mpiinfer.job.preflight import check_size
from mpiinfer.job.repeated import repeat
from mpiinfer.job.scoring import Mismatch
from mpiinfer.job.shares import Ranges, even_shares, rows_in, share_of
from mpiinfer.job.sources import open_sources
from mpiinfer.job.streamed import stream
from mpiinfer.job.task import Outcome, Task
from mpiinfer.job.world import World
from mpiinfer.models.labels import read_labels
from mpiinfer.network import Network
from mpiinfer.report.hosts import Record
from mpiinfer.report.record import job_record, rank_record, results_record
from mpiinfer.stopwatch import Stopwatch

Say = Callable[[str], None]


@dataclass(frozen=True)
class _Job:
    options: Options
    emit: Emit
    network: Network
    classes: tuple[str, ...]
    inputs: Inputs
    truth_file: Inputs | None
    writer: Writer
    identity: Identity  # empty but on the root


def run_job(options: Options, world: World, clock: Stopwatch, say: Say) -> Record | None:
    """The timing record, on the root, once it and the results are on disk.

    None on other ranks, and if the job that was to be resumed had finished.
    """
    job = _prepare(options, world, clock)
    attempt = None
    if world.is_root:
        attempt = Attempt(job.options, job.identity, job.writer, job.inputs.count)
    try:
        record = _run(job, attempt, world, clock, say)
    except BaseException as error:
        if attempt:
            attempt.give_up(error)
        raise
    world.wait_for_root()
    return record


def _prepare(options: Options, world: World, clock: Stopwatch) -> _Job:
    check_format(options.output, bool(options.table.keep))
    with clock.phase("load"):
        network = load_network(options, world, clock)
        emit = _emit(options, network)
        options = replace(options, emit=emit)
        names = _names(options, network) if world.is_root else None
    with clock.phase("wait"):
        ((labels, classes),) = world.broadcast([names])
    with clock.phase("read"):
        inputs, truth = open_sources(options, network, classes, world, clock)
        check_size(options, world, network, inputs)
        identity = {}
        if world.is_root:
            files = [options.model, *network.other_files, *inputs.files, options.labels]
            files += truth.files if truth else []
            check_outputs(options.output, options.report, [path for path in files if path])
            identity = identify(options, network, labels + classes, inputs, truth)
    with clock.phase("setup"):
        kept, types = inputs.kept_columns
        writer = writer_for(
            options.output, Columns(inputs.count, emit, labels, inputs.numbers, kept, types)
        )
    return _Job(options, emit, network, classes, inputs, truth, writer, identity)


def _emit(options: Options, network: Network) -> Emit:
    has_classes = network.class_buffer or (options.labels and network.outputs > 1)
    emit = options.emit or ("labels" if has_classes else "scores")
    if emit == "labels":
        require_classes(network, f"{options.model}: it", "use --emit scores")
    if options.truth:
        require_classes(network, f"{options.model}: it", "leave --truth out, take the scores")
    return emit


def _names(options: Options, network: Network) -> tuple[tuple[str, ...], tuple[str, ...]]:
    """Those in the results, and those of the classes."""
    labels = network.labels if options.emit == "labels" else network.output_names
    if options.labels:
        labels = read_labels(options.labels, len(labels))
    are_classes = options.emit == "labels" or (
        options.labels and len(labels) == len(network.labels)
    )
    return labels, labels if are_classes else network.labels


def _run(
    job: _Job, attempt: Attempt | None, world: World, clock: Stopwatch, say: Say
) -> Record | None:
    options, inputs, network = job.options, job.inputs, job.network
    with clock.phase("setup"):
        missing = attempt.missing(say) if attempt else None
    with clock.phase("wait"):
        (missing,) = world.broadcast([missing])
    if missing is None:
        return None
    shares = even_shares(world.size, inputs.count, options.iterations)
    share, is_streamed = shares[world.rank], options.iterations == 1
    better_cut = partial(inputs.cheaper_cut, width=network.inputs)
    rows_of = partial(share_of, missing, ranks=world.size, better_cut=better_cut)
    first_iteration = [(share.start, share.start + share.reported_rows)]
    reported = rows_of(world.rank) if is_streamed else first_iteration
    with clock.phase("read"):
        held = None if is_streamed else read_share(inputs, share, network.inputs, world, clock)
        truth = _truth(job, reported)

    binding, seatings = bind(options, world, clock, say)
    with clock.phase("setup"):
        threads = options.threads or fair_threads(
            os.sched_getaffinity(0), world.cores_by_local_rank
        )
        placement = place(network, binding, options.device, options.precision, threads, clock)
    delivery = Delivery(world, options.output, job.writer, attempt, clock)
    task = Task(options, job.emit, world, clock, inputs, placement, threads, delivery, truth)
    if held is not None:
        outcome, inferences = repeat(task, held, shares, attempt), share.count
    else:
        with clock.phase("wait"):
            compare_answers(world, placement, shares, empty_results(network, 0, job.emit))
        outcome, inferences = _stream(task, rows_of, attempt), rows_in(reported)

    own = rank_record(world, replace(share, count=inferences), placement, clock.seconds)
    own |= _outcome_record(outcome, delivery.invalid_rows)
    delivery.close()
    with clock.phase("gather"):
        ranks = world.gather(own)
    if not attempt:
        return None
    _require_unchanged(job)
    with clock.phase("write"):
        digest = attempt.join()
    own["seconds"]["write"] = clock.seconds["write"]
    record = job_record(options, network, inputs, ranks, seatings, clock.elapsed())
    record |= results_record(options, attempt.journal.total(), attempt.resumed_rows, digest)
    record["notes"] += attempt.notes
    attempt.publish(record)
    return record


def _truth(job: _Job, ranges: Ranges) -> TruthFile | Classes | None:
    if not job.options.truth:
        return None
    classes = Classes(job.classes, (job.truth_file or job.inputs).name)
    return TruthFile(job.truth_file, classes, ranges) if job.truth_file else classes


def _stream(task: Task, rows_of: Callable[[int], Ranges], attempt: Attempt | None) -> Outcome:
    world, backend = task.world, task.backend
    with task.clock.phase("wait"):
        kind = f"{'a CPU' if backend.kind == 'cpu' else 'a GPU'} in {backend.precision}"
        devices = world.gather((kind, task.placement.probe_digest))
        if attempt:
            attempt.use_devices(set(devices))
        task.delivery.share_the_file()  # which is also the barrier
    try:
        return stream(task, rows_of(world.rank), attempt)
    except Mismatch as error:
        if attempt:
            attempt.journal.forget(rows_of(error.rank))
        raise


def _outcome_record(outcome: Outcome, invalid_rows: int) -> Record:
    return {
        "seconds_from_barrier": outcome.seconds_from_barrier,
        "stalled_seconds": outcome.stalled_seconds,
        "verified": True,  # or the job would have failed
        "verified_inferences": outcome.verified_inferences,
        "invalid_rows": invalid_rows,
        "redone_inferences": outcome.redone,
        "gap_from_fp32": outcome.gap and asdict(outcome.gap),
    }


def _require_unchanged(job: _Job) -> None:
    """Rows that are held were all read at the start."""
    if job.options.iterations == 1 and inputs_digest(job.inputs) != job.identity["the inputs"]:
        raise InputError(
            f"{job.inputs.name}: it changed during the job, so no results were written; "
            "run the job again once the inputs are finished"
        )
