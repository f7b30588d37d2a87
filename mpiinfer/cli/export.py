"""`mpiinfer export`: a dense network as one file, for the C library."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from mpiinfer.backends.startup_check import choose_probes
from mpiinfer.config import EXPORTED_SUFFIX, ModelFile
from mpiinfer.errors import InputError, Refusal
from mpiinfer.importers.exported import encode_exported, require_loadable
from mpiinfer.importers.labels import read_labels
from mpiinfer.importers.limits import OR_USE_THE_RUNTIME
from mpiinfer.loading import read_model
from mpiinfer.model.any_width import AnyWidth
from mpiinfer.model.base import require_classes
from mpiinfer.model.jacobian import with_jacobian
from mpiinfer.model.network import Network, deciding_buffer
from mpiinfer.report.layout import labelled_all
from mpiinfer.results.files import check_writable, write_whole
from mpiinfer.rows.wrt import choose_inputs
from mpiinfer.support.formatting import counted, some_of

_ONLY_DENSE = ". The C library takes only dense networks; a job or Engine can run this one"


def export_model(
    file: ModelFile,
    output: Path,
    labels: Path | None = None,
    precision: str | None = None,
    has_jacobian: bool = False,
    wrt: Sequence[str] = (),
) -> str:
    if output.suffix.lower() != EXPORTED_SUFFIX:
        raise InputError(f"{output}: give -o a name that ends in {EXPORTED_SUFFIX}")
    check_writable(output, "-o")
    network = _dense_network(file).held_for(precision, str(file.path))
    if labels:
        network = _with_labels(network, labels)
    probes = choose_probes(network)
    derived, chosen = None, choose_inputs(network, wrt or None) if has_jacobian else {}
    if has_jacobian:
        larger = with_jacobian(network, list(chosen), str(file.path))
        derived = larger, choose_probes(larger)
    content = encode_exported(network, probes, derived)
    try:
        require_loadable(content)
    except Refusal as refusal:
        raise InputError(f"{file.path}: it cannot be exported: {refusal}") from None
    write_whole(output, content)

    sizes = f"{counted(network.inputs, 'input')}, {counted(network.outputs, 'output')}"
    checked = f"each load checks {counted(len(probes), 'row')} against float64"
    remarks = [
        ("Wrote", f"{output}: {sizes}, {counted(len(content), 'byte')}, in {network.precision}"),
        ("Jacobian", f"with respect to {some_of(list(chosen.values()), 8)}" if chosen else ""),
        ("Probes", checked if probes else "none: no made-up row gets a steady answer from it"),
        *(("Note", note) for note in (derived[0] if derived else network).notes),
    ]
    return "\n".join([*labelled_all(remarks), ""])


def _dense_network(file: ModelFile) -> Network:
    try:
        model = read_model(file)
    except InputError as error:
        raise InputError(str(error).replace(OR_USE_THE_RUNTIME, _ONLY_DENSE)) from None
    if isinstance(model, AnyWidth):
        raise InputError(
            f"{file.path}: it takes rows of any width ({model.takes}); "
            "save it with only the batch axis free"
        )
    if not isinstance(model, Network):
        raise InputError(f"{file.path}: the C library takes only dense networks; run it in a job")
    return model


def _with_labels(network: Network, path: Path) -> Network:
    """As in a job, naming its classes makes a classifier of it."""
    require_classes(network, "the model", "leave --labels out, take the scores")
    labels = read_labels(path, len(network.labels))
    names = labels if network.outputs == len(labels) else network.output_names
    return replace(
        network, labels=labels, output_names=names, class_buffer=deciding_buffer(network)
    )
