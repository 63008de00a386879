"""Error bars on rows that are wrong, dependent, late or strange."""

import copy
import warnings

import numpy as np
import pytest
import sklearn
import torch
from estimators import classifier, regressor, table
from mapie.classification import SplitConformalClassifier
from mapie.regression import SplitConformalRegressor
from scipy.special import expit
from scipy.stats import entropy
from sklearn.model_selection import GroupKFold, TimeSeriesSplit, cross_val_score

from gpytorch_dekl import NoveltyScorer
from gpytorch_dekl._data.folds import Folds


def coverage(model, X, y, level=0.9):
    low, high = model.predict_interval(X, level)
    return np.mean((low <= y) & (y <= high))


@pytest.fixture
def silence():
    with warnings.catch_warnings():
        warnings.simplefilter("error", UserWarning)
        yield


@pytest.fixture(scope="module")
def fitted():
    X, y = table(400)
    return regressor(num_steps=100).fit(X, y + X[:, 1])


def new_rows(num_rows=300, column=None, low=0, high=0):
    X, _ = table(num_rows, seed=1)
    rng = np.random.default_rng(2)
    if column is not None:
        X[:, column] = rng.uniform(low, high, num_rows)
    return X, np.sin(X[:, 0]) + X[:, 1] + 0.1 * rng.normal(size=num_rows)


def test_heavy_tails_and_real_subgroups_are_kept(silence):
    rng, (X, y) = np.random.default_rng(0), table(500)
    for tail in (rng.lognormal(0, 2.5, 500), rng.pareto(1.2, 500), rng.standard_t(2, 500), rng.random(500) < 0.01):
        regressor(num_steps=1).fit(X, tail)
    is_special = np.arange(500) < 8
    model = regressor(num_steps=100).fit(np.c_[X, is_special], y + 500 * is_special)
    assert model.predict([[0, 0, 1]]) == pytest.approx(500, rel=0.2)


def test_a_new_region_is_covered_before_and_after_its_first_rows(fitted):
    X, y = new_rows(column=0, low=4, high=9)
    model = copy.deepcopy(fitted).update(X[:30], y[:30])
    assert coverage(fitted, X[30:], y[30:], 0.99) > 0.85  # Before them, all the rows share one error.
    assert coverage(model, X[30:], y[30:]) > 0.85
    assert np.std(model.predict(X) - y) < 0.7 * np.sqrt(np.mean((fitted.predict(X) - y) ** 2))
    assert coverage(model, *new_rows()) == pytest.approx(0.9, abs=0.05)


@pytest.mark.parametrize("distance", [5, -10, 1000])
def test_the_deviation_grows_as_a_trends_error_does(fitted, distance):
    X, y = new_rows(column=1, low=distance, high=distance)
    assert coverage(fitted, X, y) > 0.9
    assert fitted.predict(X, return_std=True)[1].max() < 1.5 * abs(distance)


def subjects(num_subjects, num_rows, seed):
    rng = np.random.default_rng(seed)
    traits = rng.normal(size=(num_subjects, 4)).repeat(num_rows, 0)
    dose = rng.normal(size=len(traits))
    return np.c_[traits[:, :3], dose], traits[:, 0] + traits[:, 3] + dose + 0.1 * rng.normal(size=len(dose))


def test_groups_give_error_bars_for_new_subjects():
    (X, y), new, names = subjects(50, 8, 0), subjects(2000, 1, 1), np.repeat([f"p{n}" for n in range(50)], 8)
    assert coverage(regressor(num_steps=None, hidden_sizes=None).fit(X, y), *new) > 0.6  # Without them.
    for cv in (None, GroupKFold()):
        assert coverage(regressor(num_steps=150, cv=cv).fit(X, y, groups=names), *new) > 0.85
    probabilities = classifier(num_steps=150).fit(X, y > 0, groups=names).predict_proba(new[0])
    assert probabilities.max(1).mean() == pytest.approx(np.mean(probabilities.argmax(1) == (new[1] > 0)), abs=0.07)
    with pytest.raises(ValueError, match="2 or more groups"):
        regressor().fit(X, y, groups=np.zeros(400))


@pytest.mark.parametrize("kind", [regressor, classifier])
def test_groups_are_routed(kind, silence):
    (X, y), groups = subjects(40, 4, 0), np.arange(160) // 4
    with sklearn.config_context(enable_metadata_routing=True):
        model = kind(num_steps=30).set_fit_request(groups=True)
        scores = cross_val_score(model, X, y > 0, cv=GroupKFold(2), params={"groups": groups}, error_score="raise")
    assert scores.min() > 0


def test_folds_keep_groups_whole_and_spread_each_class():
    groups, weight = torch.randint(20, (300,)), torch.ones(300).double()
    folds = Folds.draw(weight, 6, torch.Generator(), groups=groups)
    assert len(folds.held_out.unique()) == 300
    for train, held_out in zip(folds.train, folds.parts(), strict=True):
        assert not torch.isin(groups[train], groups[held_out]).any()
    labels = (torch.arange(300) < 12).long()
    assert {int(labels[rows].sum()) for rows in Folds.draw(weight, 6, torch.Generator(), strata=labels).parts()} <= {
        2,
        3,
    }


def test_later_rows_set_the_spread():
    X, y = table(900)
    y += np.linspace(0, 1, 900) ** 2 * np.random.default_rng(1).normal(size=900)  # No column shows that it grows.
    plain, forward = (regressor(cv=cv).fit(X[:700], y[:700]) for cv in (None, TimeSeriesSplit()))
    assert coverage(plain, X[700:], y[700:]) < 0.6
    assert coverage(forward, X[700:], y[700:]) > 0.8


@pytest.mark.parametrize("factor", [0.5, 4])
def test_calibrate_changes_the_spread_alone(fitted, factor):
    X, y = new_rows(1500)
    y = fitted.predict(X) + factor * (y - fitted.predict(X))
    model = copy.deepcopy(fitted).calibrate(X[:500], y[:500])
    assert coverage(model, X[500:], y[500:]) == pytest.approx(0.9, abs=0.03)
    np.testing.assert_array_equal(model.predict(X), fitted.predict(X))


def test_few_rows_widen_the_spread_in_full_and_hardly_narrow_it(fitted):
    X, y = new_rows(1500)
    mean, std = fitted.predict(X, return_std=True)
    wide = mean + 5 * (y - mean)
    coverages = [
        coverage(copy.deepcopy(fitted).calibrate(X[at : at + 20], wide[at : at + 20]), X[200:], wide[200:])
        for at in range(0, 200, 20)
    ]
    assert np.mean(coverages) == pytest.approx(0.9, abs=0.05)
    lucky = copy.deepcopy(fitted).calibrate(X[:1], mean[:1])
    assert (lucky.predict(X, return_std=True)[1] > 0.7 * std).all()


def risks(num_rows, seed):
    rng = np.random.default_rng(seed)
    X = rng.normal(size=(num_rows, 2))
    risk = expit(2 * X[:, 0] - 5.2)
    return X, rng.random(num_rows) < risk, risk


@pytest.fixture(scope="module")
def rare():
    return classifier(num_steps=150).fit(*risks(4000, 0)[:2])


def test_a_rare_class_gets_its_true_risk(rare):
    assert rare.predict_proba([[2.5, 0]])[0, 1] == pytest.approx(0.45, abs=0.1)


def test_a_weight_multiplies_its_classes_odds():
    X, y, _ = risks(300, 0)
    plain, *weighted = (
        classifier(num_steps=3, class_weight=weight).fit(X, y, rows).predict_proba(X[:5])
        for weight, rows in [(None, None), ({True: 4}, None), (None, 1 + 3 * y), ("balanced", None)]
    )
    for probabilities, factor in zip(weighted, [4, 4, (~y).sum() / y.sum()], strict=True):
        np.testing.assert_allclose(probabilities[:, 1] / probabilities[:, 0], factor * plain[:, 1] / plain[:, 0])


def test_a_classifier_is_calibrated_to_a_new_base_rate(rare):
    X, _, risk = risks(3000, 1)
    labels = np.random.default_rng(0).random(3000) < 3 * risk / (1 + 2 * risk)
    found = copy.deepcopy(rare).calibrate(X, labels).predict_proba(X)[:, 1]
    assert found.mean() == pytest.approx(labels.mean(), rel=0.1)
    with pytest.raises(ValueError, match="label 'maybe'"):
        rare.calibrate(X[:1], ["maybe"])


def test_strange_rows_score_high_and_fall_back_on_the_base_rate(rare, fitted):
    for model, X in ((rare, risks(2000, 1)[0]), (fitted, new_rows(2000)[0])):
        assert np.mean(model.novelty_score(X) > 1) == pytest.approx(0.05, abs=0.04)
    rows = [[-1, 0], [-100, 0], [-1, 30]]
    assert (rare.novelty_score(rows) > 1).tolist() == [False, True, True]
    near, far, _ = rare.predict_proba(rows)[:, 1] / risks(4000, 0)[1].mean()
    assert near < 0.2
    assert far == pytest.approx(1, abs=0.4)
    model, noise = rare.predict_uncertainty(rows)
    np.testing.assert_allclose(model + noise, entropy(rare.predict_proba(rows), axis=1))
    assert model[1] > 20 * model[0]


def test_the_scorer_follows_the_nearest_neighbour_and_keeps_no_row():
    rows, new = torch.randn(600, 3) + 1e4, 2 * torch.randn(300, 3) + 1e4
    scorer, loaded = NoveltyScorer(3).fit(rows), NoveltyScorer(3)
    loaded.load_state_dict(scorer.state_dict())
    nearest = torch.cdist(new - 1e4, rows - 1e4).amin(-1)
    assert torch.corrcoef(torch.stack([loaded(new), nearest]))[0, 1] > 0.93
    assert torch.cdist(scorer.centers.double(), (rows - scorer.origin).double()).min() > 1e-3


def test_mapie_wraps_both_estimators(fitted, rare):
    X, y = new_rows(1500)
    wrapper = SplitConformalRegressor(fitted, confidence_level=0.8, prefit=True).conformalize(X[:500], y[:500])
    low, high = wrapper.predict_interval(X[500:])[1][..., 0].T
    assert np.mean((low <= y[500:]) & (y[500:] <= high)) == pytest.approx(0.8, abs=0.05)
    X, labels, _ = risks(4000, 1)
    wrapper = SplitConformalClassifier(rare, confidence_level=0.99, prefit=True).conformalize(X[:2000], labels[:2000])
    sets = wrapper.predict_set(X[2000:])[1][..., 0]
    assert sets[np.arange(2000), labels[2000:].astype(int)].mean() == pytest.approx(0.99, abs=0.008)
