"""All that decides a job's results. Resume state holds it, so it must not change with a release."""

import hashlib
import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from mpiinfer.config import FOLDER, JobConfig
from mpiinfer.errors import unreadable
from mpiinfer.model.base import Model
from mpiinfer.readers.inputs import Inputs
from mpiinfer.support.folders import stamp
from mpiinfer.support.formatting import some_of

Identity = dict[str, Any]  # by the words that a message uses for each part
_COORDINATES = "the inputs' coordinates"


def identify(
    config: JobConfig,
    model: Model,
    labels: Sequence[str],
    inputs: Inputs,
    truth: Inputs | None,
    attributes: dict[str, Any],
) -> Identity:
    is_copied = inputs.grid and config.output_suffix in (".nc", ".zarr")
    coordinates = inputs.grid.coordinate_files if inputs.grid and is_copied else []
    identity = {
        "the model": _model_digest(config.model, model),
        "the inputs": inputs_digest(inputs),
        _COORDINATES: coordinates and digest_of(list(map(stamp, coordinates))),
        "the attributes": attributes and digest_of(attributes),
        "the labels": digest_of(labels),
        "--truth": inputs_digest(truth) if truth else config.truth and str(config.truth),
        **dict(config.marked("affects_results")),
        "the / after -o's name": config.output_suffix == FOLDER,
    }
    # As it will read back. Leaving out what was not given lets a later release add options.
    return {name: value for name, value in json.loads(json.dumps(identity)).items() if value}


def differences(earlier: Identity, now: Identity) -> list[str]:
    """Name each part that differs. An option comes with its earlier value."""

    def described(name: str) -> str:
        if not name.startswith("--") or name == "--truth":
            return name
        value = earlier.get(name, "not given")
        return f"{name} (then {some_of(value, 8) if isinstance(value, list) else value})"

    if _COORDINATES not in earlier:  # 0.1.0 did not store them
        now = {name: value for name, value in now.items() if name != _COORDINATES}
    return [described(name) for name in earlier | now if earlier.get(name) != now.get(name)]


def device_kind(is_gpu: bool, precision: str) -> str:
    """The journal stores these very words, and a resumed job compares its own with them."""
    return f"{'a GPU' if is_gpu else 'a CPU'} in {precision}"


def inputs_digest(inputs: Inputs) -> str:
    """From a sample, sizes and dates: reading the files whole would take as long as the job."""
    try:
        stamps = [stamp(path) for path in inputs.files]
    except OSError as error:
        raise unreadable(Path(error.filename), error) from None
    return digest_of([inputs.count, inputs.sample, inputs.parts, stamps])


def digest_of(value: Any) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()


def _model_digest(path: Path, model: Model) -> str:
    if not path.is_file():  # a pipe can be read only once
        return model.digest()
    digests = []
    for each in (path, *model.other_files):
        with each.open("rb") as file:
            digests.append(hashlib.file_digest(file, "sha256").hexdigest())
    return digest_of(digests)
