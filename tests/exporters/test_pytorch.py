import numpy as np
import pytest

import mpiinfer
from tests.support.derivatives import assert_right_jacobian
from tests.support.graphs import assert_close

torch = pytest.importorskip("torch")
nn, functional = torch.nn, torch.nn.functional


class Formula(nn.Module):
    """`formula` takes the rows and a 6-to-8 dense layer."""

    def __init__(self, formula):
        super().__init__()
        self.formula, self.dense = formula, nn.Linear(6, 8)

    def forward(self, x):
        return self.formula(x, self.dense)


def stack(*modules):
    return nn.Sequential(*(part for module in modules for part in (nn.Linear(6, 6), module)))


def gated(x, dense):
    value, gate = dense(x).chunk(2, dim=-1)
    first, rest = torch.split(value * functional.silu(gate), [1, 3], dim=1)
    return first.exp(), torch.cat([rest.clamp(-0.1, 0.2), x[:, [4, 0]], x[:, 1:3]], 1), x[:, -1]


MODELS = {
    "curves": lambda: stack(
        nn.GELU(), nn.GELU("tanh"), nn.SiLU(), nn.Softplus(), nn.Softplus(2), nn.ELU(0.7)
    ),
    "more curves": lambda: stack(
        nn.ReLU6(), nn.Mish(), nn.SELU(), nn.PReLU(6), nn.Hardswish(), nn.LogSigmoid()
    ),
    "norms": lambda: stack(nn.BatchNorm1d(6), nn.LayerNorm(6), nn.Dropout(), nn.LogSoftmax(1)),
    "gated": lambda: Formula(gated),
    "squeezed": lambda: Formula(lambda x, dense: dense(x)[:, :1].squeeze().sigmoid()),
    "viewed": lambda: Formula(
        lambda x, dense: dense(x.view(x.size(0), 2, 3).transpose(1, 2).flatten(1))
    ),
    "features": lambda: Formula(
        lambda x, dense: torch.cat([dense(x).sin(), 10 ** x.cos(), x**2, torch.ones_like(x)], -1)
    ),
    "classes": lambda: Formula(lambda x, dense: (dense(x).argmax(1), dense(x).softmax(-1))),
}
REFUSED = {
    "ReduceMean": lambda: Formula(lambda x, dense: dense(x - x.mean(0))),
    "Softmax": lambda: Formula(lambda x, dense: dense(x).softmax(0)),
    "MatMul": lambda: Formula(lambda x, dense: x @ x.T @ dense(x)),
    "Conv": lambda: Formula(lambda x, _: functional.conv1d(x[:, None], torch.ones(2, 1, 3))),
}
FREE_BATCH = {"input_names": ["x"], "dynamic_axes": {"x": {0: "rows"}}}
EXPORTS = {
    "dynamo, batch 1": (1, {}),
    "dynamo, free batch": (5, {"dynamic_shapes": ({0: "rows"},)}),
    "legacy, batch 6": (6, {"dynamo": False}),
    "legacy, opset 11": (5, {"dynamo": False, "opset_version": 11, **FREE_BATCH}),
    "legacy, opset 13": (5, {"dynamo": False, "opset_version": 13, **FREE_BATCH}),
}


@pytest.fixture(params=EXPORTS)
def exported(request, tmp_path):
    def export(model, dtype=torch.float32):
        batch, options = EXPORTS[request.param]
        torch.onnx.export(
            model.eval(), (torch.randn(batch, 6, dtype=dtype),), tmp_path / "m.onnx", **options
        )
        return mpiinfer.load(tmp_path / "m.onnx", runtime="fused")

    torch.manual_seed(0)
    return export


@pytest.mark.parametrize("name", MODELS)
def test_it_gives_pytorchs_answers(exported, name):
    model, rows = MODELS[name](), torch.randn(20, 6, requires_grad=True)
    model(3 * rows + 1)  # gives BatchNorm some statistics
    scores = mpiinfer.Engine(exported(model), "cpu").scores(rows)
    outputs = outputs if isinstance(outputs := model(rows), tuple) else [outputs]
    floats = [y.detach().reshape(20, -1) for y in outputs if y.is_floating_point()]
    assert_close(scores, np.hstack(floats))


def autograd_jacobian(model, rows):
    def scores(x):
        outputs = outputs if isinstance(outputs := model(x), tuple) else [outputs]
        return torch.cat([y.reshape(len(x), -1) for y in outputs if y.is_floating_point()], 1)

    return torch.autograd.functional.jacobian(lambda x: scores(x).sum(0), rows).swapaxes(0, 1)


@pytest.mark.parametrize("name", MODELS)
def test_it_gives_autograd_s_jacobian(exported, name):
    model, rows = MODELS[name](), torch.randn(20, 6)
    model(3 * rows + 1)
    _, jacobian = mpiinfer.Engine(exported(model), "cpu").jacobian(rows)
    assert_right_jacobian(jacobian, autograd_jacobian(model.double(), rows.double()).numpy())


def test_a_float64_model_keeps_twelve_digits(exported):
    model = stack(nn.Tanh(), nn.GELU(), nn.SiLU(), nn.BatchNorm1d(6), nn.Softplus()).double()
    rows = 9 * torch.randn(200, 6, dtype=torch.float64)
    scores, jacobian = mpiinfer.Engine(exported(model, torch.float64), "cpu").jacobian(rows)
    assert_right_jacobian(jacobian, autograd_jacobian(model, rows).numpy())
    assert_close(scores, model(rows).detach().numpy(), 1e-12)


@pytest.mark.parametrize("operator", REFUSED)
def test_it_refuses_by_name(exported, operator):
    with pytest.raises(mpiinfer.InputError, match=rf": {operator} \(node"):
        exported(REFUSED[operator]())
