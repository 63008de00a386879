"""Several outputs over shared learners."""

import gpytorch
import pytest
import torch
from gpytorch.likelihoods import MultitaskGaussianLikelihood, SoftmaxLikelihood
from gpytorch.mlls import DeepApproximateMLL, VariationalELBO
from helpers import LargestTensor, Variational, calls, gaussian, network, regression_data, scramble
from posteriors import FAMILIES, PRIORS, WRAPPERS, TwoLayers, dense_kl
from torch.testing import assert_close

from gpytorch_dekl import DEKL, DEKLKernel, MLPEnsemble, fit

pytestmark = pytest.mark.usefixtures("device")


@pytest.mark.parametrize("prior", PRIORS)
@pytest.mark.parametrize(("batch_shape", "x_batch"), [((), ()), ((), (2,)), ((), (3,)), ((2,), ()), ((2,), (2,))])
def test_outputs_are_independent_models_on_shared_features(batch_shape, x_batch, prior):
    net, x = network(batch_shape=batch_shape), torch.randn(*x_batch, 7, 3).double()
    mean_module = gpytorch.means.ConstantMean(batch_shape=torch.Size([2])).double()
    mean_module.constant = torch.tensor([1.0, -1.0])
    model = scramble(DEKL(net, num_outputs=2, weight_prior=prior, mean_module=mean_module))
    latent, q = model(x), model.variational_strategy.variational_distribution
    assert_close(latent.mean, net(x) @ q.mean.mT + mean_module.constant)
    for t in range(2):
        expected = net(x) @ q.covariance_matrix[..., t, :, :] @ net(x).mT
        assert_close(latent.covariance_matrix[..., t::2, t::2], expected)
    assert not latent.covariance_matrix[..., ::2, 1::2].any()
    assert_close(model.variational_strategy.kl_divergence(), dense_kl(q, prior).sum(-1))
    assert model(x, prior=True).mean.shape == latent.mean.shape


def test_multitask_mean():
    mean_module = gpytorch.means.MultitaskMean(gpytorch.means.LinearMean(3), num_tasks=2).double()
    x = torch.randn(7, 3).double()
    assert_close(DEKL(network(), num_outputs=2, mean_module=mean_module)(x, prior=True).mean, mean_module(x))


@pytest.mark.parametrize("prior", PRIORS)
@pytest.mark.parametrize("family", ["full", "diagonal", "low rank"])
@pytest.mark.parametrize("wrapper", WRAPPERS)
def test_stock_wrappers_use_the_chosen_prior_and_one_pass(wrapper, family, prior):
    net, x = network(), torch.randn(7, 3).double()
    options = {"batch_shape": [2], "wrap": WRAPPERS[wrapper], "weight_prior": prior, "family": FAMILIES[family]}
    model = scramble(Variational(DEKLKernel(net), 5, **options).double())
    strategy, parameters = model.variational_strategy, list(model.variational_parameters())
    actual, expected = strategy.kl_divergence(), dense_kl(strategy.variational_distribution, prior).sum()
    assert_close(actual, expected)
    assert_close(torch.autograd.grad(actual, parameters), torch.autograd.grad(expected, parameters))
    rows = calls(net)
    assert model(x).variance.shape == (7, 2)
    assert rows == [7]
    assert model(x, prior=True).variance.shape == (7, 2)


@pytest.mark.parametrize("prior", PRIORS)
@pytest.mark.parametrize("wrapper", [None, *WRAPPERS])
def test_two_targets_are_learned(wrapper, prior):
    x = torch.randn(200, 1)
    signal = torch.cat([x.sin(), x.abs() - 1], dim=-1)
    net = MLPEnsemble(1, (16,))
    if wrapper is None:
        model = DEKL(net, num_outputs=2, weight_prior=prior)
    else:
        model = Variational(DEKLKernel(net), 5, batch_shape=[2], wrap=WRAPPERS[wrapper], weight_prior=prior)
    mll = VariationalELBO(MultitaskGaussianLikelihood(num_tasks=2), model, num_data=200)
    fit(mll, (x, signal + 0.1 * torch.randn(200, 2)), epochs=150, batch_size=200, lr=0.03)
    assert (model(x).mean - signal).square().mean(0).sqrt().max() < 0.1


def test_a_thousand_classes_need_no_joint_covariance():
    x, y = torch.randn(64, 3), torch.randint(1000, (64,))
    model, likelihood = (
        DEKL(MLPEnsemble(3), num_outputs=1000),
        SoftmaxLikelihood(num_classes=1000, mixing_weights=False),
    )
    with LargestTensor() as largest:
        history = fit(VariationalELBO(likelihood, model, num_data=10**6), (x, y), validation=(x, y), epochs=8, lr=0.1)
        probabilities = likelihood(model(x)).probs.mean(0)
    assert largest.numel <= 10 * 64 * 1000  # The likelihood's ten samples.
    assert probabilities.shape == (64, 1000)
    assert history.validation_loss[-1] < history.validation_loss[0] - 1


@pytest.mark.parametrize(("hidden_outputs", "num_outputs"), [(2, None), (None, None), (2, 2)])
def test_deep_gp_learns_a_step(hidden_outputs, num_outputs):
    model, (x, _) = TwoLayers(hidden_outputs, num_outputs), regression_data(150)
    y = x[:, 0].sign() if num_outputs is None else x[:, :2].sign()
    likelihood = gaussian(0.1) if num_outputs is None else MultitaskGaussianLikelihood(num_tasks=2).double()
    mll = DeepApproximateMLL(VariationalELBO(likelihood, model, num_data=150))
    with gpytorch.settings.num_likelihood_samples(3):
        fit(mll, (x, y), epochs=150, batch_size=150, lr=0.03)
    assert (model(x).mean.mean(0) - y).square().mean().sqrt() < 0.3


def test_deep_gp_runs_each_network_once_and_sums_the_kl_terms():
    model, (x, y) = TwoLayers(), regression_data(7)
    hidden_rows, last_rows = calls(model.hidden.feature_network), calls(model.last.feature_network)
    assert model(x).mean.shape == (10, 7)
    assert (hidden_rows, last_rows) == ([7], [70])
    layers = [dense_kl(layer.variational_strategy.variational_distribution, "identity") for layer in model.children()]
    assert_close(model.variational_strategy.kl_divergence(), sum(kl.sum() for kl in layers))

    mll = DeepApproximateMLL(VariationalELBO(gaussian(0.1), model, num_data=7))
    with gpytorch.settings.num_likelihood_samples(4000):
        score = fit(mll, (x, y), validation=(x, y), epochs=1).validation_loss[0]
        prediction = mll.likelihood(model(x))
    mixture = torch.distributions.Normal(prediction.mean, prediction.stddev).log_prob(y).exp().mean(0)
    assert score.item() == pytest.approx(-mixture.log().mean().item(), abs=0.02)
