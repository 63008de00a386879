"""The program behind tests/saved/v2/refinements.pt.gz: a state of each kind of refinement, from release c40e446.

That release wrote it with 6 features in each block, in place of 512, so that it is small.
"""

import gpytorch
import torch
from gpytorch.likelihoods import GaussianLikelihood, SoftmaxLikelihood
from helpers import Exact, Variational
from saved_parts import LABELS, X, Y, mlp
from torch import nn

import gpytorch_dekl as dekl


def refined(model):
    return dekl.refine(model.double(), GaussianLikelihood().double(), (X, Y[:, 0]))[0]


def mixed(network):
    model = dekl.DEKL(network, num_outputs=3).double()
    return dekl.refine(model, SoftmaxLikelihood(num_features=3, num_classes=2).double(), (X, LABELS))[0]


def stock():
    return refined(dekl.DEKL(mlp(), mean_module=gpytorch.means.ConstantMean()))


def head():
    trunk = nn.Linear(2, 3).requires_grad_(False)
    return refined(dekl.DEKL(trunk, mean_module=gpytorch.means.LinearMean(2)))


BUILDERS = {
    "stock": stock,
    "head": head,
    "variational": lambda: refined(Variational(dekl.DEKLKernel(mlp()), 2)),
    "exact": lambda: refined(Exact(X, Y[:, 0], GaussianLikelihood(), dekl.DEKLKernel(mlp()))),
    "mixed": lambda: mixed(mlp()),
    "mixed and frozen": lambda: mixed(mlp().requires_grad_(False)),
}


@torch.no_grad()
def predict(model):
    latent = model(X[:5] + 0.25)
    return latent.mean, latent.variance


def states():
    torch.manual_seed(0)
    models = {name: build() for name, build in BUILDERS.items()}
    return {name: {"state": model.state_dict(), "predictions": predict(model)} for name, model in models.items()}
