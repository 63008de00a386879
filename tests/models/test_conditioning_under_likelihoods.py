"""condition(likelihood=), against a dense Laplace approximation in float64."""

import gpytorch
import pytest
import torch
from gpytorch import likelihoods
from helpers import gaussian, network, regression_data, scramble, state
from torch import nn
from torch.testing import assert_close
from torch.utils.data import DataLoader, TensorDataset

import gpytorch_dekl as dekl
from gpytorch_dekl import DEKL, evaluate, refine


def softmax_curvature(f):
    return f.softmax(-1) * (1 - f.softmax(-1)) * 1.5


# Each likelihood, its model's number of outputs, and the information that a row has on each latent value.
KINDS = {
    "logistic": (dekl.LogisticLikelihood(), None, lambda f: f.sigmoid() * (-f).sigmoid()),
    "tags": (dekl.LogisticLikelihood(), 2, lambda f: f.sigmoid() * (-f).sigmoid()),
    "counts": (dekl.CountLikelihood(dispersion=None), None, torch.exp),
    "classes": (dekl.CategoricalLikelihood(3), 3, softmax_curvature),
}


@pytest.mark.parametrize("num_rows", [4, 60])  # Fewer than the features, and more.
@pytest.mark.parametrize("kind", KINDS)
def test_the_result_is_the_dense_laplace_approximation(kind, num_rows):
    likelihood, num_outputs, curvature = KINDS[kind]
    model = scramble(DEKL(network(num_learners=7), num_outputs=num_outputs)).eval()
    x, q = 2 * torch.randn(num_rows, 3).double(), model.variational_strategy.variational_distribution
    features = model.covar_module.features(x).detach()
    mean, covariance = q.mean.detach().view(-1, 7), q.covariance_matrix.detach().view(-1, 7, 7)
    precision = (covariance.mean(0) if kind == "classes" else covariance).inverse()  # Classes share theirs.
    y = likelihood.forward(model(x).mean + torch.randn_like(model(x).mean)).sample().double()
    is_known = torch.rand(y.shape) < 0.8

    def loss(weights):
        change = (weights.view_as(mean) - mean)[..., None]
        fit = likelihood.forward((features @ weights.view_as(mean).mT).squeeze(-1)).log_prob(y)[is_known].sum()
        return 0.5 * (change.mT @ precision @ change).sum() - fit

    mode = mean.flatten()
    for _ in range(20):
        mode = mode - torch.linalg.solve(torch.autograd.functional.hessian(loss, mode), torch.func.grad(loss)(mode))
    information = curvature(features @ mode.view_as(mean).mT) * is_known.view(num_rows, -1)
    information = information.mean(-1, keepdim=True) if kind == "classes" else information
    covariance = (precision + (features.mT * information.mT[:, None]) @ features).inverse().expand_as(covariance)

    before, y = state(model), y.masked_fill(~is_known, torch.nan)
    for data in ((x, y), (DataLoader(TensorDataset(x, y), 3),)):
        found = model.condition(*data, likelihood=likelihood).variational_strategy.variational_distribution
        assert_close(found.mean.flatten(), mode, rtol=0, atol=5e-3)
        assert_close(found.covariance_matrix.expand_as(covariance), covariance, rtol=0.02, atol=3e-3)
    assert_close(state(model), before)


@pytest.mark.parametrize("num_outputs", [None, 2])
def test_a_gaussian_likelihood_is_its_noise(num_outputs):
    x, y = torch.randn(2, 3).double(), torch.randn(2, num_outputs or 1).double().squeeze(-1)
    likelihood = gaussian(0.3) if num_outputs is None else likelihoods.MultitaskGaussianLikelihood(2).double()
    noise = 0.3 if num_outputs is None else (likelihood.noise + likelihood.task_noises)[None]
    model = DEKL(network(), num_outputs=num_outputs)
    assert_close(state(model.condition(x, y, likelihood=likelihood)), state(model.condition(x, y, noise=noise)))


@pytest.mark.parametrize("unit", [1e-3, 1.0, 1e3])
def test_heavy_tails_learn_a_new_region_and_ignore_its_outliers(unit):
    x = torch.cat([torch.rand(80, 1), 1 + torch.rand(40, 1)])
    truth = unit * (4 * x[:, 0]).sin()
    y = truth + unit * 0.03 * torch.distributions.StudentT(3).sample((120,))
    y[[90, 100]] += 50 * unit
    model, likelihood = refine(DEKL(nn.Identity(), num_features=1), likelihoods.StudentTLikelihood(), (x[:80], y[:80]))
    before = state(likelihood)
    latent = model.condition(x[80:], y[80:], likelihood=likelihood)(x[80:])
    assert (latent.mean - truth[80:]).square().mean().sqrt() < 0.05 * unit
    assert latent.stddev.mean() < 0.07 * unit
    assert_close(state(likelihood), before)


def test_more_labels_give_over_half_of_the_gain_of_refining_again():
    labels = torch.arange(1400) % 6
    x = 0.5 * torch.randn(6, 24)[labels] + torch.randn(1400, 24)
    head, test = DEKL(nn.Identity(), num_features=24, num_outputs=6), (x[400:], labels[400:])
    first, likelihood = refine(head, dekl.CategoricalLikelihood(6), (x[:60], labels[:60]))
    before = evaluate(first, likelihood, test).nll
    gain = before - evaluate(*refine(head, dekl.CategoricalLikelihood(6), (x[:300], labels[:300])), test).nll
    by_class = 60 + labels[60:300].argsort()
    at_once, in_rounds = first.condition(x[by_class], labels[by_class], likelihood=likelihood, chunk_size=40), first
    for rows in torch.arange(60, 300).split(60):
        in_rounds = in_rounds.condition(x[rows], labels[rows], likelihood=likelihood)
    assert gain > 0.05
    for model in (at_once, in_rounds):
        assert before - evaluate(model, likelihood, test).nll > gain / 2
    assert_close(dekl.load_refined(head, in_rounds.state_dict())(x).variance, in_rounds(x).variance)


@pytest.mark.parametrize("num_classes", [None, 3])
def test_labels_beyond_the_old_range_count_where_they_are(num_classes):
    labels = torch.arange(90) % (num_classes or 2)
    x, far = torch.eye(3, 2)[labels] * 3 + torch.randn(90, 2), 10 + torch.randn(60, 2)
    likelihood = dekl.CategoricalLikelihood(3) if num_classes else likelihoods.BernoulliLikelihood()
    model, likelihood = refine(DEKL(nn.Identity(), num_features=2, num_outputs=num_classes), likelihood, (x, labels))
    before, ones = state(model), torch.ones(60, dtype=torch.long)
    updated = model.condition(far, ones, likelihood=likelihood)
    here, opposite, remote = (likelihood(updated(by * far)).log_prob(ones.float()).exp().mean() for by in (1, -1, 50))
    assert here > 0.85
    assert opposite < 0.7
    assert remote.item() == pytest.approx(1 / (num_classes or 2), abs=0.05)
    assert_close(state(model), before)


@pytest.mark.parametrize(
    ("model", "options", "message"),
    [
        ({}, {}, "exactly one"),
        ({}, {"noise": 1.0, "likelihood": gaussian(1.0)}, "exactly one"),
        ({}, {"likelihood": 0.1}, "one of GPyTorch's"),
        ({}, {"likelihood": likelihoods.FixedNoiseGaussianLikelihood(torch.ones(60))}, "as noise="),
        ({}, {"likelihood": dekl.LogisticLikelihood()}, "labels 0 and 1"),
        ({}, {"likelihood": dekl.CategoricalLikelihood(3)}, "num_outputs=3"),
        ({"batch_shape": [2]}, {"likelihood": dekl.LogisticLikelihood()}, "merge"),
        ({"num_outputs": 2}, {"likelihood": likelihoods.SoftmaxLikelihood(2, 2)}, "CategoricalLikelihood"),
    ],
)
def test_bad_input(model, options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        DEKL(network(), **model).condition(*regression_data(), **options)


def test_too_many_covariances_are_refused_at_once():
    head = DEKL(nn.Identity(), num_features=2048, num_outputs=100)
    with pytest.raises(ValueError, match=r"3\.4 GB .* Call refine"):
        head.condition(torch.randn(1, 2048), torch.zeros(1, 100), likelihood=dekl.LogisticLikelihood())


def test_classes_that_share_their_covariance_do_all_that_others_do():
    x, labels, likelihood = torch.randn(40, 3).double(), torch.arange(40) % 3, dekl.CategoricalLikelihood(3)
    plain = scramble(DEKL(network(), num_outputs=3))
    shared = plain.condition(x, labels, likelihood=likelihood, from_prior=True)
    assert shared.variational_strategy._variational_distribution.chol_variational_covar.shape == (1, 5, 5)
    moments, loaded = (shared(x).mean, shared(x).variance), DEKL(network(), num_outputs=3)
    loaded.load_state_dict(shared.state_dict())
    for other in (loaded, dekl.merge([shared]), shared.condition(x, torch.zeros(40, 3).double(), noise=1e30)):
        assert_close((other(x).mean, other(x).variance), moments)
    assert_close(shared.to_module()(x), moments)
    assert_close(shared.sample_functions(5000)(x).var(0), moments[1], rtol=0.1, atol=0)
    loaded.load_state_dict(plain.state_dict())
    assert_close(loaded(x).variance, plain(x).variance)
    dekl.fit(gpytorch.mlls.VariationalELBO(likelihood, shared, num_data=40), (x, labels), callback=lambda _: True)
    assert not torch.allclose(shared(x).variance, moments[1])
