"""refine and cross_fit under each kind of likelihood, against the distribution that made the targets."""

import copy

import pytest
import torch
from gpytorch import likelihoods
from gpytorch.mlls import VariationalELBO
from torch import distributions, nn
from torch.testing import assert_close

from gpytorch_dekl import (
    DEKL,
    CategoricalLikelihood,
    HeteroscedasticGaussianLikelihood,
    MLPEnsemble,
    cross_fit,
    fit,
    load_refined,
    refine,
)

pytestmark = pytest.mark.usefixtures("few_features")


class Waiting(likelihoods._OneDimensionalLikelihood):
    """One that the library has never heard of."""

    def forward(self, function_samples, *args, **kwargs):
        return distributions.Exponential((-function_samples).exp())


def stddev(x):
    return 30 * (0.7 * x[:, 1]).exp()


# Each likelihood for some inputs, and the true distribution of y for those and a curve.
CASES = {
    "Student-t": (
        lambda _: likelihoods.StudentTLikelihood(),
        lambda _, f: distributions.StudentT(2.2, 1e4 + 300 * f, 40),
    ),
    "Laplace": (lambda _: likelihoods.LaplaceLikelihood(), lambda _, f: distributions.Laplace(1e-3 * f, 1e-4)),
    "Beta": (
        lambda _: likelihoods.BetaLikelihood(),
        lambda _, f: distributions.Beta(60 * f.sigmoid() + 1, 60 * (-f).sigmoid() + 1),
    ),
    "Poisson": (lambda _: likelihoods.PoissonLikelihood(), lambda _, f: distributions.Poisson(150 + 80 * f)),
    "negative binomial": (
        lambda _: likelihoods.NegativeBinomialLikelihood(),
        lambda _, f: distributions.NegativeBinomial(40 + 25 * f, probs=0.75),
    ),
    "own": (lambda _: Waiting(), lambda _, f: distributions.Exponential((-2 * f).exp())),
    "fixed noise": (
        lambda x: likelihoods.FixedNoiseGaussianLikelihood(stddev(x).square()),
        lambda x, f: distributions.Normal(900 + 200 * f, stddev(x)),
    ),
    "heteroscedastic": (
        lambda _: HeteroscedasticGaussianLikelihood(),
        lambda x, f: distributions.Normal(900 + 200 * f, stddev(x)),
    ),
}


def inputs(num_rows):
    return 4 * torch.rand(num_rows, 2) - 2


def by_fit_and_refine(likelihood, data, **options):
    model = DEKL(MLPEnsemble(2, (8,)), **options)
    fit(VariationalELBO(likelihood, model, 400), data, callback=lambda history: len(history) == 15)
    return refine(model, likelihood, data)


def by_head(likelihood, data, **options):
    return refine(DEKL(nn.Identity(), num_features=2, **options), likelihood, data)


def by_cross_fit(likelihood, data, num_outputs=None, batch_shape=None):
    members = DEKL(MLPEnsemble(2, (8,), batch_shape=[3]), num_outputs=num_outputs)
    return cross_fit(members, likelihood, data, num_steps=120)


METHODS = pytest.mark.parametrize("method", [by_fit_and_refine, by_head, by_cross_fit])


@METHODS
@pytest.mark.parametrize("kind", CASES)
def test_new_targets_score_nearly_as_under_the_truth(kind, method):
    (build, truth_at), x, new = CASES[kind], inputs(400), inputs(2000)
    y, truth = truth_at(x, x[:, 0].sin()).sample(), truth_at(new, new[:, 0].sin())
    y[::20] = torch.nan if method is not by_fit_and_refine else y[::20]
    model, likelihood = method(build(x), (x, y), num_outputs=2 if kind == "heteroscedastic" else None)
    noise, targets = {"noise": stddev(new).square()} if kind == "fixed noise" else {}, truth.sample()
    with torch.no_grad():
        found = likelihood.log_marginal(targets, model(new), **noise)
        assert (truth.log_prob(targets) - found).mean() < 0.12
        assert (model(torch.tensor([[9.0, 0]])).stddev > 2 * model(new).stddev.median(0).values).view(-1)[0]


@METHODS
def test_a_dirichlets_classes_are_a_batch(method):
    x, new = inputs(400), inputs(500)
    likelihood = likelihoods.DirichletClassificationLikelihood(
        (x[:, 0] + 2).long().clamp_max(2), learn_additional_noise=True
    )
    model, _ = method(likelihood, (x, likelihood.transformed_targets), batch_shape=[3])
    assert model(new).mean.shape == model(new).variance.shape == (3, 500)
    assert (model(new).mean.argmax(0) == (new[:, 0] + 2).long().clamp_max(2)).float().mean() > 0.93


@pytest.mark.parametrize("method", [by_head, by_cross_fit])
def test_each_task_may_lack_some_targets(method):
    x, scale = inputs(1400), torch.tensor([1000, 0.01])
    y = scale * (x.sin() + 0.1 * torch.randn(1400, 2))
    seen = y[:400].masked_fill(torch.rand(400, 2) < 0.4, torch.nan)
    model, likelihood = method(likelihoods.MultitaskGaussianLikelihood(2), (x[:400], seen), num_outputs=2)
    prediction = likelihood(model(x[400:]))
    assert ((prediction.mean - y[400:]).std(0) / scale).max() < 0.15
    assert ((prediction.mean - y[400:]) / prediction.stddev).std(0).tolist() == pytest.approx([1, 1], abs=0.25)


def test_rows_without_a_target_change_nothing():
    x = inputs(100).double()
    y = (x[:, 0].sin() + 0.1 * torch.randn(100)).masked_fill(torch.arange(100) >= 80, torch.nan)
    head = DEKL(nn.Identity(), num_features=2).double()
    with_gaps, without = (
        refine(head, likelihoods.GaussianLikelihood(), rows)[0] for rows in ((x, y), (x[:80], y[:80]))
    )
    assert_close(with_gaps(x).mean, without(x).mean)


def test_a_network_takes_known_noise_with_its_validation_rows_and_the_likelihood_stays_as_it_was():
    x, network = inputs(300), nn.Linear(2, 1)
    y, noise = 200 * x[:, 0] + stddev(x) * torch.randn(300), stddev(x).square()
    given = likelihoods.FixedNoiseGaussianLikelihood(noise[:200], learn_additional_noise=True)
    before = copy.deepcopy(given.state_dict())
    model, likelihood = refine(network, given, (x[:200], y[:200]), validation=(x[200:], y[200:], noise[200:]))
    assert_close(given.state_dict(), before)
    assert likelihood.second_noise < 0.1 * noise.mean()
    assert (model(x).mean - 200 * x[:, 0]).std() < 10
    assert_close(load_refined(network, model.state_dict())(x).variance, model(x).variance)


def test_fit_finds_the_units_of_counts_under_a_softplus():
    x, model, likelihood = inputs(300), DEKL(MLPEnsemble(2, (8,))), likelihoods.PoissonLikelihood()
    fit(
        VariationalELBO(likelihood, model, 300),
        (x, torch.poisson(900 + 200 * x[:, 0])),
        callback=lambda history: len(history) == 60,
    )
    assert (model(x).mean - 900 - 200 * x[:, 0]).abs().mean() < 20


def test_few_held_out_labels_do_not_narrow_the_prior():
    covered = []
    for seed in range(3):
        torch.manual_seed(seed)
        x = 4 * torch.rand(400, 1) - 2
        chance = (x[:, 0] + 0.5 * (4 * x[:, 0]).sin()).sigmoid()
        labels, network = torch.bernoulli(chance).long(), torch.nn.Linear(1, 1)
        network.load_state_dict({"weight": torch.ones(1, 1), "bias": torch.zeros(1)})  # It has missed the wave.
        model, _ = refine(
            network, CategoricalLikelihood(2), (x[:340], labels[:340]), validation=(x[340:], labels[340:])
        )
        latent = model(x)
        errors = latent.mean.diff(dim=-1)[:, 0] - chance.logit()
        covered.append((errors.abs() < 1.96 * latent.variance.sum(-1).sqrt()).float().mean())
    assert min(covered) > 0.8


@pytest.mark.parametrize("seed", range(4))
@pytest.mark.parametrize("keep_mean", [False, True])
def test_the_latent_variance_does_not_take_the_noises_place(seed, keep_mean):
    """The noise is far below the first guess at it, and the network is the truth."""
    torch.manual_seed(seed)
    x, network = torch.randn(200, 2), torch.nn.Linear(2, 2).requires_grad_(False)
    y = network(x) + 0.05 * torch.randn(200, 2)
    y[::3, 0] = torch.nan
    rows, validation = (x[:100], y[:100]), (x[100:], y[100:])
    likelihood = likelihoods.MultitaskGaussianLikelihood(2)
    _, likelihood = refine(network, likelihood, rows, validation=validation, keep_mean=keep_mean)
    assert (likelihood.noise + likelihood.task_noises).sqrt().tolist() == pytest.approx([0.05, 0.05], rel=0.3)
