"""The command line."""

import argparse
import csv
import re
from collections.abc import Sequence
from fractions import Fraction
from pathlib import Path
from typing import NoReturn

import mpiinfer
from mpiinfer.data.locate import looks_like_inputs
from mpiinfer.data.options import TableOptions
from mpiinfer.devices.host import MAX_THREADS
from mpiinfer.devices.seating import POLICIES, Policy
from mpiinfer.errors import InputError
from mpiinfer.job.options import (
    PRECISIONS,
    RETRY_SECONDS,
    DeviceListing,
    Inspection,
    ModelOptions,
    Options,
)
from mpiinfer.resources import BUNDLED_INPUTS, BUNDLED_MODEL

_BUNDLED_ITERATIONS = 100_000
# A point only before an exponent: 100.000 may mean a hundred or a hundred thousand.
_COUNT = re.compile(r"\d{1,30}|\d{1,3}([,_]\d{3}){1,9}|\d{1,9}(\.\d{1,9})?[eE]\+?\d\d?", re.ASCII)
_TIME = re.compile(r"([0-9]{1,9}(?:\.[0-9]{1,9})?) ?(s|sec|m|min|h)?")


class _Parser(argparse.ArgumentParser):
    def __init__(self, prog: str, description: str, usage: str | None = None) -> None:
        # An abbreviation would break when a later option shares it.
        super().__init__(prog, usage, description, add_help=False, allow_abbrev=False)

    def error(self, message: str) -> NoReturn:
        raise InputError(f"{message}; see {self.prog} --help")  # so that one rank says it, not all


def _parser() -> _Parser:
    parser = _Parser(
        prog="mpiinfer",
        usage="[mpirun -np N] python -m mpiinfer [MODEL INPUTS... [ITERATIONS]] [options]\n"
        "       [mpirun -np N] mpiinfer devices [--gpus POLICY] [--idle] [--json]\n"
        "       mpiinfer inspect MODEL [--activation NAME] [--layers LIST] [--layout LAYOUT]",
        description="Run a small dense network over many rows, on every GPU of an MPI job. With "
        f"no files, time the bundled letter model for {_BUNDLED_ITERATIONS:,} iterations.",
    )
    add = parser.add_argument
    add("model", metavar="MODEL", nargs="?", type=Path, help=".onnx, .safetensors, .npz, or text")
    add(
        "inputs",
        metavar="INPUTS",
        nargs="*",
        help=".npy, .csv, .tsv, .parquet or FILE.h5:DATASET; several shards, or a folder or a "
        "pattern of them; or a folder of NNout.txt. ITERATIONS over them defaults to 1",
    )
    add(
        "-o",
        dest="output",
        metavar="FILE",
        type=Path,
        default=Path("results.csv"),
        help="results, as .csv, .npy or .parquet (default results.csv)",
    )
    add(
        "--report",
        metavar="FILE",
        type=Path,
        help="timing record (default: the results' name, ending in .timing.json)",
    )
    add(
        "--emit",
        type=str.lower,
        choices=("labels", "scores"),
        help="each row's class (default for a classifier), or the model's own outputs",
    )
    add(
        "--device",
        type=str.lower,
        choices=("auto", "gpu", "cpu"),
        default="auto",
        help="with no usable GPU, auto (default) takes the CPU and says why, and gpu aborts",
    )
    _add_policy(parser)
    add(
        "--wait",
        metavar="TIME",
        help="how long to keep trying for a taken or busy GPU: 90, 5m, 1h "
        f"(default {RETRY_SECONDS:g} s)",
    )
    add(
        "--precision",
        type=str.lower,
        choices=PRECISIONS,
        default="fp32",
        help="fp32 (default); or 16-bit products on a GPU's tensor cores: faster, and less exact",
    )
    add("--threads", metavar="N", help="CPU threads a rank (default: its share of the cores)")
    add("--labels", metavar="FILE", type=Path, help="class names, one a line")
    add("--truth", metavar="FILE", type=Path, help="true labels, or their column: report accuracy")
    add("--resume", action="store_true", help="go on with an interrupted job")
    add(
        "--verify",
        type=str.lower,
        choices=("sample", "all"),
        default="sample",
        help="in one iteration, compute 1 row in 64 a second time (default), or all",
    )
    _add_table_options(parser)
    _add_model_options(parser)
    add("--version", action="store_true", help="show the version")
    add("-h", "--help", action="store_true", help="show this text")
    return parser


def _add_policy(parser: _Parser) -> None:
    parser.add_argument(
        "--gpus",
        metavar="POLICY",
        default=POLICIES[0],
        help="how a host's ranks get cards: local-rank (default), idle, most-free, "
        "or a list such as 0,0,2",
    )


def _add_table_options(parser: _Parser) -> None:
    add = parser.add_argument_group("for CSV and Parquet inputs").add_argument
    for option, text in (
        ("--columns", "the features in the model's order, such as age,px* (default: all not kept)"),
        ("--keep", "columns to carry into the results, such as an id"),
    ):
        add(option, metavar="LIST", type=_names, action="extend", default=[], help=text)
    add(
        "--header",
        type=str.lower,
        choices=("yes", "no"),
        help="whether a CSV has one, where its names are numbers",
    )
    add(
        "--empty-rows",
        type=str.lower,
        choices=("skip", "invalid"),
        help="what a CSV line of empty cells is: a gap, or a row of missing values",
    )


def _names(text: str) -> list[str]:
    """A name that holds a comma goes in double quotes."""
    cells = next(csv.reader([" ".join(text.splitlines())], skipinitialspace=True))
    if not (names := [name for name in cells if name.strip()]):
        raise argparse.ArgumentTypeError("give column names, with commas between them")
    return names


def _add_model_options(parser: _Parser) -> None:
    add = parser.add_argument_group("for .safetensors and .npz, which hold no graph").add_argument
    add("--activation", metavar="NAME", help="the function between layers: relu, tanh, gelu, ...")
    add("--layers", metavar="LIST", help="the layers in running order, such as fc1,bn1,fc2,softmax")
    add(
        "--layout",
        type=str.lower,
        choices=("out-in", "in-out"),
        help="the axes of a weight: PyTorch has out-in, scikit-learn and Keras in-out",
    )


def _model_options(given: argparse.Namespace) -> ModelOptions:
    return ModelOptions(given.activation, given.layers, given.layout)


def _parse_inspection(words: Sequence[str]) -> Inspection | str:
    parser = _Parser(
        prog="mpiinfer inspect",
        description="Show a model's steps, size and labels, and the kernel that would run it.",
    )
    parser.add_argument("model", metavar="MODEL", type=Path, help="the model's file")
    _add_model_options(parser)
    if {"-h", "--help"} & set(words):
        return parser.format_help()
    given = parser.parse_args(words)
    return Inspection(given.model, _model_options(given))


def _parse_listing(words: Sequence[str]) -> DeviceListing | str:
    parser = _Parser(
        prog="mpiinfer devices",
        description="Show the GPUs, and which rank would get which. Under mpirun, show all hosts.",
    )
    _add_policy(parser)
    add = parser.add_argument
    add("--idle", action="store_true", help="print only the idle ones, for CUDA_VISIBLE_DEVICES")
    add("--json", action="store_true", help="print JSON")
    if {"-h", "--help"} & set(words):
        return parser.format_help()
    given = parser.parse_args(words)
    return DeviceListing(_policy(given.gpus), given.idle, given.json)


def parse(words: Sequence[str]) -> Options | Inspection | DeviceListing | str:
    """What to do, or the text that --help or --version asks for."""
    if words and words[0] == "inspect" and not Path("inspect").is_file():
        return _parse_inspection(words[1:])
    if words and words[0] == "devices":
        try:
            return _parse_listing(words[1:])
        except InputError:
            if not Path("devices").is_file():  # a model may have that name
                raise
    parser = _parser()
    given, extra = parser.parse_known_intermixed_args(words)
    if extra:
        parser.error(f"unrecognized arguments: {' '.join(extra)}")
    if given.help:
        return parser.format_help()
    if given.version:
        return f"mpiinfer {mpiinfer.__version__}\n"
    if given.model is None:
        given.model, inputs, iterations = BUNDLED_MODEL, [BUNDLED_INPUTS], _BUNDLED_ITERATIONS
    elif not given.inputs and str(given.model).lower() in ("device", "devices"):
        parser.error("to list the GPUs, make devices the first word: mpiinfer devices")
    elif not given.inputs:
        parser.error(f"{given.model} is taken as MODEL, so INPUTS must follow it")
    else:
        has_count = len(given.inputs) > 1 and not looks_like_inputs(given.inputs[-1])
        if has_count and (given.columns or given.keep) and given.inputs[-1][:1].isalpha():
            parser.error(f"{given.inputs[-1]} is no file; put commas between the names of columns")
        iterations = _count("ITERATIONS", given.inputs.pop()) if has_count else 1
        inputs = list(map(Path, given.inputs))
    threads = None if given.threads is None else _count("--threads", given.threads)
    if threads and threads > MAX_THREADS:
        raise InputError(f"--threads is {threads:,}, past the limit of {MAX_THREADS:,}; use fewer")
    return Options(
        model=given.model,
        inputs=tuple(inputs),
        iterations=iterations,
        output=given.output,
        report=given.report or given.output.parent / f"{given.output.stem}.timing.json",
        emit=given.emit,
        device=given.device,
        precision=given.precision,
        threads=threads,
        labels=given.labels,
        model_options=_model_options(given),
        gpus=_policy(given.gpus),
        wait=RETRY_SECONDS if given.wait is None else _seconds(given.wait),
        table=TableOptions(tuple(given.columns), tuple(given.keep), given.header, given.empty_rows),
        truth=given.truth,
        resume=given.resume,
        verify=given.verify,
    )


def _policy(text: str) -> Policy:
    name = re.sub("[_ ]", "-", text.strip().lower())
    if name in POLICIES:
        return name
    items = re.split(r"[,;\s]+", text.strip(" ,;[]"))
    if not all(re.fullmatch(r"-?[0-9]{1,9}", item) for item in items):
        raise InputError(
            f"--gpus is {text[:40]!r}; give {', '.join(POLICIES)}, or a list of ids such as 0,0,2 "
            "(a UUID goes in CUDA_VISIBLE_DEVICES)"
        )
    return tuple(map(int, items))


def _seconds(text: str) -> float:
    match = _TIME.fullmatch(text.strip().lower())
    if not match:
        raise InputError(f"--wait is {text[:40]!r}; give seconds, or a time such as 90s, 5m or 1h")
    return float(match[1]) * {"m": 60, "h": 3600}.get((match[2] or "s")[0], 1)


def _count(name: str, text: str) -> int:
    """100000, 100,000, 100_000 and 1e5 are all the same count."""
    is_count = _COUNT.fullmatch(text.strip())
    count = Fraction(re.sub("[,_]", "", text)) if is_count else Fraction(0)
    if count < 1 or count.denominator > 1:
        raise InputError(f"{name} is {text[:40]!r}; give a whole number of at least 1")
    return int(count)
