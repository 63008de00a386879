"""The program behind tests/saved/*/states.pt.gz: what refine, cross_fit, fit_prior and a fit with no epochs save.

python tests/saved_states.py tests/saved/v4

So that the files are small, their blocks have a few features in place of several hundred.
"""

import gzip
import io
import sys
from pathlib import Path
from unittest.mock import patch

import gpytorch
import torch
from gpytorch import kernels, likelihoods
from helpers import Exact
from saved_models import compress
from saved_parts import LABELS, X, Y, mlp
from torch import nn

import gpytorch_dekl as dekl
from gpytorch_dekl.inference import _features, _tasks
from gpytorch_dekl.models import _kernel_features

VERSION_3 = Path(__file__).with_name("saved") / "v3"
TOKENS = torch.arange(24).view(-1, 1) % 5
COUNTS = Y[:, 1].round()


def members(**options):
    return dekl.DEKL(mlp(batch_shape=[2]), **options)


def cross_fitted(models, likelihood, y, x=X):
    return dekl.cross_fit(models, likelihood, (x, y), num_steps=2)


def dirichlet(entry_point, model):
    likelihood = likelihoods.DirichletClassificationLikelihood(LABELS, dtype=torch.float64)
    return entry_point(model, likelihood, likelihood.transformed_targets)


def prior(network):
    model = dekl.DEKL(network, num_features=2)
    with patch.object(_tasks, "_LEAST_STEPS", 2):
        return dekl.fit_prior(model, likelihoods.GaussianLikelihood(), [(X, Y[:, 0]), (X, Y[:, 1])])


def coded():
    mixed = dekl.MixedFeatures(2, {1: 3}, embedding_size=1, num_frequencies=1)
    return nn.Sequential(mixed, nn.Linear(mixed.out_features, 2)).double()


def refined(model, likelihood, y):
    return dekl.refine(model.double(), likelihood, (X, y))


def conditioned(model, likelihood):
    return model.condition(X[:3] + 0.5, Y[:3, 0], noise=0.1), likelihood


def automatic():
    model, likelihood = dekl.DEKL(mlp(), num_outputs=2), likelihoods.MultitaskGaussianLikelihood(2).double()
    mll = gpytorch.mlls.VariationalELBO(likelihood, model, num_data=len(X))
    dekl.fit(mll, (50 * X, 900 + 40 * Y), callback=lambda history: len(history) == 2)
    return model, likelihood


def head(**options):
    return dekl.DEKL(nn.Identity(), num_features=2, **options)


def with_kernel():
    kernel = kernels.ScaleKernel(kernels.MaternKernel(0.5, active_dims=[0]) * kernels.PeriodicKernel())
    return dekl.refine(head().double(), likelihoods.GaussianLikelihood(), (X, Y[:, 0]), kernel=kernel)


def with_own_terms():
    kernel = dekl.DEKLKernel(mlp()) + kernels.LinearKernel() + kernels.RBFKernel()
    model = Exact(X, Y[:, 0], likelihoods.GaussianLikelihood(), kernel)
    return refined(model, model.likelihood, Y[:, 0])


def with_more_labels():
    model, likelihood = BUILDERS["refine, a head"]()
    return model.condition(X[:3] + 0.5, LABELS[:3], likelihood=likelihood), likelihood


# Each gives a model and its likelihood, which a state of that name is loaded into.
BUILDERS = {
    "cross_fit": lambda: cross_fitted(members(), likelihoods.GaussianLikelihood(), Y[:, 0]),
    "cross_fit, conditioned": lambda: conditioned(*BUILDERS["cross_fit"]()),
    "cross_fit, two targets": lambda: cross_fitted(
        members(num_outputs=2), likelihoods.MultitaskGaussianLikelihood(2), Y
    ),
    "cross_fit, heteroscedastic": lambda: cross_fitted(
        members(num_outputs=2), dekl.HeteroscedasticGaussianLikelihood(), Y[:, 0]
    ),
    "cross_fit, classes": lambda: cross_fitted(members(num_outputs=2), dekl.CategoricalLikelihood(2), LABELS),
    "cross_fit, Bernoulli": lambda: cross_fitted(members(), likelihoods.BernoulliLikelihood(), LABELS.double()),
    "cross_fit, counts": lambda: cross_fitted(members(), dekl.CountLikelihood(), COUNTS),
    "cross_fit, Dirichlet": lambda: dirichlet(cross_fitted, members()),
    "cross_fit, a sequence": lambda: cross_fitted(
        [*(dekl.DEKL(nn.Linear(2, 2).double()) for _ in "12"), head().double()],
        likelihoods.StudentTLikelihood(),
        Y[:, 0],
    ),
    "cross_fit, tokens": lambda: cross_fitted(
        [dekl.DEKL(nn.EmbeddingBag(5, 2).double(), num_features=2) for _ in "12"],
        likelihoods.GaussianLikelihood(),
        Y[:, 0],
        TOKENS,
    ),
    "fit_prior": lambda: prior(mlp()),
    "fit_prior, conditioned": lambda: conditioned(*prior(coded())),
    "refine": lambda: refined(dekl.DEKL(mlp()), likelihoods.GaussianLikelihood(), Y[:, 0]),
    "refine, conditioned": lambda: conditioned(*BUILDERS["refine"]()),
    "refine, two targets": lambda: refined(nn.Linear(2, 2), likelihoods.MultitaskGaussianLikelihood(2), Y),
    "refine, Dirichlet": lambda: dirichlet(refined, dekl.DEKL(mlp(), batch_shape=[2])),
    "refine, a head": lambda: refined(head(num_outputs=2), dekl.CategoricalLikelihood(2), LABELS),
    "refine, a known mean": lambda: refined(
        head(mean_module=gpytorch.means.LinearMean(2)), dekl.CountLikelihood(), COUNTS
    ),
    "fit": automatic,
}
# Those that format 3 did not have.
SINCE_FORMAT_4 = {
    "refine, a kernel": with_kernel,
    "refine, own terms": with_own_terms,
    "refine, tags": lambda: refined(nn.Linear(2, 2), dekl.LogisticLikelihood(), (Y > 0.5).double()),
    "refine, more labels": with_more_labels,
}
BUILDERS |= SINCE_FORMAT_4


@torch.no_grad()
def predict(name, model, likelihood):
    latent = model(TOKENS[:5] if "tokens" in name else torch.cat([X[:4], 9 * X[:1]]) + torch.tensor([0.25, 0]))
    results = [latent.mean, latent.variance]
    if "Dirichlet" in name or "sequence" in name:  # Their predictions need a noise, or are drawn.
        return [*results, *likelihood.parameters()]
    prediction = likelihood(latent)
    return [*results, getattr(prediction, "probs", prediction.variance)]


def read(folder):
    return torch.load(io.BytesIO(gzip.decompress((folder / "states.pt.gz").read_bytes())), weights_only=True)


@patch.object(_features, "_NUM_FEATURES", 6)
@patch.multiple(_kernel_features, _MAX_LANDMARKS=12)
@patch.multiple(_tasks, _NUM_FEATURES=6)
def write(folder):
    torch.manual_seed(0)
    saved = {}
    for name, build in BUILDERS.items():
        pair = nn.ModuleList(build())
        saved[name] = {"state": pair.state_dict(), "predictions": predict(name, *pair)}
    # Only a state of format 3 brings a part for the members' log noise, which must survive being saved again.
    pair = nn.ModuleList(BUILDERS[name := "cross_fit, heteroscedastic"]())
    pair.load_state_dict(read(VERSION_3)[name]["state"])
    saved[f"{name}; of format 3"] = {"state": pair.state_dict(), "predictions": predict(name, *pair)}
    (staging := folder / "staging").mkdir(parents=True)
    torch.save(saved, staging / "states.pt")
    compress(staging)
    (staging / "states.pt.gz").replace(folder / "states.pt.gz")
    staging.rmdir()


if __name__ == "__main__":
    write(Path(sys.argv[1]))
