"""The regressor's whole distribution, against SciPy's and against known truths."""

import numpy as np
import pytest
import torch
from estimators import regressor, table
from matplotlib.figure import Figure
from scipy import stats
from sklearn.pipeline import make_pipeline
from torch.testing import assert_close

from examples.benchmarks.large_fits import make_data
from gpytorch_dekl.plotting import plot_calibration
from gpytorch_dekl.sklearn import DEKLRegressor

LEVELS = np.arange(1, 20) / 20
TRUTHS = {
    "skew": lambda x: (stats.lognorm(0.7, scale=np.exp(x)), None, None),
    "heavy tails": lambda x: (stats.t(2.5, loc=3 * x), None, None),
    "counts": lambda x: (stats.poisson(np.exp(x)), None, None),
    "zeros": lambda x: (stats.norm(x, 1), 0, None),
    "cap": lambda x: (stats.norm(x, 0.5), None, 0.7),
}


def draw(kind, num_rows, seed):
    """Return inputs, targets, and the true quantiles."""
    X = np.random.default_rng(seed).uniform(-1.5, 1.5, (num_rows, 2))
    truth, low, high = TRUTHS[kind](X[:, 0])
    y, quantiles = truth.rvs(random_state=seed + 7), truth.ppf(LEVELS[:, None]).T
    return X, *(np.clip(part, -np.inf if low is None else low, high) for part in (y, quantiles))


def pinball(quantiles, y):
    errors = y[:, None] - quantiles
    return np.maximum(LEVELS * errors, (LEVELS - 1) * errors).mean()


@pytest.fixture(scope="module", params=TRUTHS)
def case(request):
    return request.param, regressor(num_steps=100).fit(*draw(request.param, 1200, 0)[:2])


def test_the_quantiles_are_nearly_the_true_ones(case):
    kind, model = case
    X, y, truth = draw(kind, 4000, 1)
    quantiles = model.predict(X, quantiles=LEVELS)
    assert pinball(quantiles, y) < 1.02 * pinball(truth, y)
    assert kind not in ("skew", "counts", "zeros") or model.predict(3 * X, quantiles=0.001).min() >= 0
    assert kind != "counts" or (quantiles == quantiles.round()).all()
    if kind in ("zeros", "cap"):
        bound = 0 if kind == "zeros" else 0.7
        assert np.exp(model.predict_distribution(X).logpdf(bound)).mean() == pytest.approx(
            np.mean(y == bound), abs=0.03
        )
    claimed, observed = plot_calibration(model.predict_distribution(X), y, ax=Figure().gca()).lines[-1].get_xydata().T
    np.testing.assert_allclose(observed, claimed, atol=0.045)


def test_every_form_is_the_same_distribution(case):
    kind, model = case
    X = np.array([[-0.5, 0], [0.3, 0], [0.6, 1]])
    distribution, (mean, std) = model.predict_distribution(X), model.predict(X, return_std=True)
    np.testing.assert_allclose((distribution.mean(), distribution.std()), (mean, std))
    np.testing.assert_allclose(np.hypot(*model.predict_uncertainty(X)), std)
    np.testing.assert_allclose(model.predict(X, return_cov=True)[1].diagonal(), std**2)
    np.testing.assert_allclose(model.predict_interval(X, 0.8), model.predict(X, quantiles=[0.1, 0.9]).T)
    with torch.no_grad():
        latent = model.model_(model.encode(X))
    np.testing.assert_allclose(latent.mean, mean)
    np.testing.assert_allclose(
        latent.stddev, model.predict_uncertainty(X)[0], rtol=0.15 if kind == "heavy tails" else 1e-6
    )

    points = distribution.ppf([[0.2], [0.7]])
    np.testing.assert_allclose(distribution.cdf(points) + distribution.sf(points), 1)
    for draws in (distribution.rvs((100_000, 3), random_state=0), model.sample_y(X, 20_000).T):
        np.testing.assert_allclose((draws.mean(0) - mean) / std, 0, atol=0.04)
        np.testing.assert_allclose(draws.std(0), std, rtol=0.08)
        np.testing.assert_allclose((draws[:, None] <= points).mean(0), distribution.cdf(points), atol=0.015)


def test_the_density_is_the_slope_of_the_cdf(case):
    kind, model = case
    distribution, y = model.predict_distribution([[0.3, 0]]), np.array([[0.13], [0.52]])
    if kind == "counts":
        y = np.arange(6)[:, None]
        np.testing.assert_allclose(np.exp(distribution.logpdf(y)).cumsum(0), distribution.cdf(y))
        assert distribution.logpdf([[-1], [0.5]]).tolist() == [[-np.inf]] * 2
    else:
        slope = (distribution.cdf(y + 1e-7) - distribution.cdf(y)) / 1e-7
        np.testing.assert_allclose(np.exp(distribution.logpdf(y)), slope, rtol=1e-4)


def test_gaussian_noise_stays_gaussian():
    X, y = table(400)
    model = make_pipeline(regressor()).fit(X, np.c_[y, 5 * y])
    normal, distribution = stats.norm(*model.predict(X[:4], return_std=True)), model[0].predict_distribution(X[:4])
    np.testing.assert_allclose(model.predict(X[:4], quantiles=[0, 1e-9, 0.3])[..., 1], normal.ppf(1e-9))
    for method in ("cdf", "sf", "logpdf"):
        np.testing.assert_allclose(
            getattr(distribution, method)([0.2, -1]), getattr(normal, method)([0.2, -1]), atol=1e-300
        )
    with pytest.raises(ValueError, match="from 0 to 1"):
        model.predict(X, quantiles=[5, 95])
    with pytest.raises(ValueError, match="does not broadcast"):
        distribution.cdf([1, 2, 3])


def test_a_positive_trend_leaves_the_range():
    rng = np.random.default_rng(0)
    x = rng.uniform(0, 3, (300, 1))
    y = np.exp(x[:, 0] + 0.1 * rng.normal(size=300))
    model = regressor(num_steps=100).fit(x, y)
    assert model.predict([[3.6]], quantiles=0.5) > y.max()
    assert model.predict([[-9]], quantiles=1e-9) == 0


def test_a_negative_row_lifts_a_bound_that_holds_no_mass():
    X, y = table(50)
    model = regressor().fit(X, y + 2)
    assert model.predict([[0, 0]], quantiles=0) == 0
    with pytest.warns(match="far from its prediction"):
        assert model.update([[0, 0]], [-0.1]).predict([[0, 0]], quantiles=0) < 0


def test_whole_numbers_on_a_grid_are_not_counts():
    x = np.tile(np.arange(1, 21), 5)[:, None]
    assert regressor().fit(x, 3 * x[:, 0]).predict([[7.5]], quantiles=0.5) == pytest.approx(22.5, abs=0.3)


def test_a_warped_model_updates_and_loads_into_a_plain_one():
    X, y, _ = draw("skew", 300, 0)
    model, plain, new = regressor().fit(X, y), regressor(num_steps=1).fit(*table(9)), np.full((200, 2), 1.0)
    assert model.update(new, np.full(200, 6.0)).predict(new[:1], quantiles=0.5) == pytest.approx(6, rel=0.1)
    plain.model_.load_state_dict(model.model_.state_dict())
    np.testing.assert_allclose(plain.model_(plain.encode(X)).mean.detach(), model.predict(X))


def test_what_cannot_fit_in_memory_is_refused_at_once():
    model = regressor(num_steps=1).fit(*table(9))
    with pytest.raises(ValueError, match=r"GB.*return_std"):
        model.predict(np.zeros((5_000_000, 2)), return_cov=True)
    with pytest.raises(ValueError, match=r"GB.*Draw fewer"):
        model.sample_y([[0, 0]], 10**12)


def test_a_wiggly_curve_does_not_pass_for_skew():
    rng = np.random.default_rng(0)
    x = rng.uniform(1, 3, 200) * rng.choice([-1, 1], 200)
    model = regressor(num_steps=1).fit(x[:, None], np.sin(3 * x) + 0.1 * rng.normal(size=200))
    low, median, high = model.predict([[0.0]], quantiles=[0.1, 0.5, 0.9])[0]
    assert high - median == pytest.approx(median - low)


def test_a_target_of_two_values_stays_between_them():
    X, y = table(200)
    model = regressor().fit(X, y > 0)
    assert model.predict([[-1.5, 0], [1.5, 0]], quantiles=[0.1, 0.9]).tolist() == [[0, 0], [1, 1]]
    assert model.predict(3 * X).max() <= 1 + 1e-12


@pytest.mark.parametrize(("sign", "amount"), [(1, stats.lognorm(1, scale=20)), (-1, stats.norm(30, 6))])
@pytest.mark.usefixtures("few_features")
def test_a_mass_has_its_true_probability_however_near_the_other_values_come(sign, amount):
    X = np.random.default_rng(0).normal(size=(2000, 1))
    chance_of_zero = stats.norm.cdf(-0.5 - 0.5 * X[:, 0])
    y = sign * amount.rvs(2000, random_state=1) * stats.bernoulli.rvs(1 - chance_of_zero, random_state=2)
    predicted = np.exp(regressor().fit(X, y).predict_distribution(X).logpdf(0))
    assert predicted.mean() == pytest.approx(np.mean(y == 0), abs=0.012)
    assert np.abs(predicted - chance_of_zero).mean() < 0.07  # The overall rate is off by 0.13.


def test_a_target_with_a_mass_may_have_missing_values():
    random = np.random.default_rng(0)
    X = random.normal(size=(400, 1))
    amount = np.maximum(X[:, 0] + 0.5 * random.normal(size=400), 0)
    y = np.column_stack([np.where(np.arange(400) % 3, amount, np.nan), X[:, 0]])
    chance_of_zero = regressor().fit(X, y).predict_distribution([[-1.0], [0.0], [1.0]]).cdf(0)[:, 0]
    assert chance_of_zero == pytest.approx(stats.norm.cdf([2, 0, -2]), abs=0.1)


@pytest.mark.usefixtures("few_features", "rough_fits")
def test_many_rows_of_a_sum_with_gaussian_noise_get_no_warp():
    X, y = make_data(20_000, 0, 1)
    y += np.random.RandomState(1).standard_normal(20_000)
    distribution = DEKLRegressor(num_steps=1, random_state=0).fit(X[10_000:], y[10_000:])._function.noise
    values = torch.linspace(-2, 2, 9).double()[None]
    assert_close(distribution.outcome.warp(values), values)
