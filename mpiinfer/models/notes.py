"""What the report says about a model."""

from collections.abc import Iterable

ASSUMED = "assumed"  # starts a note on a choice that could be wrong; Python also warns of it


def precision_notes(stored_types: Iterable[str]) -> list[str]:
    others = sorted(set(stored_types) - {"float32"})
    note = f"the model is stored in {' and '.join(others)}, and converted to fp32"
    return [note] if others else []
