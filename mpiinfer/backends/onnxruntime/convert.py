"""Any ONNX model as a `Graph` for ONNX Runtime, once it is known to answer row by row."""

from collections import Counter

from onnx import ModelProto

from mpiinfer.backends.onnxruntime import analysis, loading
from mpiinfer.backends.onnxruntime.graph import Graph
from mpiinfer.backends.onnxruntime.outputs import OutputPicker
from mpiinfer.backends.onnxruntime.settle import settle_batch, tolerance_of
from mpiinfer.backends.onnxruntime.trial import ROWS
from mpiinfer.errors import Refusal
from mpiinfer.importers.limits import NoRuntime, require_within
from mpiinfer.importers.notes import side_by_side_notes
from mpiinfer.importers.onnx.columns import trace_columns
from mpiinfer.importers.onnx.exactness import compares_a_product
from mpiinfer.importers.onnx.inputs import graph_inputs
from mpiinfer.importers.onnx.precision import types_if_float64
from mpiinfer.importers.onnx.shapes import shapes_at

MAX_INPUTS = 2**24  # values in a row


def to_graph(original: ModelProto, reason: str, are_outputs_picked: bool) -> Graph:
    try:
        return _to_graph(original, reason, are_outputs_picked)
    except (ValueError, LookupError, TypeError) as error:  # a node lacks what its kind must have
        raise Refusal(f"it is not valid ONNX ({error!r}); export it again") from None


def _to_graph(original: ModelProto, reason: str, are_outputs_picked: bool) -> Graph:
    # First what needs no library, so that a refusal for good comes before any advice to install.
    model = loading.without_declared_shapes(original)
    inputs = graph_inputs(model.graph)
    require_within(sum(each.size for each in inputs), MAX_INPUTS, "values in a row")
    analysis.require_repeatable(model.graph)
    picker = OutputPicker(model.graph, are_outputs_picked)
    if not inputs[0].batch and not analysis.dynamic_quantiser(model.graph):
        analysis.require_separate_rows(model, inputs)
    try:
        session, notes, why_converted = loading.load(model)
    except NoRuntime:
        loading.require_loadable(model)
        raise

    inputs = graph_inputs(model.graph)  # their types may have changed
    fields = trace_columns(model, inputs).fields
    for each in fields:
        if each.dtype.kind not in "biufO" or (each.dtype.itemsize, each.dtype.kind) == (1, "f"):
            raise Refusal(f"input {each.name[:60]!r} takes {each.dtype}; export it for float32")
    names = picker.names_to_try(model.graph, session.output_types)
    model, trial, fixed_batch, batch_notes = settle_batch(model, session, inputs, fields, names)
    picked = picker.pick(model.graph, trial)
    batch = fixed_batch or ROWS
    shapes = shapes_at(model, inputs, batch)
    width = sum(output.width for output in picked.scores)
    notes += [*side_by_side_notes([each.name for each in fields]), *batch_notes, *picked.notes]
    # Trees and other operators of scikit-learn take float64, and give float32 all the same.
    gives_float64 = any(session.output_types.get(o.name) == "tensor(double)" for o in picked.scores)
    is_float64 = gives_float64 or bool(why_converted and types_if_float64(original))
    return Graph(
        inputs=sum(field.size for field in fields),
        outputs=width,
        labels=picked.labels,
        runtime_reason=reason,
        source=model.SerializeToString(),
        fields=fields,
        row_shape=fields[0].shape if len(fields) == 1 else (),
        tensor_sizes={each.name: each.size for each in fields},
        output_sizes={each.name: each.width for each in picked.scores},
        scores=picked.scores,
        class_index=picked.class_index,
        is_classifier=picked.is_classifier,
        scores_rank_classes=picked.scores_rank_classes,
        fixed_batch=fixed_batch,
        row_bytes=max(analysis.bytes_per_row(model.graph, shapes, batch), 4 * width),
        tolerance=tolerance_of(model),
        keeps_ties=compares_a_product(model.graph),
        trial_rows=trial.rows,
        operators=dict(Counter(node.op_type for node in original.graph.node).most_common()),
        parameters=analysis.count_parameters(original.graph),
        output_names=picked.names,
        precision="fp64" if gives_float64 else "fp32",
        is_float64=is_float64,
        why_not_fp64=why_converted if is_float64 else "",
        notes=tuple(notes),
    )
