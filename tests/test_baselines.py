"""DeepEnsemble and learner_correlation."""

import copy

import numpy as np
import pytest
import torch
from gpytorch.likelihoods import BernoulliLikelihood, PoissonLikelihood, SoftmaxLikelihood
from helpers import network, regression_data, scramble, state
from torch import nn
from torch.testing import assert_close

from gpytorch_dekl import (
    DEKL,
    DeepEnsemble,
    Ensemble,
    EnsembleLogLikelihood,
    HeteroscedasticGaussianLikelihood,
    fit,
    learner_correlation,
)

pytestmark = pytest.mark.usefixtures("device")


def test_members_train_as_they_would_alone():
    members, (x, y) = [nn.Linear(3, 2).double() for _ in range(3)], regression_data()
    alone = copy.deepcopy(members[1])
    model = DeepEnsemble(Ensemble(members, features_per_learner=2))
    fit(EnsembleLogLikelihood(HeteroscedasticGaussianLikelihood(), model), (x, y), epochs=20, lr=0.01)
    optimizer = torch.optim.Adam(alone.parameters(), lr=0.01)
    for _ in range(20):
        optimizer.zero_grad()
        nn.functional.gaussian_nll_loss(alone(x)[:, 0], y, alone(x)[:, 1].exp()).backward()
        optimizer.step()
    assert_close(state(members[1]), state(alone), rtol=0, atol=1e-5)


@pytest.mark.parametrize("batch_shape", [(), (5,)])
def test_prediction_and_validation_use_the_mixtures_moments(batch_shape):
    net, (x, y) = network(features_per_learner=2, batch_shape=batch_shape), regression_data()
    model, likelihood = DeepEnsemble(net), HeteroscedasticGaussianLikelihood()
    history = fit(EnsembleLogLikelihood(likelihood, model), (x, y), validation=(x, y), epochs=3, lr=0.03)
    means, variances = net(x)[..., ::2], net(x)[..., 1::2].exp()
    prediction = model.predict(x, likelihood)
    assert_close(prediction.mean, means.mean(-1))
    assert_close(prediction.variance, (variances + means**2).mean(-1) - means.mean(-1) ** 2)
    assert history.best_epoch.shape == batch_shape
    assert_close(history.validation_loss.amin(0), -prediction.log_prob(y).mean(-1).cpu())


def test_other_likelihoods_give_the_mixture_itself():
    net, (x, _), y = network(), regression_data(), torch.arange(60).double() % 4
    model, likelihood = DeepEnsemble(net), PoissonLikelihood()
    history = fit(EnsembleLogLikelihood(likelihood, model), (x, y), validation=(x, y), epochs=1)
    members = torch.distributions.Poisson(nn.functional.softplus(net(x)))
    expected = torch.distributions.MixtureSameFamily(torch.distributions.Categorical(torch.ones(5).double()), members)
    actual, values = model.predict(x, likelihood), y + torch.arange(5)[:, None]
    assert_close((actual.mean, actual.variance), (expected.mean, expected.variance))
    assert_close(actual.log_prob(values), expected.log_prob(values))
    assert_close(history.validation_loss[0], -expected.log_prob(y).mean().cpu())


@pytest.mark.parametrize("softmax", [False, True])
def test_classifier_averages_probabilities(softmax):
    x, _ = regression_data(200)
    y, net = (x[:, 0] > 0).long(), network(features_per_learner=2 if softmax else 1)
    likelihood = SoftmaxLikelihood(num_classes=2, mixing_weights=False) if softmax else BernoulliLikelihood()
    model = DeepEnsemble(net)
    fit(EnsembleLogLikelihood(likelihood, model), (x, y), validation=(x, y), epochs=20, lr=0.02)
    probs = model.predict(x, likelihood).probs
    positive = (net(x)[:, 1::2] - net(x)[:, ::2]).sigmoid() if softmax else torch.special.ndtr(net(x))
    assert_close(probs[:, 1] if softmax else probs, positive.mean(-1))
    assert_close(model.predict(x[:2], likelihood).probs, probs[:2])
    assert ((positive.mean(-1) > 0.5) == y).double().mean() > 0.95


@pytest.mark.parametrize("kind", ["ensemble", "one output", "two outputs"])
def test_correlation_equals_numpys(kind):
    net, (x, _) = network(features_per_learner=2, batch_shape=[3]), regression_data()
    features, output = net(x)[1], int(kind == "two outputs")
    if kind == "ensemble":
        model, shares = DeepEnsemble(net), features[:, ::2]
    else:
        model = scramble(DEKL(net, num_outputs=2 if output else None))
        weighted = features * next(model.variational_parameters())[1].view(-1, 10)[output]
        shares = weighted[:, ::2] + weighted[:, 1::2]
    expected = torch.from_numpy(np.corrcoef(shares.detach().cpu().numpy().T))
    assert_close(learner_correlation(model, x, output=output)[1].cpu(), expected)


def test_constant_learner_has_no_correlation():
    x = torch.cat([torch.randn(7, 2), torch.full((7, 1), 0.1)], dim=-1)
    correlation = learner_correlation(DEKL(nn.Identity(), num_features=3), x)
    assert correlation[2].isnan().all()
    assert correlation[:2, :2].isfinite().all()


def test_bad_input():
    x, _ = regression_data()
    with pytest.raises(TypeError, match="no num_learners"):
        DeepEnsemble(nn.Linear(3, 2))
    with pytest.raises(TypeError, match="DEKL or a DeepEnsemble"):
        learner_correlation(network(), x)
    with pytest.raises(ValueError, match="at least 2 rows"):
        learner_correlation(DEKL(network()), x[:1])
    with pytest.raises(ValueError, match=r"one of \[0\], got 1"):
        learner_correlation(DEKL(network()), x, output=1)
