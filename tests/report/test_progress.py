import os
import pty
import re
import subprocess

import pytest

from mpiinfer.report import progress
from tests.support.commands import SMALL_PIECES, command, environment, with_patch

AT_ONCE = (
    "from mpiinfer.report import progress\n"
    "progress.BAR_AFTER_SECONDS = progress.FIRST_LINE_SECONDS = 0.02"
)


def test_lines_in_a_log_grow_sparse_and_count_from_where_the_job_resumed(monkeypatch, capfd):
    now = 0
    monkeypatch.setattr(progress.time, "monotonic", lambda: now)
    monkeypatch.setenv("TERM", "dumb")
    with progress.Progress(20_000_000, "rows", 10_000_000) as bar:
        for now in range(10_000):
            bar.show(10_000_000 + 1000 * now)
    lines = capfd.readouterr().err.splitlines()
    assert lines[0] == "progress: 50% of 20,000,000 rows, 1.00 k/s, 2 h 46 min left"
    assert len(lines) == 23


@pytest.mark.parametrize("is_terminal", [True, False])
def test_under_the_launcher(job, files, is_terminal):
    """Rank 0 is quick, so all later progress is that of rank 1."""
    slow = (
        "from mpiinfer.engines.cpu import CpuBackend; run = CpuBackend.run\n"
        "def slowed(self, held, first, count, emit, out):\n"
        "    time.sleep(0.15 * rank * (out is None))\n"
        "    return run(self, held, first, count, emit, out)\n"
        "CpuBackend.run = slowed"
    )
    words = command(*files, 64, ranks=2, program=with_patch(f"{AT_ONCE}\n{slow}"))
    screen, stderr = pty.openpty() if is_terminal else os.pipe()
    env = environment(TERM="xterm")
    subprocess.run(
        words, cwd=job.folder, env=env, stdout=subprocess.PIPE, stderr=stderr, check=True
    )
    text = os.read(screen, 2**16).decode()
    for descriptor in (screen, stderr):
        os.close(descriptor)
    shares = [int(n) for n in re.findall(r"(\d+)% of 640 inferences, .*/s, .* left", text)]
    assert shares == sorted(shares)
    assert shares[0] >= 50 < shares[-1]
    assert ("[##########." in text, "\x1b" in text, "progress" not in text) == (is_terminal,) * 3


def test_a_streamed_job_counts_rows(job, files):
    slow = "from mpiinfer.job import run; stream = run.stream\n"
    slow += "run.stream = lambda *a: time.sleep(0.2 * rank) or stream(*a)"
    done = job.finish(
        job.start(*files, ranks=2, program=with_patch(f"{AT_ONCE}\n{SMALL_PIECES}\n{slow}"))
    )
    assert "progress: 50% of 10 rows" in done.stderr
