"""`mpiinfer inspect`: a model as it would run. No GPU is claimed, and nothing is computed."""

from pathlib import Path

from mpiinfer.activations import ACTIVATIONS
from mpiinfer.backends import preview_backend
from mpiinfer.backends.program import operation_name
from mpiinfer.devices.discovery import discover_gpus
from mpiinfer.formatting import counted, first_few
from mpiinfer.models import read_model
from mpiinfer.network import Network, multiply_adds
from mpiinfer.report.layout import Column, labelled_all, table
from mpiinfer.steps import Activate, Dense, Scale, Step

_MAX_NAMES = 60


def inspect_model(
    path: Path, activation: str | None, layers: str | None, layout: str | None
) -> str:
    network = read_model(path, activation, layers, layout)
    steps = network.steps
    shape = f", shaped {network.row_shape}" if len(network.row_shape) > 1 else ""
    parameters = counted(sum(map(_parameters, steps)), "parameter")
    heading = [
        ("Model", str(path)),
        ("Input", f"{counted(network.inputs, 'value')} a row{shape}"),
        ("Scores", f"{network.outputs:,}: {first_few(network.output_names, _MAX_NAMES)}"),
        ("Labels", _labels(network)),
        ("Size", f"{parameters}, {counted(multiply_adds(network), 'multiply-add')} a row"),
        *preview_backend(network, discover_gpus()).items(),
        *(("Note", note) for note in network.notes),
    ]
    columns = [
        Column("Does", list(map(_action, steps)), is_text=True),
        Column("Reads", list(map(_reads, steps)), is_text=True),
        Column("Width", [f"{step.outputs:,}" for step in steps]),
        Column("Parameters", [f"{_parameters(step):,}" for step in steps]),
    ]
    key = Column("Step", [str(number) for number in range(1, len(steps) + 1)])
    return "\n".join([*labelled_all(heading), "", *table(key, columns), ""])


def _labels(network: Network) -> str:
    if not network.class_buffer:
        return "none: it is not known to be a classifier, so a job writes scores"
    names = first_few(network.labels, _MAX_NAMES)
    return f"{names} (by the largest value of step {network.class_buffer})"


def _parameters(step: Step) -> int:
    if isinstance(step, Scale):
        changes = (step.centre.any(), (step.factor != 1).any(), step.shift.any())
        return step.outputs * int(sum(changes))
    if isinstance(step, Dense):
        return step.weight.size + (step.outputs if step.bias.any() else 0)
    return 0


def _action(step: Step) -> str:
    if not isinstance(step, Dense | Activate) or not step.activation:
        return operation_name(step)
    parameters = step.parameters[: ACTIVATIONS[step.activation].parameter_count]
    text = f"dense, {step.activation}" if isinstance(step, Dense) else step.activation
    return f"{text}({', '.join(f'{value:g}' for value in parameters)})" if parameters else text


def _reads(step: Step) -> str:
    return first_few([str(source or "input") for source in step.sources], 4)
