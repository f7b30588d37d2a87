"""A Python model on two ranks: beside a script that calls the same class; our own time; memory."""

import json
import statistics
import tempfile
from functools import partial
from pathlib import Path
from time import perf_counter

import numpy as np

from benchmarks import own_models
from benchmarks.common import interleaved_seconds, median_ratio
from benchmarks.scoring import succeed
from tests.support.commands import Job

SECONDS, ROUNDS, BATCH = 20, 5, 1024
_MODELS = own_models.__file__
_ONE_THREAD = {"OPENBLAS_NUM_THREADS": "1"}


def beside_the_script(job):
    def save(count):
        shape = count, own_models.WIDTHS[0]
        np.save(job.folder / "rows.npy", np.random.default_rng(0).standard_normal(shape, "f4"))

    launch = {"ranks": 2, "env": _ONE_THREAD}
    runs = {
        "ours": partial(succeed, job, f"{_MODELS}:Network", "rows.npy", "-o", "ours.npy", **launch),
        "peer": partial(succeed, job, "rows.npy", "peer.npy", BATCH, program=[_MODELS], **launch),
    }
    save(500_000)
    runs["ours"]()
    save(count := int(SECONDS * job.record("ours.timing.json")["inferences_per_second"]))
    own, peer = interleaved_seconds(runs, ROUNDS).values()
    if not np.allclose(*(np.load(job.folder / f"{name}.npy") for name in runs), 0, 1e-5):
        raise SystemExit("the results differ")
    print(
        f"  {count:,} rows: {statistics.median(own):.1f} s; the script "
        f"{statistics.median(peer):.1f} s; {median_ratio(peer, own):.2f} times as fast"
    )


def own_time(job, inputs, count, size):
    words = f"{_MODELS}:nothing", inputs, "--batch-size", size, "-o", "ours.parquet"
    succeed(job, *words)
    seconds = job.record("ours.timing.json")["inference_seconds"] / (count / size)
    print(f"  {inputs}, batches of {size}: {seconds * 1e6:.0f} microseconds a batch, with reading")


def memory(job, title, *sizes):
    found = []
    for words in sizes:
        began = perf_counter()
        peak = job.peak_kilobytes(f"{_MODELS}:nothing", *words, "-o", "ours.parquet", ranks=2)
        found.append(f"{peak * 1024e-6:.0f} MB in {perf_counter() - began:.1f} s")
    print(f"  {title}: {', and at ten times that '.join(found)}")


def main():
    print(f"Two ranks of one thread, start to exit, medians of {ROUNDS} interleaved rounds")
    with tempfile.TemporaryDirectory() as name:
        job = Job(folder := Path(name))
        beside_the_script(job)
        print("One rank, and a model that does nothing")
        np.save(folder / "small.npy", np.zeros((10**6, 16), "f4"))
        line = json.dumps({"id": 1, "text": "some words " * 8}) + "\n"
        for count in (10**6, 10**7):
            with (folder / f"{count}.jsonl").open("w") as file:
                file.writelines([line * 1000] * (count // 1000))
        own_time(job, "small.npy", 10**6, 64)
        own_time(job, f"{10**6}.jsonl", 10**6, 64)
        memory(job, "1,000,000 lines", *([f"{count}.jsonl"] for count in (10**6, 10**7)))
        for count in (20_000, 200_000):
            (folder / f"files{count}").mkdir()
            for number in range(count):
                (folder / f"files{count}/photo{number}.jpg").write_bytes(bytes(1000))
        memory(job, "20,000 files", *([f"files{n}", "--row-per-file"] for n in (20_000, 200_000)))


if __name__ == "__main__":
    main()
