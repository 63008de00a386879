"""Samples and densities, on both sides of the 800 points where GPyTorch switches to iterative methods."""

import pytest
import torch
from gpytorch.likelihoods import MultitaskGaussianLikelihood
from helpers import Exact, LargestTensor, dense_normal, gaussian, network, regression_data, scramble
from torch import nn
from torch.testing import assert_close

from gpytorch_dekl import DEKL, DEKLKernel, HeteroscedasticGaussianLikelihood

pytestmark = pytest.mark.usefixtures("device")


def multitask(rank):
    likelihood = MultitaskGaussianLikelihood(num_tasks=2, rank=rank).double()
    return lambda x: likelihood(scramble(DEKL(network(), num_outputs=2))(x))


PREDICTORS = {
    "variational": lambda x: gaussian(0.5)(scramble(DEKL(network()))(x)),
    "batch": lambda x: gaussian(0.5)(scramble(DEKL(network(batch_shape=[2])))(x)),
    "sliced and scaled": lambda x: gaussian(0.5)(scramble(DEKL(network()))(torch.cat([x, x])))[: len(x)] * 2.0,
    "picked rows": lambda x: gaussian(0.5)(DEKL(network())(x.repeat(2, 1)))[torch.arange(len(x)) * 2],
    "picked output": lambda x: multitask(0)(x)[..., -1],
    "picked latent": lambda x: gaussian(0.5)(DEKL(network(), num_outputs=2)(x)[torch.arange(len(x)), 1]),
    "exact": lambda x: gaussian(0.5)(Exact(*regression_data(), gaussian(0.5), DEKLKernel(network())).eval()(x)),
    "two outputs": lambda x: multitask(0)(x),
    "heteroscedastic": lambda x: HeteroscedasticGaussianLikelihood()(scramble(DEKL(network(), num_outputs=2))(x)),
}


@pytest.mark.parametrize("num_rows", [800, 801])
@pytest.mark.parametrize("name", [*PREDICTORS, "correlated noise"])
def test_samples_keep_the_noise(name, num_rows):
    prediction = PREDICTORS.get(name, multitask(1))(torch.randn(num_rows, 3).double())
    samples = prediction.sample(torch.Size([400]))
    assert ((samples - prediction.mean).square() / prediction.variance).mean().item() == pytest.approx(1, abs=0.06)


@pytest.mark.parametrize("num_rows", [1, 801])
@pytest.mark.parametrize("name", PREDICTORS)
def test_joint_log_prob_equals_dense_algebra(name, num_rows):
    prediction = PREDICTORS[name](torch.randn(num_rows, 3).double())
    y = torch.randn_like(prediction.mean)
    with LargestTensor() as largest:
        actual = prediction.log_prob(y)
    assert largest.numel < 801 * 100
    assert_close(
        actual, dense_normal(prediction.loc, prediction.covariance_matrix).log_prob(y.reshape_as(prediction.loc))
    )


def test_noisy_base_samples_go_through_an_exact_root():
    prediction = PREDICTORS["variational"](torch.randn(801, 3).double())
    root = prediction.rsample(base_samples=torch.eye(801).double()) - prediction.mean
    assert_close(root.T @ root, prediction.covariance_matrix)


def test_fixed_base_samples_give_one_function_everywhere():
    model, x = scramble(DEKL(network())), torch.randn(20, 3).double()
    base = model(x).get_base_samples(torch.Size([4]))
    assert_close(model(x[:7]).rsample(base_samples=base), model(x).rsample(base_samples=base)[:, :7])


def test_latent_density_is_refused_rather_than_jittered():
    with pytest.raises(ValueError, match="rank 5 has no density at 20 points"):
        DEKL(network())(torch.randn(20, 3).double()).log_prob(torch.zeros(20).double())


def test_small_float32_variances_are_not_inflated():
    x = torch.ones(10_000, 1)
    model = DEKL(nn.Identity(), num_features=1).condition(x, x, noise=1e-4, from_prior=True)
    assert model(x[:1]).variance.item() == pytest.approx(1e-8, rel=1e-4)


def test_marginals_of_a_million_rows_need_linear_memory():
    x = torch.randn(1_000_000, 3)
    with torch.no_grad(), LargestTensor() as largest:
        prediction = gaussian(0.5, torch.float32)(DEKL(nn.Linear(3, 5))(x))
        assert prediction.mean.shape == prediction.variance.shape == (1_000_000,)
    assert largest.numel <= 5_000_000


@pytest.mark.parametrize(
    "index",
    [(1, [4, 0]), (..., [2, 2]), (slice(None), torch.arange(5) > 1), ([1, 0],), (0, slice(1, 3))],
    ids=str,
)
@pytest.mark.parametrize("noisy", [False, True])
def test_indexing_equals_that_of_a_dense_distribution(index, noisy):
    prediction = scramble(DEKL(network(batch_shape=[2]), num_outputs=3))(torch.randn(5, 3).double())
    prediction = MultitaskGaussianLikelihood(3).double()(prediction) if noisy else prediction
    output, covariance = prediction[..., 1], prediction.covariance_matrix[:, 1::3, 1::3]
    batch, rows = (*index, slice(None))[:2]
    assert_close(output[index].mean, prediction.mean[..., 1][index])
    assert_close(output[index].covariance_matrix, covariance[batch][..., rows, :][..., rows])
