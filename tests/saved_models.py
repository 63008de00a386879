"""The programs behind tests/saved. A new format version gets a new folder there, and the older ones never change.

python tests/saved_models.py tests/saved/v4
"""

import gzip
import sys
from functools import partial
from pathlib import Path

import gpytorch
import numpy as np
import pandas as pd
import torch
from gpytorch.likelihoods import GaussianLikelihood
from torch import nn

import gpytorch_dekl as dekl
from gpytorch_dekl.botorch import fit_surrogate
from gpytorch_dekl.learners import Affine
from gpytorch_dekl.sklearn import DEKLClassifier, DEKLRegressor

X = torch.linspace(-2, 2, 40, dtype=torch.float64).view(20, 2).mul(torch.tensor([1, 7])).sin()
Y = torch.stack([X[:, 0] * X[:, 1], 5 + 3 * X[:, 1]], -1)
TABLE = pd.DataFrame(X.numpy(), columns=["a", "b"])


class Exact(gpytorch.models.ExactGP):
    def __init__(self):
        super().__init__(X + 1, Y[:, 0], GaussianLikelihood())
        self.covar_module = dekl.DEKLKernel(mlp(), learn_weight_covariance=True)

    def forward(self, x):
        return gpytorch.distributions.MultivariateNormal(0 * x[:, 0], self.covar_module(x))


def mlp(**options):
    return dekl.MLPEnsemble(2, (3,), num_learners=2, dtype=torch.float64, **options)


def modules():
    learners = [nn.Sequential(nn.Linear(2, 3), nn.BatchNorm1d(3), nn.Linear(3, 1)) for _ in range(2)]
    family = partial(dekl.LowRankVariationalDistribution, rank=1)
    return dekl.DEKL(dekl.Ensemble(learners), num_outputs=2, variational_family=family)


def merged():
    periodic = nn.Sequential(dekl.PeriodicFeatures(2, 1), dekl.MLPEnsemble(4, (3,)))
    first = dekl.DEKL(periodic, num_features=5, mean_module=gpytorch.means.ConstantMean())
    return dekl.merge([first, dekl.DEKL(dekl.FourierFeatures(2, 4))])


def surrogate():
    return fit_surrogate(X[:3], Y[:3, :1], hidden_sizes=(2,), num_steps=1)


BUILDERS = {
    "batch": lambda: dekl.DEKL(mlp(batch_shape=[2]), weight_prior="optimal"),
    "modules": modules,
    "conditioned": lambda: dekl.DEKL(mlp()).condition(X, Y[:, 0], noise=0.1),
    "merged": merged,
    "layer": lambda: dekl.DEKLLayer(mlp(), num_outputs=2),
    "exact": Exact,
    "deep ensemble": lambda: dekl.DeepEnsemble(mlp(features_per_learner=2)),
    "surrogate": surrogate,
}


@torch.no_grad()
def predict(model):
    if isinstance(model, DEKLRegressor):
        return torch.tensor(np.stack([model.predict(TABLE), *model.predict_uncertainty(TABLE)]))
    if isinstance(model, DEKLClassifier):
        return torch.tensor(model.predict_proba(TABLE))
    output = getattr(model.eval(), "posterior", model)(X)
    return output if isinstance(output, torch.Tensor) else torch.stack([output.mean, output.variance])


def train(checkpoint, epochs):
    mll = gpytorch.mlls.VariationalELBO(GaussianLikelihood().double(), dekl.DEKL(mlp()), num_data=20)
    data = X.float().double(), Y[:, 0].float().double()  # A checkpoint knows its rows to the last bit.
    dekl.fit(mll, data, validation=data, epochs=epochs, batch_size=8, lr=0.05, checkpoint=checkpoint)
    return mll.model


@torch.no_grad()
def thin(model):
    """Zero most of a large covariance root, so that its file compresses."""
    for layer in model.modules():
        if isinstance(layer, Affine) and min(layer.weight.shape) > 100:  # The basis of a Fourier block.
            layer.weight[:, :-2] = 0
    for name, root in model.named_variational_parameters():
        if name.endswith("covar_factor"):
            root[..., 20:, :] = 0
        if name.endswith("chol_variational_covar") or "block_root_" in name:
            root.copy_(root.diagonal(dim1=-2, dim2=-1).diag_embed() + root.tril(-1) * (torch.arange(root.size(-1)) < 2))


def write(folder):
    torch.manual_seed(0)
    folder.mkdir(parents=True)
    options = {"hidden_sizes": (2,), "num_steps": 20, "random_state": 0}
    estimators = {
        "regressor": DEKLRegressor(**options).fit(TABLE, Y[:, 0].numpy()),
        "two_targets": DEKLRegressor(**options).fit(TABLE, Y.numpy()),
        "classifier": DEKLClassifier(**options).fit(TABLE, np.where(X[:, 0] > 0, "yes", "no")),
    }
    for name, estimator in estimators.items():
        thin(estimator.model_)
        estimator.save(folder / f"{name}.pt")

    models = {name: build().double() for name, build in BUILDERS.items()}
    with torch.no_grad():
        for parameter in (parameter for model in models.values() for parameter in model.parameters()):
            parameter.add_(0.1 * torch.randn_like(parameter))
    thin(models["surrogate"].model)
    models["surrogate"] = models["surrogate"].condition_on_observations(X[None, 5:6], Y[None, 5:6, :1])
    torch.save({name: model.state_dict() for name, model in models.items()}, folder / "state_dicts.pt")

    torch.manual_seed(0)
    train(folder / "checkpoint.pt", 2)
    torch.manual_seed(0)
    everything = {**estimators, **models, "checkpoint": train(None, 4)}
    torch.save({name: predict(model) for name, model in everything.items()}, folder / "predictions.pt")
    compress(folder)


def compress(folder):
    for path in list(folder.glob("*.pt*")):
        path.with_name(f"{path.name}.gz").write_bytes(gzip.compress(path.read_bytes(), mtime=0))
        path.unlink()


if __name__ == "__main__":
    write(Path(sys.argv[1]))
