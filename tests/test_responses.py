"""The table of likelihoods, against the likelihoods' own densities and plain sampling."""

import pytest
import torch
from gpytorch import likelihoods
from torch.testing import assert_close

from gpytorch_dekl import CategoricalLikelihood, CountLikelihood, HeteroscedasticGaussianLikelihood
from gpytorch_dekl.likelihoods import response_of

LIKELIHOODS = [
    likelihoods.GaussianLikelihood(),
    likelihoods.MultitaskGaussianLikelihood(3),
    HeteroscedasticGaussianLikelihood(),
    CategoricalLikelihood(3),
    likelihoods.BernoulliLikelihood(),
    CountLikelihood(dispersion=0.5),
    likelihoods.PoissonLikelihood(),
    likelihoods.BetaLikelihood(),
    likelihoods.StudentTLikelihood(),
]


@pytest.mark.parametrize("likelihood", LIKELIHOODS, ids=lambda likelihood: type(likelihood).__name__)
def test_each_row_agrees_with_its_likelihood(likelihood):
    response = response_of(likelihood.double())
    shape = (5,) if response.num_outputs is None else (5, response.num_outputs)
    mean, variance = 0.5 * torch.randn(shape).double(), 0.1 * torch.rand(shape).double()
    y = likelihood.forward(mean).sample().double()
    response.check(y)
    assert y.shape[1:] == (() if response.num_targets is None else (response.num_targets,))
    assert response.as_numbers(y).shape[:-1] == (5,)

    draws = mean + variance.sqrt() * torch.randn(20_000, *shape)
    densities = likelihood.forward(draws).log_prob(y)
    assert_close(response.log_density(y, draws), densities)
    assert_close(response.expected_log_density(y, mean, variance), densities.mean(0), rtol=0, atol=0.02)
    assert_close(response.log_marginal(y, mean, variance), densities.exp().mean(0).log(), rtol=0, atol=0.02)

    if not (response.has_stock_units or response.is_gaussian or response.num_outputs):
        # The Fisher information is also the mean of the second derivative, over the targets.
        f = mean.repeat(20_000).requires_grad_()
        density = likelihood.forward(f).log_prob(likelihood.forward(f).sample())
        second = torch.autograd.grad(torch.autograd.grad(density.sum(), f, create_graph=True)[0].sum(), f)[0]
        found = response.curvature(y.repeat(20_000), f.detach())
        assert_close(found.view(-1, 5).mean(0), -second.view(-1, 5).mean(0), rtol=0.05, atol=0)
        return
    if isinstance(likelihood, HeteroscedasticGaussianLikelihood):  # At an error of one deviation, as is expected.
        y = mean[:, 0] + (mean[:, 1] / 2).exp()
    hessian = torch.autograd.functional.hessian(lambda f: -likelihood.forward(f).log_prob(y).sum(), mean)
    assert_close(response.curvature(y, mean), hessian.view(mean.numel(), -1).diagonal().view(shape).clamp_min(0))
