"""Open a job's rows and its true labels, with the work shared among the ranks."""

import zlib
from collections.abc import Callable, Sequence
from dataclasses import replace
from itertools import chain
from pathlib import Path
from typing import Any

from mpiinfer.config import FOLDER, JobConfig
from mpiinfer.errors import InputError
from mpiinfer.job.agreement import check_same_job
from mpiinfer.model.base import Model, RowShape
from mpiinfer.model.network import float_type
from mpiinfer.mpi.world import World
from mpiinfer.readers import CSV, TENSOR_FOLDER, ZARR
from mpiinfer.readers.base import ANY_WIDTH, ReadSpec
from mpiinfer.readers.columns import ColumnInputs
from mpiinfer.readers.inputs import Inputs, open_inputs, open_shards, peek_row_shape, sample_digest
from mpiinfer.readers.locate import Location, locate, names_a_file, would_take
from mpiinfer.readers.truth import open_truth
from mpiinfer.support.console import Progress
from mpiinfer.support.timing import Stopwatch


def peek_rows(config: JobConfig, model: Model) -> RowShape:
    rows = _locate_rows(config)[0]
    spec = _table_spec(config, rows[0].format.has_columns)
    return peek_row_shape(rows, replace(spec, tensor_sizes=model.tensor_sizes))


class Sources:
    """Every rank makes each call."""

    def __init__(self, config: JobConfig, world: World, clock: Stopwatch) -> None:
        self._config, self._world, self._clock = config, world, clock
        self._truth_files: list[Location] = []
        self._truth_sample = 0

    def open_rows(self, model: Model) -> Inputs:
        config = self._config
        if config.row_per_file:
            return self._open_files(model)
        rows, notes = _locate_rows(config)
        truth, spec = config.truth, _table_spec(config, rows[0].format.has_columns)
        if rows[0].format != TENSOR_FOLDER:
            _require_results_outside(config)
        if rows[0].format == ZARR:
            report = config.report.resolve()
            if store := next(
                (e.path for e in rows if report.is_relative_to(e.path.resolve())), None
            ):
                raise InputError(f"{config.report}: it lies in {store}; give --report another file")
        if truth and rows[0].format.is_grid and not names_a_file(truth):
            raise InputError(
                f"{truth}: no such file; for a variable, give --truth {rows[0].path}:{truth}"
            )
        self._agree(model, spec, sample := sample_digest(rows))
        if model.takes_columns:
            spec = replace(spec, by_column=True)
            shards, more = open_shards(rows, spec, self._share_out)
            return ColumnInputs(
                shards, notes + more, sample, spec, self._share_out, config.batch_size
            )
        spec = replace(
            spec,
            width=model.inputs,
            # A float64 model's rows stay whole in any precision, to measure what that loses.
            dtype=float_type("fp64" if model.is_float64 else model.precision),
            row_shape=model.row_shape,
            tensor_sizes=model.tensor_sizes,
            feature_names=model.feature_names,
            fields=model.fields,
            keeps_types=model.keeps_types,
        )
        return open_inputs(rows, spec, self._share_out, notes, sample)

    def open_truth(self, classes: Sequence[str], inputs: Inputs) -> Inputs | None:
        """The true labels, if they have a file of their own."""
        if not self._truth_files:
            return None
        rest = self._truth_sample, self._config.encoding, inputs.grid
        return open_truth(self._truth_files, classes, inputs.count, self._share_out, *rest)

    def _open_files(self, model: Model) -> Inputs:
        from mpiinfer.readers.files import BATCH_FILES, FileRows

        config, spec = self._config, _table_spec(self._config, is_table=False)
        for path in (config.output, config.report):
            outer = (
                name for name in config.inputs if path.resolve().is_relative_to(name.resolve())
            )
            if name := next(outer, None) or would_take(config.inputs, path):
                raise _among_the_inputs(path, name)
        self._agree(model, spec, zlib.crc32(b"\0".join(map(bytes, config.inputs))))
        files = FileRows(config.inputs, spec, self._share_out)
        size = config.batch_size or BATCH_FILES
        return ColumnInputs([files], [], files.digest, spec, self._share_out, size)

    def _agree(self, model: Model, spec: ReadSpec, sample: int) -> None:
        if self._config.truth and not spec.truth:
            self._truth_files = locate([self._config.truth], CSV)[0]
            self._truth_sample = sample_digest(self._truth_files)
        with self._clock.phase("wait"):
            check_same_job(self._config, self._world, model, sample, self._truth_sample)

    def _share_out(self, tasks: Sequence[Callable[[], Any]]) -> list[Any]:
        """Run each task on one rank, and give every rank all the results."""
        world, clock = self._world, self._clock
        first, stop = (-(-len(tasks) * rank // world.size) for rank in (world.rank, world.rank + 1))
        results: list[Any] = []
        with Progress(stop - first, "the inputs opened", has_rate=False) as bar:
            for task in tasks[first:stop]:
                world.check()
                results.append(task())
                if world.is_root:  # the other ranks have as much to do
                    bar.show(len(results))
        with clock.phase("wait"):
            return list(
                chain(*world.broadcast_each([part for part in world.gather(results) if part]))
            )


def _locate_rows(config: JobConfig) -> tuple[list[Location], list[str]]:
    others = [path for path in (config.model, config.labels, config.truth) if path]
    return locate(config.inputs, others=others)


def _table_spec(config: JobConfig, is_table: bool) -> ReadSpec:
    """What the options say about the inputs, before the model has its say."""
    truth = config.truth
    is_column = truth and is_table and not names_a_file(truth)
    return ReadSpec(
        ANY_WIDTH,
        columns=config.columns,
        keep=config.keep,
        header=config.header,
        empty_rows=config.empty_rows,
        comments=config.comments,
        quotes=config.quotes,
        encoding=config.encoding,
        feature_dims=config.feature_dims,
        truth=str(truth) if is_column else None,
    )


def _require_results_outside(config: JobConfig) -> None:
    written = [config.output]
    written += [config.output / "part-0.parquet"] if config.output_suffix == FOLDER else []
    if name := next(filter(None, (would_take(config.inputs, path) for path in written)), None):
        raise _among_the_inputs(config.output, name)


def _among_the_inputs(path: Path, name: Path) -> InputError:
    return InputError(
        f"{path}: in {name} it would be one of the job's inputs; name a file elsewhere with -o"
    )
