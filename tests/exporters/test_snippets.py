"""Each snippet of docs/models.md and docs/recipes.md, and then the command on what it wrote."""

import re

import numpy as np
import pytest
import xarray as xr

from tests.support.graphs import assert_close
from tests.support.grids import stacked
from tests.support.samples import ROOT

SNIPPETS = re.findall(r"```python\n(.*?)```", (ROOT / "docs/models.md").read_text(), re.DOTALL)


@pytest.mark.parametrize("code", SNIPPETS, ids=range(len(SNIPPETS)))
def test_a_snippet(job, monkeypatch, code):
    for module in re.findall(r"^(?:import|from) (\w+)", code, re.MULTILINE):
        pytest.importorskip(module)
    monkeypatch.chdir(job.folder)
    exec(code, names := {})
    (model,) = (path for path in job.folder.glob("model.*") if path.suffix != ".data")
    activation = [] if model.suffix == ".onnx" else ["--activation", "tanh"]
    job.run(model, "rows.npy", *activation, "--emit", "scores", "-o", "scores.npy")
    assert_close(np.load("scores.npy"), names["expected"])


RECIPES = re.findall(
    r"```python\n((?:(?!```).)*)```\s*```sh\nmpirun -np 2 mpiinfer (.*?)\n",
    (ROOT / "docs/recipes.md").read_text(),
    re.DOTALL,
)


@pytest.mark.parametrize(("code", "command"), RECIPES, ids=range(len(RECIPES)))
def test_a_recipe(job, monkeypatch, code, command):
    monkeypatch.chdir(job.folder)
    exec(code, names := {})
    words = command.split()
    assert ("ONNX Runtime" in job.run(*words, ranks=2)) == ("(nn.Module)" not in code)
    if words[-1].endswith(".nc"):
        scores = stacked(xr.load_dataset(words[-1]), ["heating", "rain"], ["lev"])
    else:
        job.run(*words[:2], "--emit", "scores", "-o", "scores.npy")
        scores = np.load("scores.npy")
    assert_close(scores, names["expected"])
