"""The programs behind tests/saved/*/large, which reach the sizes at which a fit changes its architecture.

python tests/saved_large_models.py tests/saved/v4/large
"""

import sys
from pathlib import Path

import numpy as np
import torch
from gpytorch.likelihoods import GaussianLikelihood
from gpytorch.mlls import VariationalELBO
from saved_models import compress, thin
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import gpytorch_dekl as dekl
from gpytorch_dekl.botorch import fit_surrogate
from gpytorch_dekl.models import KernelFeatures
from gpytorch_dekl.sklearn import DEKLClassifier, DEKLRegressor


def table(num_rows, num_columns, start=0):
    """Return multiples of 1/64, which are the same to the last bit on every machine. Some lie far out in the tails."""
    steps = np.arange(start, start + num_rows * num_columns).reshape(num_rows, num_columns)
    return (steps**2 % 257 - 128) / 64 * np.where(steps % 29 == 0, 16, 1)


def targets(X, count):
    return 100 + X[:, :count] * X[:, 1 : count + 1] * np.arange(1, count + 1)


# Each one's class, number of columns, hidden sizes and targets.
ESTIMATORS = {
    "40 columns": (DEKLRegressor, 40, (3, 2, 2), lambda X: targets(X, 3)),
    "no hidden layer": (DEKLRegressor, 3, (), lambda X: targets(X, 1)),
    "18 classes": (DEKLClassifier, 130, (2, 2, 2), lambda X: np.arange(len(X)) % 18),
}
CHECKPOINTS = ["frozen trunk", "batch", "loader", "evidence"]


def surrogate():
    X = table(6, 34)
    return fit_surrogate(torch.tensor(X), torch.tensor(targets(X, 2)), hidden_sizes=(2, 2, 2), num_steps=2)


def estimator_results(estimator):
    """Return its predictions, and for a regressor also those after an update."""
    X = table(8, estimator.n_features_in_, start=5)
    if isinstance(estimator, DEKLClassifier):
        return torch.tensor(estimator.predict_proba(X))
    mean, std = estimator.predict(X, return_std=True)
    before = [mean, *estimator.predict_uncertainty(X)]
    estimator.update(X[:3], (mean + std)[:3])
    return torch.tensor(np.stack([*before, *estimator.predict(X, return_std=True)]))


@torch.no_grad()
def surrogate_results(model):
    """Return its posterior, before and after it has seen three more points."""
    X = torch.tensor(table(8, 34, start=5))
    before = model.posterior(X, observation_noise=True)
    after = model.condition_on_observations(X[:3], before.mean[:3] + 1).posterior(X)
    return torch.stack([before.mean, before.variance, after.mean, after.variance])


def train(kind, checkpoint, epochs):
    """Train a small model, and return its predictions."""
    x = torch.tensor(table(24, 3)).tanh().mul(64).round() / 64
    data = validation = x, x[:, 0] * x[:, 1]
    batch_shape = torch.Size([2] if kind == "batch" else [])
    network = dekl.MLPEnsemble(3, (2, 2, 2), num_learners=2, batch_shape=batch_shape)
    if kind == "frozen trunk":
        trunk = nn.Sequential(nn.Linear(3, 3), nn.BatchNorm1d(3)).requires_grad_(False)
        network = nn.Sequential(dekl.Ensemble([trunk], features_per_learner=3), nn.Dropout(0.1), network)
    model = dekl.DEKL(network, num_features=2).double()
    likelihood = GaussianLikelihood(batch_shape=batch_shape).double()
    mll = dekl.ExactLogEvidence(likelihood, model) if kind == "evidence" else VariationalELBO(likelihood, model, 24)
    optimizers = [torch.optim.SGD(model.parameters(), 0.05, momentum=0.9), torch.optim.Adam(likelihood.parameters())]
    if kind == "loader":
        data = DataLoader(TensorDataset(*data), 8, shuffle=True, generator=torch.Generator().manual_seed(0))
    dekl.fit(mll, data, validation=validation, epochs=epochs, batch_size=8, optimizer=optimizers, checkpoint=checkpoint)
    with torch.no_grad():
        prediction = likelihood(model(x))
    return torch.stack([prediction.mean, prediction.variance])


@torch.no_grad()
def shrink(model):
    """Thin the covariance and keep few digits of each number, so that the file compresses."""
    thin(model)
    for tensor in (*model.parameters(), *model.buffers()):
        if tensor.is_floating_point():
            tensor.copy_(tensor.bfloat16())
    for block in model.modules():
        if isinstance(block, KernelFeatures):
            block.load_state_dict(block.state_dict())  # It factorises its landmarks again.


def write(folder):
    folder.mkdir(parents=True)
    results = {}
    for name, (kind, num_columns, hidden_sizes, make_targets) in ESTIMATORS.items():
        X = table(54, num_columns)
        estimator = kind(hidden_sizes=hidden_sizes, num_steps=20, random_state=0).fit(X, make_targets(X))
        shrink(estimator._function.model)
        estimator._adopt(estimator._function)
        estimator.save(folder / f"{name.replace(' ', '_')}.pt")
        results[name] = estimator_results(estimator)

    torch.manual_seed(0)
    model = surrogate()
    shrink(model.model)
    torch.save(model.state_dict(), folder / "surrogate.pt")
    results["surrogate"] = surrogate_results(model)

    for kind in CHECKPOINTS:
        torch.manual_seed(0)
        train(kind, folder / f"checkpoint_{kind.replace(' ', '_')}.pt", 2)
        torch.manual_seed(0)
        results[kind] = train(kind, None, 4)
    torch.save(results, folder / "results.pt")
    compress(folder)


if __name__ == "__main__":
    write(Path(sys.argv[1]))
