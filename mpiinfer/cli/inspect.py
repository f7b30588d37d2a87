"""`mpiinfer inspect`: a model as it would run. No GPU is claimed."""

from mpiinfer.activations import ACTIVATIONS
from mpiinfer.backends import preview_backend
from mpiinfer.config import ModelFile
from mpiinfer.devices.discovery import discover_gpus
from mpiinfer.fields import Field
from mpiinfer.formatting import counted, first_few, printable
from mpiinfer.graph import Graph, Model, runtime_of
from mpiinfer.models import AnyWidth, read_model
from mpiinfer.models.precision import own_precision
from mpiinfer.network import Network, multiply_adds
from mpiinfer.report.layout import Column, Remark, labelled_all, table
from mpiinfer.report.text import describe_runtime
from mpiinfer.steps import Activate, Dense, Scale, Step, operation_name

_MAX_NAMES = 60


def inspect_model(file: ModelFile) -> str:
    model = read_model(file)
    if isinstance(model, AnyWidth):
        rest = "a job takes the free sizes from its rows, and its report says how the model ran"
        heading = [("Model", str(file.path)), ("Input", model.takes), ("Note", rest)]
        return "\n".join([*labelled_all(heading), ""])
    shape = f", shaped {model.row_shape}" if len(model.row_shape) > 1 else ""
    heading = [
        ("Model", str(file.path)),
        ("Input", f"{counted(model.inputs, 'value')} a row{shape}"),
        ("Columns", first_few(model.feature_names, _MAX_NAMES)),
        ("Scores", f"{model.outputs:,}: {first_few(model.output_names, _MAX_NAMES)}"),
        ("Labels", _labels(model)),
        ("Precision", own_precision(model)),
        *(_about_graph(model) if isinstance(model, Graph) else _about_network(model)),
        *preview_backend(model, discover_gpus()).items(),
        *(("Note", note) for note in model.notes),
    ]
    details = _fields(model) if isinstance(model, Graph) else _steps(model)
    return "\n".join([*labelled_all(heading), "", *details, ""])


def _about_graph(graph: Graph) -> list[Remark]:
    operators = [f"{count:,} {name}" for name, count in graph.operators.items()]
    return [
        ("Size", counted(graph.parameters, "parameter")),
        ("Operators", first_few(operators, _MAX_NAMES)),
        ("Runtime", describe_runtime(runtime_of(graph), graph.reason)),
    ]


def _about_network(network: Network) -> list[Remark]:
    parameters = counted(sum(map(_parameters, network.steps)), "parameter")
    return [("Size", f"{parameters}, {counted(multiply_adds(network), 'multiply-add')} a row")]


def _fields(graph: Graph) -> list[str]:
    def missing(field: Field) -> str:
        if 0 < len(field.placeholders) < field.size:
            return f"goes to the model in {counted(len(field.placeholders), 'column')}"
        return "goes to the model" if field.placeholders else "makes the row invalid"

    fields = graph.fields
    columns = [
        Column("Type", [field.type_name for field in fields], is_text=True),
        Column("Values", [f"{field.size:,}" for field in fields]),
        Column("A missing value", list(map(missing, fields)), is_text=True),
    ]
    return table(Column("Input", [printable(f.name) for f in fields], is_text=True), columns)


def _steps(network: Network) -> list[str]:
    steps = network.steps
    columns = [
        Column("Does", list(map(_action, steps)), is_text=True),
        Column("Reads", list(map(_reads, steps)), is_text=True),
        Column("Width", [f"{step.outputs:,}" for step in steps]),
        Column("Parameters", [f"{_parameters(step):,}" for step in steps]),
    ]
    key = Column("Step", [str(number) for number in range(1, len(steps) + 1)])
    return table(key, columns)


def _labels(model: Model) -> str:
    if not model.is_classifier:
        return "none: it is not known to be a classifier, so a job writes scores"
    names = first_few(model.labels, _MAX_NAMES)
    if isinstance(model, Graph):
        return names
    return f"{names} (by the largest value of step {model.class_buffer})"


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
