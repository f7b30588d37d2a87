"""The GPU benchmark's measurements, each as a Markdown table.

Kernels and peers are timed by the host's clock, from the first launch until the GPU is idle.
"""

import math
import statistics
import tempfile
import time
from functools import partial
from pathlib import Path

import numpy as np

from benchmarks.common import H100_TARGETS, interleaved_seconds, require_right_labels
from benchmarks.gpu_graphs import graph_contenders
from mpiinfer.backends.base import Unsupported
from mpiinfer.backends.checksum import expected_checksum
from mpiinfer.backends.precision import measure_loss
from mpiinfer.backends.startup_check import startup_check
from mpiinfer.config import PRECISIONS
from mpiinfer.devices.discovery import claim, discover_gpus
from mpiinfer.errors import describe
from mpiinfer.rows.arrays import LABELS
from mpiinfer.rows.block import Rows
from tests.support.backends import TYPES, compute, cuda_backend, pinned_copy
from tests.support.commands import Job
from tests.support.networks import random_network


def table(title, *lines):
    heading, *rest = (f"| {' | '.join(cells)} |" for cells in lines)
    return "\n".join([f"### {title}", "", heading, "|" + "---|" * len(lines[0]), *rest, ""])


class Benchmark:
    """Each section gives a Markdown table. `xp` is CuPy, and `synchronize` waits for the GPU."""

    def __init__(self, network, few, sizes, peers, xp, synchronize):
        self.gpus = "stand-in" if xp is np else "real"
        self.network, self.few, self.sizes, self.peers = network, few, sizes, peers
        self.xp, self.synchronize = xp, synchronize
        self.rows = np.random.default_rng(1).standard_normal((sizes.rows, network.inputs), "f4")
        claim(discover_gpus().gpus[0])  # pinning memory needs a context
        self.pinned = pinned_copy(self.rows)
        self.backends, self.labels, self.ceiling, self.gaps = {}, {}, {}, []
        self.has_failed = False
        self.deadline = math.inf  # by time.monotonic; no table begins after it

    def rates(self, contenders, amount):
        """The median for each, after a round that is not counted."""
        seconds = interleaved_seconds(contenders, self.sizes.rounds + 1)
        return {name: amount / statistics.median(times[1:]) for name, times in seconds.items()}

    def answers(self):
        lines = []
        for precision in PRECISIONS:
            try:
                backend = self.backends[precision] = cuda_backend(self.network, precision)
            except Unsupported as reason:
                self.gaps.append(str(reason))
                continue
            startup_check(backend)
            cells = [precision]
            for rows in (self.few, self.rows):
                labels = self.labels[precision, len(rows)] = compute(backend, rows, "labels")
                require_right_labels("mpiinfer", self.network, rows, labels, precision)
                gap = measure_loss(backend, Rows.of(rows), LABELS)
                cells.append(f"{gap.changed_answers} of {gap.rows:,}; {gap.largest_difference:.1e}")
            lines.append(cells)
        title = "Labels that differ from the CPU's, and the largest difference of a score"
        return table(title, ["Precision", "Repeated rows", "Distinct rows"], *lines)

    def precisions(self):
        """Each kernel beside fp32, on distinct rows that are on the GPU."""
        from mpiinfer.backends.cuda.launchers import Resident

        runs = {}
        for precision, backend in self.backends.items():
            held = backend.upload(Rows.of(self.rows))
            runs[precision] = self.ours(backend, held, self.rows)
            if held.rounded is not None:
                runs[f"{precision} from fp32 rows"] = self.ours(
                    backend, Resident(held.rows), self.rows
                )
        rates = self.rates(runs, self.sizes.rows * self.sizes.passes)
        targets = H100_TARGETS if "H100" in self.backends["fp32"].gpu.name else {}
        lines = [
            [name, millions(rate), f"{rate / rates['fp32']:.2f}", verdict(rate, targets.get(name))]
            for name, rate in rates.items()
        ]
        return table("Precisions", ["Precision", "M rows/s", "Over fp32", "Target"], *lines)

    def wide_network(self):
        widths = (self.network.inputs, *self.sizes.wide_layers, 10)
        network, rows = random_network(widths), self.rows[: len(self.rows) // 4]
        runs = {}
        for precision in [each for each in self.backends if each != "fp16x3"]:
            backend = cuda_backend(network, precision)
            labels = compute(backend, rows, "labels")
            require_right_labels("mpiinfer", network, rows, labels, precision)
            held = backend.upload(Rows.of(rows))
            runs[precision, backend.kernel] = checked_run(backend, held, labels, len(rows))
        rates = self.rates(runs, len(rows))
        in_fp32 = next(iter(rates.values()))
        lines = [[*name, millions(rate), f"{rate / in_fp32:.2f}"] for name, rate in rates.items()]
        title = f"A wide network, {'-'.join(map(str, widths))}"
        return table(title, ["Precision", "Kernel", "M rows/s", "Over fp32"], *lines)

    def ceilings(self):
        import cupy

        xp, size, passes = self.xp, self.sizes.matrix, self.sizes.passes
        rows, landing = xp.asarray(self.rows), cupy.empty(self.rows.shape, np.float32)
        square = np.random.default_rng(0).standard_normal((size, size), "f4")  # zeros run faster
        works = {
            "copy": (partial(xp.copyto, xp.empty_like(rows), rows), 2 * self.rows.nbytes),
            "bus": (partial(landing.set, self.pinned), self.rows.nbytes),
        }
        for precision in ("fp32", "fp16"):
            matrix = xp.asarray(square.astype(TYPES[precision]))
            works[precision] = (partial(xp.dot, matrix, matrix), 2 * size**3)

        def repeated(work):
            for _ in range(passes):
                work()
            self.synchronize()

        for name, (work, amount) in works.items():
            self.ceiling |= self.rates({name: partial(repeated, work)}, amount * passes)
        row_bytes, row_flops = self.rows[0].nbytes, 2 * self.network.multiply_adds
        lines = [
            ("Copy on the GPU, read and written", "copy", 1e9, "GB/s", row_bytes),
            ("Pinned host memory to the GPU", "bus", 1e9, "GB/s", row_bytes),
            ("Matrix product, fp32", "fp32", 1e12, "TFLOP/s", row_flops),
            ("Matrix product, fp16", "fp16", 1e12, "TFLOP/s", row_flops),
        ]
        return table(
            "The GPU's ceilings",
            ["Work", "Rate", "As M rows/s"],
            *(
                [
                    title,
                    f"{self.ceiling[key] / scale:,.1f} {unit}",
                    millions(self.ceiling[key] / row),
                ]
                for title, key, scale, unit, row in lines
            ),
        )

    def ours(self, backend, held, rows):
        labels = self.labels[backend.precision, len(rows)]
        return checked_run(backend, held, labels, self.sizes.rows * self.sizes.passes)

    def with_peers(self):
        """The peers take float32 rows, so fp64 is timed only beside fp32."""
        return {name: each for name, each in self.backends.items() if name != "fp64"}

    def rivals(self, precision, runs_of):
        """Each peer that works, at its fastest. `runs_of` gives a peer's runs and their rows."""
        best = {}
        for kind in self.peers:
            try:
                runs = dict(runs_of(kind(self.network, precision)))
                seconds = interleaved_seconds({run: run for run in runs}, 3)
                run = min(runs, key=lambda each: min(seconds[each]))
                labels = run()()
            except Exception as error:  # the library, or its support for this type, is missing
                self.gaps.append(f"{kind.name} did not run in {precision}: {describe(error)}")
                continue
            try:
                require_right_labels(kind.name, self.network, runs[run], labels, precision)
                best[kind.name] = run
            except SystemExit as complaint:  # which is no reason to lose our own figures
                self.gaps.append(f"{complaint} in {precision}, so it was not timed")
        return best

    def beside_peers(self, precision, rates):
        theirs = [rates.get(kind.name) for kind in self.peers]
        ratio = f"{rates['ours'] / max(filter(None, theirs)):.2f}" if any(theirs) else "-"
        return [precision, *map(millions, (rates["ours"], *theirs)), ratio]

    def heading(self, *more):
        peers = (kind.name for kind in self.peers)
        return ["Precision", "mpiinfer", *peers, "Over the faster peer", *more]

    def resident(self, title, rows):
        count = self.sizes.rows * self.sizes.passes
        filled = np.resize(rows, self.rows.shape)

        def runs_of(peer):
            held = peer.upload(filled)
            for batch in self.sizes.batches:  # one batch of repeated rows can stay in the cache
                size = len(filled) if rows is self.rows else batch
                yield peer.resident(held[:size], batch, count), filled[:size]

        lines = []
        for precision, backend in self.with_peers().items():
            contenders = self.rivals(precision, runs_of)
            contenders["ours"] = self.ours(backend, backend.upload(Rows.of(rows)), rows)
            lines.append(self.beside_peers(precision, self.rates(contenders, count)))
        return table(f"{title}, M rows/s", self.heading(), *lines)

    def streaming_runs(self, rows, peer):
        for batch in self.sizes.streamed_batches:
            yield peer.streamed(rows, batch), self.rows

    def streamed(self):
        lines, bus = [], self.ceiling["bus"] / self.rows[0].nbytes
        for precision, backend in self.with_peers().items():
            contenders = self.rivals(precision, partial(self.streaming_runs, self.pinned))
            outs = {name: np.full(len(self.rows), -2, np.int32) for name in ("ours", "ordinary")}
            for (name, out), rows in zip(outs.items(), (self.pinned, self.rows), strict=True):
                contenders[name] = partial(backend.predict, Rows.of(rows), LABELS, out)
            rates = self.rates(contenders, len(self.rows))
            if any((out != self.labels[precision, len(out)]).any() for out in outs.values()):
                raise SystemExit(f"mpiinfer's streamed {precision} labels changed")
            ordinary = f"{millions(rates['ordinary'])} ({rates['ordinary'] / bus:.0%})"
            lines.append(
                [*self.beside_peers(precision, rates), f"{rates['ours'] / bus:.0%}", ordinary]
            )
        heading = self.heading("Of the bus", "mpiinfer, from ordinary memory")
        return table("Streamed from pinned host memory, M rows/s", heading, *lines)

    def from_a_file(self):
        """The real command, which reads, copies, computes, checks and writes all at once."""
        found = discover_gpus()
        if found.statuses[found.gpus[0].identity].compute_mode == "exclusive":
            return "No job was timed from a file: the GPU serves one process, which is this one.\n"
        sizes, expected = self.sizes, self.labels["fp32", len(self.rows)]
        with tempfile.TemporaryDirectory() as folder:
            job = Job(Path(folder))
            model, name = job.files(self.network, self.rows)
            for number in range(sizes.shards):
                Path(folder, f"part{number}.npy").hardlink_to(Path(folder, name))
            records = []
            for _ in range(min(sizes.rounds, 3)):
                words = model, "part*.npy", "--device", "gpu", "-o", "results.npy"
                if (done := job.finish(job.start(*words, gpus=self.gpus))).returncode:
                    raise RuntimeError(done.stderr)
                if (
                    np.load(Path(folder, "results.npy")).reshape(sizes.shards, -1) != expected
                ).any():
                    raise SystemExit("mpiinfer's labels from a file changed")
                records.append(job.record())
            mapped = np.asarray(np.load(Path(folder, name), mmap_mode="r+"))
            peers = self.rivals("fp32", partial(self.streaming_runs, mapped))
            rates = self.rates(peers, len(mapped))
        record = sorted(records, key=lambda each: each["inference_seconds"])[len(records) // 2]
        rates["ours"] = record["inferences_per_second"]
        speed = rates["ours"] * self.rows[0].nbytes
        cells = [f"{speed / 1e9:.1f}", f"{speed / self.ceiling['bus']:.0%}"]
        cells += [f"{record['total_seconds']:.1f}", record["verdict"]["bound_by"]]
        title = f"A job of {record['inferences']:,} rows from .npy in the page cache, M rows/s"
        heading = self.heading("GB/s", "Of the bus", "Whole run, s", "Bound by")
        return table(title, heading, [*self.beside_peers("fp32", rates), *cells])

    def plans(self, other_shapes):
        lines = []
        for precision in [each for each in other_shapes if each in self.backends]:
            backends = {"as chosen": self.backends[precision]}
            for shape in other_shapes[precision]:
                name = f"{shape.threads}, {shape.tile_rows}, {shape.blocks}"
                try:
                    backends[name] = cuda_backend(self.network, precision, shape)
                except Unsupported:
                    lines.append([precision, name, "does not fit"])
            held = backends["as chosen"].upload(Rows.of(self.rows))
            runs = {name: self.ours(each, held, self.rows) for name, each in backends.items()}
            rates = self.rates(runs, self.sizes.rows * self.sizes.passes)
            lines += [[precision, name, millions(rate)] for name, rate in rates.items()]
        heading = ["Precision", "Threads, rows a block, blocks a multiprocessor", "M rows/s"]
        return table("Launch plans, on distinct rows", heading, *lines)

    def graphs(self, graphs, gelu):
        lines = []
        for title, graph in graphs:
            rows = np.random.default_rng(1).standard_normal((self.sizes.rows, graph.shape[1]), "f4")
            arguments = graph.network(), rows, self.sizes.batches, self.xp, self.synchronize, gelu
            rates = self.rates(graph_contenders(*arguments), len(rows))
            lines.append([title, *(millions(rates.get(key)) for key in ("fp32", "fp16", "CuPy"))])
        heading = ["Model", "mpiinfer, fp32", "mpiinfer, fp16", "CuPy, fp32"]
        return table("Exported models, to scores on the GPU, M rows/s", heading, *lines)

    def sections(self, other_shapes, graphs, gelu, tidy=lambda: None):
        """A wrong answer of ours ends them, any other failure only its own. `tidy` follows each."""
        sections = {
            "answers": self.answers,
            "precisions": self.precisions,
            "a wide network": self.wide_network,
            "ceilings": self.ceilings,
            "repeated rows": partial(self.resident, f"{len(self.few)} repeated rows", self.few),
            "a file": self.from_a_file,
            "distinct rows": partial(
                self.resident, f"{len(self.rows):,} distinct rows on the GPU", self.rows
            ),
            "streamed rows": self.streamed,
            "plans": partial(self.plans, other_shapes),
            "exported models": partial(self.graphs, graphs, gelu),
        }
        for name, section in sections.items():
            if time.monotonic() > self.deadline:
                self.gaps.append(f"No time was left for the table of {name}; run make bench-gpu")
                continue
            try:
                text = section()
            except Exception as error:
                text, self.has_failed = f"The table of {name} FAILED: {describe(error)}\n", True
            yield text
            tidy()
        yield "".join(f"- {gap}\n" for gap in dict.fromkeys(self.gaps))


def checked_run(backend, held, labels, count):
    """Every timed result is checked, by its checksum."""
    expected = expected_checksum(labels, count)

    def run():
        if backend.run_resident(held, 0, count, LABELS, None).checksum != expected:
            raise SystemExit(f"mpiinfer's timed {backend.precision} labels changed")

    return run


def verdict(rate, target):
    return f"{millions(target)}: {'met' if rate >= target else 'MISSED'}" if target else "-"


def millions(rate):
    return f"{rate / 1e6:,.1f}" if rate else "-"
