"""What the user asked for."""

from dataclasses import dataclass
from pathlib import Path
from typing import Literal

PRECISIONS = ("fp32", "fp16", "bf16")


@dataclass(frozen=True)
class ModelOptions:
    """For files that hold no graph."""

    activation: str | None = None
    layers: str | None = None
    layout: str | None = None


@dataclass(frozen=True)
class Inspection:
    model: Path
    model_options: ModelOptions


@dataclass(frozen=True)
class Options:
    model: Path
    inputs: Path
    iterations: int
    output: Path
    report: Path
    emit: Literal["labels", "scores"] | None  # None leaves it to the model
    device: str
    precision: str
    threads: int | None
    labels: Path | None
    model_options: ModelOptions = ModelOptions()
