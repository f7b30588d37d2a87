"""What the user asked a job to do. This module loads no NumPy, so the command line can use it."""

# ruff: noqa: RUF009 (`_option` returns a dataclass field)

import re
from collections.abc import Sequence
from dataclasses import dataclass, field, fields
from pathlib import Path
from typing import Any, Literal

Emit = Literal["labels", "scores"]
Policy = str | tuple[int, ...]  # one of POLICIES, or a list of CUDA's indices

POLICIES = ("local-rank", "idle", "most-free")
ON_TENSOR_CORES = ("fp16", "bf16", "fp16x3")
PRECISIONS = ("fp64", "fp32", *ON_TENSOR_CORES)
IN_FP16 = ("fp16", "fp16x3")  # these have its narrow range
RUNTIMES = ("auto", "fused", "onnxruntime")
FOR_EXPORT = "export"  # in place of one of those: fused, for the C library
FOLDER = "/"  # in place of a suffix: the results are a folder of Parquet parts
EXPORTED_SUFFIX = ".mpiinfer"
MAX_NAMED_ROWS = 10  # of those that a model rejects
MAX_BATCH_ROWS = 2**20
MAX_THREADS = 4096
MAX_REPEATS = 1000
MAX_SECONDS = 30 * 24 * 3600
BUNDLED_ITERATIONS = 100_000  # the least, for a job that names no files
MIN_TRUSTED_SECONDS = 1.0  # in a shorter timed pass, clocks and caches have not settled
TARGET_SECONDS = 2.0
RETRY_SECONDS = 2.0  # between tries for a GPU, and the default of --wait
RECORD_COPY = "MPIINFER_RECORD_COPY"  # the variable by which a sweep asks for the timing record

_ARGUMENTS, _GPU_CHOICE = "different arguments", "a different --gpus or --wait"


def python_source(model: Path) -> tuple[Path, str] | None:
    """The file and the name, if MODEL is FILE.py:NAME. The name may be empty."""
    found = re.fullmatch(r"(.*\.py)(?::([^/]*))?", str(model), re.IGNORECASE | re.DOTALL)
    return (Path(found[1]), found[2] or "") if found else None


def _option(*, must_agree: str = "", affects_results: str = "") -> Any:
    """Mark a field of `JobConfig`.

    `must_agree` is what the message calls it when ranks differ in this option. `affects_results`
    is the key under which resume state stores it. Users keep that state, so never change a key.
    """
    return field(metadata={"must_agree": must_agree, "affects_results": affects_results})


@dataclass(frozen=True)
class ModelFile:
    """A file, and the options that say how to read it."""

    path: Path
    activation: str | None = None
    layers: Sequence[str] | None = None
    layout: str | None = None
    runtime: str | None = None  # None means "auto"
    outputs: Sequence[str] | None = None


@dataclass(frozen=True)
class JobConfig:
    # Ranks and resume state compare these files by their contents.
    model: Path
    inputs: tuple[Path, ...]
    labels: Path | None
    truth: Path | None  # a file, or a column of the inputs
    attrs: Path | None

    iterations: int = _option(must_agree=_ARGUMENTS, affects_results="ITERATIONS")
    # Ranks compare the weights that these five lead to.
    activation: str | None = _option(affects_results="--activation")
    layers: str | None = _option(affects_results="--layers")
    layout: str | None = _option(affects_results="--layout")
    runtime: str | None = _option(affects_results="--runtime")  # once set up, None means fused
    outputs: tuple[str, ...] | None = _option(affects_results="--outputs")
    top: int | None = _option(must_agree=_ARGUMENTS, affects_results="--top")
    jacobian: bool = _option(must_agree=_ARGUMENTS, affects_results="--jacobian")
    wrt: tuple[str, ...] = _option(must_agree=_ARGUMENTS, affects_results="--wrt")
    batch_size: int | None = _option(must_agree=_ARGUMENTS, affects_results="--batch-size")
    row_per_file: bool = _option(must_agree=_ARGUMENTS, affects_results="--row-per-file")
    columns: tuple[str, ...] = _option(must_agree=_ARGUMENTS, affects_results="--columns")
    keep: tuple[str, ...] = _option(must_agree=_ARGUMENTS, affects_results="--keep")
    header: str | None = _option(must_agree=_ARGUMENTS, affects_results="--header")
    empty_rows: str | None = _option(must_agree=_ARGUMENTS, affects_results="--empty-rows")
    comments: str | None = _option(must_agree=_ARGUMENTS, affects_results="--comments")
    quotes: str | None = _option(must_agree=_ARGUMENTS, affects_results="--quotes")
    encoding: str | None = _option(must_agree=_ARGUMENTS, affects_results="--encoding")
    feature_dims: tuple[str, ...] = _option(must_agree=_ARGUMENTS, affects_results="--feature-dims")
    output_dims: tuple[str, ...] = _option(must_agree=_ARGUMENTS, affects_results="--output-dims")
    emit: Emit | None = _option(must_agree=_ARGUMENTS, affects_results="--emit")
    # Once the job is set up, it is never None, which means the model's own.
    precision: str | None = _option(must_agree=_ARGUMENTS, affects_results="--precision")
    output_suffix: str = _option(must_agree=_ARGUMENTS)  # or FOLDER
    verify: str | None = _option(must_agree=_ARGUMENTS)
    repeat: int = _option(must_agree=_ARGUMENTS)
    seconds: float | None = _option(must_agree=_ARGUMENTS)
    is_calibrated: bool = _option(must_agree=_ARGUMENTS)  # a trial run sets the iterations
    gpus: Policy = _option(must_agree=_GPU_CHOICE)
    wait: float = _option(must_agree=_GPU_CHOICE)

    output: Path = _option()
    report: Path = _option()
    default_outputs: tuple[Path, ...] = _option()  # those of the two that the user did not name
    device: str = _option()
    threads: int | None = _option()
    resume: bool = _option()
    command: str = _option()  # as it was typed

    @property
    def is_streamed(self) -> bool:
        """Whether the job scores each row once. Otherwise it is a benchmark."""
        return self.iterations == self.repeat == 1 and not (self.is_calibrated or self.seconds)

    @property
    def model_options(self) -> tuple[Any, ...]:
        """Timing records hold a digest of these, so a later option counts only if given."""
        return self.activation, self.layers, self.layout, *(self.outputs or ())

    @property
    def model_file(self) -> ModelFile:
        options = self.activation, self.layers, self.layout, self.runtime, self.outputs
        return ModelFile(self.model, *options)

    def marked(self, mark: Literal["must_agree", "affects_results"]) -> list[tuple[str, Any]]:
        """The mark's text and the option's value, for each option that has the mark."""
        options = (option for option in fields(self) if option.metadata.get(mark))
        return [(option.metadata[mark], getattr(self, option.name)) for option in options]
