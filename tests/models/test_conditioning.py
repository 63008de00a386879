"""DEKL.condition and log_evidence."""

import pickle
import random

import gpytorch
import pytest
import torch
from helpers import calls, collinear_problem, dense_gp, gram, network, regression_data, scramble, state
from posteriors import FAMILIES
from torch import nn
from torch.testing import assert_close
from torch.utils.data import DataLoader, TensorDataset

from gpytorch_dekl import DEKL, Ensemble, log_evidence

pytestmark = pytest.mark.usefixtures("device")


@pytest.mark.parametrize("seed", range(24))
def test_posterior_and_evidence_equal_dense_algebra(seed):
    draw = random.Random(seed)
    num_rows, batch_shape = draw.choice([1, 3, 20, 801]), draw.choice([(), (2,), (4, 2)])
    x, y = regression_data(num_rows, batch_shape=draw.choice([(), batch_shape]))
    noise = draw.choice([0.1, torch.rand(num_rows).double() + 0.1, torch.rand(*batch_shape, 1).double() + 0.1])
    mean_module = gpytorch.means.LinearMean(3).double()
    family, prior = FAMILIES[draw.choice(["full", "diagonal", "low rank"])], draw.choice(["identity", "optimal"])
    net = network(batch_shape=batch_shape)
    model = scramble(DEKL(net, mean_module=mean_module, variational_family=family, weight_prior=prior))
    test_x = torch.randn(*x.shape[:-2], 7, 3).double()

    for from_prior in (False, True):
        joint = model(torch.cat([x, test_x], dim=-2), prior=from_prior)
        evidence, mean, covariance = dense_gp(joint.covariance_matrix, y - joint.mean[..., :num_rows], noise)
        latent = model.condition(x, y, noise=noise, from_prior=from_prior)(test_x)
        assert_close((latent.mean, latent.covariance_matrix), (mean + joint.mean[..., num_rows:], covariance))
    assert_close(log_evidence(model, (x, y), noise=noise, chunk_size=draw.choice([None, 2, 100])), evidence)


@pytest.mark.parametrize("noise_shape", [(), (2,), (20,), (20, 2)])
def test_outputs_are_conditioned_separately(noise_shape):
    model, x, y = DEKL(network(), num_outputs=2), torch.randn(27, 3).double(), torch.randn(20, 2).double()
    noise = torch.rand(noise_shape).double() + 0.1
    per_target = noise.expand(2, 20) if noise_shape == (20,) else noise.expand(20, 2).T
    evidence, mean, covariance = dense_gp(gram(model.feature_network(x)), y.T, per_target)
    latent = model.condition(x[:20], y, noise=noise, from_prior=True)(x[20:])
    assert_close((latent.mean.T, latent.variance.T), (mean, covariance.diagonal(dim1=-2, dim2=-1)))
    assert_close(log_evidence(model, (x[:20], y), noise=noise), evidence.sum())


@pytest.mark.parametrize("chunk_size", [None, 1, 37, "loader"])
def test_evidence_gradients_equal_dense_autograd(chunk_size):
    model, (x, y), noise = DEKL(network()), regression_data(), torch.tensor(0.1, dtype=torch.float64)
    leaves = [*model.feature_network.parameters(), noise.requires_grad_()]
    if chunk_size == "loader":
        actual = log_evidence(model, DataLoader(TensorDataset(x, y), batch_size=25), noise=noise)
    else:
        leaves += [x.requires_grad_(), y.requires_grad_()]
        actual = log_evidence(model, (x, y), noise=noise, chunk_size=chunk_size)
    expected = dense_gp(gram(model.feature_network(x)), y, noise)[0]
    assert_close(torch.autograd.grad(actual, leaves), torch.autograd.grad(expected, leaves))


def test_chunked_evidence_replays_dropout_and_refuses_batch_statistics():
    x, y = regression_data(20)
    model = DEKL(Ensemble([nn.Sequential(nn.Dropout(), nn.Linear(3, 1)) for _ in range(2)]).double())

    def evidence(x):
        torch.manual_seed(1)
        return log_evidence(model, (x, y), noise=0.1, chunk_size=7)

    assert torch.autograd.gradcheck(evidence, x.requires_grad_(), fast_mode=True)
    with pytest.raises(ValueError, match="BatchNorm1d in training mode"):
        log_evidence(DEKL(nn.BatchNorm1d(3).double(), num_features=3), (x, y), noise=0.1, chunk_size=7)


def test_float32_is_right_on_large_collinear_features():
    (features, y), model = collinear_problem(), DEKL(nn.Identity(), num_features=5)
    evidence, mean, covariance = dense_gp(gram(features), y, 1e-4)
    for chunk_size in (None, 64):
        actual = log_evidence(model, (features[:900], y), noise=1e-4, chunk_size=chunk_size)
        assert actual.item() == pytest.approx(evidence.item(), abs=1e-4)
    for row in range(0, 900, 9):
        model = model.condition(features[row : row + 9], y[row : row + 9], noise=1e-4, from_prior=row == 0)
    latent = model(features[900:])
    assert latent.mean.dtype == torch.float32
    assert_close(latent.mean.double(), mean, rtol=0, atol=1e-6)
    assert_close(latent.variance.double(), covariance.diagonal(), rtol=1e-3, atol=0)


def test_duplicate_features_at_a_noise_that_breaks_the_gram_matrix():
    column = torch.randn(10_000, 1).double()
    y = column[:, 0] + 1e-6 * torch.randn(10_000)
    # Four copies of a feature are one feature of twice the size.
    expected = log_evidence(DEKL(nn.Identity(), num_features=1).double(), (2 * column, y), noise=1e-12)
    actual = log_evidence(DEKL(nn.Identity(), num_features=4).double(), (column.repeat(1, 4), y), noise=1e-12)
    assert_close(actual, expected, rtol=0, atol=1e-4)


def test_conditioned_model_has_its_own_network_and_keeps_no_data():
    net = Ensemble([nn.Sequential(nn.Linear(3, 4), nn.BatchNorm1d(4), nn.Dropout(), nn.Linear(4, 1))]).double()
    model, (x, y) = DEKL(net), regression_data(5000)
    before = state(model)
    few, posterior = model.condition(x[:5], y[:5], noise=0.1), model.condition(x, y, noise=0.1)
    assert_close(state(model), before, rtol=0, atol=0)
    assert all(module.training for module in model.modules())
    assert posterior.feature_network is not net
    assert len(pickle.dumps(posterior)) == pytest.approx(len(pickle.dumps(few)), abs=100)

    model.eval().load_state_dict(posterior.state_dict())
    assert_close(model(x[:7]).variance, posterior(x[:7]).variance)
    rows = calls(posterior.feature_network)
    posterior(x[:7]).confidence_region()
    assert rows == [7]


def test_nan_policy_leaves_missing_targets_out():
    model, (x, y) = DEKL(network()), regression_data()
    y[50:] = torch.nan
    with gpytorch.settings.observation_nan_policy("mask"):
        evidence, posterior = log_evidence(model, (x, y), noise=0.1), model.condition(x, y, noise=0.1)
    assert_close(evidence, log_evidence(model, (x[:50], y[:50]), noise=0.1))
    assert_close(state(posterior), state(model.condition(x[:50], y[:50], noise=0.1)))
