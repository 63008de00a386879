"""A property of the regressor: no ordinary column derails a fit."""

import numpy as np
import pytest
import torch

from gpytorch_dekl.sklearn import DEKLRegressor
from gpytorch_dekl.sklearn._features.scaling import scaler_of

NUM_ROWS = 600


def rare_levels(rng):
    shares = 1 / np.arange(1, 151) ** 1.5
    return np.eye(150)[rng.choice(150, NUM_ROWS, p=shares / shares.sum())]


def nearly_constant(rng):
    return np.where(rng.random((NUM_ROWS, 8)) < 0.005, rng.lognormal(0, 3, (NUM_ROWS, 8)), 5)


def heavy_tails(rng):
    return np.c_[rng.standard_cauchy((NUM_ROWS, 2)), rng.lognormal(0, 4, (NUM_ROWS, 2))]


def duplicates(rng):
    return rng.normal(size=(NUM_ROWS, 1)).repeat(10, axis=1)


KINDS = [rare_levels, nearly_constant, heavy_tails, duplicates]


@pytest.mark.parametrize("seed", range(6))
@pytest.mark.usefixtures("few_features")
def test_the_signal_is_found_among_hostile_columns(seed):
    rng = np.random.default_rng(seed)
    signal = rng.normal(size=NUM_ROWS)
    kinds = [KINDS[seed % 4], *(kind for kind in KINDS if rng.random() < 0.5)]
    X = np.column_stack([signal, *(kind(rng) for kind in kinds)])
    y = np.maximum(signal, 0) if seed % 2 else signal + 0.1 * rng.normal(size=NUM_ROWS)
    model = DEKLRegressor(num_steps=100, lr=0.05, random_state=seed).fit(X[:450], y[:450])
    mean, std = model.predict(X[450:], return_std=True)
    assert np.median(np.abs(mean - y[450:])) < 0.3 * y.std()
    assert np.mean(np.abs(mean - y[450:]) < 2 * std) > 0.75


def test_a_level_of_one_row_is_not_sent_far_out():
    x = torch.tensor(rare_levels(np.random.default_rng(0)))
    assert scaler_of(x)(x).abs().max() < 3
