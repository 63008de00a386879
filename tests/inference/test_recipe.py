"""Each part of the default fit earns its place: with it switched off, a known truth is predicted worse."""

import numpy as np
import pytest
import torch
from sklearn.datasets import make_friedman1, make_moons
from sklearn.metrics import log_loss

from gpytorch_dekl._data.folds import Folds
from gpytorch_dekl.inference import _ensemble, _members
from gpytorch_dekl.sklearn import DEKLClassifier, DEKLRegressor

NUM_TEST = 2000


def scores(X, f, noise, num_steps):
    """Fit all but the last rows. Return the error in f there, and scores of the error bars."""
    y = f + noise * np.random.default_rng(9).normal(size=len(f))
    model = DEKLRegressor(num_steps=num_steps, random_state=0).fit(X[:-NUM_TEST], y[:-NUM_TEST])
    mean, std = model.predict(X[-NUM_TEST:], return_std=True)
    z = (mean - y[-NUM_TEST:]) / std
    low, high = model.predict_interval(X[-NUM_TEST:], 0.8)
    return {
        "coverage": np.mean((low < y[-NUM_TEST:]) & (y[-NUM_TEST:] < high)),
        "error": np.sqrt(np.mean((mean - f[-NUM_TEST:]) ** 2)),
        "z": np.sqrt(np.mean(z**2)),
        "nll": np.mean(z**2 / 2 + np.log(std)),
    }


@pytest.fixture
def with_and_without(monkeypatch):
    def compare(switch, *problem):
        default = scores(*problem)
        monkeypatch.setattr(*switch)
        return default, scores(*problem)

    return compare


def test_the_best_step_is_kept_from_a_run_that_overfits(with_and_without):
    X = np.random.default_rng(0).normal(size=(150 + NUM_TEST, 8))
    default, last_step = with_and_without((_members, "_NUM_CHECKS", 1), X, np.abs(X[:, 0]), 1.0, 300)
    assert default["error"] < 0.85 * last_step["error"]


def as_one_member(mean, *_):
    return mean, torch.zeros_like(mean), torch.ones_like(mean[0])


def test_the_members_disagreement_is_not_counted_twice(with_and_without):
    X = np.random.default_rng(1).normal(size=(300 + NUM_TEST, 6))
    f = np.abs(X).sum(1) + np.sign(X[:, 0])
    default, twice = with_and_without((_ensemble, "_as_average", as_one_member), X, f, 0.1, 200)
    assert abs(default["coverage"] - 0.8) < abs(twice["coverage"] - 0.8) - 0.02


def test_the_kernel_block_trusts_the_quiet_rows(with_and_without):
    X = np.random.default_rng(0).uniform(-2, 2, (400 + NUM_TEST, 2))
    f, noise = np.sin(2 * X[:, 0]) * np.cos(X[:, 1]), np.where(X[:, 0] < 0, 0.02, 1)
    default, unweighted = with_and_without(
        (Folds, "by_row", lambda folds, values: values.new_zeros(len(folds.origin), *values.shape[1:])),
        X,
        f,
        noise,
        100,
    )
    assert default["nll"] < unweighted["nll"] - 0.015


def test_the_defaults_keep_their_accuracy():
    X, f = make_friedman1(500 + NUM_TEST, random_state=0)
    found = scores(X, f, 1.0, None)
    assert found["error"] < 0.55
    assert found["z"] == pytest.approx(1, abs=0.1)


@pytest.mark.parametrize("seed", range(4))
def test_a_classifier_with_few_held_out_mistakes_is_not_too_sure(seed):
    """Its log loss is within a few times the least, and its surest predictions keep their promise."""
    X, y = make_moons(150 + NUM_TEST, noise=0.17, random_state=seed)
    probabilities = DEKLClassifier(num_steps=200, random_state=seed).fit(X[:150], y[:150]).predict_proba(X[150:])
    assert log_loss(y[150:], probabilities) < 0.13
    is_sure = probabilities.max(1) > 0.98
    assert np.mean(probabilities.argmax(1)[is_sure] != y[150:][is_sure]) < 0.02
