"""Fill in the timing record from what the ranks measured."""

import platform
from collections import Counter
from dataclasses import dataclass, field
from datetime import UTC, datetime

import numpy as np

import mpiinfer
from mpiinfer.backends.base import Backend, RunStats
from mpiinfer.backends.precision import PrecisionLoss, combine_losses
from mpiinfer.config import BUNDLED_ITERATIONS, TARGET_SECONDS
from mpiinfer.devices.assignment import Binding, HostAssignment
from mpiinfer.devices.host import processor_name
from mpiinfer.job.setup import Job
from mpiinfer.model.base import Model
from mpiinfer.report.analysis import add_findings
from mpiinfer.report.gpus import host_record
from mpiinfer.report.record import (
    SCHEMA,
    JobRecord,
    RankGpu,
    RankRecord,
    RateHistory,
    RejectedRow,
    Truth,
    imbalance,
)
from mpiinfer.resume.identity import digest_of
from mpiinfer.resume.output import ResumableOutput
from mpiinfer.rows.block import Rows
from mpiinfer.rows.typed import count_unknown
from mpiinfer.support.timing import Seconds, per_second

_RAISED = (
    f"{BUNDLED_ITERATIONS:,} iterations would be too quick to time well here, so the count was "
    f"raised to last about {TARGET_SECONDS:g} s"
)


@dataclass
class Measurement:
    """What a rank learns by running its share. Its seconds by phase are on its stopwatch."""

    inferences: int
    job_iterations: int = 1
    is_verified: bool = True
    verified_inferences: int = 0
    given_rows: int = 0
    history: RateHistory | None = None
    stats: RunStats = field(default_factory=RunStats)
    precision_loss: PrecisionLoss | None = None
    seconds_to_barrier: Seconds = field(default_factory=dict)
    seconds_from_barrier: float = 0.0
    stalled_seconds: Seconds = field(default_factory=lambda: {"read": 0.0, "write": 0.0})
    repeat_seconds: list[float] = field(default_factory=list)  # the whole job's, on the root
    unknown_categories: Counter[str] = field(default_factory=Counter)  # by column

    def count_unknown(self, model: Model, rows: Rows) -> None:
        self.unknown_categories += count_unknown(model.fields, model.feature_names, rows)


def rank_record(
    job: Job, binding: Binding, backend: Backend, measured: Measurement, invalid_rows: int
) -> RankRecord:
    world, gpu, found, count = job.world, backend.gpu, binding.discovery, measured.inferences
    iterations, rest = divmod(count, job.inputs.count)
    return RankRecord(
        rank=world.rank,
        host=world.host,
        local_rank=world.local_rank,
        backend=backend.kind,
        device=backend.device,
        kernel=backend.kernel,
        kernel_reason=backend.kernel_reason,
        kernel_cache_problem=backend.cache_problem,
        precision=backend.precision,
        precision_reason=backend.precision_reason,
        processor=processor_name(),
        gpu=RankGpu(gpu.index, gpu.name, gpu.pci_id, gpu.fp64_slowdown) if gpu else None,
        gpus_detected=found.detected if found else None,
        fallback_reason=backend.fallback_reason,
        versions={
            "mpiinfer": mpiinfer.__version__,
            "Python": platform.python_version(),
            "NumPy": np.__version__,
            **world.versions,
            **(found.versions if found else {}),
            **backend.versions,
        },
        full_load=backend.full_load,
        iterations=count / job.inputs.count if rest else iterations,
        inferences=count,
        given_rows=measured.given_rows,
        inferences_per_second=per_second(count, job.clock.seconds["inference"]),
        history=measured.history,
        seconds=dict(job.clock.seconds),
        seconds_to_barrier=measured.seconds_to_barrier,
        seconds_from_barrier=measured.seconds_from_barrier,
        stalled_seconds=measured.stalled_seconds,
        verified=measured.is_verified,  # a mismatch would have failed the job
        verified_inferences=measured.verified_inferences,
        invalid_rows=invalid_rows,
        rejected_rows=[
            RejectedRow(job.inputs.numbers[row] if job.inputs.numbers else row, reason)
            for row, reason in backend.rejections.items()
        ],
        split_batches=backend.split_batches,
        split_reason=backend.split_reason,
        unknown_categories=dict(measured.unknown_categories),
        redone_inferences=measured.stats.redone,
        skipped_multiply_adds=measured.stats.skipped,
        gap_from_fp32=None if job.model.is_float64 else measured.precision_loss,
        gap_from_fp64=measured.precision_loss if job.model.is_float64 else None,
    )


def _combined(losses: list[PrecisionLoss | None]) -> PrecisionLoss | None:
    return combine_losses(found) if (found := list(filter(None, losses))) else None


def job_record(
    job: Job,
    measured: Measurement,
    ranks: list[RankRecord],
    assignments: list[HostAssignment],
    output: ResumableOutput,
) -> JobRecord:
    config, model, inputs, clock = job.config, job.model, job.inputs, job.clock
    inferences = sum(rank.inferences for rank in ranks)
    seconds = max(rank.seconds_from_barrier for rank in ranks)
    precisions = {rank.precision for rank in ranks}
    on_cpus = {rank.rank for rank in ranks if not rank.gpu}
    hosts = [host_record(assignment, on_cpus) for assignment in assignments]
    detected = [host.gpus_detected for host in hosts if host.gpus_detected is not None]
    total = output.journal.total()  # of the whole file, of which an earlier job may have done part
    derivatives = ["--jacobian", *config.wrt] if config.jacobian else []  # they make it other work
    notes = [*model.notes, *inputs.notes, *job.writer.notes]
    if config.jacobian and total.invalid:
        notes.append("a row also gets no answer if one of its derivatives is not finite")
    if config.is_calibrated and measured.job_iterations > config.iterations:
        notes.append(_RAISED)
    record = JobRecord(
        schema=SCHEMA,
        started=datetime.fromtimestamp(clock.started_at, UTC).isoformat(timespec="milliseconds"),
        model=str(config.model),
        model_digest=digest_of([job.identity["the model"], *config.model_options, *derivatives]),
        # Not the identity's digest, which holds the files' dates: a copy is the same work.
        inputs_digest=digest_of([inputs.count, inputs.sample, inputs.parts, inputs.features]),
        input_path=str(config.inputs[0]),
        input_paths=list(map(str, config.inputs)),
        features=inputs.features,
        results_path=str(config.output),
        runtime=model.runtime,
        runtime_reason=model.runtime_reason,
        widths=model.widths,
        multiply_adds=model.multiply_adds,
        precision=precisions.pop() if len(precisions) == 1 else "mixed",
        precision_asked=job.precision,
        emit=job.result.name,
        inputs=inputs.count,
        iterations=-(-inferences // inputs.count) if config.seconds else measured.job_iterations,
        seconds_asked=config.seconds,
        inferences=inferences,
        verified=all(rank.verified for rank in ranks),
        verified_inferences=sum(rank.verified_inferences for rank in ranks),
        redone_inferences=sum(rank.redone_inferences for rank in ranks),
        skipped_multiply_adds=sum(rank.skipped_multiply_adds or 0 for rank in ranks),
        gap_from_fp32=_combined([rank.gap_from_fp32 for rank in ranks]),
        gap_from_fp64=_combined([rank.gap_from_fp64 for rank in ranks]),
        gpus_detected=sum(detected) if detected else None,
        gpus_used=sum(host.gpus_used for host in hosts),
        total_seconds=clock.elapsed(),
        inference_seconds=seconds,
        inferences_per_second=per_second(inferences, seconds),
        imbalance=imbalance(ranks),
        notes=notes + output.notes,
        hosts=hosts,
        ranks=ranks,
        invalid_rows=total.invalid,
        unknown_categories=dict(sum((Counter(r.unknown_categories) for r in ranks), Counter())),
        resumed_rows=output.resumed_rows,
        truth=Truth(str(config.truth), total.labelled, total.correct) if config.truth else None,
        accuracy=total.correct / total.labelled if total.labelled else None,
        finished_digest=output.digest,
        results_stamp=output.stamp,
        first_answers=model.first_answers,
        repeat_seconds=measured.repeat_seconds or [seconds],
    )
    return add_findings(record)
