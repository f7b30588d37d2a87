"""A graph's outputs as a network's scores, labels and column names."""

from dataclasses import replace
from typing import Any

import numpy as np

from mpiinfer.errors import Refusal
from mpiinfer.importers.builder import Builder
from mpiinfer.importers.labels import column_names, name_outputs
from mpiinfer.importers.notes import left_out_notes
from mpiinfer.importers.onnx.values import Classes, Rows, one_row_of
from mpiinfer.model.network import Network


def network_giving(
    builder: Builder, outputs: dict[str, Any], batch: int, labels_only: set[str]
) -> Network:
    """Outputs named in `labels_only` are scores only if they are floats, or all that there is."""
    classes = [value for value in outputs.values() if isinstance(value, Classes)]
    if len(classes) > 1:
        raise Refusal("it has several ArgMax outputs; export the scores instead")
    if not (classes or any(isinstance(value, Rows) for value in outputs.values())):
        raise Refusal("none of its outputs depends on its input; export it again")
    rows = {}
    for name, value in outputs.items():
        is_constant = isinstance(value, np.ndarray) and value.dtype.kind == "f"
        if is_constant and value.shape[:1] == (batch,):  # a policy's fixed spread, say
            value = Rows(builder.constant(one_row_of(value, 0, batch)), 0)
        if isinstance(value, Rows):
            rows[name] = value
    scores = {
        n: value for n, value in rows.items() if value.is_float or n not in labels_only
    } or rows
    scores = scores or {"score": Rows(classes[0].cells, None)}
    cells = [
        (value.cells if value.axis is None else np.moveaxis(value.cells, value.axis, 0)).ravel()
        for value in scores.values()
    ]
    if not all(part.size for part in cells):
        raise Refusal("an output holds no values; export the model without it")
    network = builder.finish(np.concatenate(cells), classes[0].cells if classes else None)
    class_names = tuple(map(str, classes[0].names.tolist())) if classes else None
    first, *others = scores.values()
    class_names = class_names or (first.names if not others else None)
    class_names = class_names or (network.labels if network.class_buffer else None)
    parts = [column_names(name, value.cells.size, value.names) for name, value in scores.items()]
    labels, names = name_outputs(parts, class_names, network.is_classifier)
    left_out = [n for n, v in outputs.items() if n not in scores and not isinstance(v, Classes)]
    sizes = {name: value.cells.size for name, value in scores.items()}
    notes = tuple(left_out_notes(left_out))
    return replace(network, labels=labels, output_names=names, output_sizes=sizes, notes=notes)
