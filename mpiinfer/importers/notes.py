"""What the report says about a model."""

from collections.abc import Iterable, Sequence

from mpiinfer.support.formatting import first_few


def precision_notes(stored_types: Iterable[str]) -> list[str]:
    others = sorted(set(stored_types) - {"float32"})
    note = f"the model is stored in {' and '.join(others)}, and converted to fp32"
    return [note] if others else []


def side_by_side_notes(inputs: Sequence[str]) -> list[str]:
    note = f"a row holds the model's inputs side by side: {first_few(inputs, 60)}"
    return [note] if len(inputs) > 1 else []


def left_out_notes(outputs: Sequence[str]) -> list[str]:
    note = f"outputs that are no scores for each row are left out: {', '.join(outputs)}"
    return [note] if outputs else []
