"""Exit with 0 if the job with these arguments needs ONNX Runtime, and that is not installed."""

import sys
from importlib.util import find_spec

from mpiinfer.cli.arguments import ShowText, parse
from mpiinfer.config import ModelFile
from mpiinfer.errors import InputError, MissingRuntime


def lacks_runtime(words: list[str]) -> bool:
    if find_spec("onnxruntime"):
        return False
    from mpiinfer.loading import read_model
    from mpiinfer.model.any_width import AnyWidth

    try:
        given = parse(words)
        if given.command == "run":
            file = given.config.model_file
        elif given.command == "inspect":
            file = ModelFile(given.model, runtime=given.runtime, outputs=given.outputs)
        else:
            return False
        if file.path.suffix.lower() != ".onnx" or file.runtime == "fused":
            return False
        return isinstance(read_model(file), AnyWidth)  # only its rows would tell
    except (InputError, ShowText) as error:  # the job itself will say what is wrong
        return isinstance(error, MissingRuntime)


if __name__ == "__main__":
    sys.exit(not lacks_runtime(sys.argv[1:]))
