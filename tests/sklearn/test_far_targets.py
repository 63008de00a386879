"""Every target is a measurement, but for a code of nines."""

import copy

import numpy as np
import pytest
import torch
from estimators import regressor, table

from gpytorch_dekl.sklearn import is_code


@pytest.fixture(scope="module")
def fitted():
    return regressor(num_steps=80).fit(*table(300))


@pytest.mark.parametrize(
    ("values", "expected"),
    [
        ([1, 5, 20, -999], [-999]),
        ([1, 5, 9999.9, 999], [9999.9, 999]),
        ([990, 1010, 999, 99999], [99999]),
        ([499, 599, 999], []),
        ([1, 400, 999], []),
        ([0, 1, -99, 1e9, 998], []),
        ([0, 1, 1e6, -999.99], []),
        ([0, 1, -999.99], [-999.99]),
        ([999, 999], []),
    ],
)
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_only_far_nines_are_codes(values, expected, dtype):
    y = torch.tensor(values, dtype=dtype)[:, None]
    assert y[is_code(y)].tolist() == pytest.approx(expected)


def test_a_code_is_named_and_left_out_everywhere(fitted):
    X, y = table(100, seed=1)
    coded = np.where(np.arange(100) == 7, -9999, y)
    for method in ("update", "calibrate"):
        with pytest.warns(match=r"nines.*row 7 \(-9999\)"):
            found = getattr(copy.deepcopy(fitted), method)(X, coded)
        clean = getattr(copy.deepcopy(fitted), method)(np.delete(X, 7, 0), np.delete(y, 7))
        np.testing.assert_allclose(found.predict(X, return_std=True), clean.predict(X, return_std=True), atol=1e-3)
    with pytest.warns(match=r"row 7 \(-9999\)"):
        assert regressor().fit(X, coded, np.arange(100) > 0).score(*table()) > 0.95


@pytest.mark.parametrize("seed", range(4))
def test_far_values_keep_the_mean_true_and_the_bulk_sharp(seed):
    rng, (X, y) = np.random.default_rng(seed), table(2500, seed)
    share, far = [(0.1, 3e4), (0.3, -500), (0.03, 1e6), (0.012, rng.uniform(4e3, 6e3, 2500))][seed]
    is_far = rng.random(2500) < share * (1 + X[:, 1] / 2)
    y = np.where(is_far, far, y)
    distribution = regressor().fit(X[:800], y[:800]).predict_distribution(X[800:])
    assert distribution.mean().mean() == pytest.approx(y[:800].mean(), rel=0.1)
    chance = 1 - distribution.cdf(10) + distribution.cdf(-10)
    assert chance.mean() == pytest.approx(is_far[:800].mean(), rel=0.1)
    assert share < 0.1 or np.corrcoef(chance, X[800:, 1])[0, 1] > 0.8
    in_bulk = distribution.ppf(distribution.cdf(-10) + (1 - chance) * np.array([[0.05], [0.95]]))[:, ~is_far[800:]]
    assert np.median(np.diff(in_bulk, axis=0)) < 0.45
    bulk = y[800:][~is_far[800:]]
    assert np.mean((in_bulk[0] < bulk) & (bulk < in_bulk[1])) == pytest.approx(0.9, abs=0.06)


@pytest.mark.usefixtures("few_features", "rough_fits")
def test_all_forms_agree_with_far_masses_and_after_saving(tmp_path):
    (X, y), rng = table(400), np.random.default_rng(0)
    y = np.select([rng.random(400) < 0.1, rng.random(400) < 0.05], [200, -300], y)
    regressor().fit(X, np.c_[y, X[:, 1]]).save(tmp_path / "model.pt")
    model = type(regressor()).load(tmp_path / "model.pt")
    distribution, (mean, std) = model.predict_distribution(X[:3]), model.predict(X[:3], return_std=True)
    for draws in (distribution.rvs((40_000, 3, 2), random_state=0), np.moveaxis(model.sample_y(X[:3], 40_000), -1, 0)):
        np.testing.assert_allclose((draws.mean(0) - mean) / std, 0, atol=0.02)
        np.testing.assert_allclose(draws.std(0), std, rtol=0.05)
        np.testing.assert_allclose((draws <= 0.3).mean(0), distribution.cdf(0.3), atol=0.01)
        np.testing.assert_allclose((draws == 200).mean(0)[:, 0], np.exp(distribution.logpdf(200))[:, 0], atol=0.01)
    np.testing.assert_allclose(np.hypot(*model.predict_uncertainty(X[:3])), std)
    np.testing.assert_allclose(model.model_(model.encode(X[:3])).mean.detach(), mean, atol=1e-8)


def test_one_far_value_counts_in_the_mean():
    X, y = table(200)
    y[3] = 5000
    model = regressor().fit(X, y)
    assert model.predict(X).mean() == pytest.approx(y.mean(), rel=0.2)
    assert np.std(model.predict(X, quantiles=0.5) - np.sin(X[:, 0])) < 0.06


@pytest.mark.parametrize("slip", [5, 1e3, -1e12])
def test_one_mistyped_row_hardly_moves_the_model(fitted, slip):
    X, y = table(300, seed=1)
    with pytest.warns(match="far from its prediction at row 1 "):
        model = copy.deepcopy(fitted).update(X[:3], y[:3] + np.array([0, slip, 0]))
    assert np.abs(model.predict(X) - fitted.predict(X)).max() < 0.05


@pytest.mark.parametrize("shift", [-2, 40, 1000])
def test_many_rows_that_agree_move_the_model(fitted, shift):
    X, y = table(300, seed=1)
    moved = copy.deepcopy(fitted).update(X, y + shift).predict(X) - fitted.predict(X)
    assert 0.3 < moved.mean() / shift < 0.8


@pytest.mark.parametrize("method", ["update", "calibrate"])
def test_timeouts_that_come_later_leave_the_bulk_alone(fitted, method):
    X, y = table(300, seed=1)
    y[::10] = 3000
    with pytest.warns(match=r"far from its prediction at rows 0 \(3000\).* and 25 more.*fit again"):
        model = getattr(copy.deepcopy(fitted), method)(X, y)
    (mean, std), (old_mean, old_std) = (each.predict(X, return_std=True) for each in (model, fitted))
    assert np.abs((mean - old_mean) / old_std).mean() < 0.5
    assert 0.7 < np.median(std / old_std) < 1.3


@pytest.mark.parametrize("method", ["update", "calibrate"])
def test_later_rows_at_a_known_mass_count_as_missing(method, recwarn):
    X, y = table(400)
    y[::10] = 3000
    model, is_ordinary = regressor().fit(X[:300], y[:300]), y[300:] < 3000
    found = getattr(copy.deepcopy(model), method)(X[300:], y[300:])
    clean = getattr(model, method)(X[300:][is_ordinary], y[300:][is_ordinary])
    np.testing.assert_allclose(*(each.predict(X, quantiles=[0.1, 0.5]) for each in (found, clean)), atol=1e-6)
    assert not [each for each in recwarn if "(3000)" in str(each.message)]


@pytest.mark.parametrize(("num_runs", "at_a_time"), [(3, 3), (4, 4), (5, 5), (20, 20), (4, 1)])
def test_runs_that_agree_are_inside_the_interval_afterwards(fitted, num_runs, at_a_time):
    rng, point = np.random.default_rng(0), np.array([[0.1, 0.2]])
    (mean,), (std,) = fitted.predict(point, return_std=True)
    X, y = point + 0.01 * rng.normal(size=(num_runs, 2)), mean + std * (20 + rng.normal(size=num_runs))
    model = copy.deepcopy(fitted)
    with pytest.warns(match="far from its prediction"):
        [model.update(X[start:][:at_a_time], y[start:][:at_a_time]) for start in range(0, num_runs, at_a_time)]
    (new_mean,), (new_std,) = model.predict(point, return_std=True)
    assert abs(mean + 20 * std - new_mean) < 3 * new_std < 100 * std


def test_two_timeouts_at_one_setting_hardly_move_the_model(fitted):
    X, _ = table()
    mean, std = fitted.predict(X, return_std=True)
    with pytest.warns(match="far from its prediction"):
        model = copy.deepcopy(fitted).update(X[[0, 0]], [3600, 3600])
    assert np.abs((model.predict(X) - mean) / std).max() < 3
    assert (model.predict(X, return_std=True)[1] / std).max() < 10


def test_ordinary_rows_lift_the_doubt_that_a_slip_has_cast(fitted):
    X, y = table(60, seed=1)
    with pytest.warns(match="far from its prediction"):
        model = copy.deepcopy(fitted).update(X[:1], [1e6])
    before = fitted.predict(X[:1], return_std=True)[1]
    assert 1.2 < model.predict(X[:1], return_std=True)[1] / before < 2.3
    assert model.update(X, y).predict(X[:1], return_std=True)[1] / before < 1.3


def test_nines_can_be_declared_measurements(tmp_path, recwarn):
    X, y = table(100)
    y[7] = 999
    regressor(drop_nines=False).fit(X, y).save(tmp_path / "model.pt")
    model = type(regressor()).load(tmp_path / "model.pt")
    assert model.predict(X).mean() == pytest.approx(y.mean(), rel=0.25)
    model.update(X[:10], y[:10])
    assert not [each for each in recwarn if "nines" in str(each.message)]


@pytest.mark.parametrize("sign", [1, -1])
def test_rows_beyond_a_mass_do_not_expose_what_lies_behind_it(sign):
    rng = np.random.default_rng(0)
    X = rng.normal(size=(600, 2))
    y = sign * (rng.normal(size=600) < X[:, 0] - 1) * rng.gamma(4, 25, 600)
    model = regressor().fit(X[:500], y[:500])
    before = model.predict(X).mean()
    with pytest.warns(match=rf"row 0 \({-5 * sign}\).*fit again"):
        model.update(X[500:501], [-5 * sign])
    assert model.predict(X).mean() == pytest.approx(before, rel=0.05)


def test_nines_inside_the_range_of_the_fit_are_a_measurement(recwarn):
    X, y = table(200)
    model = regressor().fit(X, 500 + 500 * y)
    assert not np.array_equal(model.predict(X), model.update([[-1.0, 0]], [999]).predict(X))
    assert not [each for each in recwarn if "nines" in str(each.message)]
