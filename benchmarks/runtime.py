"""Models that are not dense, on two ranks, beside a script that calls ONNX Runtime itself.

mpiinfer gets each file as exporters write it, with a batch of 1 or a ZipMap. The script gets one
without those, and its best batch size. It needs about 5 GB in TMPDIR.
"""

import statistics
import tempfile
from functools import partial
from pathlib import Path

import numpy as np
import onnx
import pyarrow.parquet

from benchmarks.common import interleaved_seconds, median_ratio
from benchmarks.scoring import PEER, succeed
from tests.support.commands import Job
from tests.support.other_models import (
    cnn_scores,
    model_of,
    small_cnn,
    table_pipeline,
    table_rows,
    table_scores,
)

ROUNDS = 7
CNN_ROWS, TABLE_ROWS = 4_000_000, 50_000_000
_CNN_BATCHES = (64, 128, 256, 512, 1024)
_CHECKED_ROWS = 2000
_ONE_THREAD = ("--device", "cpu", "--threads", 1)


def save_cnn(folder, name, count, channels=6):
    """Returns the right scores of the first rows."""
    onnx.save(model_of(small_cnn(1, channels)), folder / "model.onnx")
    onnx.save(model_of(small_cnn(channels=channels)), folder / "tuned.onnx")
    rows = np.random.default_rng(0).random((count, 1, 16, 16), np.float32)
    np.save(folder / name, rows)
    return cnn_scores(rows[:_CHECKED_ROWS], channels)


def save_table(folder, name, count):
    onnx.save(table_pipeline(), folder / "model.onnx")
    onnx.save(table_pipeline(has_map=False), folder / "tuned.onnx")
    table = table_rows(count)
    pyarrow.parquet.write_table(table, folder / name, row_group_size=count // 50)
    return table_scores(table[:_CHECKED_ROWS])


def compare(job, save, suffix, count, batches):
    def ours(rows):
        return "model.onnx", rows, "-o", "ours.npy", "--emit", "labels", *_ONE_THREAD

    def script(rows, batch):
        succeed(job, "tuned.onnx", rows, "peer.npy", "labels", batch, ranks=2, program=[PEER])

    tenth, whole = f"tenth.{suffix}", f"rows.{suffix}"
    save(job.folder, tenth, count // 10)
    exact = save(job.folder, whole, count)
    tries = interleaved_seconds({size: partial(script, tenth, size) for size in batches}, 5)
    batch = min(tries, key=lambda size: statistics.median(tries[size]))
    runs = {
        "ours": partial(succeed, job, *ours(whole), ranks=2),
        "peer": partial(script, whole, batch),
    }
    seconds = interleaved_seconds(runs, ROUNDS)
    for name in runs:
        labels = np.load(job.folder / f"{name}.npy")
        chosen = exact[np.arange(len(exact)), labels[: len(exact)]]
        if len(labels) != count or (chosen < exact.max(axis=1) - 1e-5).any():
            raise SystemExit(f"{name} gave wrong labels")
    own, peer = map(statistics.median, seconds.values())
    print(
        f"  {own:.2f} s; the script, in batches of {batch}, {peer:.2f} s; "
        f"{median_ratio(seconds['peer'], seconds['ours']):.2f} times as fast"
    )
    peaks = [job.peak_kilobytes(*ours(rows), ranks=2) * 1024 / 1e6 for rows in (tenth, whole)]
    print(f"  peak memory of a rank: {peaks[0]:.0f} MB for a tenth of the rows, {peaks[1]:.0f} MB")


def main():
    print(f"Two ranks of one thread, start to exit, medians of {ROUNDS} interleaved rounds")
    for title, *case in (
        ("a small CNN", save_cnn, "npy", CNN_ROWS, _CNN_BATCHES),
        # Here mpiinfer has no channels to pad, so it shows what the checks cost.
        ("one with 16 channels", partial(save_cnn, channels=16), "npy", CNN_ROWS, _CNN_BATCHES),
        ("a table pipeline", save_table, "parquet", TABLE_ROWS, (2048, 4096, 8192, 16384, 65536)),
    ):
        print(f"\n{title}: {case[2]:,} rows of .{case[1]} to labels")
        with tempfile.TemporaryDirectory() as folder:
            compare(Job(Path(folder)), *case)


if __name__ == "__main__":
    main()
