import os
import pty
import re
import subprocess

import pytest

from mpiinfer.support import console
from tests.support import faults
from tests.support.commands import calling, command, environment


def test_lines_in_a_log_grow_sparse_and_count_from_where_the_job_resumed(monkeypatch, capfd):
    now = 0
    monkeypatch.setattr(console.time, "monotonic", lambda: now)
    monkeypatch.setenv("TERM", "dumb")
    with console.Progress(20_000_000, "rows", 10_000_000) as bar:
        for now in range(10_000):
            bar.show(10_000_000 + 1000 * now)
    lines = capfd.readouterr().err.splitlines()
    assert lines[0] == "progress: 50% of 20,000,000 rows, 1.00 k/s, 2 h 46 min left"
    assert len(lines) == 23


@pytest.mark.parametrize("is_terminal", [True, False])
def test_under_the_launcher(job, files, is_terminal):
    """Rank 0 ends its half first, so all later progress is that of rank 1."""
    program = calling(faults.progress.hold_timed_slices_of_rank_1, [320, 384])
    words = command(*files, 64, "--threads", 1, ranks=2, program=program)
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
    assert {50, 60, 100} <= set(shares)
    assert ("[##########." in text, "\x1b" in text, "progress" not in text) == (is_terminal,) * 3


def test_a_streamed_job_counts_rows(job, files):
    program = calling(faults.progress.hold_scoring_of_rank_1, 5)
    done = job.finish(job.start(*files, ranks=2, program=program))
    assert "progress: 50% of 10 rows" in done.stderr
