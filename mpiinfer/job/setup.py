"""Set up a job: all that is settled, or refused, before any GPU is claimed."""

import hashlib
import os
import pkgutil
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from itertools import chain
from pathlib import Path
from typing import Any

from mpiinfer.config import FOLDER, Emit, JobConfig
from mpiinfer.devices.host import fair_threads
from mpiinfer.errors import InputError
from mpiinfer.importers.labels import read_labels
from mpiinfer.importers.text import MAX_FILE_MIB
from mpiinfer.job.agreement import check_same_job
from mpiinfer.loading import is_text_model, read_model
from mpiinfer.model.base import Model, RowShape, require_classes
from mpiinfer.model.network import (
    Network,
    float_type,
    require_derivable,
)
from mpiinfer.mpi.launcher import was_launched
from mpiinfer.mpi.world import World
from mpiinfer.readers import CSV, TENSOR_FOLDER, ZARR
from mpiinfer.readers.base import ANY_WIDTH, ReadSpec
from mpiinfer.readers.inputs import Inputs, open_inputs, peek_row_shape, sample_digest
from mpiinfer.readers.locate import Location, locate, names_a_file, would_take
from mpiinfer.readers.truth import TrueLabels, TruthColumn, TruthFile, open_truth
from mpiinfer.results import OutputFormat, output_format
from mpiinfer.results.attributes import read_attributes, with_history
from mpiinfer.results.base import Batch, ResultColumns, Writer
from mpiinfer.results.files import check_apart, check_outputs, check_report
from mpiinfer.results.folders import check_folder
from mpiinfer.resume.identity import Identity, identify
from mpiinfer.rows.arrays import LABELS, Ranges, Results, ResultSpec, result_spec
from mpiinfer.rows.block import Rows
from mpiinfer.rows.wrt import JacobianNames, choose_inputs
from mpiinfer.support.console import Progress
from mpiinfer.support.timing import Stopwatch

Predict = Callable[[Rows, ResultSpec, Results], object]  # as a backend's `predict` or `submit`


@dataclass(frozen=True)
class Job:
    """A job as one rank sees it."""

    config: JobConfig
    world: World
    clock: Stopwatch
    model: Model
    precision: str  # that was asked for, or else the model's own
    result: ResultSpec
    classes: tuple[str, ...]
    inputs: Inputs
    truth_file: Inputs | None
    results_format: OutputFormat
    writer: Writer
    threads: int  # of the CPU, for this rank
    identity: Identity  # what --resume compares; only the root has it
    files: list[Path]  # that it reads

    def true_labels(self, ranges: Ranges) -> TrueLabels | None:
        """A reader of --truth for these rows."""
        if self.truth_file:
            return TruthFile(self.truth_file, self.classes, ranges)
        return TruthColumn(self.classes, self.inputs.name) if self.config.truth else None

    def make_batch(
        self, chunk: Rows, results: Results, truth: TrueLabels | None, predict: Predict
    ) -> Batch:
        """A chunk's results, with its kept columns and any labels to compare with --truth."""
        start, predicted = chunk.start, results
        kept = list(chunk.carried[: len(self.inputs.kept_names)])
        if truth is None:
            return Batch(start, results, kept)
        true = truth.indices(chunk)
        if not self.result.is_label:  # the largest score is not always the predicted class
            predicted = LABELS.empty(len(results))
            predict(chunk, LABELS, predicted)
        return Batch(start, results, kept, (predicted, true))


def set_up(config: JobConfig, world: World, clock: Stopwatch) -> Job:
    results_format = output_format(
        config.output, config.output_suffix, bool(config.keep), bool(config.top)
    )
    if (config.attrs or config.output_dims) and not results_format.needs_grid:
        raise InputError(
            f"{config.output}: --attrs and --output-dims are for results on a grid; "
            "write .nc or .zarr, or leave them out"
        )
    attributes = read_attributes(config.attrs) if config.attrs and world.is_root else {}
    if world.is_root and results_format.is_folder:
        is_own = pkgutil.resolve_name(results_format.writer).is_own
        check_folder(config.output, config.report, is_own)
        check_report(config.report, was_launched())
    elif world.is_root:
        check_outputs(config.output, config.report, was_launched())
    with clock.phase("load"):
        model = _load_model(config, world, clock)
        precision = config.precision or model.own_precision
        model = model.held_for(precision, str(config.model))
        if config.jacobian:
            require_derivable(model, precision, str(config.model))
        result = result_spec(model, _choose_emit(config, model))
        runtime = None if model.runtime == "fused" else model.runtime
        config = replace(config, emit=result.name, precision=precision, runtime=runtime)
        names = _read_names(config, model) if world.is_root else None
    with clock.phase("wait"):
        labels, classes = world.broadcast(names)
    identity = {}
    with clock.phase("read"):
        inputs, truth = _open_inputs(config, model, classes, world, clock)
        files = [config.model, *model.other_files, *inputs.files, *(truth.files if truth else ())]
        files += [path for path in (config.labels, config.attrs) if path]
        if world.is_root:
            check_apart(config.output, config.report, files)
            identity = identify(config, model, labels + classes, inputs, truth, attributes)
            attributes = with_history(
                attributes, config.command, config.model, identity["the model"]
            )
    if results_format.needs_grid and not inputs.grid:
        raise InputError(
            f"{config.output}: results go on the inputs' grid, and {inputs.name} has none; "
            "give NetCDF or Zarr inputs, or write .parquet, .npy or .csv"
        )
    with clock.phase("setup"):
        outputs = tuple(model.output_sizes.items()) or (("scores", model.outputs),)
        jacobian = None
        if config.jacobian:
            model, jacobian = _with_jacobian(config, model, inputs, labels)
            result, labels = result_spec(model, "scores"), labels + jacobian.columns
        columns = ResultColumns(
            inputs.count,
            result,
            labels,
            inputs.numbers,
            inputs.kept_names,
            inputs.kept_types,
            config.top,
            inputs.grid,
            outputs,
            bool(config.labels) or (model.is_classifier and len(model.output_sizes) < 2),
            model.output_axes,
            config.output_dims,
            attributes,
            jacobian,
        )
        writer = pkgutil.resolve_name(results_format.writer)(columns)
        if world.is_root:
            writer.prepare()
        threads = config.threads or fair_threads(os.sched_getaffinity(0), world.cores_by_local_rank)
    return Job(
        config,
        world,
        clock,
        model,
        precision,
        result,
        classes,
        inputs,
        truth,
        results_format,
        writer,
        threads,
        identity,
        files,
    )


def _load_model(config: JobConfig, world: World, clock: Stopwatch) -> Model:
    """Read the model. Text is slow to parse, so ranks with the root's very file take its result."""

    def read() -> Model:
        def peek() -> RowShape:
            rows = _locate_rows(config)[0]
            spec = replace(_table_spec(config, rows[0]), tensor_sizes=model.tensor_sizes)
            return peek_row_shape(rows, spec)

        model = read_model(config.model_file)
        return model.fitted(peek)

    if world.size == 1:
        return read()
    digest = _text_digest(config.model)
    source = (digest, config.model_options) if digest else None
    model = read() if world.is_root or not source else None
    with clock.phase("wait"):
        root_source, root_model = world.broadcast((source, model if source else None))
    return model or (root_model if source == root_source else read())


def _text_digest(path: Path) -> bytes | None:
    """A text model's digest. None for a pipe, which can be read only once, and for a bad file."""
    with suppress(OSError):
        if is_text_model(path) and path.is_file() and path.stat().st_size <= MAX_FILE_MIB * 2**20:
            with path.open("rb") as file:
                return hashlib.file_digest(file, "sha256").digest()
    return None


def _with_jacobian(
    config: JobConfig, model: Model, inputs: Inputs, outputs: tuple[str, ...]
) -> tuple[Model, JacobianNames]:
    from mpiinfer.model.jacobian import with_jacobian  # other jobs start sooner without it

    assert isinstance(model, Network)
    widths = [model.inputs] if len(inputs.features) == 1 else [1] * len(inputs.features)
    columns = list(zip(inputs.features, inputs.grid.widths if inputs.grid else widths, strict=True))
    chosen = choose_inputs(model, config.wrt or None, columns)
    names = JacobianNames(outputs, tuple(chosen.values()))
    return with_jacobian(model, list(chosen), str(config.model)), names


def _choose_emit(config: JobConfig, model: Model) -> Emit:
    if config.jacobian and (config.top or config.emit == "labels"):
        other = "--top" if config.top else "--emit labels"
        raise InputError(f"--jacobian follows all the scores; leave it out, or {other}")
    if config.top:
        _require_ranking(config.model, model, config.top)
        return "scores"  # the writer ranks them
    has_classes = model.is_classifier or (config.labels and model.outputs > 1)
    emit = config.emit or ("labels" if has_classes and not config.jacobian else "scores")
    if emit == "labels":
        require_classes(model, f"{config.model}: it", "use --emit scores")
    if config.truth:
        require_classes(model, f"{config.model}: it", "leave --truth out, take the scores")
    return emit


def _require_ranking(path: Path, model: Model, count: int) -> None:
    require_classes(model, f"{path}: it", "leave --top out, take the scores")
    if model.outputs != len(model.labels) or not model.ranks_classes():
        raise InputError(
            f"{path}: its scores are not one for each class with the likeliest highest, which "
            "--top needs; pick such an output with --outputs, or leave --top out"
        )
    if count > model.outputs:
        raise InputError(
            f"--top is {count:,}, but {path} has {model.outputs:,} classes; give fewer"
        )


def _read_names(config: JobConfig, model: Model) -> tuple[tuple[str, ...], tuple[str, ...]]:
    """The names to write (of classes, or of outputs for scores), and the classes for --truth."""
    written = model.labels if config.emit == "labels" or config.top else model.output_names
    if config.labels:
        written = read_labels(config.labels, len(written))
    are_classes = config.emit == "labels" or (config.labels and len(written) == len(model.labels))
    return written, written if are_classes else model.labels


def _locate_rows(config: JobConfig) -> tuple[list[Location], list[str]]:
    others = [path for path in (config.model, config.labels, config.truth) if path]
    return locate(config.inputs, others=others)


def _table_spec(config: JobConfig, first: Location) -> ReadSpec:
    """What the options say about the inputs, before the model has its say."""
    truth, is_table = config.truth, first.format.has_columns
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


def _open_inputs(
    config: JobConfig, model: Model, classes: Sequence[str], world: World, clock: Stopwatch
) -> tuple[Inputs, Inputs | None]:
    """The rows, and the true labels if they have a file of their own."""
    rows, notes = _locate_rows(config)
    truth, spec = config.truth, _table_spec(config, rows[0])
    written = [config.output]
    written += [config.output / "part-0.parquet"] if config.output_suffix == FOLDER else []
    name = next(filter(None, (would_take(config.inputs, path) for path in written)), None)
    if name and rows[0].format != TENSOR_FOLDER:
        raise InputError(
            f"{config.output}: in {name} it would be one of the job's inputs; "
            "name a file elsewhere with -o"
        )
    if rows[0].format == ZARR:
        report = config.report.resolve()
        if store := next((e.path for e in rows if report.is_relative_to(e.path.resolve())), None):
            raise InputError(f"{config.report}: it lies in {store}; give --report another file")
    if truth and rows[0].format.is_grid and not names_a_file(truth):
        raise InputError(
            f"{truth}: no such file; for a variable, give --truth {rows[0].path}:{truth}"
        )
    truth_files = locate([truth], CSV)[0] if truth and not spec.truth else []
    samples = sample_digest(rows), sample_digest(truth_files) if truth_files else 0
    with clock.phase("wait"):
        check_same_job(config, world, model, *samples)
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
    share_out = partial(_share_out, world, clock)
    inputs = open_inputs(rows, spec, share_out, notes, samples[0])
    if not truth_files:
        return inputs, None
    return inputs, open_truth(
        truth_files, classes, inputs.count, share_out, samples[1], config.encoding, inputs.grid
    )


def _share_out(world: World, clock: Stopwatch, tasks: Sequence[Callable[[], Any]]) -> list[Any]:
    """Run each task on one rank, and give every rank all the results."""
    first, stop = (-(-len(tasks) * rank // world.size) for rank in (world.rank, world.rank + 1))
    results: list[Any] = []
    with Progress(stop - first, "the inputs opened", has_rate=False) as bar:
        for task in tasks[first:stop]:
            world.check()
            results.append(task())
            if world.is_root:  # the other ranks have as much to do
                bar.show(len(results))
    with clock.phase("wait"):
        return list(chain(*world.broadcast_each([part for part in world.gather(results) if part])))
