"""The attributes of results on a grid: the user's own, and those that say how it was made."""

import json
import math
import re
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

import mpiinfer
from mpiinfer.errors import InputError, unreadable
from mpiinfer.support.formatting import printable

Attributes = dict[str, dict[str, Any]]  # by variable, with "" for the file's own

MAX_MIB = 1
_FORM = 'write it as {"heating": {"units": "K s-1"}}'
_NAME = re.compile(r"[^\W_][\w.@+ -]{0,200}(?<! )")
_CHANGE_VALUES = ("scale_factor", "add_offset")


def read_attributes(path: Path) -> Attributes:
    try:
        with path.open("rb") as file:
            content = file.read(MAX_MIB * 2**20 + 1)
        if len(content) > MAX_MIB * 2**20:
            raise InputError(f"{path}: larger than the limit of {MAX_MIB} MiB; {_FORM}")
        found = json.loads(content)
    except OSError as error:
        raise unreadable(path, error) from None
    except json.JSONDecodeError as error:
        raise InputError(f"{path}, line {error.lineno}: not JSON ({error.msg}); {_FORM}") from None
    except (UnicodeError, RecursionError):
        raise InputError(f"{path}: not JSON; {_FORM}") from None
    if not (isinstance(found, dict) and all(isinstance(each, dict) for each in found.values())):
        raise InputError(f"{path}: it does not give attributes by variable; {_FORM}")
    for variable, own in found.items():
        for name, value in own.items():
            place = f"{path}: the attribute {name[:60]!r} of {variable[:60] or 'the file'}"
            if not _NAME.fullmatch(name) or name in _CHANGE_VALUES:
                raise InputError(f"{place} is no plain name, or would change the values; remove it")
            if not _is_storable(value):
                raise InputError(f"{place} must be a text, a number or a list of numbers")
    return found


def with_history(attributes: Attributes, command: str, model: Path, digest: str) -> Attributes:
    own = attributes.get("", {})
    line = f"{datetime.now(UTC):%Y-%m-%dT%H:%M:%SZ}: {printable(command)}"
    made = {
        "source": f"mpiinfer {mpiinfer.__version__}",
        "mpiinfer_model": printable(str(model)),
        "mpiinfer_model_digest": digest,
    }
    history = "\n".join(filter(None, [line, str(own.get("history", ""))]))
    return attributes | {"": made | own | {"history": history}}


def _is_storable(value: Any) -> bool:
    if isinstance(value, str):
        return not re.search("[\0\ud800-\udfff]", value)
    items = value if isinstance(value, list) else [value]
    are_numbers = bool(items) and all(type(each) in (int, float) for each in items)
    return are_numbers and all(abs(n) < (2**63 if type(n) is int else math.inf) for n in items)
