"""What every rank does in a job."""

from mpiinfer.config import JobConfig
from mpiinfer.job.benchmark import Benchmark
from mpiinfer.job.build_record import rank_record
from mpiinfer.job.device import Device
from mpiinfer.job.score import Scoring
from mpiinfer.job.setup import set_up
from mpiinfer.job.sink import open_sink
from mpiinfer.mpi.world import World
from mpiinfer.report.record import JobRecord
from mpiinfer.support.timing import Stopwatch


def run_job(config: JobConfig, world: World, clock: Stopwatch) -> JobRecord | None:
    """Return the timing record on the root, once it and the results are on disk.

    Other ranks get None. So does the root, if the job that it was to resume had finished.
    """
    # Set up: read the model, open the inputs, and check that all ranks agree.
    device = Device(config, world, clock)
    job = set_up(config, world, clock, device)
    with open_sink(job) as sink:  # on a failure, it keeps finished rows for --resume
        missing = sink.missing_rows()
        if missing is None:
            return None

        # Share out the work. A benchmark reads its rows now, so that no GPU waits for a disk.
        work = Scoring(job, missing) if config.is_streamed else Benchmark(job)

        # Bind to a GPU or to none, load the weights there, and check its answers against float64.
        backend = device.open(job.model, sink.resumed_in_fp32)

        # Run this rank's share. Results go to the sink as they come.
        measured = work.run(backend, sink)

        # Gather each rank's timings.
        own = rank_record(job, device.binding, backend, measured, sink.invalid_rows)
        with clock.phase("gather"):
            ranks = world.gather(own)

        # Report: the root joins the results, and writes the record beside them.
        return sink.commit(measured, ranks, device.hosts)
