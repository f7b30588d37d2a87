"""What a running job writes on standard error: messages, and its progress."""

import os
import sys
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Self

from mpiinfer.errors import LINE_BREAK
from mpiinfer.support.formatting import duration, printable, rate

BAR_AFTER_SECONDS, FIRST_LINE_SECONDS = 1.0, 5.0
_REDRAW_SECONDS, _MAX_LINE_GAP_SECONDS = 0.2, 600.0
_BAR_CELLS = 20
_LAUNCHERS = ("mpirun", "mpiexec", "orterun", "prterun")
# Launchers hold back a line that has no end, so the bar is a whole line that replaces the last.
_ERASE_LAST_LINE = "\x1b[A\x1b[2K"


Say = Callable[[str], None]


def say(message: str) -> None:
    lines = "\n".join(map(printable, message.split(LINE_BREAK)))
    sys.stderr.write(f"mpiinfer: {lines}\n")
    sys.stderr.flush()


class Progress:
    """A bar in a terminal, and ever sparser lines in a log."""

    def __init__(self, total: int, noun: str, done_before: int = 0, has_rate: bool = True) -> None:
        self._total, self._noun, self._done_before = total, noun, done_before
        self._has_rate = has_rate
        self._started, self._due = time.monotonic(), min(BAR_AFTER_SECONDS, FIRST_LINE_SECONDS)
        self._is_drawn = False

    def show(self, done: int) -> None:
        elapsed = time.monotonic() - self._started
        if elapsed < self._due:
            return
        if columns := terminal_columns():
            cells = _BAR_CELLS * done // self._total
            line = f"[{'#' * cells:.<{_BAR_CELLS}}] {self._describe(done, elapsed)}"
            erase = _ERASE_LAST_LINE if self._is_drawn else ""
            _write(f"{erase}{line[: columns - 1]}\n")
            self._is_drawn, self._due = True, elapsed + _REDRAW_SECONDS
        elif elapsed < FIRST_LINE_SECONDS:
            self._due = FIRST_LINE_SECONDS
        else:
            _write(f"progress: {self._describe(done, elapsed)}\n")
            self._due = elapsed + min(elapsed, _MAX_LINE_GAP_SECONDS)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        if self._is_drawn:
            _write(_ERASE_LAST_LINE)

    def _describe(self, done: int, elapsed: float) -> str:
        speed = (done - self._done_before) / elapsed
        whole = f"{self._total:,} {self._noun}, {rate(speed)}/s" if self._has_rate else self._noun
        left = f", {duration(round((self._total - done) / speed))} left" if speed else ""
        return f"{100 * done // self._total}% of {whole}{left}"


def terminal_columns() -> int:
    """The terminal's width, or 0 for a log. A rank's own streams are pipes: ask the launcher's."""
    if os.environ.get("TERM", "dumb") == "dumb":
        return 0
    with suppress(OSError):
        stream = Path(f"/proc/{_launcher_or_self()}/fd/2")
        if str(stream.readlink()).startswith(("/dev/pts/", "/dev/tty")):
            descriptor = os.open(stream, os.O_WRONLY | os.O_NOCTTY | os.O_NONBLOCK)
            try:
                return os.get_terminal_size(descriptor).columns or 80
            finally:
                os.close(descriptor)
    return 0


def _launcher_or_self() -> int:
    process = os.getppid()
    with suppress(OSError):
        while process > 1:
            name, _, rest = Path(f"/proc/{process}/stat").read_bytes().rpartition(b")")
            if os.fsdecode(name.partition(b"(")[2]).startswith(_LAUNCHERS):
                return process
            process = int(rest.split()[1])
    return os.getpid()


def _write(text: str) -> None:
    with suppress(OSError):  # a full log is no reason to stop
        os.write(sys.stderr.fileno(), text.encode())
