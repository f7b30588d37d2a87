"""One rank's part in a job, from the files to the record."""

import os
import time
from collections.abc import Callable
from dataclasses import asdict, dataclass, replace
from pathlib import Path

from mpiinfer.data import open_rows
from mpiinfer.data.outputs import check_outputs, staged, write_results
from mpiinfer.devices.host import fair_threads
from mpiinfer.engines.backend import (
    Backend,
    Emit,
    Results,
    count_invalid,
    empty_results,
    require_classes,
)
from mpiinfer.engines.checksum import expected_checksum
from mpiinfer.engines.placement import Placement, place
from mpiinfer.engines.precision import Gap, gap_from_fp32
from mpiinfer.errors import DeviceError
from mpiinfer.job.answers import compare_answers
from mpiinfer.job.binding import bind
from mpiinfer.job.loading import are_rows_passed_round, load_network, pass_rows_round, read_share
from mpiinfer.job.options import Options
from mpiinfer.job.passes import timed_pass, untimed_pass
from mpiinfer.job.preflight import check_agreement, check_size
from mpiinfer.job.shares import Share, even_shares
from mpiinfer.job.transfer import receive_in_order, send_to_root
from mpiinfer.job.world import World
from mpiinfer.models.labels import read_labels
from mpiinfer.network import Floats, Network
from mpiinfer.report.hosts import Record
from mpiinfer.report.record import job_record, rank_record, to_json
from mpiinfer.stopwatch import Stopwatch


@dataclass(frozen=True)
class _Outcome:
    results: Results  # of the rows that this rank reports
    seconds_from_barrier: float
    verified: bool
    redone: int
    gap: Gap | None


def run_job(
    options: Options, world: World, clock: Stopwatch, say: Callable[[str], None]
) -> Record | None:
    """Returns the timing record on the root, once it and the results are on disk."""
    with clock.phase("load"):
        network = load_network(options, world, clock)
        emit = _emit(options, network)
        options = replace(options, emit=emit)
        labels = network.labels if emit == "labels" else network.output_names
        if options.labels and world.is_root:
            labels = read_labels(options.labels, len(labels))
    with clock.phase("read"):
        source = open_rows(options.inputs, network.inputs, network.row_shape)
        shares = even_shares(world.size, source.count, options.iterations)
        share = shares[world.rank]
        check_size(options, world, network, source, share)
        if world.is_root:
            read = [options.model, Path(f"{options.model}.data"), *source.files, options.labels]
            check_outputs(options.output, options.report, [path for path in read if path])
        with clock.phase("wait"):
            check_agreement(options, world, network, source)
        if are_rows_passed_round(source, options.iterations, world):
            rows = pass_rows_round(source, share, network.inputs, world, clock)
        else:
            rows = read_share(source, share, network.inputs)

    binding, seatings = bind(options, world, clock, say)
    with clock.phase("setup"):
        threads = options.threads or fair_threads(
            os.sched_getaffinity(0), world.cores_by_local_rank
        )
        placement = place(network, binding, options.device, options.precision, threads, clock)
    outcome = _compute(placement, rows, shares, emit, world, clock)
    with clock.phase("wait"):
        _check_verdicts(world, outcome, placement.backend)

    def records_of_ranks() -> list[Record]:
        own = rank_record(world, share, placement, clock.seconds)
        own["seconds_from_barrier"] = outcome.seconds_from_barrier
        own["verified"] = outcome.verified
        own["invalid_rows"] = count_invalid(outcome.results)
        own["redone_inferences"] = outcome.redone
        own["gap_from_fp32"] = outcome.gap and asdict(outcome.gap)
        return world.gather(own)

    if not world.is_root:
        with clock.phase("gather"):
            send_to_root(world, outcome.results)
        records_of_ranks()
        world.wait_for_root()
        return None
    # The results, the inner file, move into place first, and only once the record is written.
    with staged(options.report) as report_file, staged(options.output) as results_file:
        with clock.phase("write"):
            blocks = receive_in_order(world, outcome.results, shares, clock)
            write_results(results_file, options.output, blocks, source, labels)
            results_file.flush()
        ranks = records_of_ranks()
        record = job_record(options, network, source, ranks, seatings, clock.elapsed())
        report_file.write(to_json(record))
        report_file.flush()
    world.wait_for_root()
    return record


def _emit(options: Options, network: Network) -> Emit:
    has_classes = network.class_buffer or (options.labels and network.outputs > 1)
    emit = options.emit or ("labels" if has_classes else "scores")
    if emit == "labels":
        require_classes(network, f"{options.model}: it", "use --emit scores")
    return emit


def _compute(
    placement: Placement,
    rows: Floats,
    shares: list[Share],
    emit: Emit,
    world: World,
    clock: Stopwatch,
) -> _Outcome:
    backend, share = placement.backend, shares[world.rank]
    held, results, gap = None, empty_results(backend.network, 0, emit), None
    if len(rows):
        held, results = untimed_pass(backend, rows, emit, clock, world.check)
    with clock.phase("verify"):
        expected = expected_checksum(results, share.count)
        if backend.precision != "fp32" and share.reported_rows:
            gap = gap_from_fp32(backend, rows[: share.reported_rows], emit)
    with clock.phase("wait"):
        compare_answers(world, placement, shares, results)
        world.barrier()
    start = time.perf_counter()
    timed = timed_pass(backend, held, len(rows), share.count, emit, world.check)
    elapsed = time.perf_counter() - start
    clock.seconds["inference"] = timed.seconds
    verified = timed.checksum == expected
    return _Outcome(results[: share.reported_rows], elapsed, verified, timed.redone, gap)


def _check_verdicts(world: World, outcome: _Outcome, backend: Backend) -> None:
    if not outcome.verified:
        raise DeviceError(
            f"checksum mismatch on {world.host}, {backend.device}: the timed results differ from "
            "the untimed pass, so nothing was written; check that device, and that the inputs "
            "did not change during the run"
        )
    world.barrier()
