"""`mpiinfer inspect`: a model as it would run. No GPU is claimed."""

from mpiinfer.backends import preview_backend
from mpiinfer.config import ModelFile
from mpiinfer.devices.discovery import discover_gpus
from mpiinfer.loading import read_model
from mpiinfer.model.base import Model
from mpiinfer.report.layout import Column, Remark, labelled_all, table
from mpiinfer.support.formatting import counted, first_few, printable

_MAX_NAMES = 60


def inspect_model(file: ModelFile) -> str:
    model = read_model(file)
    own, details = model.describe()
    remarks = [*_sizes(model), *own, *_kernels(model)] if model.inputs else own
    notes = [("Note", note) for note in model.notes]
    lines = labelled_all([("Model", str(file.path)), *remarks, *notes])
    if details:
        key, *columns = (_column(title, cells) for title, cells in details.items())
        lines += ["", *table(key, columns)]
    return "\n".join([*lines, ""])


def _sizes(model: Model) -> list[Remark]:
    shape = f", shaped {model.row_shape}" if len(model.row_shape) > 1 else ""
    no_labels = "none: it is not known to be a classifier, so a job writes scores"
    return [
        ("Input", f"{counted(model.inputs, 'value')} a row{shape}"),
        ("Columns", first_few(model.feature_names, _MAX_NAMES)),
        ("Scores", f"{model.outputs:,}: {first_few(model.output_names, _MAX_NAMES)}"),
        ("Precision", model.own_precision),
        ("Labels", first_few(model.labels, _MAX_NAMES) if model.is_classifier else no_labels),
    ]


def _kernels(model: Model) -> list[Remark]:
    return list(preview_backend(model, discover_gpus()).items())


def _column(title: str, cells: list[str] | list[int]) -> Column:
    texts = [printable(each) if isinstance(each, str) else f"{each:,}" for each in cells]
    return Column(title, texts, is_text=isinstance(cells[0], str))
