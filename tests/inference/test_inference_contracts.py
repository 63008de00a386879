"""What every entry point promises under every likelihood, at the sizes that ship and against a known truth."""

import copy
from collections.abc import Callable
from functools import cache
from typing import NamedTuple

import gpytorch
import pytest
import torch
from gpytorch import likelihoods as stock
from gpytorch.constraints import GreaterThan, Interval, Positive
from gpytorch.mlls import VariationalELBO
from torch import distributions as dist
from torch import nn
from torch.nn.functional import pad
from torch.testing import assert_close

from gpytorch_dekl import (
    DEKL,
    CategoricalLikelihood,
    CountLikelihood,
    HeteroscedasticGaussianLikelihood,
    MLPEnsemble,
    cross_fit,
    fit,
    load_refined,
    refine,
)

NUM_ROWS = 300


class Ratings(stock._OneDimensionalLikelihood):
    """Five ordered grades, which the library has never heard of."""

    def __init__(self, log_scale=0.0):
        super().__init__()
        self.log_scale = nn.Parameter(torch.tensor(log_scale))

    def forward(self, f, *args, **kwargs):
        below = ((torch.arange(-1.5, 2).to(f) - f[..., None]) / self.log_scale.exp()).sigmoid()
        return dist.Categorical(probs=(pad(below, (0, 1), value=1) - pad(below, (1, 0))).clamp_min(1e-7))


class LogNormal(stock.GaussianLikelihood):
    """A subclass with a density of its own."""

    def forward(self, f, *args, **kwargs):
        return dist.LogNormal(f, self.noise.sqrt())

    def expected_log_prob(self, y, f, *args, **kwargs):
        return super().expected_log_prob(y.log(), f) - y.log()

    def log_marginal(self, y, f, *args, **kwargs):
        return super().log_marginal(y.log(), f) - y.log()


def stddev(x):
    return 30 * (0.7 * x[:, 1]).exp()


class Kind(NamedTuple):
    """A likelihood for some inputs, the latent function for a curve of about 1, and the targets' true distribution."""

    likelihood: Callable
    latent: Callable
    targets: Callable
    num_outputs: int | None = None


def real(curve):
    return 900 + 200 * curve


KINDS = {
    "Gaussian": Kind(lambda _: stock.GaussianLikelihood(), real, lambda _, f: dist.Normal(f, 40)),
    "known noise": Kind(
        lambda x: stock.FixedNoiseGaussianLikelihood(stddev(x).square()), real, lambda x, f: dist.Normal(f, stddev(x))
    ),
    "two targets": Kind(
        lambda _: stock.MultitaskGaussianLikelihood(2),
        lambda curve: torch.stack([1000 * curve, -0.01 * curve], dim=-1),
        lambda _, f: dist.Independent(dist.Normal(f, torch.tensor([200, 0.001])), 1),
        num_outputs=2,
    ),
    "heteroscedastic": Kind(
        lambda _: HeteroscedasticGaussianLikelihood(), real, lambda x, f: dist.Normal(f, stddev(x)), num_outputs=2
    ),
    "Student-t": Kind(lambda _: stock.StudentTLikelihood(), real, lambda _, f: dist.StudentT(2.2, f, 30)),
    "Laplace": Kind(lambda _: stock.LaplaceLikelihood(), lambda c: 1e-3 * c, lambda _, f: dist.Laplace(f, 1e-4)),
    "Beta": Kind(
        lambda _: stock.BetaLikelihood(),
        lambda c: c,
        lambda _, f: dist.Beta(60 * f.sigmoid() + 1, 60 * (-f).sigmoid() + 1),
    ),
    "Poisson": Kind(lambda _: stock.PoissonLikelihood(), lambda c: 150 + 80 * c, lambda _, f: dist.Poisson(f)),
    "negative binomial": Kind(
        lambda _: stock.NegativeBinomialLikelihood(),
        lambda curve: 120 + 75 * curve,
        lambda _, f: dist.NegativeBinomial(f / 3, probs=0.75),
    ),
    "counts": Kind(lambda _: CountLikelihood(), lambda c: 2 + c, lambda _, f: dist.Poisson(f.exp())),
    "Bernoulli": Kind(
        lambda _: stock.BernoulliLikelihood(), lambda c: 1.5 * c, lambda _, f: dist.Bernoulli(torch.special.ndtr(f))
    ),
    "classes": Kind(
        lambda _: CategoricalLikelihood(3),
        lambda curve: torch.stack([2 * curve, 0 * curve, -2 * curve], dim=-1),
        lambda _, f: dist.Categorical(logits=f),
        num_outputs=3,
    ),
    "ratings": Kind(
        lambda _: Ratings(), lambda c: 1.5 * c, lambda _, f: Ratings(-1.2).requires_grad_(False).forward(f)
    ),
    "log-normal": Kind(lambda _: LogNormal(), lambda c: 2 + c, lambda _, f: dist.LogNormal(f, 0.2)),
}


def draw(name, num_rows, width=2):
    """Only the first column moves the latent function."""
    x = 4 * torch.rand(num_rows, width) - 2
    f = KINDS[name].latent((2 * x[:, 0]).sin())
    return x, f, KINDS[name].targets(x, f).sample()


def fitted(likelihood, data, **options):
    model = DEKL(MLPEnsemble(data[0].size(-1), (8,)), **options)
    with gpytorch.settings.observation_nan_policy("fill" if data[1].isnan().any() else "ignore"):
        mll = VariationalELBO(likelihood, model, len(data[0]))
        fit(mll, data, callback=lambda history: len(history) == 30)
    return model, likelihood


def by_fit_and_refine(likelihood, data, **options):
    return refine(*fitted(likelihood, data, **options), data)


def by_head(likelihood, data, **options):
    return refine(DEKL(nn.Identity(), num_features=data[0].size(-1), **options).to(data[0].dtype), likelihood, data)


def by_cross_fit(likelihood, data, num_outputs=None, batch_shape=None):
    members = DEKL(MLPEnsemble(data[0].size(-1), (8,), batch_shape=[3]), num_outputs=num_outputs)
    # A noise that varies comes from the members alone, so they need time to learn it.
    num_steps = 250 if isinstance(likelihood, HeteroscedasticGaussianLikelihood) else 80
    return cross_fit(members.to(data[0].dtype), likelihood, data, num_steps=num_steps)


ENTRY_POINTS = pytest.mark.parametrize("method", [by_fit_and_refine, by_head, by_cross_fit])
# These train nothing, or take a missing target under any likelihood.
QUICK_ENTRY_POINTS = pytest.mark.parametrize("method", [by_head, by_cross_fit])


class Scores(NamedTuple):
    """The negative log likelihood less the truth's, and the latent function's errors in its own deviations."""

    excess: float
    z: torch.Tensor


@torch.no_grad()
def scores(name, model, likelihood, width=2):
    with torch.random.fork_rng():
        torch.manual_seed(99)
        x, f, y = draw(name, 1500, width)
    latent = model(x)
    noise = {"noise": stddev(x).square()} if name == "known noise" else {}
    found = likelihood.log_marginal(y, latent, **noise).clamp_min(-100)  # GPyTorch's quadrature can underflow.
    mean, variance = latent.mean, latent.variance
    if name == "heteroscedastic":
        mean, variance = mean[:, 0], variance[:, 0]
    elif name == "classes":  # Only the differences of logits are known.
        f, mean, variance = f[:, 0] - f[:, 2], mean[:, 0] - mean[:, 2], variance[:, 0] + variance[:, 2]
    excess = (KINDS[name].targets(x, KINDS[name].latent((2 * x[:, 0]).sin())).log_prob(y) - found).mean()
    return Scores(excess.item() / y[0].numel(), (mean - f) / variance.sqrt())


@cache
def solved(name, method):
    torch.manual_seed(0)
    x, _, y = draw(name, NUM_ROWS)
    return (x, y), method(KINDS[name].likelihood(x), (x, y), num_outputs=KINDS[name].num_outputs)


@ENTRY_POINTS
@pytest.mark.parametrize("name", KINDS)
def test_the_error_bars_are_neither_narrow_nor_wide(name, method):
    _, (model, likelihood) = solved(name, method)
    excess, z = scores(name, model, likelihood)
    assert excess < 0.1
    # The errors of one fit are a few draws, not one for each row, so their size varies far more than a coverage would.
    assert (z.abs() < 1.96).float().mean() > 0.65
    assert z.square().mean().sqrt() > 0.25
    near, far = model(torch.tensor([[0.0, 0], [9, 0]])).stddev.view(2, -1)[:, 0]
    assert far > 2 * near


@pytest.mark.parametrize("name", KINDS)
def test_refining_is_no_worse_than_what_it_was_given(name):
    x, _, y = draw(name, 60)
    given = fitted(KINDS[name].likelihood(x), (x, y), num_outputs=KINDS[name].num_outputs)
    assert scores(name, *refine(*given, (x, y))).excess < scores(name, *given).excess + 0.05


@pytest.mark.parametrize("name", KINDS)
def test_one_missing_target_changes_little(name):
    (x, y), whole = solved(name, by_head)
    y = y.float().clone()
    y.view(-1)[0] = torch.nan
    gappy = by_head(KINDS[name].likelihood(x), (x, y), num_outputs=KINDS[name].num_outputs)
    assert scores(name, *gappy).excess == pytest.approx(scores(name, *whole).excess, abs=0.04)


@ENTRY_POINTS
def test_an_output_that_is_seen_on_few_rows_or_in_one_region_keeps_honest_error_bars(method):
    x, _, y = draw("two targets", NUM_ROWS)
    y[x[:, 0] > -0.5, 1] = torch.nan
    model, likelihood = method(stock.MultitaskGaussianLikelihood(2), (x, y), num_outputs=2)
    x, _, y = draw("two targets", 1000)
    prediction, is_seen = likelihood(model(x)), x[:, 0] < -0.5
    z = ((prediction.mean - y) / prediction.stddev).detach()
    assert z[is_seen].std(0).tolist() == pytest.approx([1, 1], abs=0.3)
    assert z[~is_seen, 1].square().mean().sqrt() < 2  # It is one extrapolation, whose errors all go one way.


@QUICK_ENTRY_POINTS
@pytest.mark.parametrize("name", ["Gaussian", "two targets", "heteroscedastic", "Student-t"])
def test_units_change_nothing(name, method):
    x, _, y = (part.double() for part in draw(name, 80))
    results = []
    for x_scale, y_scale in [(1, 1), (torch.tensor([1e4, 1e-3]), 1e-7)]:
        torch.manual_seed(1)
        data = x_scale * (x + 3), y_scale * y
        model, _ = method(KINDS[name].likelihood(x), data, num_outputs=KINDS[name].num_outputs)
        latent = model(data[0])
        results.append([part.view(80, -1)[:, 0] / y_scale for part in (latent.mean, latent.stddev)])
    (mean, stddev), (other_mean, other_stddev) = results
    assert ((other_mean - mean) / stddev).abs().max() < 0.2
    assert_close(other_stddev, stddev, rtol=0.1, atol=0)


@ENTRY_POINTS
@pytest.mark.parametrize("width", [64, 65, 150])
def test_columns_that_do_not_matter_cost_little_however_many_they_are(width, method):
    x, _, y = draw("Gaussian", NUM_ROWS, width)
    assert scores("Gaussian", *method(stock.GaussianLikelihood(), (x, y)), width).excess < 0.35


class OwnCounts(stock._OneDimensionalLikelihood):
    def forward(self, f, *args, **kwargs):
        return dist.Poisson(f.exp())


@ENTRY_POINTS
@pytest.mark.parametrize("kind", [CountLikelihood, OwnCounts])
@pytest.mark.parametrize("num_events", [0, 1, 9])
def test_a_few_events_give_a_small_rate(num_events, kind, method):
    x, y = torch.randn(600, 3), (torch.arange(600) < num_events).float()
    model, likelihood = method(kind(), (x, y))
    assert num_events / 2000 < likelihood(model(torch.randn(500, 3))).mean.mean() < (2 + num_events) / 200


@pytest.mark.parametrize("kind", [CountLikelihood, OwnCounts, stock.PoissonLikelihood])
@pytest.mark.parametrize("num_events", [3, 9, 30])
def test_a_refined_heads_expected_counts_add_up_to_the_events(num_events, kind):
    x, y = torch.randn(600, 3), (torch.arange(600) < num_events).float()
    model, likelihood = by_head(kind(), (x, y))
    assert likelihood(model(x)).mean.mean().item() * len(y) == pytest.approx(num_events, abs=2 * num_events**0.5)


@ENTRY_POINTS
def test_tiny_known_noise_is_not_taken_for_a_certain_function(method):
    x = torch.rand(1060, 2)
    f = (5 * x[:, 0]).sin() * (3 * x[:, 1]).cos()
    model, _ = method(
        stock.FixedNoiseGaussianLikelihood(torch.full((60,), 1e-4)), (x[:60], f[:60] + 0.01 * torch.randn(60))
    )
    latent = model(x[60:])
    assert (latent.mean - f[60:]).std() < 0.04
    assert ((latent.mean - f[60:]).abs() < 1.96 * latent.stddev).float().mean() > 0.85


@ENTRY_POINTS
def test_the_likelihood_is_the_users_own(method):
    x, _, y = draw("Gaussian", 100)
    y = (y - 900) / 200  # Its noise is then 0.04.
    frozen = stock.GaussianLikelihood().initialize(noise=0.5).requires_grad_(False)
    bounded = stock.GaussianLikelihood(noise_constraint=Interval(0.2, 0.3))
    floored = stock.GaussianLikelihood(noise_constraint=GreaterThan(0.1))
    unenforced = stock.GaussianLikelihood(noise_constraint=GreaterThan(0.1, transform=None, initial_value=1.0))
    believed = stock.GaussianLikelihood(noise_prior=gpytorch.priors.LogNormalPrior(0, 0.01))
    limited = stock.GaussianLikelihood(noise_prior=gpytorch.priors.UniformPrior(0.1, 2.0))
    bounds = {
        limited: (0.1, 0.2),
        frozen: (0.5, 0.5),
        bounded: (0.2, 0.25),
        floored: (0.1, 0.13),
        unenforced: (0.1, 0.13),
        believed: (0.9, 1.1),
    }
    for given, (low, high) in bounds.items():
        _, found = method(given, (x, y))
        assert low - 1e-6 < found.noise < high + 1e-6
    assert type(solved("log-normal", method)[1][1]) is LogNormal


def test_a_constraints_initial_value_is_only_a_start():
    x, _, y = draw("Beta", NUM_ROWS)
    _, found = by_head(stock.BetaLikelihood(scale_constraint=Positive(initial_value=5.0)), (x, y))
    assert found.scale.item() == pytest.approx(60, rel=0.5)


@QUICK_ENTRY_POINTS
def test_a_subclass_with_another_link_is_not_taken_for_its_parent(method):
    class Logit(stock.BernoulliLikelihood):
        def forward(self, f, *args, **kwargs):
            return dist.Bernoulli(logits=f)

    x = torch.randn(1500, 1)
    model, _ = method(Logit(), (x, (1.5 * x[:, 0]).sigmoid().bernoulli()))
    assert model(torch.tensor([[-1.0], [1.0]])).mean.diff().item() == pytest.approx(3, abs=0.6)  # A probit has 1.8.


def test_given_base_rates_are_kept():
    x, _, y = draw("classes", 60)
    _, found = by_head(CategoricalLikelihood(3, base_rates=[0.8, 0.1, 0.1]), (x, y), num_outputs=3)
    assert_close(found.log_base.exp(), torch.tensor([0.8, 0.1, 0.1]))


@ENTRY_POINTS
def test_a_dirichlets_classes_are_a_batch_of_calibrated_logits(method):
    (x, _, labels), (new, f, _) = draw("classes", NUM_ROWS), draw("classes", 500)
    likelihood = stock.DirichletClassificationLikelihood(labels, learn_additional_noise=True)
    model, _ = method(likelihood, (x, likelihood.transformed_targets), batch_shape=[3])
    assert model(new).mean.shape == model(new).variance.shape == (3, 500)
    chances = model(new).sample(torch.Size([200])).softmax(1).mean(0)
    assert (chances.mT - f.softmax(-1)).abs().mean() < 0.1  # Equal chances are off by 0.23.


@pytest.mark.parametrize("rows_each", [1, 2])
def test_a_head_learns_from_a_row_or_two_of_each_class(rows_each):
    centers, labels = torch.randn(20, 128), torch.arange(20 * rows_each + 500) % 20
    x, count = centers[labels] + 1.2 * torch.randn(len(labels), 128), 20 * rows_each
    model, likelihood = by_head(CategoricalLikelihood(20), (x[:count], labels[:count]), num_outputs=20)
    assert (likelihood(model(x[count:])).probs.argmax(-1) == labels[count:]).float().mean() > 0.9


def test_many_targets_with_gaps_each_get_their_own_noise():
    x, noise = 4 * torch.rand(NUM_ROWS, 2) - 2, torch.logspace(-1.3, 0, 12)
    y = (2 * x[:, :1] + torch.arange(12)).sin() + noise * torch.randn(NUM_ROWS, 12)
    _, found = by_head(
        stock.MultitaskGaussianLikelihood(12), (x, y.masked_fill(torch.rand_like(y) < 0.2, torch.nan)), num_outputs=12
    )
    assert_close((found.noise + found.task_noises).sqrt(), noise, rtol=0.35, atol=0)


def test_one_of_many_outputs_is_unsure_where_it_has_no_rows():
    x = 4 * torch.rand(NUM_ROWS, 2) - 2
    y = (2 * x[:, :1] + torch.arange(9)).sin() + 0.1 * torch.randn(NUM_ROWS, 9)
    y[x[:, 0] > 0, 0] = torch.nan
    model, _ = by_head(stock.MultitaskGaussianLikelihood(9), (x, y), num_outputs=9)
    unseen, seen = model(torch.tensor([[1.5, 0]])).stddev[0, :2]
    assert unseen > 10 * seen


def test_one_measurement_is_not_taken_for_a_constant():
    model, _ = by_head(stock.GaussianLikelihood(), (torch.zeros(1, 2), torch.tensor([50.0])))
    assert model(torch.ones(1, 2)).stddev > 5


@QUICK_ENTRY_POINTS
def test_large_counts_under_a_softplus_may_reach_zero(method):
    x = 4 * torch.rand(NUM_ROWS, 2) - 2
    rate = 1000 * (2 * x[:, 0]).sin().clamp_min(0)
    model, _ = method(stock.PoissonLikelihood(), (x, torch.poisson(rate)))
    assert (model(x).mean.relu() - rate).abs().mean() < 30


def test_a_returned_likelihood_serves_again_in_other_units():
    x, _, y = draw("Gaussian", 100)
    _, returned = by_head(stock.GaussianLikelihood(), (x, 1e6 * y))
    assert by_head(returned, (x, y))[1].noise.sqrt().item() == pytest.approx(40, rel=0.3)


def test_rows_without_a_target_change_nothing():
    x, _, y = (part.double() for part in draw("Gaussian", 100))
    y[80:] = torch.nan
    with_gaps, without = (by_head(stock.GaussianLikelihood(), rows)[0] for rows in ((x, y), (x[:80], y[:80])))
    assert_close(with_gaps(x).mean, without(x).mean)


def test_an_output_without_any_target_is_refused():
    x, _, y = draw("two targets", 20)
    y[:, 1] = torch.nan
    with pytest.raises(ValueError, match="target 1 is NaN"):
        by_head(stock.MultitaskGaussianLikelihood(2), (x, y), num_outputs=2)


def test_a_network_takes_known_noise_with_its_validation_rows_and_the_likelihood_stays_as_it_was():
    x, network = 4 * torch.rand(300, 2) - 2, nn.Linear(2, 1)
    y, noise = 200 * x[:, 0] + stddev(x) * torch.randn(300), stddev(x).square()
    given = stock.FixedNoiseGaussianLikelihood(noise[:200], learn_additional_noise=True)
    before = copy.deepcopy(given.state_dict())
    model, likelihood = refine(network, given, (x[:200], y[:200]), validation=(x[200:], y[200:], noise[200:]))
    assert_close(given.state_dict(), before)
    assert likelihood.second_noise < 0.1 * noise.mean()
    assert (model(x).mean - 200 * x[:, 0]).std() < 10
    assert_close(load_refined(network, model.state_dict())(x).variance, model(x).variance)


def test_fit_finds_the_units_of_counts_under_a_softplus():
    x, model, likelihood = 4 * torch.rand(300, 2) - 2, DEKL(MLPEnsemble(2, (8,))), stock.PoissonLikelihood()
    rows = x, torch.poisson(900 + 200 * x[:, 0])
    fit(VariationalELBO(likelihood, model, 300), rows, callback=lambda history: len(history) == 60)
    assert (model(x).mean - 900 - 200 * x[:, 0]).abs().mean() < 20


def test_few_held_out_labels_do_not_narrow_the_prior():
    covered = []
    for seed in range(12):
        torch.manual_seed(seed)
        x = 4 * torch.rand(400, 1) - 2
        chance = (x[:, 0] + 0.5 * (4 * x[:, 0]).sin()).sigmoid()
        labels, network = torch.bernoulli(chance).long(), nn.Linear(1, 1)
        network.load_state_dict({"weight": torch.ones(1, 1), "bias": torch.zeros(1)})  # It has missed the wave.
        model, _ = refine(
            network, CategoricalLikelihood(2), (x[:340], labels[:340]), validation=(x[340:], labels[340:])
        )
        latent = model(x)
        errors = latent.mean.diff(dim=-1)[:, 0] - chance.logit()
        covered.append((errors.abs() < 1.96 * latent.variance.sum(-1).sqrt()).float().mean())
    assert torch.stack(covered).mean() > 0.8


@pytest.mark.parametrize("seed", range(4))
@pytest.mark.parametrize("keep_mean", [False, True])
def test_the_latent_variance_does_not_take_the_noises_place(seed, keep_mean):
    """The noise is far below the first guess at it, and the network is the truth."""
    torch.manual_seed(seed)
    x, network = torch.randn(200, 2), nn.Linear(2, 2).requires_grad_(False)
    y = network(x) + 0.05 * torch.randn(200, 2)
    y[::3, 0] = torch.nan
    rows, validation = (x[:100], y[:100]), (x[100:], y[100:])
    _, likelihood = refine(
        network, stock.MultitaskGaussianLikelihood(2), rows, validation=validation, keep_mean=keep_mean
    )
    assert (likelihood.noise + likelihood.task_noises).sqrt().tolist() == pytest.approx([0.05, 0.05], rel=0.3)
