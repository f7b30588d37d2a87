"""The `mpiinfer` command: one report or one message, and an exit status."""

import argparse
import atexit
import gc
import os
import signal
import sys
import time
from pathlib import Path

from mpiinfer.cli import signals
from mpiinfer.cli.arguments import ShowText, parse, parse_count, parse_percent, parse_policy
from mpiinfer.config import JobConfig, ModelFile, python_source
from mpiinfer.devices.host import confine_libraries
from mpiinfer.errors import FAILED, InputError, describe, exit_status
from mpiinfer.mpi import launcher
from mpiinfer.mpi.world import World, join_world
from mpiinfer.support.console import say
from mpiinfer.support.formatting import printable
from mpiinfer.support.timing import Stopwatch

_OBJECTS_BETWEEN_COLLECTIONS = 200_000
_STANDARD_OUTPUT = 1


def main() -> int:
    clock = Stopwatch()
    # Imports make few cycles, and looking for them takes a tenth of a short job's time.
    gc.set_threshold(_OBJECTS_BETWEEN_COLLECTIONS)
    atexit.register(gc.freeze)
    # A rank that left halfway through joining up would leave the others waiting for ever.
    signals.hold_back()
    try:
        with clock.phase("setup"):
            world = join_world()
    except launcher.LaunchError as error:
        # With no MPI the ranks cannot agree on a speaker, so one a host it is.
        if launcher.is_first_on_host():
            say(str(error))
        else:
            time.sleep(1)  # a launcher kills the speaker when any rank exits
        return FAILED

    try:
        signals.raise_interrupts(lambda: say("interrupted") if world.is_root else None)
        with world.watching():
            text, status = _run(world, clock)
    except (Exception, KeyboardInterrupt) as error:
        signals.handle_with(signal.SIG_IGN)  # stopping takes seconds at most
        message = ". ".join([describe(error), *getattr(error, "__notes__", ())])
        return world.stop(exit_status(error), message)
    signals.handle_with(signal.SIG_DFL)
    return _show(text) or status if world.is_root else status


def _run(world: World, clock: Stopwatch) -> tuple[str, int]:
    """What the root is to print, and the exit status. Each command imports only what it needs."""
    try:
        given = parse(sys.argv[1:])
    except ShowText as text:
        return str(text), 0
    if given.command == "sweep":
        return _sweep(given)
    if given.command == "run" and python_source(given.config.model):
        confine_libraries(world.cores_by_local_rank, world.local_rank, given.config.threads)
    # Otherwise only the start-up check uses BLAS, whose pool would take cores from the kernel.
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
    if given.command == "run":
        return _run_job(given.config, world, clock), 0
    if given.command == "devices":
        from mpiinfer.cli.devices import list_devices

        return list_devices(world, parse_policy(given.gpus), given.idle, given.json), 0
    outcome = _run_on_the_root(given) if world.is_root else ("", 0)
    world.wait_for_root()
    return outcome


def _run_job(config: JobConfig, world: World, clock: Stopwatch) -> str:
    with clock.phase("setup"):  # NumPy loads here, after its threads are limited
        from mpiinfer.job.run import run_job
        from mpiinfer.report.text import render
        from mpiinfer.results.files import descriptor_of
    record = run_job(config, world, clock)
    if record is None:
        return f"{printable(str(config.output))} is complete, so there is nothing to resume\n"
    if descriptor_of(config.report) == _STANDARD_OUTPUT:  # leave it to the record, for a pipe
        sys.stderr.write(render(record))
        return ""
    return render(record)


def _sweep(given: argparse.Namespace) -> tuple[str, int]:
    gpus = None if given.idle_gpus is None else parse_count("--idle-gpus", given.idle_gpus)
    if launcher.was_launched():
        raise InputError("start a sweep with no launcher, and put mpirun in its plan's commands")
    from mpiinfer.sweep.run import sweep

    return sweep(given.plan, given.folder or Path(f"{given.plan.stem}-runs"), gpus)


def _run_on_the_root(given: argparse.Namespace) -> tuple[str, int]:
    if given.command == "config":
        from mpiinfer.cli.build_flags import build_flags

        return build_flags(given.wanted), 0
    if given.command == "export":
        from mpiinfer.cli.export import export_model

        options = given.labels, given.precision, given.jacobian, given.wrt
        return export_model(_model_file(given), given.output, *options), 0
    if given.command == "inspect":
        from mpiinfer.cli.inspect import inspect_model

        return inspect_model(_model_file(given)), 0
    from mpiinfer.cli.report import report

    limit = None if given.max_slowdown is None else parse_percent(given.max_slowdown)
    return report(given.records, given.baseline, limit, given.html)


def _model_file(given: argparse.Namespace) -> ModelFile:
    options = given.activation, given.layers, given.layout, given.runtime, given.outputs
    return ModelFile(given.model, *options)


def _show(text: str) -> int:
    """Print the text. The work is on disk by now, so `mpiinfer | head` may end it quietly."""
    signal.signal(signal.SIGPIPE, signal.SIG_DFL)
    try:
        with open(_STANDARD_OUTPUT, "w", errors="backslashreplace", closefd=False) as stdout:
            stdout.write(text)
    except OSError as error:
        say(f"cannot print the report ({error.strerror}); all the files are written")
        return FAILED
    return 0
