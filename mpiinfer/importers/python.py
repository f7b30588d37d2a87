"""FILE.py:NAME. The file is only read and parsed here."""

import ast

from mpiinfer.config import ModelFile, python_source
from mpiinfer.errors import InputError, Refusal
from mpiinfer.importers.limits import naming, require_small_file
from mpiinfer.model.python import PythonModel
from mpiinfer.support.formatting import some_of


def read_python_model(file: ModelFile) -> PythonModel:
    found = python_source(file.path)
    assert found
    path, name = found
    with naming(path):
        require_small_file(path)
        source = path.read_bytes()
    try:
        body = ast.parse(source).body
    except SyntaxError as error:
        raise InputError(f"{path}, line {error.lineno or 1}: {error.msg}; correct it") from None
    if not name.isidentifier():
        own = [each.name for each in body if isinstance(each, ast.FunctionDef | ast.ClassDef)]
        choices = f"; it has {some_of(own, 8)}" if own else ""
        raise Refusal(f"name its function or class after a colon, as in {path}:NAME{choices}")
    return PythonModel(path, name, source, other_files=(path,))
