"""Each mistake gets an error that names it, and leaves the model as it was."""

import copy

import gpytorch
import numpy as np
import pandas as pd
import pytest
import torch
from gpytorch import likelihoods
from gpytorch.likelihoods import GaussianLikelihood
from gpytorch.mlls import ExactMarginalLogLikelihood, VariationalELBO
from gpytorch.variational import DeltaVariationalDistribution
from helpers import Exact, elbo, gaussian, network, regression_data, state
from posteriors import TwoLayers
from torch import nn
from torch.testing import assert_close
from torch.utils.data import DataLoader, TensorDataset

from gpytorch_dekl import (
    DEKL,
    DEKLKernel,
    DEKLLayer,
    DEKLVariationalStrategy,
    Ensemble,
    MLPEnsemble,
    fit,
    load_refined,
    log_evidence,
    refine,
)

ENTRY_POINTS = {
    "fit": lambda mll, x, y: fit(mll, (x, y), epochs=2).train_loss,
    "validation": lambda mll, x, y: fit(mll, regression_data(), validation=(x, y), epochs=2).validation_loss,
    "condition": lambda mll, x, y: state(mll.model.condition(x, y, noise=0.1)),
    "log_evidence": lambda mll, x, y: log_evidence(mll.model, (x, y), noise=0.1),
}
refused = (ValueError, TypeError)


def spoiled(tensor, index, value):
    tensor = tensor.clone()
    tensor[index] = value
    return tensor


@pytest.mark.parametrize("entry", ENTRY_POINTS)
def test_a_column_of_targets_is_the_same_as_a_vector(entry):
    mll, (x, y), results = elbo(), regression_data(), []
    for targets in (y, y[:, None]):
        torch.manual_seed(1)
        results.append(ENTRY_POINTS[entry](copy.deepcopy(mll), x, targets))
    assert_close(*results, rtol=0, atol=0)


@pytest.mark.parametrize("entry", ENTRY_POINTS)
@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda x, y: (x, y[:59]), r"60 rows.*\(59,\)"),
        (lambda x, y: (x, y[:1]), r"60 rows.*\(1,\)"),
        (lambda x, y: (x, torch.stack([y, y], -1)), r"60 rows.*\(60, 2\)"),
        (lambda x, y: (x[:0], y), "0 rows"),
        (lambda x, y: (x[:, :2], y), r"N, 3\), got \(\d+, 2\)"),
        (lambda x, y: (spoiled(x, ([7, 9], [2, 0]), torch.nan), y), "nan at row 7, column 2"),
        (lambda x, y: (spoiled(x, (8, 1), -torch.inf), y), "-inf at row 8, column 1"),
        (lambda x, y: (x, spoiled(y, 4, torch.nan)), "y holds nan at row 4"),
        (lambda x, y: (x, spoiled(y, 5, torch.inf)), "y holds inf at row 5"),
        (lambda x, y: (x.float(), y.float()), r"float32 but the model is torch.float64. Call x.to"),
        (lambda x, y: (x, y.float()), "y is torch.float32 but x is torch.float64"),
        (lambda x, y: (x, y.to("meta")), "y is on meta but x is on cpu"),
        (lambda x, y: (x, y.tolist()), "y must be a tensor, got tuple"),
        (lambda x, y: (torch.randn(60, 1, 8, 8).double(), y), r"x.flatten\(1\).*input_shape="),
    ],
)
def test_bad_data(entry, spoil, message):
    mll = elbo()
    before = state(mll)
    with pytest.raises(refused, match=message):
        ENTRY_POINTS[entry](mll, *spoil(*regression_data()))
    assert_close(state(mll), before, rtol=0, atol=0)
    assert mll.model.training


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda x, y: (spoiled(x, (47, 1), torch.nan), y), "batch 4 of the DataLoader: x holds nan at row 7, column 1"),
        (lambda x, y: (x.repeat(2, 1), y.repeat(2)), "num_data=60 but the data has 120 rows"),
        (lambda x, y: (x[:0], y[:0]), "0 rows"),
        (lambda x, y: (x,), "pair"),
    ],
)
def test_bad_loader(make, message):
    mll = elbo()
    before = state(mll)
    with pytest.raises(refused, match=message):
        fit(mll, DataLoader(TensorDataset(*make(*regression_data())), batch_size=10))
    assert_close(state(mll), before, rtol=0, atol=0)


def with_likelihood(likelihood, **options):
    return VariationalELBO(likelihood, DEKL(network(), **options), num_data=60)


def exact_mll():
    model = Exact(*regression_data(), gaussian(0.1), DEKLKernel(network()))
    return ExactMarginalLogLikelihood(model.likelihood, model)


@pytest.mark.parametrize(
    ("make", "options", "message"),
    [
        (lambda: elbo(num_data=59), {}, "num_data=59 but the data has 60 rows"),
        (lambda: elbo(beta=0), {}, "beta"),
        (lambda: elbo(combine_terms=False), {}, "combine_terms=True"),
        (lambda: elbo().requires_grad_(False), {}, "frozen"),
        (lambda: elbo().model, {}, "takes the objective"),
        (exact_mll, {}, "set_train_data"),
        (elbo, {"epochs": -1}, "epochs must be at least 0"),
        (elbo, {"batch_size": 0.5}, "batch_size must be an integer"),
        (elbo, {"lr": float("nan")}, "lr must be positive"),
        (elbo, {"epochs": 5, "patience": 3}, "needs validation"),
        (elbo, {"callback": 3}, "callback must be a function"),
        (elbo, {"optimizer": torch.optim.Adam}, "optimiser instance"),
        (elbo, {"optimizer": torch.optim.SGD(nn.Linear(1, 1).parameters())}, "none of this objective's"),
        (lambda: with_likelihood(gaussian(0.1), num_outputs=2), {}, "num_outputs=2.*MultitaskGaussianLikelihood"),
        (lambda: with_likelihood(likelihoods.PoissonLikelihood(), num_outputs=2), {}, "per row and output"),
        (lambda: with_likelihood(likelihoods.MultitaskGaussianLikelihood(2)), {}, "takes num_outputs=2"),
        (lambda: with_likelihood(likelihoods.SoftmaxLikelihood(3, 3), num_outputs=2), {}, "takes num_outputs=3"),
        (lambda: with_likelihood(likelihoods.BernoulliLikelihood()), {}, "labels 0 and 1"),
        (lambda: with_likelihood(likelihoods.BetaLikelihood()), {}, "strictly between 0 and 1"),
        (lambda: with_likelihood(likelihoods.PoissonLikelihood()), {}, "counts.*at row 0"),
        (lambda: with_likelihood(likelihoods.SoftmaxLikelihood(3, 3), num_outputs=3), {}, "labels 0 to 2"),
        (lambda: elbo(DEKL(network(batch_shape=[3])), batch_shape=[3, 1]), {}, r"likelihood has batch shape \(3, 1\)"),
        (lambda: elbo(TwoLayers()), {}, "DeepApproximateMLL"),
        (elbo, {"optimizer": torch.optim.LBFGS(nn.Linear(1, 1).parameters())}, "closure"),
        (lambda: elbo(DEKL(network(), mean_module=gpytorch.means.LinearMean(3))), {}, "float64 but the model is"),
        (lambda: with_likelihood(likelihoods.HadamardGaussianLikelihood(2)), {}, "task indices"),
        (lambda: with_likelihood(likelihoods.FixedNoiseGaussianLikelihood(torch.ones(50))), {}, r"\(60,\).*\(50,\)"),
    ],
)
def test_bad_fit(make, options, message):
    with pytest.raises(refused, match=message):
        fit(make(), regression_data(), **options)


def test_targets_that_would_broadcast_the_loss():
    x, y = regression_data()
    with pytest.raises(ValueError, match=r"batch shape \(60,\), but the model's output has batch shape \(\)"):
        fit(elbo(), (x, y.expand(60, 60)))


@pytest.mark.parametrize(
    ("noise", "message"),
    [
        (0, "positive"),
        (-1.0, "got -1.0"),
        (float("nan"), "got nan"),
        (torch.arange(60), "got 0"),
        (torch.ones(59), r"\(60,\); got shape \(59,\)"),
        (None, "either noise= or likelihood=|must be a variance"),
    ],
)
def test_bad_noise(noise, message):
    model, data = DEKL(network()), regression_data()
    with pytest.raises(refused, match=message):
        model.condition(*data, noise=noise)
    with pytest.raises(refused, match=message):
        log_evidence(model, data, noise=noise)


def cnns(**options):
    return Ensemble([nn.Sequential(nn.Conv2d(1, 1, 8), nn.Flatten()) for _ in range(2)], **options)


IMAGES, FLATTEN = torch.ones(6, 1, 8, 8), r"x.flatten\(1\).*input_shape="


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: MLPEnsemble(0), "in_features must be at least 1, got 0"),
        (lambda: MLPEnsemble(3, 50), "hidden_sizes must be a sequence"),
        (lambda: MLPEnsemble(3, activation=nn.ReLU()), "must make a module"),
        (lambda: MLPEnsemble(3, batch_shape=[2])(torch.ones(3, 4, 3)), r"x has \(3,\), network has \(2,\)"),
        (lambda: MLPEnsemble(3, device="meta")(torch.ones(4, 3)), "x is on cpu but the model is on meta"),
        (lambda: Ensemble([]), "at least 1 learner"),
        (lambda: Ensemble(nn.Sequential(nn.Linear(1, 1), nn.ReLU())), "list of modules"),
        (lambda: Ensemble([nn.Linear(3, 1)] * 2), "0 and 1 are the same module"),
        (lambda: Ensemble([nn.Linear(3, 1), nn.Linear(3, 2)])(torch.ones(4, 3)), r"Learner 1 returned shape \(4, 2\)"),
        (lambda: Ensemble([nn.Linear(3, 1)])(torch.ones(4, 2)), r"shape \(4, 2\).*3x1"),
        (lambda: Ensemble([nn.Linear(3, 1)])(torch.ones(4, 3).double()), "float64 but the model is torch.float32"),
        (lambda: DEKL(cnns())(IMAGES), FLATTEN),
        (lambda: DEKL(cnns())(IMAGES.flatten(1)), FLATTEN),
        (lambda: DEKL(cnns(input_shape=(1, 8, 8)))(IMAGES), FLATTEN),
        (lambda: DEKLKernel(cnns().learners[0])(IMAGES).to_dense(), FLATTEN),
        (lambda: DEKLLayer(network(batch_shape=[3])), r"batch shape \(3,\)"),
        (lambda: DEKLKernel(torch.sin), "must be an nn.Module"),
        (lambda: DEKLKernel(nn.Identity(), weight_covariance=torch.tensor([[1.0, 1], [0, 1]])), "transpose"),
        (lambda: DEKLKernel(nn.Identity(), weight_covariance=torch.tensor([[1.0, 2], [2, 1]])), "eigenvalue -1"),
        (lambda: DEKLKernel(nn.Identity(), weight_covariance=torch.ones(3)), r"got shape \(3,\)"),
        (lambda: DEKLKernel(nn.Identity(), weight_covariance=torch.eye(2) / 0), "NaN"),
        (lambda: DEKLKernel(network(), weight_covariance=torch.eye(4)), "5 features.*4 rows"),
        (lambda: DEKLKernel(nn.Identity(), learn_weight_covariance=True), "torch.eye"),
        (lambda: DEKLKernel(nn.Identity()).forward(IMAGES, IMAGES, last_dim_is_batch=True), "last_dim_is_batch"),
        (lambda: DEKL(nn.Identity()), "num_features="),
        (lambda: DEKL(network(), num_features=4), "4 but the network's out_features is 5"),
        (lambda: DEKL(network(), num_outputs=0), "num_outputs must be at least 1"),
        (lambda: DEKL(network(), weight_prior="best"), r"\('identity', 'optimal'\), got 'best'"),
        (lambda: DEKL(network(), variational_family="diagonal"), "MeanFieldVariationalDistribution"),
        (lambda: DEKL(network(), weight_prior="optimal", variational_family=DeltaVariationalDistribution), "infinite"),
        (lambda: DEKL(nn.Identity(), num_features=2)(torch.ones(4, 3)), "3 features.*2 entries"),
        (lambda: DEKL(nn.Identity(), num_features=2)(torch.ones(4, 2).double()), "float64 but the model is"),
        (
            lambda: DEKL(network(), num_outputs=3).condition(*[torch.ones(3, 3).double()] * 2, noise=torch.ones(3)),
            "per row or",
        ),
        (lambda: DEKLVariationalStrategy(None, torch.ones(4, 2)), "no inducing points"),
        (lambda: log_evidence(exact_mll().model, regression_data(), noise=0.1), "ExactMarginalLogLikelihood"),
        (lambda: log_evidence(DEKL(network()), regression_data(), noise=0.1, chunk_size=0), "chunk_size"),
    ],
)
def test_bad_arguments(call, message):
    with pytest.raises(refused, match=message):
        call()


def test_nan_policy_does_not_excuse_a_likelihood_that_ignores_it():
    x, y = regression_data()
    with gpytorch.settings.observation_nan_policy("mask"), pytest.raises(ValueError, match="nan at row 3"):
        fit(with_likelihood(likelihoods.StudentTLikelihood()), (x, spoiled(y, 3, torch.nan)))


def test_fantasy_model_points_to_condition():
    with pytest.raises(NotImplementedError, match=r"model\.condition"):
        DEKL(network()).get_fantasy_model(*regression_data())


def test_the_advice_on_a_beginners_mistakes_works():
    x, y = torch.randn(40, 3), torch.randn(40)
    model, table = DEKL(MLPEnsemble(3)).eval(), pd.DataFrame(x.numpy())
    mistakes = {
        r"x\.to_numpy\(\)": table,
        r"as_tensor\(x\)": x.tolist(),
        r"x\[None\]": x[0],
        "numbers": np.array([["a"]]),
    }
    for advice, given in mistakes.items():
        with pytest.raises(refused, match=advice):
            model.condition(given, y[: len(given)], noise=0.1)
    assert torch.equal(
        model.condition((table.to_numpy(), y), noise=0.1)(x).mean, model.condition(x, y, noise=0.1)(x).mean
    )

    refined, _ = refine(model, GaussianLikelihood(), (x, y))
    with pytest.raises(ValueError, match="load_refined"):
        model.load_state_dict(refined.state_dict())
    with pytest.raises(ValueError, match=r"torch\.load"):
        load_refined(model, "model.pt")
