"""One command of a sweep, from its start to the reason why it failed."""

import os
import shlex
import signal
import subprocess
import time
from contextlib import suppress
from pathlib import Path

from mpiinfer.formatting import shortened
from mpiinfer.results.files import writing

_STOP_SECONDS = 7.0  # a signal ends this process a little later, whatever it is doing
_TAIL_BYTES = 8192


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
