"""How right the answers are, and what 16 bits did to them, in words."""

from mpiinfer.engines.backend import Emit
from mpiinfer.engines.precision import Gap
from mpiinfer.report.hosts import Record
from mpiinfer.report.layout import counted, percent

_SLOW_SHARE = 0.001


def describe_truth(truth: Record, rows: int) -> str:
    correct, labelled = int(truth["correct"]), int(truth["rows"])
    # Rounded down, so that one wrong row never shows as 100%.
    share = f"{10_000 * correct // labelled / 100:.2f}%: " if labelled else ""
    text = f"{share}{correct:,} of {counted(labelled, 'row')} match {truth['source']}"
    return text + f"; {rows - labelled:,} more have no true label" * (labelled < rows)


def describe_gap(gap: Gap, precision: str, emit: Emit) -> str:
    text = f"on {gap.rows:,} of your rows, {precision} "
    if emit == "labels":
        text += f"changed {counted(gap.changed_answers, 'label')}, and "
    text += f"moved scores by at most {percent(gap.relative_difference)} of their size"
    if emit == "scores" and gap.is_wide(emit):
        text += f" (in output {gap.worst_column}, counting from 0)"
    if emit == "scores" and gap.changed_answers:
        text += f"; {counted(gap.changed_answers, 'row')} got an answer in only one of the two"
    if gap.is_wide(emit):
        closer = "fp16 or fp32" if precision == "bf16" else "fp32"
        text += f". Warning: that is far from fp32; use {closer} if it matters"
    return text


def describe_redone(count: int, inferences: int, precision: str) -> str:
    wider = "bf16 or fp32" if precision == "fp16" else "fp32"
    return (
        f"{counted(count, 'inference')} ({percent(count / inferences)}) had values too large or "
        f"too small for {precision}, and got the answer of fp32"
    ) + f"; that is slow, so try --precision {wider}" * (count > _SLOW_SHARE * inferences)
