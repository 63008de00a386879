"""Files of every released format still open, and predict what they did when they were saved."""

import gzip
from pathlib import Path

import pytest
import torch
from saved_models import BUILDERS, predict, train
from torch.testing import assert_close

from gpytorch_dekl._serialization import FORMAT_VERSION
from gpytorch_dekl.sklearn import DEKLClassifier, DEKLRegressor


@pytest.fixture(params=range(1, FORMAT_VERSION + 1))
def folder(request, tmp_path):
    for path in Path(__file__).with_name("saved").glob(f"v{request.param}/*.gz"):
        (tmp_path / path.stem).write_bytes(gzip.decompress(path.read_bytes()))
    return tmp_path


def assert_predicts_as_saved(model, folder, name):
    assert_close(predict(model), torch.load(folder / "predictions.pt", weights_only=True)[name])


@pytest.mark.parametrize("name", ["regressor", "two_targets", "classifier"])
def test_estimators(folder, name):
    estimator = (DEKLClassifier if name == "classifier" else DEKLRegressor).load(folder / f"{name}.pt")
    assert_predicts_as_saved(estimator, folder, name)
    assert estimator.feature_names_in_.tolist() == ["a", "b"]
    assert (estimator.hidden_sizes, estimator.num_steps, estimator.random_state) == ((2,), 20, 0)
    assert name != "classifier" or estimator.classes_.tolist() == ["no", "yes"]


@pytest.mark.parametrize("name", BUILDERS)
def test_state_dicts(folder, name):
    model = BUILDERS[name]().double()
    model.load_state_dict(torch.load(folder / "state_dicts.pt", weights_only=True)[name])
    assert_predicts_as_saved(model, folder, name)


def test_a_checkpoint_resumes_to_the_unbroken_run(folder):
    torch.manual_seed(1)
    assert_predicts_as_saved(train(folder / "checkpoint.pt", 4), folder, "checkpoint")
