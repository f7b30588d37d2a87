"""What the user asked for."""

from dataclasses import dataclass
from pathlib import Path
from typing import Literal


@dataclass(frozen=True)
class Options:
    model: Path
    inputs: Path
    iterations: int
    output: Path
    report: Path
    emit: Literal["labels", "scores"]
    device: str
    precision: str
    threads: int | None
    labels: Path | None
