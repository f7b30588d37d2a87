"""`mpiinfer inspect`: a model as it would run. No card is claimed, and nothing is computed."""

from collections.abc import Sequence
from pathlib import Path

from mpiinfer.devices.cards import Card, survey
from mpiinfer.devices.host import processor_name
from mpiinfer.engines.cpu import CpuBackend
from mpiinfer.engines.cuda.plan import make_plan
from mpiinfer.engines.cuda.shapes import Unserved
from mpiinfer.engines.cuda.source import FUSED, LAYERED, TENSOR
from mpiinfer.engines.cuda.tensor.plan import make_tensor_plan
from mpiinfer.engines.program import operation_name
from mpiinfer.job.options import ModelOptions
from mpiinfer.models import read_model
from mpiinfer.network import Network, multiply_adds
from mpiinfer.report.layout import Column, counted, field, table
from mpiinfer.steps import Activate, Dense, Scale, Step

_MAX_NAMES = 60


def inspect_model(path: Path, options: ModelOptions) -> str:
    network = read_model(path, options.activation, options.layers, options.layout)
    steps = network.steps
    shape = f", shaped {network.row_shape}" * (len(network.row_shape) > 1)
    heading = [
        *field("Model", str(path)),
        *field("Input", f"{counted(network.inputs, 'value')} a row{shape}"),
        *field("Scores", f"{network.outputs:,}: {_listed(network.output_names)}"),
        *field("Labels", _labels(network)),
        *field(
            "Size",
            f"{counted(sum(map(_parameters, steps)), 'parameter')}, "
            f"{counted(multiply_adds(network), 'multiply-add')} a row",
        ),
        *_kernels(network),
        *(line for note in network.notes for line in field("Note", note)),
    ]
    columns = [
        Column("Does", list(map(_action, steps)), is_text=True),
        Column("Reads", list(map(_reads, steps)), is_text=True),
        Column("Width", [f"{step.outputs:,}" for step in steps]),
        Column("Parameters", [f"{_parameters(step):,}" for step in steps]),
    ]
    key = Column("Step", [str(number) for number in range(1, len(steps) + 1)])
    return "\n".join([*heading, "", *table(key, columns), ""])


def _listed(names: Sequence[str], most: int = _MAX_NAMES) -> str:
    return ", ".join(names[:most]) + ", ..." * (len(names) > most)


def _labels(network: Network) -> str:
    if not network.class_buffer:
        return "none: it is not known to be a classifier, so a job writes scores"
    return f"{_listed(network.labels)} (by the largest value of step {network.class_buffer})"


def _kernels(network: Network) -> list[str]:
    found = survey()
    if not found.cards:
        kernel = CpuBackend(network, 1).kernel
        return field("Kernel", f"{kernel} on {processor_name()} ({found.problem})")
    card = found.cards[0]
    return [
        *field("Kernel", f"{FUSED if make_plan(network, card) else LAYERED} on {card}"),
        *field("In fp16", _tensor_kernel(network, "fp16", card)),
        *field("In bf16", _tensor_kernel(network, "bf16", card)),
    ]


def _tensor_kernel(network: Network, precision: str, card: Card) -> str:
    try:
        make_tensor_plan(network, precision, card)
    except Unserved as reason:
        return f"would compute in fp32: {reason}"
    return TENSOR


def _parameters(step: Step) -> int:
    if isinstance(step, Scale):
        changes = (step.centre.any(), (step.factor != 1).any(), step.shift.any())
        return step.outputs * int(sum(changes))
    return step.weight.size + step.outputs * bool(step.bias.any()) if isinstance(step, Dense) else 0


def _action(step: Step) -> str:
    if not isinstance(step, Dense | Activate) or not step.activation:
        return operation_name(step)
    count = {"clip": 2, "elu": 1, "leaky_relu": 1}.get(step.activation, 0)
    numbers = ", ".join(f"{value:g}" for value in step.parameters[:count])
    return "dense, " * isinstance(step, Dense) + step.activation + f"({numbers})" * bool(count)


def _reads(step: Step) -> str:
    return _listed([str(source or "input") for source in step.sources], 4)
