"""Run the experiments in turn, each on idle GPUs if asked, and then compare them."""

import re
import shlex
import socket
import time
from pathlib import Path
from typing import NamedTuple

from mpiinfer.config import RECORD_COPY, RETRY_SECONDS
from mpiinfer.console import Say, say
from mpiinfer.devices.assignment import HostAssignment
from mpiinfer.devices.discovery import discover_gpus
from mpiinfer.devices.idle import idle_ids
from mpiinfer.errors import FAILED, DeviceError
from mpiinfer.formatting import counted, duration, labelled, rate, shortened, some_of
from mpiinfer.report.comparison import Run, render_comparison
from mpiinfer.report.record import JobRecord
from mpiinfer.sweep.command import run_command, stop_commands
from mpiinfer.sweep.folder import Files, claimed, other_records
from mpiinfer.sweep.plan import Experiment, read_plan

_SHELL_SYNTAX = re.compile(r"[0-9&]?[<>].*|\|\|?|&&?|;|\$[({A-Za-z_].*|[~#].*")


class _Result(NamedTuple):
    record: JobRecord | None = None
    failure: str = ""


def sweep(plan: Path, folder: Path, idle_gpus: int | None) -> tuple[str, int]:
    """Run the plan. Returns the comparison, and the exit status."""
    experiments = read_plan(plan, say)
    results = {}
    with claimed(folder):
        try:
            for number, experiment in enumerate(experiments, 1):
                prefix = f"[{number}/{len(experiments)}] {experiment.label}: "
                results[experiment.label] = _run_experiment(
                    experiment, folder, idle_gpus, _prefixed(prefix)
                )
        except KeyboardInterrupt as error:
            stop_commands()
            error.add_note("The same command goes on with the rows that are not finished")
            raise
    has_failure = any(result.failure for result in results.values())
    others = other_records(folder, experiments)
    return _summary(results, folder, others), FAILED if has_failure else 0


def _prefixed(prefix: str) -> Say:
    return lambda text: say(prefix + text)


def _run_experiment(
    experiment: Experiment, folder: Path, idle_gpus: int | None, say: Say
) -> _Result:
    files = Files(folder, experiment)
    is_finished, record = files.finished()
    if is_finished:
        say("skipped, since it finished before")
        return _Result(record)
    settings = {RECORD_COPY: str(files.new_record.absolute())}
    where = " "
    if idle_gpus:
        gpus = settings["CUDA_VISIBLE_DEVICES"] = await_idle_gpus(idle_gpus, say)
        where = f" on GPUs {gpus}: "
    if odd := next(filter(_SHELL_SYNTAX.fullmatch, experiment.words), None):
        say(f"no shell is used, so {odd[:40]!r} goes to the command as it is")
    say(f"running{where}{shortened(shlex.join(experiment.words), 400)}")
    files.begin(say)
    began = time.monotonic()
    if failure := run_command(experiment.words, settings, files.log):
        say(f"failed: {failure}")
        return _Result(failure=f"{failure}; see {files.log}")
    try:
        record = files.finish()
    except (ValueError, TypeError) as error:
        say(f"failed: its timing record is damaged ({error})")
        return _Result(failure="its timing record is damaged")
    speed = f", {rate(record.inferences_per_second)} inferences/s" if record else ""
    say(f"done in {duration(time.monotonic() - began)}{speed}")
    return _Result(record)


def _summary(results: dict[str, _Result], folder: Path, others: list[str]) -> str:
    runs = [Run(label, result.record) for label, result in results.items() if result.record]
    failed = {label: result.failure for label, result in results.items() if result.failure}
    lines = render_comparison(runs).splitlines() if runs else []
    if silent := [label for label, result in results.items() if not any(result)]:
        lines += labelled(
            "No record",
            f"{', '.join(silent)}: ended well, but timed no job (as when nothing was left to "
            f"resume), or {RECORD_COPY} did not reach the job's rank 0",
        )
    if others:
        lines += labelled("Left out", f"in the folder, but of no row: {some_of(others)}")
    for label, failure in failed.items():
        lines += labelled("Failed", f"{label}: {failure}")
    count = f"{len(results) - len(failed):,} of {counted(len(results), 'row')} finished"
    return "\n".join([*lines, *labelled("Sweep", f"{count}; logs and records are in {folder}"), ""])


def await_idle_gpus(count: int, say: Say) -> str:
    """Wait while other work is all that is in the way. Returns a CUDA_VISIBLE_DEVICES."""
    host, has_said = socket.gethostname(), False
    while True:
        found = discover_gpus()
        assignment = HostAssignment(host, "idle", {0: found})
        if len(idle := idle_ids(assignment)) >= count:
            return ",".join(idle[:count])
        assignment.statuses = {
            key: status.without_work() for key, status in assignment.statuses.items()
        }
        if (possible := len(idle_ids(assignment))) < count:
            reason = found.problem or found.telemetry_problem or "see mpiinfer devices --gpus idle"
            raise DeviceError(
                f"--idle-gpus is {count}, but {host} has {counted(possible, 'GPU')} that could "
                f"become idle ({reason}); {'ask for fewer' if possible else 'leave it out'}"
            )
        if not has_said:
            say(f"waiting for {counted(count, 'idle GPU')} on {host}, which has {len(idle)} now")
            has_said = True
        time.sleep(RETRY_SECONDS)
