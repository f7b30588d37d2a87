"""Settles by trial at which batch sizes a model may run, or refuses it."""

from collections.abc import Iterator
from contextlib import suppress
from typing import NamedTuple

from onnx import ModelProto, TensorProto

from mpiinfer.backends.onnxruntime import analysis
from mpiinfer.backends.onnxruntime.dynamic_batch import with_folded_shapes, with_free_batch
from mpiinfer.backends.onnxruntime.session import Failure, Session, TrialSession, Values
from mpiinfer.backends.onnxruntime.trial import ROWS, Trial, are_close, made_up_rows
from mpiinfer.errors import Refusal
from mpiinfer.importers.onnx.inputs import GraphInput
from mpiinfer.importers.onnx.nodes import stored_tensors, title
from mpiinfer.importers.onnx.shapes import shapes_at
from mpiinfer.model.fields import Field

_MAX_TRIAL_BYTES = 2**28  # one public file claims a batch of 789,444
_TOLERANCE, _COARSE_TOLERANCE = 1e-3, 5e-2  # the latter for 16 bits or fewer


class Settled(NamedTuple):
    model: ModelProto
    trial: Trial
    fixed_batch: int  # 0 if any size will do
    notes: list[str]


def settle_batch(
    model: ModelProto,
    session: Session,
    inputs: list[GraphInput],
    fields: tuple[Field, ...],
    outputs: list[str],
) -> Settled:
    """The model at any batch size if that gives the same answers, and else as it is."""

    def tried(candidate: ModelProto, session: Session, batch: int, choices: list[Values]) -> Trial:
        """On the first rows that give finite answers, or failing that any answers."""
        trial = None
        for rows in choices:
            with suppress(Failure):
                if (trial := Trial(session, fields, rows, outputs, batch)).is_finite:
                    break
        if not trial:
            lenient = analysis.made_lenient(candidate, shapes_at(candidate, inputs, batch or ROWS))
            trial = Trial(TrialSession(lenient), fields, choices[0], outputs, batch)
        trial.require_separate_rows(tolerance)
        return trial

    def as_it_is(batch: int) -> Trial:
        try:
            return tried(model, session, batch, choices)
        except Failure as failure:
            remedy = "check that the rows suit it, or export it again"
            raise Refusal(f"ONNX Runtime cannot run it ({failure}); {remedy}") from None

    batch, tolerance = inputs[0].batch, tolerance_of(model)
    shapes = shapes_at(model, inputs, batch or ROWS)
    choices = list(made_up_rows(fields, analysis.table_sizes(model.graph, shapes)))
    if (node := analysis.dynamic_quantiser(model.graph)) and batch < 2:
        note = f"it runs a row at a time, or {title(node)} would let rows affect each other"
        return Settled(model, as_it_is(1), 1, [note])
    if not batch:
        return Settled(model, as_it_is(0), 0, [])

    row_bytes = analysis.bytes_per_row(model.graph, shapes, batch)
    given = as_it_is(batch) if batch == 1 or batch * row_bytes <= _MAX_TRIAL_BYTES else None
    for dynamic in _dynamic_versions(model, inputs, fields, given):
        analysis.require_no_batch_statistics(dynamic, inputs)
        with suppress(Refusal, Failure):
            analysis.require_separate_rows(dynamic, inputs)
            trial = tried(dynamic, TrialSession(dynamic), 0, [given.rows] if given else choices)
            count = ROWS if batch == 1 else min(batch, ROWS)
            ours, theirs = ([rows[:count] for rows in t.answers] for t in (trial, given or trial))
            if are_close(ours, theirs, tolerance):
                return Settled(dynamic, trial, 0, [])
    if not given:
        raise Refusal(f"it works only on {batch:,} rows at a time; export it with a free batch")
    note = f"it works only at a batch size of {batch:,}; an export with a free one may run faster"
    return Settled(model, given, batch, [note])


def _dynamic_versions(
    model: ModelProto, inputs: list[GraphInput], fields: tuple[Field, ...], given: Trial | None
) -> Iterator[ModelProto]:
    """The model with a free batch: first as it is, and then with its shapes folded to constants."""
    if any(each.axis is None for each in inputs):
        return
    yield with_free_batch(model, inputs)
    if given:
        try:
            folded = with_folded_shapes(model, fields, given.rows, inputs[0].batch)
        except Failure:
            return
        yield with_free_batch(folded, inputs)


def tolerance_of(model: ModelProto) -> float:
    """How far rounding may move an output, as a share of its largest value."""
    has_short_floats = any(t.data_type == TensorProto.FLOAT16 for t in stored_tensors(model.graph))
    rounds = ("Quantize", "QLinear", "MatMulNBits")
    is_quantised = any(word in node.op_type for node in model.graph.node for word in rounds)
    return _COARSE_TOLERANCE if has_short_floats or is_quantised else _TOLERANCE
