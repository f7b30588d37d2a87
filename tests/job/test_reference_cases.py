"""Cases from outside the project. Each kind of them also has a test that makes its own input."""

import json

import numpy as np
import pytest

from tests.support import faults
from tests.support.commands import calling
from tests.support.samples import CONTEST

_KINDS = ("hard-*", "*-cases")
CASES = sorted(p for kind in _KINDS if CONTEST for p in CONTEST.parent.glob(f"{kind}/*/case.json"))


@pytest.mark.exhaustive
@pytest.mark.parametrize("path", CASES, ids=lambda path: path.parent.name)
def test_the_answer_or_the_refusal(job, path):
    case, results = json.loads(path.read_text()), job.folder / "out.npy"
    program = calling(faults.surroundings.change_folder, str(path.parent))
    words = (*case["args"], "--emit", "scores", "-o", results)
    done = job.finish(job.start(*words, ranks=2, program=program))
    if done.returncode:
        assert (done.returncode, bool(case["refusal"])) == (2, True), done.stderr
        assert case["refusal"] in done.stderr
    else:
        expected = np.load(path.with_name("expected.npy")).astype(float)
        allowed = case["tolerance"] * np.nanmax(np.abs(expected))
        np.testing.assert_allclose(np.load(results), expected, 0, allowed)
