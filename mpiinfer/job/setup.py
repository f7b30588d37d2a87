"""Set up a job. Only a Python model, which must run to show its outputs, claims a GPU this soon."""

import hashlib
import os
import pkgutil
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path

from mpiinfer.config import Emit, JobConfig
from mpiinfer.errors import InputError
from mpiinfer.importers.labels import read_labels
from mpiinfer.importers.text import MAX_FILE_MIB
from mpiinfer.job.device import Device
from mpiinfer.job.sources import Sources, peek_rows
from mpiinfer.loading import is_text_model, read_model
from mpiinfer.model.base import Model, require_classes
from mpiinfer.model.network import (
    Network,
    require_derivable,
)
from mpiinfer.mpi.launcher import was_launched
from mpiinfer.mpi.world import World
from mpiinfer.readers.columns import ColumnInputs
from mpiinfer.readers.inputs import Inputs
from mpiinfer.readers.truth import TrueLabels, TruthColumn, TruthFile
from mpiinfer.results import OutputFormat, output_format
from mpiinfer.results.attributes import read_attributes, with_history
from mpiinfer.results.base import Batch, ResultColumns, Writer
from mpiinfer.results.files import check_apart, check_outputs, check_report
from mpiinfer.results.folders import check_folder
from mpiinfer.resume.identity import Identity, identify
from mpiinfer.rows.arrays import (
    LABELS,
    Ranges,
    Results,
    ResultSpec,
    labels_of,
    records_of,
    result_spec,
)
from mpiinfer.rows.block import Rows
from mpiinfer.rows.wrt import JacobianNames, choose_inputs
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
        if not self.result.is_label and self.model.labels_follow_scores:
            predicted = labels_of(results)
        elif not self.result.is_label:
            predicted = LABELS.empty(len(results))
            predict(chunk, LABELS, predicted)
        return Batch(start, results, kept, (predicted, true))


def set_up(config: JobConfig, world: World, clock: Stopwatch, device: Device) -> Job:
    results_format = output_format(
        config.output,
        config.output_suffix,
        bool(config.keep) or config.row_per_file,
        bool(config.top),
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
        _check_options(config, model)
        runtime = None if model.runtime == "fused" else model.runtime
        config = replace(config, precision=precision, runtime=runtime)
    with clock.phase("read"):
        sources = Sources(config, world, clock)
        inputs = sources.open_rows(model)
    if results_format.needs_grid and not inputs.grid:
        raise InputError(
            f"{config.output}: results go on the inputs' grid, and {inputs.name} has none; "
            "give NetCDF or Zarr inputs, or write .parquet, .npy or .csv"
        )
    if isinstance(inputs, ColumnInputs):
        config = replace(config, batch_size=inputs.batch_rows)
        model = device.learn_outputs(model, inputs)
    with clock.phase("load"):
        result = _choose_result(config, model, results_format)
        config = replace(config, emit=result.name)
        names = _read_names(config, model, result) if world.is_root else None
    with clock.phase("wait"):
        labels, classes = world.broadcast(names)
    identity = {}
    with clock.phase("read"):
        truth = sources.open_truth(classes, inputs)
        files = [*filter(os.path.lexists, [config.model]), *model.other_files, *inputs.files]
        files += [*(truth.files if truth else ()), *filter(None, (config.labels, config.attrs))]
        if world.is_root:
            check_apart(config.output, config.report, files)
            identity = identify(config, model, labels + classes, inputs, truth, attributes)
            attributes = with_history(
                attributes, config.command, config.model, identity["the model"]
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
        device.threads,
        identity,
        files,
    )


def _load_model(config: JobConfig, world: World, clock: Stopwatch) -> Model:
    """Read the model. Text is slow to parse, so ranks with the root's very file take its result."""

    def read() -> Model:
        model = read_model(config.model_file)
        return model.fitted(lambda: peek_rows(config, model))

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


def _check_options(config: JobConfig, model: Model) -> None:
    """Before the inputs are opened, which may take long."""
    if model.takes_columns:
        return
    for option, value in (
        ("--batch-size", config.batch_size),
        ("--row-per-file", config.row_per_file),
    ):
        if value:
            raise InputError(
                f"{option} is for a Python model, and {config.model} is none; "
                "leave it out, or give FILE.py:NAME"
            )
    _choose_emit(config, model)


def _choose_result(config: JobConfig, model: Model, results: OutputFormat) -> ResultSpec:
    """A model's own types, where it has some and the file can hold them."""
    options = {
        "--top": config.top,
        "--labels": config.labels,
        "--truth": config.truth,
        "--emit labels": config.emit == "labels",
    }
    ranking = next((name for name, value in options.items() if value), None)
    if model.records and results.can_rank and not ranking:
        return records_of(model.records)
    if odd := next((each for each in model.records if each.dtype.kind not in "biuf"), None):
        remedy = f"leave {ranking} out" if ranking else "write .parquet or .csv"
        raise InputError(
            f"{config.model}: its output {odd.name[:60]!r} holds {odd.type_name}, but "
            f"{ranking or config.output} needs numbers; {remedy}"
        )
    if ranking and len(model.records) > 1:
        raise InputError(
            f"{config.model}: it has {len(model.records)} outputs, but {ranking} needs one, with "
            f"a score for each class; return only that, or leave {ranking} out"
        )
    return result_spec(model, _choose_emit(config, model))


def _choose_emit(config: JobConfig, model: Model) -> Emit:
    if config.jacobian and (config.top or config.emit == "labels"):
        other = "--top" if config.top else "--emit labels"
        raise InputError(
            f"--jacobian adds to the scores, which {other} would replace; give only one"
        )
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


def _read_names(
    config: JobConfig, model: Model, result: ResultSpec
) -> tuple[tuple[str, ...], tuple[str, ...]]:
    """The names to write (of classes, or of outputs for scores), and the classes for --truth."""
    if result.records:
        return tuple(each.name for each in result.records), ()
    written = model.labels if config.emit == "labels" or config.top else model.output_names
    if config.labels:
        written = read_labels(config.labels, len(written))
    are_classes = config.emit == "labels" or (config.labels and len(written) == len(model.labels))
    return written, written if are_classes else model.labels
