"""Results as CSV: the contest's form for a folder of tensors, and the ordinary one."""

import re
from collections.abc import Iterable, Sequence
from typing import BinaryIO

from mpiinfer.engines.backend import Results

_VALUES_AT_ONCE = 2**16
_SIGNED_NUMBER = re.compile(r"[-+][0-9]+(\.[0-9]+)?")


def write_csv(
    file: BinaryIO, blocks: Iterable[Results], numbers: Sequence[int] | None, labels: Sequence[str]
) -> None:
    """`numbers` are the rows' image numbers; without them rows count from 0.

    `labels` name the classes, or the columns of scores.
    """
    cells = [_text_cell(label) for label in labels]
    if numbers is None:
        key, label_header, endings = "row", ",label", [f",{cell}\n" for cell in [*cells, ""]]
    else:
        # Readers take a quote as one only at the very start of a cell.
        key, label_header = "image_number", ", guess"
        endings = [f",{cell}\n" if cell[:1] == '"' else f", {cell}\n" for cell in [*cells, ""]]
    score_line = "%d" + ",%.9g" * len(labels) + "\n"  # nine digits read back as the same float32
    done = 0
    for block in blocks:
        are_labels = block.ndim == 1
        if done == 0:
            file.write(f"{key}{label_header if are_labels else ',' + ','.join(cells)}\n".encode())
        size = max(1, _VALUES_AT_ONCE // block[0].size)
        for start in range(0, len(block), size):
            values = block[start : start + size].tolist()
            stop = done + len(values)
            rows = zip(numbers[done:stop] if numbers else range(done, stop), values, strict=True)
            if are_labels:  # an invalid row's -1 picks the last, empty ending
                lines = [f"{number}{endings[label]}" for number, label in rows]
            else:
                lines = [score_line % (number, *scores) for number, scores in rows]
            file.write("".join(lines).encode())
            done = stop


def _text_cell(text: str) -> str:
    """Quoted where CSV needs it, and marked as text where a spreadsheet would run it."""
    if text.startswith(("=", "+", "-", "@", "\t", "\r")) and not _SIGNED_NUMBER.fullmatch(text):
        text = "'" + text
    if any(mark in text for mark in ',;"\t\r\n'):
        return '"' + text.replace('"', '""') + '"'
    return text
