"""The command line: a job's options, and those of each subcommand."""

import argparse
import codecs
import csv
import math
import re
import shlex
from collections.abc import Sequence
from dataclasses import fields
from fractions import Fraction
from functools import partial
from pathlib import Path
from typing import Any, NoReturn

import mpiinfer
from mpiinfer import config
from mpiinfer.errors import InputError
from mpiinfer.readers import INPUT_FORMATS
from mpiinfer.readers.locate import looks_like_inputs
from mpiinfer.results import OUTPUT_FORMATS
from mpiinfer.support.formatting import either
from mpiinfer.support.resources import BUNDLED_INPUTS, BUNDLED_MODEL

DEFAULT_PAGE = Path("report.html")
_SUBCOMMANDS = ("devices", "inspect", "report", "sweep", "export", "config")
_USAGE = """[mpirun -np N] mpiinfer [MODEL INPUTS... [ITERATIONS]] [options]
       [mpirun -np N] mpiinfer devices [--gpus POLICY] [--idle] [--json]
       mpiinfer inspect MODEL [--runtime NAME] [--outputs LIST] [--activation NAME] ...
       mpiinfer report TIMING.json... [--baseline OLD] [--max-slowdown PERCENT]
                       [--html FILE]
       mpiinfer sweep PLAN.csv [-o DIR] [--idle-gpus K]
       mpiinfer export MODEL -o FILE.mpiinfer [--jacobian] [--outputs LIST] ...
       mpiinfer config [--cflags] [--libs] [--cmake-dir] [--fortran-source]"""
_BUILD_FLAGS = {
    "cflags": "the compiler's flags, for mpiinfer.h",
    "libs": "the linker's flags, with the run path",
    "cmake-dir": "the folder to give CMake as mpiinfer_DIR",
    "fortran-source": "the Fortran module's file, to compile with your program",
}
_ABOUT_GPUS = (
    "how a host's ranks get GPUs: local-rank (default), idle, most-free, or a list such as 0,0,2"
)
# A point only before an exponent: 100.000 may mean a hundred or a hundred thousand.
_COUNT = re.compile(r"\d{1,30}|\d{1,3}([,_]\d{3}){1,9}|\d{1,9}(\.\d{1,9})?[eE]\+?\d\d?", re.ASCII)
_TIME = re.compile(r"([0-9]{1,9}|[0-9]{0,9}\.[0-9]{1,9}) ?(s|sec|m|min|h|d)?")


class ShowText(Exception):
    """--help or --version was given. Only the root prints the text."""


def parse(words: Sequence[str]) -> argparse.Namespace:
    """The subcommand, as `command`, and its arguments. A job is "run", and has just `config`."""
    parser, name = _build_parser(), words[0] if words else ""
    if name in _SUBCOMMANDS:
        return _parse_subcommand(parser, words)
    given = parser.parse_args(["run", *words])
    if given.help:
        raise ShowText(given.parser.format_help())
    if given.version:
        raise ShowText(f"mpiinfer {mpiinfer.__version__}\n")
    return argparse.Namespace(command="run", config=_job_config(given, words))


def _parse_subcommand(parser: argparse.ArgumentParser, words: Sequence[str]) -> argparse.Namespace:
    given = parser.parse_args(words)
    if given.command == "export":
        _require_jacobian_for_wrt(given)
    if given.command == "config" and not given.wanted:
        raise InputError(f"give {either([f'--{name}' for name in _BUILD_FLAGS])}")
    return given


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


def _add(group: Any, name: str, about: str, metavar: str | None = None, **settings: Any) -> None:
    """Add an argument. One with choices takes them in any letter case."""
    if metavar:
        settings["metavar"] = metavar
    if "choices" in settings:
        settings["type"] = str.lower
    group.add_argument(name, help=about, **settings)


def _build_parser() -> argparse.ArgumentParser:
    top = argparse.ArgumentParser(prog="mpiinfer", add_help=False)
    command = top.add_subparsers(dest="command", prog="mpiinfer", parser_class=_Parser).add_parser
    about = (
        "Run a network over many rows, on every GPU of an MPI job. With no files, time "
        f"the bundled letter model for {config.BUNDLED_ITERATIONS:,} iterations, or for about "
        f"{config.TARGET_SECONDS:g} s where those would take under "
        f"{config.MIN_TRUSTED_SECONDS:g} s."
    )
    parser = command("run", prog="mpiinfer", usage=_USAGE, description=about, is_intermixed=True)
    parser.set_defaults(parser=parser)
    _add_job_options(parser)

    about = "Show the GPUs, and which rank would get which. Under mpirun, show all hosts."
    add = partial(_add, command("devices", description=about))
    add("--gpus", _ABOUT_GPUS, "POLICY", default=config.POLICIES[0])
    add("--idle", "print only the idle ones, for CUDA_VISIBLE_DEVICES", action="store_true")
    add("--json", "print JSON", action="store_true")

    about = "Show a model's steps, size and labels, and the kernel that would run it."
    parser = command("inspect", description=about)
    _add(parser, "model", "the model's file", "MODEL", type=Path)
    _add_model_options(parser)

    about = "Print a job's report again from its timing record, or compare several."
    add = partial(_add, command("report", description=about, is_intermixed=True))
    add("records", "or a folder of them", "TIMING.json", nargs="+", type=Path)
    add("--baseline", "the record that the others are compared with", "OLD", type=Path)
    about = (
        "exit with 1 if a device is that much slower than the median of its kind, or if a device "
        "or the total is that much slower than in OLD"
    )
    add("--max-slowdown", about, "PERCENT")
    about = f"also write one page with charts (default {DEFAULT_PAGE})"
    add("--html", about, "FILE", nargs="?", type=Path, const=DEFAULT_PAGE)

    about = (
        "Run a plan's commands one at a time, with no shell, and compare their timings. "
        "Run again, it skips the rows that finished."
    )
    add = partial(_add, command("sweep", description=about))
    add("plan", "a row of label,command for each experiment", "PLAN.csv", type=Path)
    about = "for the logs and timing records (default: the plan's name, ending in -runs)"
    add("-o", about, "DIR", dest="folder", type=Path)
    add("--idle-gpus", "wait for K idle GPUs, and show each command only those", "K")

    about = "Write a dense network as one file, for the C and Fortran library or for a job."
    parser = command("export", description=about)
    _add(parser, "model", "the model's file", "MODEL", type=Path)
    about = "the file to write"
    _add(parser, "-o", about, "FILE.mpiinfer", dest="output", type=Path, required=True)
    _add(parser, "--labels", "class names, one a line", "FILE", type=Path)
    about = "what the file holds and computes in (default: the model's own)"
    _add(parser, "--precision", about, choices=("fp64", "fp32"))
    _add_jacobian_options(parser)
    _add_model_options(parser, has_runtime=False)
    parser.set_defaults(runtime=config.FOR_EXPORT)

    about = "Print what it takes to build a C, C++ or Fortran program with libmpiinfer."
    add = partial(_add, command("config", description=about))
    for name, about in _BUILD_FLAGS.items():
        add(f"--{name}", about, dest="wanted", action="append_const", const=name)
    return top


def _add_job_options(parser: _Parser) -> None:
    add = partial(_add, parser)
    about = (
        ".onnx, .safetensors, .npz, .mpiinfer or text; boosted trees from XGBoost or LightGBM; "
        "or FILE.py:NAME, your own function or class"
    )
    add("model", about, "MODEL", nargs="?", type=Path)
    kinds = [
        f"FILE{suffix}:{'A,B' if each.is_grid else 'DATASET'}" if each.has_datasets else suffix
        for each in INPUT_FORMATS
        for suffix in each.suffixes
    ]
    about = (
        f"{either(kinds)}; several shards, or a folder or a pattern of them; or a folder of "
        "NNout.txt. ITERATIONS over them defaults to 1"
    )
    add("inputs", about, "INPUTS", nargs="*")
    about = (
        f"results, as {either(list(OUTPUT_FORMATS))} (default results.csv); "
        "or DIR/, where each rank writes its own Parquet parts"
    )
    add("-o", about, "FILE", dest="output")
    about = "timing record, or /dev/stdout (default: the results' name, ending in .timing.json)"
    add("--report", about, "FILE", type=Path)
    about = "each row's class (default for a classifier), or the model's own outputs"
    add("--emit", about, choices=("labels", "scores"))
    about = "write the K likeliest classes with their scores, to CSV or Parquet"
    add("--top", about, "K")
    _add_jacobian_options(parser)
    about = "with no usable GPU, auto (default) takes the CPU and says why, and gpu aborts"
    add("--device", about, choices=("auto", "gpu", "cpu"), default="auto")
    add("--gpus", _ABOUT_GPUS, "POLICY", default=config.POLICIES[0])
    about = "how long to keep trying for a taken or busy GPU: 90, 5m, 1h (default %(default)s)"
    add("--wait", about, "TIME", default=f"{config.RETRY_SECONDS:g} s")
    about = (
        "default: the model's own, fp64 or fp32. For speed: fp16x3 (nearly as exact as fp32) or "
        "fp16 on a GPU; bf16 on a CPU too"
    )
    add("--precision", about, choices=config.PRECISIONS)
    add("--threads", "CPU threads a rank (default: its share of the cores)", "N")
    about = "in place of ITERATIONS: every rank computes for this long: 2, 10m"
    add("--seconds", about, "S")
    add("--repeat", "time the job N times: a median and a spread", "N", default="1")
    add("--labels", "class names, one a line", "FILE", type=Path)
    add("--truth", "true labels, or their column: report accuracy", "FILE", type=Path)
    add("--resume", "go on with an interrupted job", action="store_true")
    about = "in one iteration, compute 1 row in 64 a second time (default), or all"
    add("--verify", about, choices=("sample", "all"))
    add("--version", "show the version", action="store_true")
    parser.add_argument("-h", "--help", action="store_true", help="show this text")

    add = partial(_add, parser.add_argument_group("for FILE.py:NAME"))
    add("--batch-size", "rows in each call (default: 1,024; 64 of text; 32 files)", "N")
    about = "each input file is one row, with the columns path and bytes"
    add("--row-per-file", about, action="store_true")

    add = partial(_add, parser.add_argument_group("for CSV, JSON Lines and Parquet inputs"))
    add_names = partial(add, metavar="LIST", type=parse_names, action="extend", default=[])
    about = "the features in the model's order, such as age,px* (default: all not kept)"
    add_names("--columns", about)
    add_names("--keep", "columns to carry into the results, such as an id")
    add("--header", "whether a CSV has one, where its names are numbers", choices=("yes", "no"))
    about = "what a CSV line of empty cells is: a gap, or a row of missing values"
    add("--empty-rows", about, choices=("skip", "invalid"))
    about = "whether a CSV line that starts with # is a comment, where it could be a row"
    add("--comments", about, choices=("yes", "no"))
    about = 'a quote within a quoted CSV cell is "" (double) or \\" (backslash); or none are quoted'
    add("--quotes", about, choices=("double", "backslash", "none"))
    about = "of text inputs, such as cp1252 or utf-16 (default UTF-8)"
    add("--encoding", about, "NAME", type=_parse_encoding)

    add = partial(_add, parser.add_argument_group("for NetCDF and Zarr"))
    about = "the dimensions within a row, such as lev; all others number the rows"
    add("--feature-dims", about, "LIST", type=parse_names, action="extend", default=[])
    about = "which of those an output lies along, such as heating=lev; or lev, for all that fit it"
    add("--output-dims", about, "LIST", type=parse_names, action="extend", default=[])
    about = 'attributes for the results, such as {"heating": {"units": "K s-1"}}'
    add("--attrs", about, "FILE.json", type=Path)
    _add_model_options(parser)


def _add_jacobian_options(parser: _Parser) -> None:
    about = "add the derivatives of a dense network's scores with respect to its inputs"
    _add(parser, "--jacobian", about, action="store_true")
    about = "only these inputs, by name or by position from 0, such as t,q_3,10-19"
    _add(parser, "--wrt", about, "LIST", type=parse_names, action="extend", default=[])


def _require_jacobian_for_wrt(given: argparse.Namespace) -> None:
    if given.wrt and not given.jacobian:
        raise InputError("--wrt picks the inputs of a Jacobian; add --jacobian, or leave it out")


def _add_model_options(parser: _Parser, has_runtime: bool = True) -> None:
    add = partial(_add, parser.add_argument_group("for .onnx"))
    if has_runtime:
        about = "auto (default): the fused kernels for a dense network, and else ONNX Runtime"
        add("--runtime", about, choices=config.RUNTIMES)
    about = "which of the graph's outputs to compute (default: all)"
    add("--outputs", about, "LIST", type=parse_names, action="extend")
    add = partial(_add, parser.add_argument_group("for .safetensors and .npz, which hold no graph"))
    add("--activation", "the function between layers: relu, tanh, gelu, ...", "NAME")
    add("--layers", "the layers in running order, such as fc1,bn1,fc2,softmax", "LIST")
    about = "the axes of a weight: PyTorch has out-in, scikit-learn and Keras in-out"
    add("--layout", about, choices=("out-in", "in-out"))


def _job_config(given: argparse.Namespace, words: Sequence[str]) -> config.JobConfig:
    """Check and convert the values. An option that needs neither goes through under its name."""
    _require_jacobian_for_wrt(given)
    seconds = None if given.seconds is None else parse_duration(given.seconds)
    model, inputs, iterations = _files_and_iterations(given)
    threads = given.threads
    if threads is not None:
        threads = parse_count("--threads", threads, config.MAX_THREADS, "use fewer")
    output = Path("results.csv" if given.output is None else given.output)
    suffix, stem = output.suffix.lower(), output.stem
    if (given.output or "").endswith("/") and suffix not in (".csv", ".npy", ".zarr"):
        suffix, stem = config.FOLDER, stem if suffix == ".parquet" else output.name
    report = given.report or output.parent / f"{stem}.timing.json"
    outputs = ((output, given.output), (report, given.report))
    found: dict[str, Any] = vars(given) | {
        "model": model,
        "inputs": tuple(inputs),
        "iterations": iterations,
        "columns": tuple(given.columns),
        "keep": tuple(given.keep),
        "wrt": tuple(given.wrt),
        "feature_dims": tuple(name.strip() for name in given.feature_dims),
        "output_dims": tuple(name.strip() for name in given.output_dims),
        "command": shlex.join(["mpiinfer", *words]),
        "outputs": given.outputs and tuple(given.outputs),
        "top": None if given.top is None else parse_count("--top", given.top),
        "batch_size": given.batch_size
        and parse_count("--batch-size", given.batch_size, config.MAX_BATCH_ROWS, "use fewer"),
        "threads": threads,
        "repeat": parse_count("--repeat", given.repeat, config.MAX_REPEATS, "use more ITERATIONS"),
        "seconds": seconds,
        "is_calibrated": given.model is None and seconds is None,
        "gpus": parse_policy(given.gpus),
        "wait": parse_seconds("--wait", given.wait),
        "output": output,
        "output_suffix": suffix,
        "report": report,
        "default_outputs": tuple(path for path, name in outputs if name is None),
    }
    return config.JobConfig(**{each.name: found[each.name] for each in fields(config.JobConfig)})


def _files_and_iterations(given: argparse.Namespace) -> tuple[Path, list[Path], int]:
    model, words, refuse = given.model, given.inputs, given.parser.error
    if model is None:
        if given.jacobian and not given.seconds:
            refuse("give --jacobian a MODEL and INPUTS, or --seconds to time the bundled model's")
        return BUNDLED_MODEL, [BUNDLED_INPUTS], config.BUNDLED_ITERATIONS
    name = str(model).lower()
    if not words and name in ("device", "devices"):
        refuse("to list the GPUs, make devices the first word: mpiinfer devices")
    if name in _SUBCOMMANDS and name != "devices" and not model.is_file():
        refuse(f"make {name} the first word, in lower case")
    if not words:
        refuse(f"{model} is taken as MODEL, so INPUTS must follow it")
    if len(words) == 1 or looks_like_inputs(words[-1]):
        return model, list(map(Path, words)), 1
    if (given.columns or given.keep or given.feature_dims) and words[-1][:1].isalpha():
        refuse(f"{words[-1]} is no file; put commas between the names of columns or dimensions")
    iterations = parse_count("ITERATIONS", words[-1])
    if given.seconds:
        refuse("--seconds takes the place of ITERATIONS, so give only one of them")
    return model, list(map(Path, words[:-1])), iterations


def parse_policy(text: str) -> config.Policy:
    name = re.sub("[_ ]", "-", text.strip().lower())
    if name in config.POLICIES:
        return name
    items = re.split(r"[,;\s]+", text.strip(" ,;[]"))
    if not all(re.fullmatch(r"-?[0-9]{1,9}", item) for item in items):
        raise InputError(
            f"--gpus is {text[:40]!r}; give {', '.join(config.POLICIES)}, or a list of ids such as "
            "0,0,2 (a UUID goes in CUDA_VISIBLE_DEVICES)"
        )
    return tuple(map(int, items))


def parse_seconds(name: str, text: str) -> float:
    match = _TIME.fullmatch(text.strip().lower())
    if not match:
        raise InputError(f"{name} is {text[:40]!r}; give seconds, or a time such as 90s, 5m or 1h")
    return float(match[1]) * {"m": 60, "h": 3600, "d": 86_400}.get((match[2] or "s")[0], 1)


def parse_count(name: str, text: str, limit: float = math.inf, remedy: str = "") -> int:
    """100000, 100,000, 100_000 and 1e5 are all the same count."""
    is_count = _COUNT.fullmatch(text.strip())
    count = Fraction(re.sub("[,_]", "", text)) if is_count else Fraction(0)
    if count < 1 or count.denominator > 1:
        raise InputError(f"{name} is {text[:40]!r}; give a whole number of at least 1")
    if count > limit:
        raise InputError(f"{name} is {int(count):,}, past the limit of {limit:,}; {remedy}")
    return int(count)


def parse_percent(text: str) -> float:
    match = re.fullmatch(r"([0-9]{1,2}(?:\.[0-9]{1,9})?) ?%?", text.strip())
    if not match:
        raise InputError(
            f"--max-slowdown is {text[:40]!r}; give a percentage below 100, such as 10 or 2.5"
        )
    return float(match[1])


def parse_names(text: str) -> list[str]:
    """Split a list of columns. A name that holds a comma goes in double quotes."""
    cells = next(csv.reader([" ".join(text.splitlines())], skipinitialspace=True))
    if not (names := [name for name in cells if name.strip()]):
        raise argparse.ArgumentTypeError("give column names, with commas between them")
    return names


def _parse_encoding(text: str) -> str | None:
    """Python's own name for it, or None for UTF-8."""
    try:
        "".encode(text)  # which also refuses codecs that are not for text, such as base64
    except (LookupError, ValueError):
        raise argparse.ArgumentTypeError(
            f"{text[:40]!r} is not known; give a name such as cp1252, latin-1 or utf-16"
        ) from None
    name = codecs.lookup(text).name
    return None if name in ("utf-8", "utf-8-sig") else name


def parse_duration(text: str) -> float:
    seconds = parse_seconds("--seconds", text)
    if not 0 < seconds <= config.MAX_SECONDS:
        raise InputError(f"--seconds is {text!r}; give more than 0, and at most 30 days")
    return seconds
