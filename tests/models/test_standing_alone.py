"""Returned models stand alone, and noisy samples have their noise at any size."""

import gpytorch
import pytest
import torch
from gpytorch import variational
from gpytorch.distributions import MultitaskMultivariateNormal
from gpytorch.likelihoods import GaussianLikelihood, MultitaskGaussianLikelihood
from helpers import Exact, LargestTensor, Variational
from torch import nn
from torch.testing import assert_close

from gpytorch_dekl import DEKL, DEKLKernel, MLPEnsemble, merge

RESULTS = {
    "condition": lambda model, x: model.condition(x, x[:, 0], noise=0.1),
    "merge": lambda model, x: merge([model, model]),
    "sample_functions": lambda model, x: model.sample_functions(2),
}


@pytest.mark.filterwarnings("ignore:.*weight_norm.*deprecated")
@pytest.mark.parametrize("kind", RESULTS)
def test_a_result_shares_no_tensor_with_its_model(kind):
    network = nn.Sequential(
        nn.Linear(3, 4).requires_grad_(False), nn.BatchNorm1d(4), nn.utils.weight_norm(nn.Linear(4, 2))
    )
    model, x = DEKL(network, num_features=2, mean_module=gpytorch.means.LinearMean(3)).eval(), torch.randn(9, 3)
    model(x)
    result = RESULTS[kind](model, x)

    def values():
        return result(x) if kind == "sample_functions" else result(x).mean

    before = values()
    model.load_state_dict({name: value + 1 for name, value in model.state_dict().items()})
    model.double().train()
    assert_close(values(), before, rtol=0, atol=0)


def kernel(**options):
    return DEKLKernel(MLPEnsemble(3, (4,), **options))


def wrapped(wrap, rank=0):
    model = Variational(kernel(batch_shape=[2]), 5, batch_shape=[2], wrap=wrap)
    return lambda x: MultitaskGaussianLikelihood(2, rank=rank)(model(x))


def exact_prior(x):
    return GaussianLikelihood()(
        Exact(None, None, GaussianLikelihood(), gpytorch.kernels.ScaleKernel(kernel())).eval()(x)
    )


def multitask_prior(x):
    covariance = gpytorch.kernels.MultitaskKernel(kernel(), 2)(x)
    return MultitaskGaussianLikelihood(2)(MultitaskMultivariateNormal(torch.zeros(len(x), 2), covariance))


NOISY = {
    "LMC": lambda x: wrapped(lambda inner: variational.LMCVariationalStrategy(inner, 2, 2))(x),
    "LMC, correlated noise": lambda x: wrapped(lambda inner: variational.LMCVariationalStrategy(inner, 2, 2), 1)(x),
    "independent": lambda x: wrapped(lambda inner: variational.IndependentMultitaskVariationalStrategy(inner, 2))(x),
    "exact prior": exact_prior,
    "multitask prior": multitask_prior,
}


@torch.no_grad()
@pytest.mark.parametrize("kind", NOISY)
def test_noisy_samples_have_the_stated_variance(kind):
    prediction = NOISY[kind](torch.randn(900, 3))
    with LargestTensor() as largest:
        samples = prediction.sample(torch.Size([200]))
    assert largest.numel < 900**2
    from_base = prediction.rsample(base_samples=torch.randn(300, *prediction.mean.shape))
    for each in (samples, from_base):
        assert ((each - prediction.mean).square() / prediction.variance).mean().item() == pytest.approx(1, abs=0.12)
