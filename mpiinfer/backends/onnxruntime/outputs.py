"""A graph's outputs as scores, labels and column names, by the same rules as a network's."""

from typing import NamedTuple

import numpy as np
from onnx import GraphProto

from mpiinfer.backends.onnxruntime.analysis import fed_by_rows
from mpiinfer.backends.onnxruntime.graph import Output
from mpiinfer.backends.onnxruntime.trial import Trial
from mpiinfer.importers.labels import column_names, name_outputs
from mpiinfer.importers.limits import FinalRefusal, require_within
from mpiinfer.importers.notes import left_out_notes
from mpiinfer.importers.onnx.classes import expose_choice, final_softmax, label_outputs, unzip_maps
from mpiinfer.importers.onnx.nodes import drop_unneeded, keep_only
from mpiinfer.model.activations import Array
from mpiinfer.model.network import is_label_mostly_top

MAX_OUTPUTS = 2**22  # values for a row
_FLOATS = ("tensor(float)", "tensor(double)", "tensor(float16)")
_NUMBERS = (*_FLOATS, "tensor(int", "tensor(uint", "tensor(bool")


class Picked(NamedTuple):
    scores: tuple[Output, ...]
    class_index: Output | None
    is_classifier: bool
    scores_rank_classes: bool
    labels: tuple[str, ...]
    names: tuple[str, ...]
    notes: list[str]


class OutputPicker:
    """Its methods are called in order, and each changes the graph's outputs or narrows them."""

    def __init__(self, graph: GraphProto, are_picked: bool) -> None:
        self._wanted = [output.name for output in graph.output]
        self._labels = set() if are_picked else label_outputs(graph)
        self._own_names = unzip_maps(graph)
        self._choice = expose_choice(graph)
        self._scores: list[str] = []

    def names_to_try(self, graph: GraphProto, types: dict[str, str]) -> list[str]:
        varying = fed_by_rows(graph, stop_at=())
        kinds = {name: types.get(name, "") for name in self._wanted if name in varying}
        floats, numbers = (
            [name for name, kind in kinds.items() if kind.startswith(wanted)]
            for wanted in (_FLOATS, _NUMBERS)
        )
        self._scores = [n for n in numbers if n in floats or n not in self._labels] or numbers
        lists = [name for name, kind in kinds.items() if kind.startswith("seq")]
        if lists and not (floats or self._choice):  # its labels would pass for its scores
            raise FinalRefusal(
                f"its output {lists[0][:60]!r} is a list; export it as one tensor, or pick other "
                "outputs with --outputs"
            )
        deciding = [self._choice.chosen, self._choice.among] if self._choice else []
        if not self._scores and not deciding:
            raise FinalRefusal("none of its outputs is numbers for each row; export its scores")
        return list(dict.fromkeys(self._scores + deciding))

    def pick(self, graph: GraphProto, trial: Trial) -> Picked:
        found = {output.name: output for output in trial.outputs}
        answers = dict(zip(found, trial.answers, strict=True))
        choice, used = self._choice, set(self._scores)
        scores = {name: found[name] for name in self._scores}
        class_index, class_names = None, None
        if choice and found[choice.chosen].width == 1:  # and not a class for each pixel or token
            class_index, names = found[choice.chosen], choice.names or {}
            count = len(names) or found[choice.among].width
            class_names = tuple(str(names.get(index, index)) for index in range(count))
            used.add(choice.label)
            scores.pop(choice.label, None)
            scores = scores or {"score": found[choice.among]}
        if not scores:
            raise FinalRefusal("its only output is text; export its scores")
        outputs = tuple(scores.values())
        require_within(sum(each.width for each in outputs), MAX_OUTPUTS, "outputs for a row")
        values = np.hstack([answers[each.name] for each in outputs])
        is_classifier = bool(class_index) or _is_softmax(graph, outputs, values)
        ranks = not class_index or is_label_mostly_top(values, answers[class_index.name][:, 0])
        parts = [column_names(n, each.width, self._own_names.get(n)) for n, each in scores.items()]
        own_names = self._own_names.get(outputs[0].name, ()) if len(outputs) == 1 else ()
        class_names = class_names or (own_names if len(own_names) == outputs[0].width else None)
        labels, columns = name_outputs(parts, class_names, is_classifier)

        kept = {each.name for each in (*outputs, class_index) if each}
        keep_only(graph.output, [output.name in kept for output in graph.output])
        drop_unneeded(graph)
        notes = left_out_notes([name for name in self._wanted if name not in used])
        return Picked(outputs, class_index, is_classifier, ranks, labels, columns, notes)


def _is_softmax(graph: GraphProto, scores: tuple[Output, ...], values: Array) -> bool:
    """Whether one softmax gives all the scores, and not one for each pixel or token."""
    operator = final_softmax(graph, scores[0].name) if len(scores) == 1 else None
    if not operator or scores[0].width == 1:
        return False
    totals = (np.exp(values) if operator == "LogSoftmax" else values).sum(axis=1)
    return not (np.abs(totals - 1) > 0.1).any()
