"""Eqs. 7 to 11 and exact inference, against values computed with mpmath at 80 digits."""

import json
from pathlib import Path

import pytest
import torch
from gpytorch.mlls import ExactMarginalLogLikelihood, VariationalELBO
from helpers import Exact, Variational, gaussian
from torch import nn

from gpytorch_dekl import DEKL, DEKLKernel, fit, log_evidence

pytestmark = pytest.mark.usefixtures("device")
GOLDEN = json.loads(Path(__file__).with_name("golden.json").read_text())
NOISE = 1 / GOLDEN["noise_precision"]


def golden(name):
    return torch.tensor(GOLDEN[name], dtype=torch.float64)


def check(actual, name):
    torch.testing.assert_close(actual, golden(name), rtol=1e-12, atol=1e-13)


def with_golden_q(model, prior_covariance=None):
    root = torch.eye(3).double() if prior_covariance is None else torch.linalg.cholesky(prior_covariance)
    model.double().variational_strategy.kl_divergence()
    mean, factor = model.variational_parameters()
    mean.data = torch.linalg.solve(root, golden("variational_mean"))
    factor.data = torch.linalg.solve(root, torch.linalg.cholesky(golden("variational_covariance")))
    return model


@pytest.mark.parametrize("prior", ["identity", "optimal"])
def test_kl_and_free_energy(prior):
    model = with_golden_q(DEKL(nn.Identity(), num_features=3, weight_prior=prior))
    kl = model.variational_strategy.kl_divergence()
    check(kl, f"kl_{prior}_prior")
    mll = VariationalELBO(gaussian(NOISE), model, num_data=6)
    data = golden("train_features"), golden("train_targets")
    check(-6 * mll(model(data[0]), data[1]) - kl, "summed_negative_expected_log_likelihood")
    check(6 * fit(mll, data, epochs=1).train_loss[0].to(kl) - kl, "summed_negative_expected_log_likelihood")


def test_optimal_prior_covariance():
    model = with_golden_q(DEKL(nn.Identity(), num_features=3, weight_prior="optimal"))
    check(model.variational_strategy.prior_distribution.covariance_matrix, "optimal_prior_covariance")
    check(model(torch.eye(3).double(), prior=True).covariance_matrix, "optimal_prior_covariance")
    torch.testing.assert_close(model.forward(torch.eye(3).double()).covariance_matrix, torch.eye(3).double())


def test_variational_model_under_a_fixed_v():
    kernel = DEKLKernel(nn.Identity(), weight_covariance=golden("prior_covariance"))
    model, likelihood = with_golden_q(Variational(kernel, 3), golden("prior_covariance")), gaussian(NOISE)
    data = golden("train_features"), golden("train_targets")
    check(model.variational_strategy.kl_divergence(), "kl_to_prior")
    check(-6 * VariationalELBO(likelihood, model, num_data=6)(model(data[0]), data[1]), "variational_free_energy")
    check(log_evidence(model, data, noise=NOISE), "log_evidence")
    latent = model(golden("test_features"))
    check(latent.mean, "variational_predictive_mean")
    check(latent.variance, "variational_predictive_latent_variance")
    check(likelihood(latent).variance, "variational_predictive_variance_with_noise")


def test_exact_gp_under_a_fixed_v():
    x, y, likelihood = golden("train_features"), golden("train_targets"), gaussian(NOISE)
    model = Exact(x, y, likelihood, DEKLKernel(nn.Identity(), weight_covariance=golden("prior_covariance")))
    check(6 * ExactMarginalLogLikelihood(likelihood, model)(model(x), y), "log_evidence")
    latent = model.eval()(golden("test_features"))
    check(latent.mean, "predictive_mean")
    check(latent.covariance_matrix, "predictive_latent_covariance")
    check(likelihood(latent).variance, "predictive_variance_with_noise")
    weights = model(torch.eye(3).double())
    check(weights.mean, "posterior_mean")
    check(weights.covariance_matrix, "posterior_covariance")


def test_conditioning_under_the_identity_prior():
    model, data = DEKL(nn.Identity(), num_features=3).double(), (golden("train_features"), golden("train_targets"))
    check(log_evidence(model, data, noise=NOISE), "log_evidence_identity_prior")
    posterior = model.condition(*data, noise=NOISE, from_prior=True)
    q, latent = posterior.variational_strategy.variational_distribution, posterior(golden("test_features"))
    check(q.mean, "posterior_mean_identity_prior")
    check(q.covariance_matrix, "posterior_covariance_identity_prior")
    check(latent.mean, "predictive_mean_identity_prior")
    check(latent.covariance_matrix, "predictive_latent_covariance_identity_prior")
