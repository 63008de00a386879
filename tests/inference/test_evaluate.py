"""evaluate, against SciPy, scikit-learn and distributions that are known to be right."""

import gpytorch
import numpy as np
import pytest
import torch
from gpytorch import likelihoods
from gpytorch.models.deep_gps import DeepGP
from helpers import Exact, LargestTensor, calls, gaussian, network, regression_data, scramble, state
from scipy import stats
from sklearn import metrics
from torch import nn
from torch.distributions import Bernoulli, Categorical, Normal
from torch.testing import assert_close
from torch.utils.data import DataLoader, TensorDataset

import gpytorch_dekl as dekl
from gpytorch_dekl import DEKL, CategoricalLikelihood, Scores, evaluate


def assert_gaussian(scores, mean, variance, y):
    known = y.isfinite()
    normal, y = stats.norm(mean.detach()[known], variance.detach().sqrt()[known]), y[known].numpy()
    levels, distance = np.arange(0.05, 1, 0.1), np.abs(2 * normal.cdf(y) - 1)
    error = np.abs((distance < levels[:, None]).mean(1) - levels).mean()
    expected = (
        -normal.logpdf(y).mean(),
        np.sqrt(np.mean((y - normal.mean()) ** 2)),
        None,
        (distance < 0.95).mean(),
        error,
    )
    assert scores == pytest.approx(expected)


def test_gaussian_scores_are_scipys_from_tensors_arrays_and_loaders():
    (x, y), model, likelihood = regression_data(2500), scramble(DEKL(network())), gaussian(0.3)
    y[3] = torch.nan
    prediction, before = likelihood(model(x)), state(model)
    for data in ((x, y), (x.numpy(), y.numpy()), DataLoader(TensorDataset(x, y), 300, shuffle=True, drop_last=True)):
        assert_gaussian(evaluate(model, likelihood, data), prediction.mean, prediction.variance, y)
    assert model.training
    assert_close(state(model), before)
    assert [line.split()[0] for line in repr(Scores.of(prediction, y)).splitlines()] == [
        "nll",
        "rmse",
        "coverage",
        "calibration_error",
    ]


@pytest.mark.parametrize("rank", [0, 1])
def test_several_targets_with_gaps(rank):
    x, y = torch.randn(50, 3).double(), torch.randn(50, 2).double()
    y[::3, 1] = torch.nan
    model, likelihood = (
        scramble(DEKL(network(), num_outputs=2)),
        likelihoods.MultitaskGaussianLikelihood(2, rank=rank).double(),
    )
    prediction = likelihood(model(x))
    assert_gaussian(evaluate(model, likelihood, (x, y)), prediction.mean, prediction.variance, y)


def test_an_exact_gp_with_known_noise_needs_that_of_the_new_rows():
    (x, y), noise = regression_data(80), torch.rand(80).double()
    likelihood = likelihoods.FixedNoiseGaussianLikelihood(noise[:40], learn_additional_noise=True).double()
    model = Exact(x[:40], y[:40], likelihood, gpytorch.kernels.RBFKernel()).double().eval()
    latent = model(x[40:])
    scores = evaluate(model, likelihood, (x[40:], y[40:], noise[40:]))
    assert_gaussian(scores, latent.mean, latent.variance + noise[40:] + likelihood.second_noise, y[40:])
    with pytest.raises(ValueError, match=r"Pass \(x, y, noise\)"):
        evaluate(model, likelihood, (x[40:], y[40:]))


def test_scores_of_labels_are_scikit_learns():
    x, y = 3 * torch.randn(1500, 3).double(), torch.randint(4, (1500,))
    model, likelihood = scramble(DEKL(network(), num_outputs=4)), dekl.CategoricalLikelihood(4)
    probabilities = likelihood(model(x)).probs.detach().numpy()
    confidence, is_right = probabilities.max(1), probabilities.argmax(1) == y.numpy()
    bins = [np.floor(10 * confidence) == number for number in range(10)]
    error = sum(own.mean() * abs(confidence[own].mean() - is_right[own].mean()) for own in bins if own.any())
    assert evaluate(model, likelihood, (x, y)) == pytest.approx(
        (metrics.log_loss(y, probabilities), None, is_right.mean(), None, error)
    )


class Ratings(likelihoods._OneDimensionalLikelihood):
    def forward(self, f, *args, **kwargs):
        below = (torch.tensor([-1.0, 1]) - f[..., None]).sigmoid()
        return Categorical(nn.functional.pad(below, (0, 1), value=1) - nn.functional.pad(below, (1, 0)))


# Each with its model's number of outputs.
LIKELIHOODS = {
    "probit": (likelihoods.BernoulliLikelihood, None),
    "tags": (dekl.LogisticLikelihood, 3),
    "softmax": (lambda: likelihoods.SoftmaxLikelihood(num_features=2, num_classes=3), 2),
    "ratings": (Ratings, None),
    "counts": (dekl.CountLikelihood, None),
    "counts of two": (lambda: dekl.CountLikelihood(dispersion=None), 2),
    "poisson": (likelihoods.PoissonLikelihood, None),
    "student": (likelihoods.StudentTLikelihood, None),
    "laplace": (likelihoods.LaplaceLikelihood, None),
    "beta": (likelihoods.BetaLikelihood, None),
    "heteroscedastic": (dekl.HeteroscedasticGaussianLikelihood, 2),
}


@pytest.mark.parametrize("name", LIKELIHOODS)
@torch.no_grad()
def test_targets_drawn_from_the_model_are_calibrated(name):
    make, num_outputs = LIKELIHOODS[name]
    x, model, likelihood = (
        torch.randn(2000, 3).double(),
        scramble(DEKL(network(), num_outputs=num_outputs)),
        make().double(),
    )
    latent = model(x)
    given = likelihood.forward(Normal(latent.mean, latent.stddev).sample((400,)))
    y = given.sample()[0].double()
    scores = evaluate(model, likelihood, (x, y))
    assert scores.nll == pytest.approx(-given.log_prob(y).exp().mean(0).log().mean().item(), abs=0.01)
    assert scores.calibration_error < 0.035
    if isinstance(given, Bernoulli | Categorical):
        probabilities = given.probs.mean(0)
        predicted = probabilities > 0.5 if isinstance(given, Bernoulli) else probabilities.argmax(-1)
        assert scores.accuracy == pytest.approx((predicted == y).double().mean().item(), abs=0.02)
        assert scores.rmse is scores.coverage is None
    else:
        assert scores.coverage == pytest.approx(0.95, abs=0.015)
        assert scores.rmse == pytest.approx((y - given.mean.mean(0)).square().mean().sqrt().item(), rel=0.01)
        assert scores.accuracy is None


def test_a_dirichlet_is_scored_on_its_labels():
    x, labels = torch.randn(60, 3).double(), torch.arange(60) % 3
    likelihood = likelihoods.DirichletClassificationLikelihood(labels, dtype=torch.float64)
    model = scramble(DEKL(network(), batch_shape=[3]))
    expected = (model(x).mean.argmax(0) == labels).double().mean().item()
    assert evaluate(model, likelihood, (x, labels)).accuracy == pytest.approx(expected, abs=0.05)


class TwoLayers(DeepGP):
    def __init__(self):
        super().__init__()
        self.hidden, self.last = dekl.DEKLLayer(network(), num_outputs=2), dekl.DEKLLayer(network(2))

    def forward(self, x):
        return self.last(self.hidden(x))


def test_mixtures_are_scored_as_mixtures():
    (x, y), likelihood = regression_data(500), gaussian(0.01)
    ensemble = dekl.DeepEnsemble(network())
    expected = -Normal(ensemble(x), 0.1).log_prob(y).logsumexp(0).mean().item() + np.log(5)
    assert evaluate(ensemble, likelihood, (x, y)).nll == pytest.approx(expected)
    deep, likelihood = scramble(TwoLayers()).eval(), gaussian(0.5)
    expected = -likelihood.log_marginal(y, deep(x)).exp().mean(0).log().mean().item()
    assert evaluate(deep, likelihood, (x, y)).nll == pytest.approx(expected, abs=0.02)


def test_memory_does_not_grow_with_the_rows():
    x, model = torch.randn(20_000, 3).double(), DEKL(network())
    seen = calls(model.feature_network)
    with LargestTensor() as largest:
        evaluate(model, likelihoods.StudentTLikelihood(), (x, x[:, 0]))
    assert max(seen) == 1024
    assert largest.numel <= 512 * 1024


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (lambda x, y: (gaussian(1.0), DEKL(network()), (x, y)), "a model and its likelihood"),
        (lambda x, y: (DEKL(network(batch_shape=[2])), gaussian(1.0), (x, y)), "merge"),
        (lambda x, y: (DEKL(network()), gaussian(1.0), (x, y * torch.nan)), "Every target is NaN"),
        (lambda x, y: (DEKL(network()), likelihoods.BernoulliLikelihood(), (x, y)), "labels 0 and 1"),
    ],
)
def test_bad_input(arguments, message):
    with pytest.raises((TypeError, ValueError), match=message):
        evaluate(*arguments(*regression_data()))


def test_a_network_that_gives_probabilities_is_refused():
    x = 3 * torch.randn(200, 3)
    with pytest.raises(ValueError, match="look like probabilities"):
        evaluate(torch.nn.Softmax(-1), CategoricalLikelihood(3), (x, x.argmax(-1)))
