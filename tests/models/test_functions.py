"""Function samples, and long streams of updates."""

from functools import partial

import pytest
import torch
from gpytorch import variational
from gpytorch.means import LinearMean
from helpers import LargestTensor, collinear_problem, network, regression_data, scramble
from torch import nn

from gpytorch_dekl import DEKL, LowRankVariationalDistribution


@pytest.mark.parametrize(
    "family",
    [
        variational.CholeskyVariationalDistribution,
        variational.MeanFieldVariationalDistribution,
        partial(LowRankVariationalDistribution, rank=2),
    ],
)
@pytest.mark.parametrize(("num_outputs", "batch_shape", "x_batch"), [(None, (), ()), (2, (), (3,)), (None, (2,), ())])
def test_samples_have_the_posteriors_moments(family, num_outputs, batch_shape, x_batch, device):
    options = {"num_outputs": num_outputs, "variational_family": family, "mean_module": LinearMean(3)}
    model = scramble(DEKL(network(batch_shape=batch_shape), **options).double())
    x = regression_data(4, batch_shape=x_batch)[0]
    samples, posterior = model.sample_functions(20_000)(x), model(x)
    assert samples.shape == (20_000, *posterior.mean.shape)
    first = (0,) * len(posterior.batch_shape)
    scale = posterior.stddev[first].flatten()
    z = (samples - posterior.mean)[(slice(None), *first)].flatten(1) / scale
    expected = torch.zeros_like(scale), posterior.covariance_matrix[first] / scale.outer(scale)
    torch.testing.assert_close((z.mean(0), z.T.cov()), expected, atol=0.04, rtol=0)


def test_samples_are_fixed_differentiable_functions():
    model = DEKL(nn.Sequential(nn.Linear(3, 8), nn.Tanh(), nn.Dropout(0.5), nn.Linear(8, 4)).double(), num_features=4)
    functions, x = model.sample_functions(3), regression_data(2000)[0]
    with LargestTensor() as largest:
        values = functions(x)
    assert largest.numel <= 2000 * 8
    torch.testing.assert_close(functions(x[5:7]), values[:, 5:7])
    assert torch.autograd.gradcheck(functions, x[:2].requires_grad_())
    assert all(module.training for module in model.modules())
    with pytest.raises(ValueError, match="num_samples must be at least 1"):
        model.sample_functions(0)


def test_two_thousand_updates_equal_one_on_collinear_float32_features():
    features, y = collinear_problem(2000)
    start = DEKL(nn.Identity(), num_features=5).eval().condition(features[:1], y[:1], noise=1e-4, from_prior=True)
    model = start
    for row in range(1, 2000):
        model = model.condition(features[row : row + 1], y[row : row + 1], noise=1e-4)
    assert repr(model) == repr(start)
    assert [value.shape for value in model.state_dict().values()] == [
        value.shape for value in start.state_dict().values()
    ]

    train, test = features[:2000].double() / 0.01, features[2000:].double()
    q, r = torch.linalg.qr(torch.cat([train, torch.eye(5).double()]))
    root = test @ r.inverse()
    stddev, mean = root.norm(dim=-1), root @ q[:2000].T @ (y.double() / 0.01)
    for result in (model, start.condition(features[:2000], y, noise=1e-4, from_prior=True)):
        prediction = result(test)
        torch.testing.assert_close((prediction.mean - mean) / stddev, 0 * mean, atol=2e-5, rtol=0)
        torch.testing.assert_close(prediction.stddev, stddev, rtol=2e-7, atol=0)


def test_a_conditioned_state_loads_unrounded_beside_float32_learners():
    (x, y), fresh = regression_data(dtype=torch.float32), DEKL(network(dtype=torch.float32))
    saved = DEKL(network(dtype=torch.float32)).condition(x, y, noise=1e-4)
    fresh.load_state_dict(saved.state_dict())
    torch.testing.assert_close(fresh(x).variance, saved(x).variance, rtol=0, atol=0)
    torch.testing.assert_close(fresh.state_dict(), saved.state_dict(), rtol=0, atol=0)

    narrow = DEKL(network(dtype=torch.float32))
    narrow.load_state_dict(DEKL(network()).state_dict())
    assert {parameter.dtype for parameter in narrow.parameters()} == {torch.float32}
