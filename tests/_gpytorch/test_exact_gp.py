"""DEKLKernel in a user's own ExactGP."""

import copy
import pickle

import gpytorch
import pytest
import torch
from gpytorch.kernels import LinearKernel, RBFKernel, RFFKernel, ScaleKernel
from gpytorch.likelihoods import FixedNoiseGaussianLikelihood
from gpytorch.mlls import ExactMarginalLogLikelihood
from helpers import Exact, LargestTensor, collinear_problem, dense_gp, gaussian, gram, network, regression_data
from linear_operator.utils.warnings import NumericalWarning
from torch import nn
from torch.testing import assert_close

from gpytorch_dekl import DEKLKernel

pytestmark = pytest.mark.usefixtures("device")
KERNELS = {
    "bare": lambda: DEKLKernel(network()),
    "learned V": lambda: DEKLKernel(network(), weight_covariance=gram(torch.randn(5, 5)), learn_weight_covariance=True),
    "scaled": lambda: ScaleKernel(DEKLKernel(network())),
    "batch of scales": lambda: ScaleKernel(DEKLKernel(network()), batch_shape=torch.Size([2])),
    "batch of networks": lambda: DEKLKernel(network(batch_shape=[2])),
    "sum": lambda: DEKLKernel(network(1), active_dims=[2]) + ScaleKernel(DEKLKernel(network())) + LinearKernel(),
    "stock roots first": lambda: LinearKernel() + RFFKernel(4, num_dims=3) + DEKLKernel(network()),
    "sum of scales": lambda: ScaleKernel(DEKLKernel(network())) + ScaleKernel(DEKLKernel(network())),
}


def total_evidence(model):
    mll = ExactMarginalLogLikelihood(model.likelihood, model)
    return mll(model(*model.train_inputs), model.train_targets) * model.train_targets.size(-1)


@pytest.mark.parametrize("num_rows", [3, 801])
@pytest.mark.parametrize("name", KERNELS)
def test_evidence_and_predictions_equal_dense_algebra(name, num_rows):
    (x, y), test_x, kernel = regression_data(num_rows), torch.randn(7, 3).double(), KERNELS[name]().double()
    model = Exact(x, y, gaussian(0.1), kernel)
    with LargestTensor() as largest:
        actual = total_evidence(model)
        latent = model.eval()(test_x)
        covariance = latent.covariance_matrix
    expected = dense_gp(kernel(torch.cat([x, test_x])).to_dense(), y, 0.1)
    assert_close((actual, latent.mean, covariance), expected)
    assert largest.numel < 801 * 100
    parameters = list(kernel.parameters())
    gradients = [torch.autograd.grad(evidence.sum(), parameters) for evidence in (actual, expected[0])]
    assert_close(*gradients, rtol=1e-6, atol=1e-5)


@pytest.mark.parametrize("name", KERNELS)
def test_input_gradients_are_right_and_repeatable(name):
    (x, y), kernel = regression_data(), KERNELS[name]().double()
    model, test_x = Exact(x, y, gaussian(0.1), kernel).eval(), torch.randn(4, 3).double().requires_grad_()
    _, mean, covariance = dense_gp(kernel(torch.cat([x, test_x])).to_dense(), y, 0.1)
    expected = torch.autograd.grad(mean.sum() + covariance.sum(), test_x)
    for _ in range(2):
        latent = model(test_x)
        assert_close(torch.autograd.grad(latent.mean.sum() + latent.covariance_matrix.sum(), test_x), expected)


def test_sum_with_a_full_rank_kernel_predicts_as_gpytorch_does():
    (x, y), test_x, kernel = regression_data(), torch.randn(7, 3).double(), DEKLKernel(network()) + RBFKernel().double()
    latent = Exact(x, y, gaussian(0.1), kernel).eval()(test_x)
    assert_close(
        (latent.mean, latent.covariance_matrix), dense_gp(kernel(torch.cat([x, test_x])).to_dense(), y, 0.1)[1:]
    )


@pytest.mark.parametrize("known_noise", [False, True])
@pytest.mark.parametrize("fantasy_batch", [(), (3,)])
@pytest.mark.parametrize("name", ["bare", "scaled", "sum", "sum of scales"])
def test_fantasy_model_equals_a_refit(name, fantasy_batch, known_noise):
    (x, y), test_x, kernel = regression_data(810), torch.randn(7, 3).double(), KERNELS[name]().double()
    noise = torch.rand(810).double() + 0.1 if known_noise else 0.1
    likelihood = FixedNoiseGaussianLikelihood(noise[:805]) if known_noise else gaussian(0.1)
    model = Exact(x[:805], y[:805], likelihood, kernel).eval()
    model(test_x)
    new_y = y[805:] + torch.randn(*fantasy_batch, 5)
    with LargestTensor() as largest:
        latent = model.get_fantasy_model(x[805:], new_y, **({"noise": noise[805:]} if known_noise else {}))(test_x)
    all_y = torch.cat([y[:805].expand(*fantasy_batch, -1), new_y], dim=-1)
    _, mean, covariance = dense_gp(kernel(torch.cat([x, test_x])).to_dense(), all_y, noise)
    assert_close((latent.mean, latent.covariance_matrix), (mean, covariance))
    assert largest.numel < 810 * 200


@pytest.mark.parametrize("make", [lambda k: k, ScaleKernel, lambda k: ScaleKernel(k) + ScaleKernel(LinearKernel())])
def test_float32_is_right_on_large_collinear_features(make):
    features, y = collinear_problem()
    kernel = make(DEKLKernel(nn.Identity()))
    model = Exact(features[:900], y, gaussian(1e-4, torch.float32), kernel)
    evidence, mean, covariance = dense_gp(copy.deepcopy(kernel).double()(features.double()).to_dense(), y, 1e-4)
    assert total_evidence(model).item() == pytest.approx(evidence.item(), abs=0.02)
    latent = model.eval()(features[900:])
    assert_close(latent.mean.double(), mean, rtol=0, atol=1e-5)
    assert_close(latent.covariance_matrix.diagonal().double(), covariance.diagonal(), rtol=0.01, atol=0)


def test_float32_function_space_prediction_warns():
    features, y = collinear_problem()
    model = Exact(features[:900], y, gaussian(1e-4, torch.float32), DEKLKernel(nn.Identity())).eval()
    with gpytorch.settings.lazily_evaluate_kernels(False), pytest.warns(NumericalWarning, match="Use float64"):
        model(features[900:])


def test_sums_of_stock_kernels_keep_their_own_strategy():
    model = Exact(*regression_data(), gaussian(0.1), (RBFKernel() + RBFKernel()).double()).eval()
    model(torch.randn(7, 3).double())
    assert type(model.prediction_strategy).__name__ == "DefaultPredictionStrategy"


@pytest.mark.parametrize("policy", ["mask", "fill"])
def test_missing_targets_are_left_out_of_predictions(policy):
    (x, y), test_x, kernel = regression_data(), torch.randn(7, 3).double(), KERNELS["bare"]()
    y[50:] = torch.nan
    with pytest.raises(ValueError, match="nan at row 50"):
        Exact(x, y, gaussian(0.1), kernel).eval()(test_x)
    with gpytorch.settings.observation_nan_policy(policy):
        latent = Exact(x, y, gaussian(0.1), kernel).eval()(test_x)
    expected = dense_gp(kernel(torch.cat([x[:50], test_x])).to_dense(), y[:50], 0.1)
    assert_close((latent.mean, latent.covariance_matrix), expected[1:])


def test_copies_predict_alike():
    model, test_x = (
        Exact(*regression_data(), gaussian(0.1), KERNELS["sum"]().double()).eval(),
        torch.randn(7, 3).double(),
    )
    mean = model(test_x).mean
    assert_close(copy.deepcopy(model)(test_x).mean, mean)
    assert_close(pickle.loads(pickle.dumps(model))(test_x).mean, mean)
