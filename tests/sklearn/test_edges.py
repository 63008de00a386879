"""Where a size sets a cost, the two sides of its edge predict alike."""

import numpy as np
import pandas as pd
import pytest
import torch
from estimators import classifier, regressor, table

from gpytorch_dekl import NoveltyScorer

pytestmark = pytest.mark.usefixtures("few_features")


def assert_alike(first, second, X, tolerance):
    """Compare the means in units of the deviation, and the deviations by their ratio."""
    (mean, std), (other_mean, other_std) = (model.predict(X, return_std=True) for model in (first, second))
    assert np.sqrt(np.mean(((mean - other_mean) / std) ** 2)) < tolerance
    assert np.median(other_std / std) == pytest.approx(1, abs=tolerance / 2)


@pytest.mark.parametrize("num_rows", [1500, 3000])  # Early stopping begins, and then the learners grow.
def test_one_more_row(num_rows):
    X, y = table(num_rows + 500)
    fits = (regressor(hidden_sizes=None, num_steps=100).fit(X[:size], y[:size]) for size in (num_rows - 1, num_rows))
    assert_alike(*fits, X[num_rows:], 0.3)


def test_whole_numbers_that_are_no_longer_rounded():
    X, y = table(200)
    counts = (100 * y).round()
    counts += 10_000 - counts.max()
    rounded, unrounded = (regressor().fit(X, counts + shift) for shift in (0, 1))
    assert [bool((model.predict(X, quantiles=0.5) % 1).any()) for model in (rounded, unrounded)] == [False, True]
    assert_alike(rounded, unrounded, X, 0.3)


@pytest.mark.parametrize("num_each", [7, 8])  # In this table a level gets a vector from eight rows on.
def test_levels_with_a_vector_and_without(num_each):
    rng, level = np.random.default_rng(0), np.arange(22).repeat(num_each)
    frame, effects = pd.DataFrame({"level": [f"n{number}" for number in level]}), rng.normal(size=22)[level]
    model = regressor(num_steps=100).fit(frame, effects + 0.5 * rng.normal(size=len(level)))
    assert np.sqrt(np.mean((model.predict(frame) - effects) ** 2)) < 1.4 * 0.5 / num_each**0.5


@pytest.mark.parametrize("num_classes", [10, 11, 16, 17])  # Their encodings are blended, and then they share features.
def test_one_more_class(num_classes):
    level = np.arange(3 * num_classes).repeat(8)
    frame = pd.DataFrame({"level": [f"n{number}" for number in level]})
    frame["idle"] = np.random.default_rng(0).normal(size=len(level))
    probabilities = classifier(num_steps=100).fit(frame, level % num_classes).predict_proba(frame)
    assert probabilities[np.arange(len(level)), level % num_classes].mean() > 0.9


@pytest.mark.parametrize("num_columns", [16, 17])  # Columns begin to share their extrapolation features.
def test_one_more_column(num_columns):
    rng = np.random.default_rng(0)
    X, far = rng.uniform(size=(200, num_columns)), np.full((2, num_columns), 0.5)
    far[1, -1] = 3
    near_std, far_std = regressor().fit(X, X[:, -1] + 0.05 * rng.normal(size=200)).predict(far, return_std=True)[1]
    assert near_std < 0.1
    assert 0.5 < far_std < 5


@pytest.mark.parametrize("num_zeros", [9, 11])  # From a hundredth of the rows on, zeros are a mass.
def test_one_more_zero(num_zeros):
    X, y = table(1500)
    y = (y - np.sort(y[:1000])[num_zeros - 1]).clip(0)
    model = regressor(num_steps=100).fit(X[:1000], y[:1000])
    low, high = model.predict_interval(X[1000:], 0.9)
    assert model._function.noise.is_latent == (num_zeros == 11)
    assert low.min() >= 0
    assert np.mean((low <= y[1000:]) & (y[1000:] <= high)) == pytest.approx(0.9, abs=0.04)
    assert np.sqrt(np.mean((model.predict(X[1000:]) - y[1000:]) ** 2)) < 0.11


# One fold is enough from 2,000 rows on, and from 20 rows a centre on the rows are sampled.
@pytest.mark.parametrize(("num_rows", "num_centers"), [(1990, 1024), (2010, 1024), (1270, 64), (1290, 64)])
def test_novelty_keeps_its_rate_across_its_edges(num_rows, num_centers):
    scorer = NoveltyScorer(3, num_centers).fit(torch.randn(num_rows, 3))
    assert (scorer(torch.randn(5000, 3)) > 1).float().mean() == pytest.approx(0.05, abs=0.025)
