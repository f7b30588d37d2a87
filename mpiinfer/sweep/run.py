"""Run a plan's commands in turn, each on idle GPUs if asked, and then compare them."""

import os
import re
import shlex
import signal
import socket
import subprocess
import time
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from mpiinfer.config import RECORD_COPY, RETRY_SECONDS
from mpiinfer.devices.assignment import HostAssignment, idle_ids
from mpiinfer.devices.discovery import discover_gpus
from mpiinfer.errors import FAILED, DeviceError
from mpiinfer.report.comparison import Run, render_comparison
from mpiinfer.report.layout import labelled
from mpiinfer.report.record import JobRecord
from mpiinfer.results.files import writing
from mpiinfer.support.console import Say, say
from mpiinfer.support.formatting import counted, duration, rate, shortened, some_of
from mpiinfer.sweep.folder import Files, claimed, other_records
from mpiinfer.sweep.plan import Experiment, read_plan

_SHELL_SYNTAX = re.compile(r"[0-9&]?[<>].*|\|\|?|&&?|;|\$[({A-Za-z_].*|[~#].*")
_STOP_SECONDS = 7.0  # a signal ends this process a little later, whatever it is doing
_TAIL_BYTES = 8192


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
                results[experiment.label] = _run_experiment(experiment, folder, idle_gpus, prefix)
        except KeyboardInterrupt as error:
            stop_commands()
            error.add_note("The same command goes on with the rows that are not finished")
            raise
    has_failure = any(result.failure for result in results.values())
    others = other_records(folder, experiments)
    return _summary(results, folder, others), FAILED if has_failure else 0


def _run_experiment(
    experiment: Experiment, folder: Path, idle_gpus: int | None, prefix: str
) -> _Result:
    def tell(text: str) -> None:
        say(prefix + text)

    files = Files(folder, experiment)
    is_finished, record = files.finished()
    if is_finished:
        tell("skipped, since it finished before")
        return _Result(record)
    settings = {RECORD_COPY: str(files.new_record.absolute())}
    where = " "
    if idle_gpus:
        gpus = settings["CUDA_VISIBLE_DEVICES"] = await_idle_gpus(idle_gpus, tell)
        where = f" on GPUs {gpus}: "
    if odd := next(filter(_SHELL_SYNTAX.fullmatch, experiment.words), None):
        tell(f"no shell is used, so {odd[:40]!r} goes to the command as it is")
    tell(f"running{where}{shortened(shlex.join(experiment.words), 400)}")
    files.begin(tell)
    began = time.monotonic()
    if failure := run_command(experiment.words, settings, files.log):
        tell(f"failed: {failure}")
        return _Result(failure=f"{failure}; see {files.log}")
    try:
        record = files.finish()
    except (ValueError, TypeError) as error:
        tell(f"failed: its timing record is damaged ({error})")
        return _Result(failure="its timing record is damaged")
    speed = f", {rate(record.inferences_per_second)} inferences/s" if record else ""
    tell(f"done in {duration(time.monotonic() - began)}{speed}")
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


def run_command(words: list[str], settings: dict[str, str], log: Path) -> str:
    """Run it to its end, with its output in `log`. Returns why it failed, if it did."""
    with writing(log), log.open("w", errors="backslashreplace") as output:
        print(f"$ {shlex.join(words)}", file=output, flush=True)
        start = output.tell()
        try:
            process = subprocess.Popen(
                words,
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=subprocess.STDOUT,
                env=os.environ | settings,
            )
        except OSError as error:
            hint = "; to set a variable, begin with env" if "=" in words[0] else ""
            failure = f"cannot start {words[0][:80]!r} ({error.strerror}){hint}"
            print(failure, file=output)
            return failure
    if not (status := process.wait()):
        return ""
    how = f"exit status {status}" if status > 0 else f"killed ({signal.strsignal(-status)})"
    return ", ".join(filter(None, [how, _last_words(log, start)]))


def stop_commands() -> None:
    """Stop all that this process started, since a script passes no signal on to its job.

    They stay in our process group, so that Ctrl-Z and a kill of the group reach them too.
    """
    parents, ours = _living_parents(), {os.getpid()}
    while children := {pid for pid, parent in parents.items() if parent in ours} - ours:
        ours |= children
    ours.remove(os.getpid())
    _signal(ours, signal.SIGTERM)
    deadline = time.monotonic() + _STOP_SECONDS
    while (ours := ours & _living_parents().keys()) and time.monotonic() < deadline:
        time.sleep(0.05)
    _signal(ours, signal.SIGKILL)


def _living_parents() -> dict[int, int]:
    parents = {}
    for path in Path("/proc").glob("[0-9]*"):
        with suppress(OSError):
            state, parent, *_ = (path / "stat").read_bytes().rpartition(b")")[2].split()
            if state != b"Z":
                parents[int(path.name)] = int(parent)
    return parents


def _signal(processes: set[int], number: int) -> None:
    for process in processes:
        with suppress(OSError):
            os.kill(process, number)


def _last_words(log: Path, start: int) -> str:
    """A job's own message, which its launcher may have followed with more."""
    lines = []
    with suppress(OSError), log.open("rb") as file:
        file.seek(max(start, log.stat().st_size - _TAIL_BYTES))
        lines = file.read().decode(errors="replace").strip().splitlines()
    ours = [line.removeprefix("mpiinfer: ") for line in lines if line.startswith("mpiinfer: ")]
    if not ours and lines and lines[-1].startswith("-----"):  # Open MPI's help, between rules
        return " ".join(lines[lines.index(lines[-1]) + 1 :][:2]).strip("- ")
    return shortened((ours or lines or [""])[-1].strip(), 300)
