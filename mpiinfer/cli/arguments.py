"""The command line: a job's options, and those of `devices`, `inspect`, `report` and `sweep`."""

import argparse
import dataclasses
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, NoReturn

import mpiinfer
from mpiinfer.cli.values import (
    parse_count,
    parse_duration,
    parse_names,
    parse_policy,
    parse_seconds,
)
from mpiinfer.config import (
    BUNDLED_ITERATIONS,
    MAX_REPEATS,
    MAX_THREADS,
    MIN_TRUSTED_SECONDS,
    POLICIES,
    PRECISIONS,
    RETRY_SECONDS,
    TARGET_SECONDS,
    JobConfig,
)
from mpiinfer.errors import InputError
from mpiinfer.formatting import either
from mpiinfer.readers import INPUT_FORMATS
from mpiinfer.readers.locate import looks_like_inputs
from mpiinfer.resources import BUNDLED_INPUTS, BUNDLED_MODEL
from mpiinfer.results import OUTPUT_FORMATS

DEFAULT_PAGE = Path("report.html")
_SUBCOMMANDS = ("devices", "inspect", "report", "sweep")


class ShowText(Exception):
    """--help or --version was given. Only the root prints the text."""


def parse(words: Sequence[str]) -> argparse.Namespace:
    """The subcommand, as `command`, and its arguments. A job is "run", and has just `config`."""
    parser, name = _build_parser(), words[0] if words else ""
    if name in _SUBCOMMANDS:
        if not Path(name).is_file():
            return parser.parse_args(words)
        if _is_probably_no_model(Path(name), words[1:]):
            with suppress(InputError):
                return parser.parse_args(words)
    given = parser.parse_args(["run", *words])
    if given.help:
        raise ShowText(given.parser.format_help())
    if given.version:
        raise ShowText(f"mpiinfer {mpiinfer.__version__}\n")
    return argparse.Namespace(command="run", config=_job_config(given))


def _is_probably_no_model(file: Path, rest: Sequence[str]) -> bool:
    """A file with a subcommand's name is taken as MODEL, unless there are signs against that."""
    has_record = "".join(rest[:1]).endswith(".json") or any(
        word.startswith(("--baseline", "--max-slowdown")) for word in rest
    )
    is_empty = not file.stat().st_size  # as `> report` leaves it
    return is_empty or file.name == "devices" or (file.name == "report" and has_record)


class _Parser(argparse.ArgumentParser):
    """A subcommand's parser. It raises where argparse would print, so that only one rank does."""

    def __init__(self, is_intermixed: bool = False, **settings: Any) -> None:
        """If `is_intermixed`, options may stand between the names of files."""
        # An abbreviation would break when a later option shares it.
        super().__init__(add_help=False, allow_abbrev=False, **settings)
        self._is_intermixed, self._is_parsing = is_intermixed, False

    def error(self, message: str) -> NoReturn:
        raise InputError(f"{message}; see {self.prog} --help")

    def parse_known_args(self, args: Any = None, namespace: Any = None) -> Any:
        """Refuse unknown words here, so that the message names this subcommand's help."""
        if self._is_parsing:  # argparse calls back into this method
            return super().parse_known_args(args, namespace)
        if self.get_default("help") is None and {"-h", "--help"} & set(args):
            raise ShowText(self.format_help())
        self._is_parsing = True
        parse_all = self.parse_intermixed_args if self._is_intermixed else self.parse_args
        return parse_all(args, namespace), []


def _build_parser() -> argparse.ArgumentParser:
    top = argparse.ArgumentParser(prog="mpiinfer", add_help=False)
    command = top.add_subparsers(dest="command", prog="mpiinfer", parser_class=_Parser).add_parser
    _add_job_options(
        command(
            "run",
            prog="mpiinfer",
            usage="[mpirun -np N] python -m mpiinfer [MODEL INPUTS... [ITERATIONS]] [options]\n"
            "       [mpirun -np N] mpiinfer devices [--gpus POLICY] [--idle] [--json]\n"
            "       mpiinfer inspect MODEL [--activation NAME] [--layers LIST] [--layout LAYOUT]\n"
            "       mpiinfer report TIMING.json... [--baseline OLD] [--max-slowdown PERCENT]\n"
            "                       [--html FILE]\n"
            "       mpiinfer sweep PLAN.csv [-o DIR] [--idle-gpus K]",
            description="Run a small dense network over many rows, on every GPU of an MPI job. "
            f"With no files, time the bundled letter model for {BUNDLED_ITERATIONS:,} iterations, "
            f"or for about {TARGET_SECONDS:g} s where those would take under "
            f"{MIN_TRUSTED_SECONDS:g} s.",
            is_intermixed=True,
        )
    )

    about = "Show the GPUs, and which rank would get which. Under mpirun, show all hosts."
    parser = command("devices", description=about)
    _add_gpus_option(parser)
    add = parser.add_argument
    add("--idle", action="store_true", help="print only the idle ones, for CUDA_VISIBLE_DEVICES")
    add("--json", action="store_true", help="print JSON")

    about = "Show a model's steps, size and labels, and the kernel that would run it."
    parser = command("inspect", description=about)
    parser.add_argument("model", metavar="MODEL", type=Path, help="the model's file")
    _add_model_options(parser)

    about = "Print a job's report again from its timing record, or compare several."
    add = command("report", description=about, is_intermixed=True).add_argument
    add("records", metavar="TIMING.json", nargs="+", type=Path, help="or a folder of them")
    add("--baseline", metavar="OLD", type=Path, help="the record that the others are compared with")
    add(
        "--max-slowdown",
        metavar="PERCENT",
        help="exit with 1 if a device is that much slower than the median of its kind, or if a "
        "device or the total is that much slower than in OLD",
    )
    about = f"also write one page with charts (default {DEFAULT_PAGE})"
    add("--html", metavar="FILE", nargs="?", type=Path, const=DEFAULT_PAGE, help=about)

    about = (
        "Run a plan's commands one at a time, with no shell, and compare their timings. "
        "Run again, it skips the rows that finished."
    )
    add = command("sweep", description=about).add_argument
    add("plan", metavar="PLAN.csv", type=Path, help="a row of label,command for each experiment")
    about = "for the logs and timing records (default: the plan's name, ending in -runs)"
    add("-o", dest="folder", metavar="DIR", type=Path, help=about)
    add("--idle-gpus", metavar="K", help="wait for K idle cards, and show each command only those")
    return top


def _add_job_options(parser: _Parser) -> None:
    parser.set_defaults(parser=parser)
    inputs = [
        f"FILE{suffix}:DATASET" if each.has_datasets else suffix
        for each in INPUT_FORMATS
        for suffix in each.suffixes
    ]
    add = parser.add_argument
    add("model", metavar="MODEL", nargs="?", type=Path, help=".onnx, .safetensors, .npz, or text")
    add(
        "inputs",
        metavar="INPUTS",
        nargs="*",
        help=f"{either(inputs)}; several shards, or a folder or a "
        "pattern of them; or a folder of NNout.txt. ITERATIONS over them defaults to 1",
    )
    add(
        "-o",
        dest="output",
        metavar="FILE",
        type=Path,
        help=f"results, as {either(list(OUTPUT_FORMATS))} (default results.csv)",
    )
    add(
        "--report",
        metavar="FILE",
        type=Path,
        help="timing record, or /dev/stdout (default: the results' name, ending in .timing.json)",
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
    _add_gpus_option(parser)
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
    add(
        "--seconds",
        metavar="S",
        help="in place of ITERATIONS: as many as make the timed pass last about this long: 2, 10m",
    )
    add("--repeat", metavar="N", default="1", help="time the job N times: a median and a spread")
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
    add("--version", action="store_true", help="show the version")
    add("-h", "--help", action="store_true", help="show this text")
    _add_table_options(parser)
    _add_model_options(parser)


def _add_table_options(parser: _Parser) -> None:
    add = parser.add_argument_group("for CSV and Parquet inputs").add_argument
    for option, text in (
        ("--columns", "the features in the model's order, such as age,px* (default: all not kept)"),
        ("--keep", "columns to carry into the results, such as an id"),
    ):
        add(option, metavar="LIST", type=parse_names, action="extend", default=[], help=text)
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


def _add_gpus_option(parser: _Parser) -> None:
    parser.add_argument(
        "--gpus",
        metavar="POLICY",
        default=POLICIES[0],
        help="how a host's ranks get cards: local-rank (default), idle, most-free, "
        "or a list such as 0,0,2",
    )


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


def _job_config(given: argparse.Namespace) -> JobConfig:
    """Check and convert the values. An option that needs neither goes through under its name."""
    seconds = None if given.seconds is None else parse_duration(given.seconds)
    model, inputs, iterations = _files_and_iterations(given)
    threads = None if given.threads is None else parse_count("--threads", given.threads)
    if threads and threads > MAX_THREADS:
        raise InputError(f"--threads is {threads:,}, past the limit of {MAX_THREADS:,}; use fewer")
    repeat = parse_count("--repeat", given.repeat)
    if repeat > MAX_REPEATS:
        raise InputError(
            f"--repeat is {repeat:,}, past the limit of {MAX_REPEATS:,}; use more ITERATIONS"
        )
    output = given.output or Path("results.csv")
    report = given.report or output.parent / f"{output.stem}.timing.json"
    outputs = ((output, given.output), (report, given.report))
    values: dict[str, Any] = vars(given) | {
        "model": model,
        "inputs": tuple(inputs),
        "iterations": iterations,
        "columns": tuple(given.columns),
        "keep": tuple(given.keep),
        "repeat": repeat,
        "seconds": seconds,
        "is_calibrated": given.model is None or seconds is not None,
        "gpus": parse_policy(given.gpus),
        "wait": RETRY_SECONDS if given.wait is None else parse_seconds("--wait", given.wait),
        "output": output,
        "output_suffix": output.suffix.lower(),
        "report": report,
        "default_outputs": tuple(path for path, name in outputs if name is None),
        "threads": threads,
    }
    return JobConfig(
        **{option.name: values[option.name] for option in dataclasses.fields(JobConfig)}
    )


def _files_and_iterations(given: argparse.Namespace) -> tuple[Path, list[Path], int]:
    model, words, refuse = given.model, given.inputs, given.parser.error
    if model is None:
        return BUNDLED_MODEL, [BUNDLED_INPUTS], BUNDLED_ITERATIONS
    name = str(model).lower()
    if not words and name in ("device", "devices"):
        refuse("to list the GPUs, make devices the first word: mpiinfer devices")
    if name in ("inspect", "report", "sweep") and not model.is_file():
        refuse(f"make {name} the first word, in lower case")
    if not words:
        refuse(f"{model} is taken as MODEL, so INPUTS must follow it")
    if len(words) == 1 or looks_like_inputs(words[-1]):
        return model, list(map(Path, words)), 1
    if (given.columns or given.keep) and words[-1][:1].isalpha():
        refuse(f"{words[-1]} is no file; put commas between the names of columns")
    iterations = parse_count("ITERATIONS", words[-1])
    if given.seconds:
        refuse("--seconds takes the place of ITERATIONS, so give only one of them")
    return model, list(map(Path, words[:-1])), iterations
