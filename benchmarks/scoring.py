"""Scoring large files on two ranks, whole process against whole process; and peak memory.

It needs about 8 GB in TMPDIR. Files are read from the page cache.
"""

import os
import shutil
import statistics
import sys
import tempfile
from functools import partial
from pathlib import Path
from time import perf_counter

import numpy as np
import onnx
import pyarrow as pa
import pyarrow.csv
import pyarrow.parquet

from benchmarks.common import (
    cases,
    interleaved_seconds,
    logits_model,
    median_ratio,
    require_right_labels,
)
from tests.support.commands import Job

ROWS, ROUNDS = 2_000_000, 9
SLOW_ROUNDS = 3  # for CSV
BATCHES = (128, 256, 512, 1024, 4096)
JOBS = [
    ("few.npy", "labels"),
    ("rows.npy", "labels"),
    ("rows.npy", "scores"),
    ("rows.parquet", "labels"),
]
PEER = Path(__file__).with_name("peer_script.py")
PYARROW = {
    "parquet": "import pyarrow.parquet as p, time; t = time.time(); p.read_table('rows.parquet')",
    "csv": "import pyarrow.csv as p, time; t = time.time(); p.read_csv('rows.csv')",
}


def succeed(job, *words, **launch):
    done = job.finish(job.start(*words, **launch))
    if done.returncode:
        raise SystemExit(done.stderr)
    return done.stdout


def ours(job, inputs, output="ours.npy", emit="labels"):
    """Returns the seconds that the slower rank computed for."""
    words = ("-o", output, "--emit", emit, "--device", "cpu", "--threads", 1)
    succeed(job, "model.onnx", inputs, *words, ranks=2)
    return max(rank["seconds"]["inference"] for rank in job.record("ours.timing.json")["ranks"])


def script(job, inputs, emit, batch):
    succeed(job, "model.onnx", inputs, "peer.npy", emit, batch, ranks=2, program=[PEER])


def save_tables(folder, rows, formats, name="rows"):
    table = pa.table({f"x{n}": np.ascontiguousarray(column) for n, column in enumerate(rows.T)})
    in_millions = partial(pyarrow.parquet.write_table, row_group_size=10**6)
    writers = {"parquet": in_millions, "csv": pyarrow.csv.write_csv}
    for suffix in formats:
        writers[suffix](table, folder / f"{name}.{suffix}")
    os.sync()


def beside_the_script(job, network, rows):
    def tidy():  # replacing a file would make the script wait for the disk
        for name in ("ours.npy", "peer.npy"):
            (job.folder / name).unlink(missing_ok=True)
        os.sync()

    np.save(job.folder / "few.npy", rows[:100])
    save_tables(job.folder, rows, ["parquet"])
    tries = {size: partial(script, job, "rows.npy", "labels", size) for size in BATCHES}
    seconds = interleaved_seconds(tries, 3)
    batch = min(seconds, key=lambda size: statistics.median(seconds[size]))
    print(f"  the script takes batches of {batch}")
    for inputs, emit in JOBS:
        runs = {
            "ours": partial(ours, job, inputs, emit=emit),
            "peer": partial(script, job, inputs, emit, batch),
        }
        seconds = interleaved_seconds(runs, ROUNDS, before=tidy)
        runs["ours"]()
        for name in runs:
            found = np.load(job.folder / f"{name}.npy")
            require_right_labels(name, network, rows, found if found.ndim == 1 else found.argmax(1))
        own, peer = map(statistics.median, seconds.values())
        print(
            f"  {inputs} to {emit}: {own:.2f} s; the script {peer:.2f} s; "
            f"{median_ratio(seconds['peer'], seconds['ours']):.2f} times as fast"
        )


def beside_pyarrow(job, network, rows, suffix, rounds):
    save_tables(job.folder, rows, [suffix])
    np.save(job.folder / "same.npy", rows)
    reads = []
    program = ("-c", f"{PYARROW[suffix]}; print(time.time() - t)")
    runs = {
        "ours": partial(ours, job, f"rows.{suffix}"),
        "pyarrow": lambda: reads.append(float(succeed(job, program=program))),
    }
    seconds = interleaved_seconds(runs, rounds, before=os.sync)
    require_right_labels("mpiinfer", network, rows, np.load(job.folder / "ours.npy"))
    computing = statistics.median(ours(job, "same.npy") for _ in range(3))
    own, whole = map(statistics.median, seconds.values())
    read = statistics.median(reads)
    print(
        f"  {suffix}, {len(rows):,} rows: {own:.2f} s; pyarrow {whole:.2f} s ({read:.2f} s in the "
        f"call); computing {computing:.2f} s; {own / max(whole, computing):.2f} times the larger "
        f"({own / max(read, computing):.2f})"
    )
    (job.folder / "same.npy").unlink()


def folder_beside_one_file(job, network, rows):
    outputs = ("ours.parquet", "ours/")

    def tidy():
        shutil.rmtree(job.folder / "ours", ignore_errors=True)
        (job.folder / "ours.parquet").unlink(missing_ok=True)
        os.sync()

    runs = {name: partial(ours, job, "rows.npy", name, "scores") for name in outputs}
    seconds = interleaved_seconds(runs, ROUNDS, before=tidy)
    runs["ours.parquet"]()
    one, parts = (pyarrow.parquet.read_table(job.folder / name) for name in outputs)
    require_right_labels("the parts", network, rows, np.column_stack(parts.columns[1:]).argmax(1))
    if not one.equals(parts):
        raise SystemExit("the parts are not the one file's rows")
    tidy()
    one, parts = map(statistics.median, seconds.values())
    print(
        f"  .npy to scores in a folder of parts: {parts:.2f} s; in one Parquet file {one:.2f} s; "
        f"{median_ratio(*seconds.values()):.2f} times as fast"
    )


def peak_megabytes(job, inputs, output, emit):
    """Of the larger rank, and the job's seconds."""
    began = perf_counter()
    peak = job.peak_kilobytes("model.onnx", inputs, "-o", output, "--emit", emit, ranks=2)
    return peak * 1024 / 1e6, perf_counter() - began


def memory(job, rows):
    """The largest input is ten links to the middle one."""
    tenth = rows[: ROWS // 10]
    np.save(job.folder / "tenth.npy", tenth)
    save_tables(job.folder, tenth, PYARROW, "tenth")
    print("  peak MB of a rank, and seconds, for 0.2, 2 and 20 M rows:")
    for suffix, output, emit in (
        ("npy", "ours.npy", "labels"),
        ("npy", "ours.parquet", "scores"),
        ("npy", "ours/", "scores"),
        ("parquet", "ours.parquet", "labels"),
        ("csv", "ours.csv", "labels"),
    ):
        source, links = job.folder / f"rows.{suffix}", 10
        inputs = [f"tenth.{suffix}", source.name, f"link-*.{suffix}"]
        if suffix == "csv":  # as large a file would take minutes
            source, inputs = job.folder / inputs[0], inputs[::2]
        for number in range(links):
            (link := job.folder / f"link-{number}.{suffix}").unlink(missing_ok=True)
            link.hardlink_to(source)
        peak_megabytes(job, source.name, output, emit)  # which brings it into the page cache
        found = [peak_megabytes(job, each, output, emit) for each in inputs]
        figures = "; ".join(f"{peak:.0f} MB, {seconds:.1f} s" for peak, seconds in found)
        print(f"    {suffix} to {emit} in {Path(output).suffix or 'a folder'}: {figures}")


def wide_scores(job):
    rng, peaks = np.random.default_rng(0), []
    weight = rng.standard_normal((20_000, 8), np.float32)
    np.savez(job.folder / "wide.npz", weight=weight, bias=weight[:, 0])
    for count in (1200, 12_000):
        np.save(job.folder / "rows.npy", rng.standard_normal((count, 8), np.float32))
        words = ("wide.npz", "rows.npy", "--activation", "identity", "-o", "ours.parquet")
        peaks.append(job.peak_kilobytes(*words, ranks=2) * 1024e-6)
    print(
        f"  peak memory of a rank: {peaks[0]:.0f} MB for 1,200 rows, {peaks[1]:.0f} MB for 12,000"
    )


def main(parts):
    print(f"Two ranks of one thread, start to exit, medians of {ROUNDS} interleaved rounds")
    for title, network, rows in cases(ROWS):
        if title == "bundled" and os.environ.get("MPIINFER_REFERENCE_DATA"):
            continue  # much like the contest's
        print(f"\n{title}: {ROWS:,} rows")
        with tempfile.TemporaryDirectory() as folder:
            job = Job(Path(folder))
            onnx.save(logits_model(network), job.folder / "model.onnx")
            np.save(job.folder / "rows.npy", rows)
            if "script" in parts:
                beside_the_script(job, network, rows)
            if "folder" in parts:
                folder_beside_one_file(job, network, rows)
            if "csv" in parts:  # random values take ten times the text
                few = rows[: ROWS // 4] if title == "random" else rows
                beside_pyarrow(job, network, few, "csv", SLOW_ROUNDS)
            if "parquet" in parts:
                beside_pyarrow(job, network, rows, "parquet", ROUNDS)
            if "memory" in parts and title == "random":
                if "parquet" not in parts:
                    save_tables(job.folder, rows, ["parquet"])
                memory(job, rows)
    if "wide" in parts:
        print("\n20,000 columns of scores in Parquet")
        with tempfile.TemporaryDirectory() as folder:
            wide_scores(Job(Path(folder)))


if __name__ == "__main__":
    main(sys.argv[1:] or ("script", "folder", "csv", "parquet", "memory", "wide"))
