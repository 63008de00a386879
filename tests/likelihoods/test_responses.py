"""Each likelihood's response, against the likelihood's own density and plain sampling."""

import pytest
import torch
from gpytorch import likelihoods
from torch.testing import assert_close

from gpytorch_dekl import CategoricalLikelihood, CountLikelihood, HeteroscedasticGaussianLikelihood
from gpytorch_dekl.likelihoods import Response, response_of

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
def test_each_response_agrees_with_its_likelihood(likelihood):
    response = response_of(likelihood.double())
    size = response.num_outputs or 1
    mean, variance = 0.5 * torch.randn(5, size).double(), 0.1 * torch.rand(5, size).double()
    targets = likelihood.forward(mean.squeeze(-1)).sample().double()
    response.check(targets)
    y = targets.view(5, -1)
    assert len(response.as_numbers(y, 0 * mean)) == 5

    draws = mean + variance.sqrt() * torch.randn(20_000, 5, size)
    densities = likelihood.forward(draws.squeeze(-1)).log_prob(targets)
    assert_close(response.log_density(y, draws).sum(-1), densities)
    assert_close(response.log_marginal(y, mean, variance).sum(-1), densities.exp().mean(0).log(), rtol=0, atol=0.02)
    if type(likelihood) is response.bare_class:
        found = response.expected_log_density(targets, mean.squeeze(-1), variance.squeeze(-1))
        assert_close(found, densities.mean(0), rtol=0, atol=0.02)

    # The Fisher information is also the mean of the second derivative, over the targets.
    f = mean.repeat(20_000, 1).requires_grad_()
    conditional = likelihood.forward(f.squeeze(-1))
    (slope,) = torch.autograd.grad(conditional.log_prob(conditional.sample()).sum(), f, create_graph=True)
    second = [torch.autograd.grad(slope[:, at].sum(), f, retain_graph=True)[0][:, at] for at in range(size)]
    expected = -torch.stack(second, dim=-1).view(-1, 5, size).mean(0)
    if isinstance(likelihood, CategoricalLikelihood):  # Its three logits have two differences.
        expected = 1.5 * expected
    found = response.curvature(y.repeat(2000, 1), f.detach()[:10_000]).view(-1, 5, size).mean(0)
    assert_close(found, expected, rtol=0.05, atol=0)


def test_a_closed_form_serves_a_subclass_only_while_its_density_is_the_stock_one():
    class Renamed(likelihoods.GaussianLikelihood):
        pass

    class Shifted(likelihoods.GaussianLikelihood):
        def forward(self, f, *args, **kwargs):
            return super().forward(f + 1)

    class Noisier(likelihoods.GaussianLikelihood):
        def _shaped_noise_covar(self, *args, **kwargs):
            return 100 * super()._shaped_noise_covar(*args, **kwargs)

    assert type(response_of(Noisier())) is Response
    assert response_of(Renamed()).is_gaussian
    assert type(response_of(Shifted())) is Response


@pytest.mark.parametrize("unit", [1e-5, 1, 1e5])
def test_the_units_of_an_unknown_likelihood_are_found_from_its_density(unit):
    y = unit * (7 + 2 * torch.randn(500, 1).double())
    likelihood = likelihoods.GaussianLikelihood().double()
    center, spread = Response(likelihood).units(y, 0 * y, torch.ones_like(y))
    assert_close(center, y.mean(0), rtol=0.02, atol=0)
    assert_close(spread, y.std(0), rtol=0.1, atol=0)
