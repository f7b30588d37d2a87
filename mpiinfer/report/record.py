"""The timing record, and its JSON. docs/formats.md says what each field means.

The fields' names are the JSON's keys, and users keep these files. So never rename or drop one, and
give a new one its value for older files in `from_json`.
"""

import dataclasses
import json
import re
from dataclasses import dataclass
from datetime import UTC, datetime
from types import NoneType, UnionType
from typing import Any, Literal, Union, get_args, get_origin

from mpiinfer.backends.precision import PrecisionLoss
from mpiinfer.config import Emit
from mpiinfer.errors import InputError
from mpiinfer.support.timing import PHASES, Phase, Seconds, per_second

SCHEMA = 1
ON_ROWS: tuple[Phase, ...] = ("read", "copy_in", "verify", "copy_out")


@dataclass
class GpuRecord:
    index: int | None  # None if CUDA does not show it
    smi_index: int | None
    name: str | None
    pci_id: str | None
    uuid: str | None
    is_mig_slice: bool
    compute_capability: str | None
    total_bytes: int | None
    free_bytes: int | None
    used_bytes: int | None
    used_includes_reserve: bool
    utilisation: int | None
    compute_mode: str | None
    processes: int | None
    idle: bool | None
    ranks: list[int]
    skipped: str | None  # why it has no rank


@dataclass
class HostRecord:
    host: str
    ranks: list[int]
    policy: str | list[int]
    gpus_detected: int | None  # None if none was looked for
    gpus_used: int
    gpus: list[GpuRecord]
    idle_ids: list[str]
    versions: dict[str, str]
    cuda_visible_devices: list[str]
    cuda_problem: str | None
    nvml_problem: str | None


@dataclass
class RankGpu:
    index: int
    name: str
    pci_id: str | None
    fp64_slowdown: int | None = None  # how many times slower than in fp32 it multiplies


@dataclass
class RejectedRow:
    row: int
    reason: str


@dataclass
class RateHistory:
    """A timing job's passes, end to end. Its work is done in slices of about 0.2 s."""

    sample_seconds: float
    rates: list[float]
    longest_slice_seconds: float
    longest_slice_start: float
    longest_slice_inferences: int


@dataclass
class RankRecord:
    rank: int
    host: str
    local_rank: int
    backend: str  # the kind of device: "cpu" or "cuda"
    device: str
    kernel: str | None
    kernel_reason: str | None
    kernel_cache_problem: str | None
    precision: str
    precision_reason: str | None
    processor: str | None
    gpu: RankGpu | None
    gpus_detected: int | None
    fallback_reason: str | None
    versions: dict[str, str]
    full_load: int
    iterations: float
    inferences: int
    given_rows: int  # that faster ranks took over from it
    inferences_per_second: float
    history: RateHistory | None
    seconds: Seconds
    seconds_to_barrier: Seconds
    seconds_from_barrier: float
    stalled_seconds: Seconds | None  # None from the first releases, which never streamed rows
    verified: bool
    verified_inferences: int
    invalid_rows: int
    rejected_rows: list[RejectedRow]  # the first few that the model would not take
    split_batches: int | None  # on which a Python model raised, though it took their rows in parts
    split_reason: str | None
    unknown_categories: dict[str, int]  # how many values, by column
    redone_inferences: int
    skipped_multiply_adds: int | None
    gap_from_fp32: PrecisionLoss | None
    gap_from_fp64: PrecisionLoss | None  # in its place, for a float64 model

    @property
    def place(self) -> str:
        return f"{self.host}, {self.device}"

    @property
    def pass_seconds(self) -> float:
        return max(self.seconds_from_barrier, self.seconds["inference"])


@dataclass
class Truth:
    source: str
    rows: int  # that have a true label
    correct: int


@dataclass
class Straggler:
    rank: int
    factor: float


@dataclass
class Verdict:
    bound_by: str
    stragglers: list[Straggler]
    enough_iterations: int | None


@dataclass
class JobRecord:
    schema: int
    started: str | None
    model: str
    model_digest: str | None
    inputs_digest: str | None
    input_path: str
    input_paths: list[str]
    features: list[str]
    results_path: str
    runtime: str
    runtime_reason: str | None  # None where the model's format leaves no choice
    widths: list[int]
    multiply_adds: int
    precision: str
    precision_asked: str
    emit: Emit | None
    inputs: int
    iterations: int
    seconds_asked: float | None
    inferences: int
    verified: bool
    verified_inferences: int
    redone_inferences: int
    skipped_multiply_adds: int | None
    gap_from_fp32: PrecisionLoss | None
    gap_from_fp64: PrecisionLoss | None  # in its place, for a float64 model
    gpus_detected: int | None  # None if none was looked for
    gpus_used: int | None
    total_seconds: float
    inference_seconds: float
    inferences_per_second: float
    imbalance: float
    notes: list[str]
    hosts: list[HostRecord]
    ranks: list[RankRecord]
    invalid_rows: int
    unknown_categories: dict[str, int]
    resumed_rows: int
    truth: Truth | None
    accuracy: float | None
    finished_digest: str | None
    results_stamp: str | None
    first_answers: str | None
    repeat_seconds: list[float]
    # For scripts. Reports work these out anew, so that older records get them too.
    gflops: float | None = None
    seconds_per_billion: float | None = None
    spread: float | None = None
    verdict: Verdict | None = None

    @property
    def start_time(self) -> datetime | None:
        return datetime.fromisoformat(self.started).astimezone(UTC) if self.started else None

    @property
    def had_deadline(self) -> bool:
        """In 0.1.0, --seconds chose a count of iterations."""
        is_uneven = self.inferences != self.iterations * self.inputs
        return bool(self.seconds_asked and (is_uneven or self.ranks[0].history))

    @property
    def is_streamed(self) -> bool:
        is_once = self.iterations == len(self.repeat_seconds) == 1 and not self.seconds_asked
        return is_once and self.ranks[0].stalled_seconds is not None


def imbalance(ranks: list[RankRecord]) -> float:
    """How much longer the slowest rank computed than the mean of those with work."""
    busy = [rank.seconds["inference"] for rank in ranks if rank.inferences]
    return max(busy) * len(busy) / sum(busy) - 1 if sum(busy) else 0.0


def to_json(record: JobRecord | dict[str, Any]) -> bytes:
    return (json.dumps(record, indent=1, allow_nan=False, default=vars) + "\n").encode()


def from_json(stored: dict[str, Any]) -> JobRecord:
    """Check a parsed record, of any release or cut down by a script, and fill in what it lacks.

    A missing field that may be None becomes None, and a missing list or mapping is empty. Raises
    `KeyError` for any other that has no default here, and `InputError` for a wrong value.
    """
    counts = dict.fromkeys(("verified_inferences", "redone_inferences", "invalid_rows"), 0)
    defaults: dict[type, dict[str, Any]] = {
        JobRecord: {
            **counts,
            **dict.fromkeys(("model", "input_path", "results_path", "precision_asked"), ""),
            **dict.fromkeys(("multiply_adds", "resumed_rows", "imbalance"), 0),
            "runtime": "fused",
            "precision": "fp32",
        },
        RankRecord: {
            **counts,
            **dict.fromkeys(
                ("full_load", "given_rows", "inferences_per_second", "seconds_from_barrier"), 0
            ),
            "precision": "fp32",
            "verified": True,
        },
        RankGpu: {"name": "GPU"},
    }
    record: JobRecord = _typed(stored, JobRecord, "", defaults)
    for index, (rank, given) in enumerate(zip(record.ranks, stored["ranks"], strict=True)):
        if "inference" not in rank.seconds:
            raise KeyError(f"ranks[{index}].seconds.inference")
        rank.seconds = dict.fromkeys(PHASES, 0.0) | rank.seconds
        if "seconds_from_barrier" not in given:
            rank.seconds_from_barrier = rank.seconds["inference"]
        if "inferences_per_second" not in given:
            rank.inferences_per_second = per_second(rank.inferences, rank.seconds["inference"])
    if "imbalance" not in stored:
        record.imbalance = imbalance(record.ranks)
    record.input_paths = record.input_paths or [record.input_path]
    record.precision_asked = record.precision_asked or record.precision
    if "verified_inferences" not in stored:
        record.verified_inferences = record.inferences
    record.repeat_seconds = record.repeat_seconds or [record.inference_seconds]
    for rank in (rank for rank in record.ranks if not rank.seconds_to_barrier):
        before = rank.seconds | dict.fromkeys(ON_ROWS if record.is_streamed else (), 0.0)
        lead = max(0, record.inference_seconds - rank.pass_seconds)  # that wait came later
        rank.seconds_to_barrier = before | {"wait": max(0, before["wait"] - lead)}
    return record


_JSON_TYPES: dict[type, tuple[type | UnionType, str]] = {
    bool: (int, "a whole number"),
    int: (int, "a whole number"),
    float: (int | float, "a number"),
    str: (str, "text"),
    list: (list, "a list"),
    dict: (dict, "an object"),
}
_EMPTY: dict[Any, Any] = {list: [], dict: {}}
_ANY_SIZE = re.compile("imbalance|gap_from_|policy")  # these may be tiny, huge or negative


def _typed(value: Any, kind: Any, place: str, defaults: dict[type, dict[str, Any]]) -> Any:
    """Turn parsed JSON into the annotated type `kind`. `place` names it in a message."""
    if get_origin(kind) in (UnionType, Union):
        if value is None and NoneType in get_args(kind):
            return None
        kinds = get_args(kind)
        kind = next((each for each in kinds if get_origin(each) is type(value)), kinds[0])
    origin = str if get_origin(kind) is Literal else get_origin(kind) or kind
    accepted, name = _JSON_TYPES.get(origin, _JSON_TYPES[dict])
    if not isinstance(value, accepted):
        raise InputError(f"{place} is not {name}")
    if isinstance(value, int | float):
        if value and not 1e-30 < value < 1e30 and not _ANY_SIZE.search(place):
            raise InputError(f"{place} is negative or out of range")
    elif isinstance(value, list):
        (item,) = get_args(kind)
        return [_typed(each, item, f"{place}[{n}]", defaults) for n, each in enumerate(value)]
    elif isinstance(value, dict) and origin is dict:
        _, item = get_args(kind)
        return {key: _typed(each, item, f"{place}.{key}", defaults) for key, each in value.items()}
    elif isinstance(value, dict):
        value, found = defaults.get(kind, {}) | value, {}
        for each in dataclasses.fields(kind):
            inner, empty = f"{place}.{each.name}".lstrip("."), _EMPTY.get(get_origin(each.type))
            if each.name not in value and empty is None and NoneType not in get_args(each.type):
                raise KeyError(inner)
            found[each.name] = _typed(value.get(each.name, empty), each.type, inner, defaults)
        return kind(**found)
    return value
