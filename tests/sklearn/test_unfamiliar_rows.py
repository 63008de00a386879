"""The unknown falls back on the known, by as much as its column matters."""

import copy

import numpy as np
import pandas as pd
import pytest
from estimators import classifier, regressor
from scipy.special import expit


def visits(num_rows, seed, start=0):
    """Return a table in which only x and the shop matter, and their effect."""
    rng, order = np.random.default_rng(seed), np.arange(start, start + num_rows)
    frame = pd.DataFrame({"x": rng.normal(size=num_rows), "idle": rng.normal(size=num_rows), "order": order})
    frame["day"] = pd.Timestamp("2023-01-01") + pd.to_timedelta(order // 2, "D")
    frame["browser"], frame["shop"] = rng.choice(list("abc"), num_rows), rng.choice(list("pqrs"), num_rows)
    return frame, (frame["x"] + frame["shop"].map({"p": -1, "q": -0.5, "r": 0.5, "s": 1})).to_numpy()


IDLE_CHANGES = {
    "new level": lambda frame: frame.assign(browser="z"),
    "first missing level": lambda frame: frame.assign(browser=None),
    "first NaN": lambda frame: frame.assign(idle=np.nan),
    "later": lambda frame: frame.assign(order=frame["order"] + 1500, day=frame["day"] + pd.Timedelta(days=750)),
}


@pytest.fixture(scope="module", params=[-3.5, 2.5], ids=["rare", "common"])
def events(request):
    frame, f = visits(1500, 0)
    labels = np.random.default_rng(1).random(1500) < expit(f + request.param)
    return classifier(num_steps=100).fit(frame, labels), labels.mean()


@pytest.fixture(scope="module", params=[np.asarray, np.exp], ids=["plain", "skewed"])
def amounts(request):
    frame, f = visits(1000, 0)
    return regressor(num_steps=100).fit(
        frame, request.param(0.6 * (f + 0.5 * np.random.default_rng(1).normal(size=1000)))
    )


@pytest.mark.parametrize("change", IDLE_CHANGES)
def test_a_column_that_does_not_matter_leaves_the_odds(events, change):
    (model, rate), frame = events, visits(500, 2)[0]
    usual, changed = (model.predict_proba(rows)[:, 1] for rows in (frame, IDLE_CHANGES[change](frame)))
    assert changed.mean() == pytest.approx(rate, abs=0.025)
    assert np.corrcoef(usual, changed)[0, 1] > 0.9


def test_far_away_in_a_column_that_matters_the_odds_are_the_base_rates(events):
    (model, rate), frame = events, visits(50, 2)[0]
    for x in (-50, 50):
        assert model.predict_proba(frame.assign(x=x))[:, 1] == pytest.approx(rate, abs=0.05)
        assert (model.novelty_score(frame.assign(x=x)) > 1).all()
        assert model.predict_uncertainty(frame.assign(x=x))[0].mean() > 3 * model.predict_uncertainty(frame)[0].mean()


@pytest.mark.parametrize("change", IDLE_CHANGES)
def test_a_column_that_does_not_matter_leaves_the_mean(amounts, change):
    frame = visits(500, 2)[0]
    (mean, std), (new_mean, new_std) = (amounts.predict(rows, True) for rows in (frame, IDLE_CHANGES[change](frame)))
    assert np.median(np.abs(new_mean - mean) / std) < 0.25
    assert np.median(new_std / std) < 1.35


@pytest.mark.parametrize("change", [{"shop": "new"}, {"x": np.nan}, {"x": 6.0}])
@pytest.mark.usefixtures("few_features")
def test_every_form_agrees_at_unfamiliar_rows(amounts, change):
    frame = visits(4, 2)[0].assign(**change)
    mean, std = amounts.predict(frame, return_std=True)
    for draws in (amounts.sample_y(frame, 40_000).T, amounts.predict_distribution(frame).rvs((40_000, 4), 0)):
        np.testing.assert_allclose((draws.mean(0) - mean) / std, 0, atol=0.03)


def test_update_learns_new_levels_and_a_file_keeps_them(tmp_path):
    rng = np.random.default_rng(0)

    def sales(effects, num_rows):
        frame = pd.DataFrame({"shop": rng.choice(list(effects), num_rows), "x": rng.normal(size=num_rows)})
        return frame, (frame["shop"].map(effects) + frame["x"] + 0.3 * rng.normal(size=num_rows)).to_numpy()

    model, new = regressor().fit(*sales(dict(zip("abcdef", range(-3, 3), strict=True)), 400)), {"u": 2, "v": -3, "w": 2}
    stranger = sales({"z": 0}, 5)[0]
    before = model.predict(stranger)
    model.update(*sales({"u": 2, "v": -3}, 40)).update(*sales({"w": 2}, 20)).save(tmp_path / "model.pt")
    frame, y = sales(new, 300)
    assert np.sqrt(np.mean((type(model).load(tmp_path / "model.pt").predict(frame) - y) ** 2)) < 0.4
    np.testing.assert_allclose(model.predict(stranger), before, atol=0.5)


def test_a_row_of_an_unknown_level_says_little_of_other_unknown_levels(amounts):
    frame = visits(20, 2)[0].assign(shop="z")
    mean, std = amounts.predict(frame, True)
    updated = copy.deepcopy(amounts).update(frame[:1].assign(shop="y"), mean[:1] + 2 * std[:1])
    new_mean, new_std = updated.predict(frame, True)
    # In a model of random effects, the fifth shop would move the mean of all shops by a fifth of its two deviations.
    assert np.abs((new_mean - mean) / std).max() < 0.3
    assert (new_std / std).min() > 0.95


def test_a_new_level_may_matter_in_a_column_that_did_not():
    frame, f = visits(1000, 0)
    model, later = regressor(num_steps=100).fit(frame, f + 0.3 * np.sin(np.arange(1000) ** 2)), visits(300, 1)
    before = model.predict(later[0])
    model.update(later[0].assign(browser="z"), later[1] + 2)
    assert np.mean(model.predict(later[0].assign(browser="z")) - before) == pytest.approx(2, abs=0.1)
    assert np.mean(model.predict(later[0]) - before) == pytest.approx(0, abs=0.1)


def test_a_wider_spread_leaves_the_mean(amounts, tmp_path):
    frame = visits(300, 2)[0]
    mean, std = amounts.predict(frame, True)
    noisy = mean * np.exp(0.7 * np.random.default_rng(0).normal(size=300))
    copy.deepcopy(amounts).calibrate(frame, noisy).save(tmp_path / "model.pt")
    new_mean, new_std = type(amounts).load(tmp_path / "model.pt").predict(frame, True)
    assert np.median(new_std / std) > 1.3
    np.testing.assert_allclose(new_mean, mean, rtol=0.01)
