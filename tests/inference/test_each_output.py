"""A one-dimensional likelihood on each of several outputs, with missing targets."""

import copy

import pytest
import torch
from gpytorch import likelihoods
from gpytorch.mlls import PredictiveLogLikelihood, VariationalELBO
from helpers import scramble
from torch import distributions, nn
from torch.testing import assert_close

from gpytorch_dekl import DEKL, CountLikelihood, LogisticLikelihood, MLPEnsemble, cross_fit, evaluate, fit, refine


class Exponential(likelihoods._OneDimensionalLikelihood):
    def forward(self, f, *args, **kwargs):
        return distributions.Exponential((-f).exp())


# Each likelihood, and the targets' true distribution.
KINDS = {
    "probit": (likelihoods.BernoulliLikelihood, lambda f: distributions.Bernoulli(torch.special.ndtr(f))),
    "logistic": (LogisticLikelihood, lambda f: distributions.Bernoulli(logits=2 * f)),
    "counts": (CountLikelihood, lambda f: distributions.Poisson((1 + f / 2).exp())),
    "heavy tails": (likelihoods.StudentTLikelihood, lambda f: distributions.StudentT(3, 50 + 10 * f, 2)),
    "the user's": (Exponential, lambda f: distributions.Exponential((-f).exp())),
}


def problem(kind, num_outputs=3, num_rows=300):
    """Return rows of which a third of the targets are missing, complete test rows, and the truth's NLL on those."""
    x = torch.randn(num_rows + 500, 3)
    truth = KINDS[kind][1](x @ nn.functional.normalize(torch.randn(3, num_outputs), dim=0) - torch.rand(num_outputs))
    y = truth.sample()
    seen = y[:num_rows].masked_fill(torch.rand(num_rows, num_outputs) < 1 / 3, torch.nan)
    return (x[:num_rows], seen), (x[num_rows:], y[num_rows:]), -truth.log_prob(y)[num_rows:].mean().item()


def model_of(num_outputs=3, **options):
    return DEKL(MLPEnsemble(3, (16,), num_learners=2, features_per_learner=3, **options), num_outputs=num_outputs)


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.usefixtures("few_features")
def test_fit_and_refine_come_close_to_the_truth(kind):
    (rows, test, best), model, likelihood = problem(kind), model_of(), KINDS[kind][0]()
    fit(VariationalELBO(likelihood, model, num_data=300), rows, callback=lambda history: len(history) == 120)
    assert evaluate(model, likelihood, test).nll < best + 0.15
    scores = evaluate(*refine(model, likelihood, rows), test)
    assert best - 0.02 < scores.nll < best + 0.1
    assert scores.calibration_error < 0.08


@pytest.mark.parametrize("kind", ["probit", "counts", "heavy tails"])
@pytest.mark.usefixtures("few_features")
def test_cross_fit_comes_close_to_the_truth(kind):
    rows, test, best = problem(kind)
    scores = evaluate(*cross_fit(model_of(batch_shape=[3]), KINDS[kind][0](), rows, num_steps=60), test)
    assert best - 0.02 < scores.nll < best + 0.07


@pytest.mark.parametrize("objective", [VariationalELBO, PredictiveLogLikelihood])
@pytest.mark.parametrize("kind", ["probit", "counts"])
def test_the_objective_sums_the_known_targets_and_counts_the_kl_term_once(kind, objective):
    (x, y), model, likelihood = problem(kind, num_rows=30)[0], scramble(model_of()), KINDS[kind][0]()
    latent, term = model(x), likelihood.expected_log_prob if objective is VariationalELBO else likelihood.log_marginal
    known = [(y[:, t].isfinite(), t) for t in range(3)]
    fit_term = sum(term(y[is_known, t], latent[:, t][is_known.nonzero()[:, 0]]).sum() for is_known, t in known)
    expected = (model.variational_strategy.kl_divergence() - fit_term) / 30
    mll = objective(likelihood, model, num_data=30)
    assert_close(fit(mll, (x, y), epochs=1).train_loss[0], expected.detach())
    assert mll.likelihood is likelihood


@pytest.mark.parametrize("num_outputs", [2, 20])
@pytest.mark.parametrize("make", [LogisticLikelihood, likelihoods.BernoulliLikelihood])
@pytest.mark.usefixtures("few_features")
def test_a_network_that_was_trained_on_logits_goes_in_as_it_is(make, num_outputs):
    x = torch.randn(1200, 5)
    y = torch.bernoulli((x @ torch.randn(5, num_outputs) - 1).sigmoid())
    network = nn.Sequential(nn.Linear(5, 32), nn.ReLU(), nn.Linear(32, num_outputs))
    optimizer = torch.optim.Adam(network.parameters(), lr=0.01)
    for _ in range(60):
        optimizer.zero_grad()
        nn.BCEWithLogitsLoss()(network(x[:300]), y[:300]).backward()
        optimizer.step()
    own = nn.BCEWithLogitsLoss()(network(x[400:]), y[400:]).item()
    assert evaluate(network, LogisticLikelihood(), (x[400:], y[400:])).nll == pytest.approx(own, rel=1e-5)
    model, likelihood = refine(network, make(), (x[:300], y[:300]), validation=(x[300:400], y[300:400]))
    assert evaluate(model, likelihood, (x[400:], y[400:])).nll < own + 0.01
    assert_close(likelihood(model(1e3 * x[:1])).probs[0], y[:400].mean(0), rtol=0, atol=0.05)


@pytest.mark.usefixtures("few_features", "rough_fits")
def test_a_head_holds_rows_out_although_each_has_its_own_set_of_labels():
    rows, test, best = problem("logistic", num_outputs=30, num_rows=150)
    head = DEKL(nn.Identity(), num_features=3, num_outputs=30)
    assert evaluate(*refine(head, LogisticLikelihood(), rows), test).nll < best + 0.05


def test_labels_outside_the_support_and_a_batch_of_parameters_are_refused():
    (x, y), model = problem("probit", num_rows=20)[0], model_of()
    before, y[7, 2] = copy.deepcopy(model.state_dict()), 2
    with pytest.raises(ValueError, match="labels 0 and 1, but y holds 2 at row 7"):
        fit(VariationalELBO(LogisticLikelihood(), model, num_data=20), (x, y))
    assert_close(model.state_dict(), before)
    with pytest.raises(ValueError, match="no batch_shape"):
        refine(model, CountLikelihood(batch_shape=[3]), (x, y))
