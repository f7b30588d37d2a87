"""The experiments in turn, and then their comparison."""

import os
import re
import shlex
import signal
import subprocess
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from mpiinfer.data.outputs import writing
from mpiinfer.errors import FAILED
from mpiinfer.job.options import RECORD_COPY, Sweep
from mpiinfer.report.comparison import Run, render_comparison
from mpiinfer.report.hosts import Record
from mpiinfer.report.layout import counted, duration, field, rate, shortened
from mpiinfer.sweep.cards import await_idle_cards
from mpiinfer.sweep.folder import Files, claimed
from mpiinfer.sweep.plan import Experiment, read_plan

Say = Callable[[str], None]

_STOP_SECONDS = 7.0  # a signal ends this process a little later, whatever it is doing
_TAIL_BYTES = 8192
_SHELL_SYNTAX = re.compile(r"[0-9&]?[<>].*|\|\|?|&&?|;|\$[({A-Za-z_].*|~/.*")


class _Ending(NamedTuple):
    record: Record | None = None
    failure: str = ""


def sweep(options: Sweep, say: Say) -> tuple[str, int]:
    """The comparison, and the exit status."""
    experiments = read_plan(options.plan)
    endings = {}
    with claimed(options.folder):
        try:
            for number, experiment in enumerate(experiments, 1):
                prefix = f"[{number}/{len(experiments)}] {experiment.label}: "
                endings[experiment.label] = _settle(experiment, options, _prefixed(say, prefix))
        except KeyboardInterrupt as error:
            error.add_note("The same command goes on with the rows that are not finished")
            raise
    has_failure = any(ending.failure for ending in endings.values())
    return _summary(endings, options.folder), FAILED if has_failure else 0


def _prefixed(say: Say, prefix: str) -> Say:
    return lambda text: say(prefix + text)


def _settle(experiment: Experiment, options: Sweep, say: Say) -> _Ending:
    files = Files(options.folder, experiment)
    is_finished, record = files.finished()
    if is_finished:
        say("skipped, since it finished before")
        return _Ending(record)
    settings = {RECORD_COPY: str(files.new_record.absolute())}
    where = ""
    if options.idle_gpus:
        cards = settings["CUDA_VISIBLE_DEVICES"] = await_idle_cards(options.idle_gpus, say)
        where = f" with CUDA_VISIBLE_DEVICES={cards}"
    if odd := next(filter(_SHELL_SYNTAX.fullmatch, experiment.words), None):
        say(f"no shell is used, so {odd[:40]!r} goes to the command as it is")
    say(f"running{where}")
    files.begin()
    began = time.monotonic()
    if failure := _run(experiment.words, settings, files.log):
        say(f"failed: {failure}")
        return _Ending(failure=f"{failure}; see {files.log}")
    try:
        record = files.finish()
    except (ValueError, TypeError) as error:
        say(f"failed: its timing record is damaged ({error})")
        return _Ending(failure="its timing record is damaged")
    speed = f", {rate(record['inferences_per_second'])} inferences/s" if record else ""
    say(f"done in {duration(time.monotonic() - began)}{speed}")
    return _Ending(record)


def _run(words: list[str], settings: dict[str, str], log: Path) -> str:
    """Why it failed, if it did."""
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
            hint = "; to set a variable, begin with env" * ("=" in words[0])
            failure = f"cannot start {words[0][:80]!r} ({error.strerror}){hint}"
            print(failure, file=output)
            return failure
    try:
        status = process.wait()
    finally:
        _stop(process)
    if not status:
        return ""
    how = f"exit status {status}" if status > 0 else f"killed ({signal.strsignal(-status)})"
    return ", ".join(filter(None, [how, _last_words(log, start)]))


def _stop(process: subprocess.Popen[bytes]) -> None:
    """A launcher that is asked first takes its ranks with it."""
    process.terminate()
    with suppress(subprocess.TimeoutExpired):
        process.wait(_STOP_SECONDS)
    process.kill()


def _last_words(log: Path, start: int) -> str:
    """A job's own message, which its launcher may have followed with more."""
    lines = []
    with suppress(OSError), log.open("rb") as file:
        file.seek(max(start, log.stat().st_size - _TAIL_BYTES))
        lines = file.read().decode(errors="replace").strip().splitlines()
    ours = [line.removeprefix("mpiinfer: ") for line in lines if line.startswith("mpiinfer: ")]
    return shortened((ours or lines or [""])[-1].strip(), 300)


def _summary(endings: dict[str, _Ending], folder: Path) -> str:
    runs = [Run(label, ending.record) for label, ending in endings.items() if ending.record]
    failed = {label: ending.failure for label, ending in endings.items() if ending.failure}
    lines = render_comparison(runs).splitlines() if runs else []
    if silent := [label for label, ending in endings.items() if not any(ending)]:
        lines += field(
            "No record",
            f"{', '.join(silent)}: ended well, but ran no job, or {RECORD_COPY} did not reach "
            "the job's rank 0",
        )
    for label, failure in failed.items():
        lines += field("Failed", f"{label}: {failure}")
    count = f"{len(endings) - len(failed):,} of {counted(len(endings), 'row')} finished"
    return "\n".join([*lines, *field("Sweep", f"{count}; logs and records are in {folder}"), ""])
