"""Read timing records from files: of this release or an earlier one, and perhaps edited since."""

import json
from pathlib import Path
from typing import Any

from mpiinfer.errors import InputError, describe, unreadable
from mpiinfer.report.analysis import after_barrier
from mpiinfer.report.comparison import Run
from mpiinfer.report.record import SCHEMA, from_json
from mpiinfer.report.slowdown import check_slowdown
from mpiinfer.report.text import render

MAX_MIB = 256
_REMEDY = "give a .timing.json file as a job wrote it"


def read_run(path: Path) -> Run:
    """The record, under a sweep's label for it or else its file's name."""
    stored = _parsed(path)
    if not isinstance(stored, dict) or not stored.get("ranks"):
        raise InputError(f"{path}: not a timing record, since it lists no ranks; {_REMEDY}")
    if isinstance(stored.get("schema"), int) and stored["schema"] > SCHEMA:
        raise InputError(
            f"{path}: a later release wrote it, in schema {stored['schema']}; upgrade mpiinfer"
        )
    name = path.name.removesuffix(".json").removesuffix(".timing") or path.name
    try:
        run = Run(str(stored.get("label") or name), from_json(stored))
        # Fields of the right types may still contradict each other. Using them all shows that.
        render(run.record)
        for rank in run.record.ranks:
            after_barrier(run.record, rank)
        if run.rate:
            check_slowdown(run, run, 0)
    except KeyError as error:
        raise InputError(f"{path}: the field {error} is missing; {_REMEDY}") from None
    except (TypeError, ValueError, ArithmeticError, IndexError) as error:
        raise InputError(f"{path}: a damaged record ({describe(error)}); {_REMEDY}") from None
    return run


def _parsed(path: Path) -> Any:
    try:
        if path.stat().st_size > MAX_MIB * 2**20:
            raise InputError(f"{path}: larger than the limit of {MAX_MIB} MiB; {_REMEDY}")
        with path.open("rb") as file:
            return json.loads(file.read(MAX_MIB * 2**20))  # a device reports no size
    except OSError as error:
        raise unreadable(path, error) from None
    except json.JSONDecodeError as error:
        place = f"line {error.lineno}, column {error.colno}"
        raise InputError(f"{path}, {place}: not JSON, or cut short; {_REMEDY}") from None
    except (UnicodeDecodeError, RecursionError):
        raise InputError(f"{path}: not JSON; {_REMEDY}") from None
