"""The program behind tests/saved/v4/inference: what the entry points that format 3 brought have saved.

python tests/saved_inference.py tests/saved/v4/inference
"""

import sys
from pathlib import Path
from unittest.mock import patch

import numpy as np
import torch
from gpytorch.likelihoods import GaussianLikelihood, StudentTLikelihood
from gpytorch.mlls import VariationalELBO
from saved_models import compress, thin
from saved_parts import LABELS, X, Y, estimator_results, frame, mlp, surrogate_results, targets
from torch import nn

import gpytorch_dekl as dekl
from gpytorch_dekl.botorch import fit_surrogate
from gpytorch_dekl.inference import _features, _tasks
from gpytorch_dekl.sklearn import DEKLRegressor

IMAGES = (X[:, :1] * torch.arange(9) + X[:, 1:]).sin().view(-1, 1, 3, 3)


def cnn():
    return nn.Sequential(nn.Conv2d(1, 2, 2), nn.Tanh(), nn.Flatten(), nn.Linear(8, 2)).double()


def with_units(checkpoint=None, epochs=2):
    mll = VariationalELBO(GaussianLikelihood().double(), dekl.DEKL(mlp()), num_data=len(X))
    data = (50 * X).float().double(), (900 + 40 * Y[:, 0]).float().double()  # A checkpoint knows its rows to the bit.
    dekl.fit(mll, data, checkpoint=checkpoint, callback=lambda history: len(history) == epochs)
    return mll.model


def cross_fitted(likelihood):
    return dekl.cross_fit(dekl.DEKL(mlp(batch_shape=[2])), likelihood, (X, Y[:, 0]), num_steps=2)[0]


def prior():
    with patch.object(_tasks, "_LEAST_STEPS", 2):
        return dekl.fit_prior(dekl.DEKL(mlp()), GaussianLikelihood(), [(X, Y[:, 0]), (X, Y[:, 1])])[0]


# What each state dict is loaded into. That of a refined network goes through load_refined.
BUILDERS = {
    "units": lambda: dekl.DEKL(mlp()),
    "cross_fit": lambda: cross_fitted(GaussianLikelihood()),
    "cross_fit in units": lambda: cross_fitted(StudentTLikelihood()),
    "prior": prior,
}


@torch.no_grad()
def predict(model, x=X):
    latent = model(x[:5] + 0.25)
    return [latent.mean, latent.variance]


def updated_regressor():
    """It has a far mass whose chance is learned, and a level that came after the fit."""
    rows, later = frame(200), frame(8, start=300)
    y = targets(rows)
    y[::15, 0] = 1e6
    regressor = DEKLRegressor(hidden_sizes=(2,), num_steps=20, random_state=0).fit(rows, y)
    text = later.select_dtypes(exclude=[np.number, "datetime", "datetimetz", "timedelta", bool]).columns[0]
    regressor.update(later.assign(**{text: "later"}), targets(later))
    thin(regressor._function.model)
    regressor._adopt(regressor._function)
    return regressor


def write(folder):
    torch.manual_seed(0)
    folder.mkdir(parents=True)
    models = {name: build() for name, build in BUILDERS.items()} | {"units": with_units()}
    for model in models.values():
        thin(model)
    results = {name: predict(model) for name, model in models.items()}
    with patch.object(_features, "_NUM_FEATURES", 6):  # So that the file is small.
        models["network"] = dekl.refine(cnn(), dekl.CategoricalLikelihood(2), (IMAGES, LABELS))[0]
    results["network"] = predict(models["network"], IMAGES)
    torch.save({name: model.state_dict() for name, model in models.items()}, folder / "inference_states.pt")

    surrogate = fit_surrogate(X[:9], Y[:9, :1], related=[(X, Y[:, :1])], hidden_sizes=(2,))
    thin(surrogate.model)
    surrogate.save(folder / "related_surrogate.pt")
    results["related_surrogate"] = surrogate_results(surrogate)
    (regressor := updated_regressor()).save(folder / "updated_regressor.pt")
    results["updated_regressor"] = estimator_results(regressor)

    torch.manual_seed(0)
    with_units(folder / "automatic.pt", 2)
    torch.manual_seed(0)
    results["automatic"] = predict(with_units(None, 4))
    torch.save(results, folder / "inference_results.pt")
    compress(folder)


if __name__ == "__main__":
    write(Path(sys.argv[1]))
