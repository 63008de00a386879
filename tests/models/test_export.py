"""Plain modules, through torch.export and ONNX, with any number of rows."""

import numpy as np
import pytest
import torch
from estimators import classifier, regressor, table
from gpytorch.means import ConstantMean
from gpytorch.variational import MeanFieldVariationalDistribution
from helpers import scramble
from torch.testing import assert_close

from gpytorch_dekl import DEKL, LowRankVariationalDistribution, MLPEnsemble

pytestmark = pytest.mark.usefixtures("few_features", "rough_fits")


def plain(**options):
    model = scramble(DEKL(MLPEnsemble(2), **options))
    return model.to_module(), torch.float32, lambda x: (model(x).mean, model(x).variance)


def from_regressor():
    model = regressor(num_steps=3).fit(*table(30))
    return model.to_module(), torch.float64, lambda x: np.stack(model.predict(x, return_std=True)) ** [[1], [2]]


def from_classifier():
    X, y = table(30)
    model = classifier(num_steps=3).fit(X, y.round())
    return model.to_module(), torch.float64, lambda x: [model.predict_proba(x)]


MODULES = {
    "one output": lambda: plain(mean_module=ConstantMean()),
    "low rank": lambda: plain(num_outputs=3, variational_family=LowRankVariationalDistribution),
    "diagonal batch": lambda: plain(batch_shape=[2], variational_family=MeanFieldVariationalDistribution),
    "classifier": from_classifier,
    "regressor": from_regressor,
}


def assert_agrees(run, expected, dtype):
    for num_rows in (1, 3, 50):
        x = torch.randn(num_rows, 2, dtype=dtype)
        found = run(x)
        found = [found] if isinstance(found, torch.Tensor) else found
        assert_close(
            *([torch.as_tensor(part) for part in parts] for parts in (found, expected(x))), rtol=1e-4, atol=1e-5
        )


@pytest.mark.parametrize("name", MODULES)
def test_torch_export(name):
    module, dtype, expected = MODULES[name]()
    program = torch.export.export(
        module, (torch.zeros(4, 2, dtype=dtype),), dynamic_shapes=[{0: torch.export.Dim("rows")}]
    )
    assert_agrees(program.module(), expected, dtype)


@pytest.mark.parametrize("name", ["one output", "classifier", "regressor"])
def test_onnx(name, tmp_path):
    onnxruntime = pytest.importorskip("onnxruntime")
    module, dtype, expected = MODULES[name]()
    example, path = (torch.zeros(4, 2, dtype=dtype),), tmp_path / "model.onnx"
    torch.onnx.export(module, example, path, dynamic_shapes=[{0: torch.export.Dim("rows")}], dynamo=True, verbose=False)
    session = onnxruntime.InferenceSession(path)
    assert_agrees(lambda x: session.run(None, {"x": x.numpy()}), expected, dtype)


def test_the_module_is_a_frozen_copy():
    model, x = DEKL(MLPEnsemble(2)), torch.randn(5, 2)
    module = model.to_module()
    before = module(x)
    model.feature_network.reset_parameters()
    scramble(model)
    assert_close(module(x), before)
    assert model.training
    assert not before[0].requires_grad
