"""Classes and counts, against sampling, SciPy and GPyTorch's own objective."""

import numpy as np
import pytest
import torch
from gpytorch.distributions import MultitaskMultivariateNormal, MultivariateNormal
from gpytorch.means import ConstantMean
from gpytorch.mlls import VariationalELBO
from helpers import network, regression_data, scramble
from scipy import special, stats
from torch.testing import assert_close

from gpytorch_dekl import DEKL, CategoricalLikelihood, CountLikelihood, MLPEnsemble, fit
from gpytorch_dekl.training._free_energy import free_energy, has_free_energy


def logits(mean, variance):
    return MultitaskMultivariateNormal(mean, variance.flatten().diag())


@pytest.mark.parametrize("num_classes", [2, 3, 16])
def test_categorical_formulas_are_close_to_sampling_also_for_as_many_rows_as_classes(num_classes):
    mean, variance = 2 * torch.randn(num_classes, num_classes) + 50, 0.2 + 0.5 * torch.rand(num_classes, num_classes)
    likelihood, y = CategoricalLikelihood(num_classes), torch.arange(num_classes)
    draws = (mean + variance.sqrt() * torch.randn(20_000, *mean.shape)).log_softmax(-1)
    state = torch.get_rng_state()
    assert_close(likelihood(logits(mean, variance)).probs, draws.exp().mean(0), atol=0.03, rtol=0)
    gap = draws.mean(0).diagonal() - likelihood.expected_log_prob(y, logits(mean, variance))
    assert ((gap > -0.02) & (gap < 0.08)).all()
    assert_close(likelihood(mean).probs, mean.softmax(-1))
    assert torch.equal(state, torch.get_rng_state())


def test_an_own_loop_learns_with_as_many_rows_in_a_batch_as_classes():
    labels = torch.arange(320) % 16
    x = torch.eye(16)[labels] * 3 + 0.5 * torch.randn(320, 16)
    model, likelihood = DEKL(MLPEnsemble(16, (), num_learners=16), num_outputs=16), CategoricalLikelihood(16)
    mll = VariationalELBO(likelihood, model, num_data=320)
    optimizer = torch.optim.Adam(mll.parameters(), 0.05)
    for rows in torch.cat([torch.randperm(320) for _ in range(4)]).split(16):
        optimizer.zero_grad()
        (-mll(model(x[rows]), labels[rows])).backward()
        optimizer.step()
    assert (likelihood(model(x)).probs.argmax(-1) == labels).float().mean() > 0.95


@pytest.mark.parametrize("dispersion", [None, 0.02, 2.0])
@pytest.mark.parametrize(("mean", "variance", "y"), [(0.0, 1.0, 0), (1.0, 0.01, 4), (5.0, 1.0, 900), (6.0, 2.0, 0)])
def test_count_formulas_equal_integration(dispersion, mean, variance, y):
    f = np.linspace(-12, 12, 40_001) * variance**0.5 + mean
    weight = special.softmax(stats.norm.logpdf(f, mean, variance**0.5))
    rate = np.exp(f)
    given = stats.poisson(rate) if dispersion is None else stats.nbinom(1 / dispersion, 1 / (1 + dispersion * rate))
    likelihood, count = CountLikelihood(dispersion=dispersion).double(), torch.tensor([y]).double()
    latent = MultivariateNormal(torch.tensor([mean]).double(), torch.tensor([[variance]]).double())
    prediction = likelihood(latent)
    found = (
        likelihood.expected_log_prob(count, latent),
        prediction.log_prob(count),
        prediction.mean,
        prediction.variance,
    )
    expected = (
        weight @ given.logpmf(y),
        special.logsumexp(given.logpmf(y), b=weight),
        weight @ rate,
        weight @ (given.var() + rate**2) - (weight @ rate) ** 2,
    )
    np.testing.assert_allclose(torch.cat(found).detach(), expected, rtol=1e-3)
    assert prediction.sample((50_000,)).mean().item() == pytest.approx(expected[2], rel=0.1)


def test_counts_in_the_hundreds_get_their_dispersion_and_their_coverage():
    x = torch.randn(3000, 2)
    y = torch.distributions.NegativeBinomial(20, logits=5 + x[:, 0] - np.log(20)).sample()
    model, likelihood = DEKL(MLPEnsemble(2)), CountLikelihood()
    fit(VariationalELBO(likelihood, model, 2000), (x[:2000], y[:2000]), epochs=60, lr=0.01)
    low, high = likelihood(model(x[2000:])).sample((500,)).quantile(torch.tensor([0.05, 0.95]), dim=0)
    assert likelihood.dispersion.item() == pytest.approx(1 / 20, rel=0.3)
    assert 0.86 < ((low <= y[2000:]) & (y[2000:] <= high)).float().mean() < 0.94


@pytest.mark.parametrize("batch_shape", [(), (3,)])
@pytest.mark.parametrize("name", ["categorical", "negative binomial", "poisson"])
def test_the_bare_tensor_loss_equals_the_stock_elbo(name, batch_shape):
    likelihood, num_outputs = {
        "categorical": (CategoricalLikelihood(4), 4),
        "negative binomial": (CountLikelihood(batch_shape=batch_shape), None),
        "poisson": (CountLikelihood(dispersion=None), None),
    }[name]
    model = DEKL(network(batch_shape=batch_shape), num_outputs=num_outputs, mean_module=ConstantMean())
    mll = VariationalELBO(likelihood, scramble(model), num_data=99, beta=0.7).double()
    x, y = regression_data()[0], torch.randint(4, (60,)).double()
    assert has_free_energy(mll)
    losses = free_energy(mll, x, y), -mll(model(x), y)
    assert_close(*losses)
    assert_close(*(torch.autograd.grad(loss.sum(), list(mll.parameters())) for loss in losses))


@pytest.mark.parametrize(
    ("likelihood", "num_outputs", "y", "message"),
    [
        (CategoricalLikelihood(3), 2, 0, "takes num_outputs=3"),
        (CategoricalLikelihood(3), 3, 3, "labels 0 to 2"),
        (CountLikelihood(), None, 0.5, "counts"),
        (CountLikelihood(), 2, 1, r"shape \(..., 5, 2\)"),
    ],
)
def test_bad_targets(likelihood, num_outputs, y, message):
    mll = VariationalELBO(likelihood, DEKL(MLPEnsemble(3), num_outputs=num_outputs), 5)
    with pytest.raises(ValueError, match=message):
        fit(mll, (torch.randn(5, 3), torch.full((5,), y)))
