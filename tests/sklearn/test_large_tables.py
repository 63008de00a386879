"""What bounds the estimators' time and memory leaves their results as they are."""

import numpy as np
import pandas as pd
import polars as pl
import pytest
import torch
from estimators import regressor, table
from scipy import sparse
from torch.testing import assert_close

from gpytorch_dekl._data.folds import Folds
from gpytorch_dekl._utils import memory
from gpytorch_dekl._weights import FullRank
from gpytorch_dekl.inference import _pooling
from gpytorch_dekl.models import _posterior
from gpytorch_dekl.sklearn import _base
from gpytorch_dekl.sklearn._features import novelty


@pytest.fixture(scope="module")
def fitted():
    return regressor().fit(*table())


@pytest.fixture
def small_blocks(monkeypatch):
    def shrink():
        monkeypatch.setattr(_base, "CHUNK_ROWS", 7)
        monkeypatch.setattr(_base, "_BLOCK_NUMEL", 30)
        monkeypatch.setattr(memory, "CHUNK_NUMEL", 30)

    return shrink


@pytest.mark.filterwarnings("ignore:X has feature names")
@pytest.mark.parametrize("form", [np.asarray, pd.DataFrame, pl.DataFrame, sparse.coo_matrix])
def test_a_table_is_read_in_blocks_as_it_is_whole(fitted, small_blocks, form):
    X, _ = table(50, seed=1)
    X[33, 1] = np.nan
    whole = fitted.predict(X, return_std=True)
    small_blocks()
    np.testing.assert_allclose(fitted.predict(form(X), return_std=True), whole, rtol=1e-10)
    X[41, 0] = np.inf
    with pytest.raises(ValueError, match="first at row 41"):
        fitted.predict(form(X))


def test_a_fit_in_blocks_is_the_whole_fit(fitted, small_blocks):
    X, y = table()
    small_blocks()
    in_blocks = regressor().fit(X, y)
    np.testing.assert_allclose(in_blocks.predict(2 * X, return_std=True), fitted.predict(2 * X, return_std=True), 1e-4)


def test_a_sample_of_the_rows_is_enough_to_calibrate(monkeypatch):
    for module in (_pooling, novelty):
        monkeypatch.setattr(module, "MAX_CALIBRATED_ROWS", 300)
    X, y = table(2000)
    model = regressor().fit(X[:1000], y[:1000])
    assert np.mean(model.novelty_score(X[1000:]) > 1) == pytest.approx(0.05, abs=0.04)
    low, high = model.predict_interval(X[1000:], 0.9)
    assert np.mean((low < y[1000:]) & (y[1000:] < high)) == pytest.approx(0.9, abs=0.05)


def test_a_sampled_row_is_held_out_by_the_same_members():
    generator = torch.Generator().manual_seed(0)
    folds = Folds.draw(torch.ones(200, dtype=torch.float64), 6, generator)
    sample = folds.sample(50, generator)
    rows = sample.origin
    assert len(rows.unique()) == 50
    for whole, part in zip(folds.parts(), sample.parts(), strict=True):
        assert set(rows[part].tolist()) == set(whole.tolist()) & set(rows.tolist())


def test_predictions_follow_a_change_to_the_model():
    X, y = table()
    model = regressor().fit(X, y)
    before, _ = model.predict_uncertainty(X)
    with torch.no_grad():
        _, *roots = model.model_.variational_parameters()
        for root in roots:
            root.mul_(2)
    np.testing.assert_allclose(model.predict_uncertainty(X)[0], 2 * before)


def test_many_targets_are_each_learned(monkeypatch):
    monkeypatch.setattr(_posterior, "MAX_OWN_COVARIANCES", 2)
    X, y = table(600)
    Y = np.stack([y, -10 * y, table(600, seed=1)[1]], axis=-1)
    mean, std = regressor(num_steps=150).fit(X[:200], Y[:200]).predict(X[200:], return_std=True)
    errors = mean - Y[200:]
    assert (np.sqrt(np.mean(errors**2, axis=0)) < [0.13, 1.3, 0.85]).all()
    np.testing.assert_allclose(np.std(errors / std, axis=0), 1, atol=0.2)


def test_the_variances_of_many_features_are_the_dense_ones():
    root, features = torch.randn(2, 250, 250, dtype=torch.float64).tril(), torch.randn(9, 250, dtype=torch.float64)
    _, variance = FullRank(torch.zeros_like(root[..., 0]), root).marginals(features)
    assert_close(variance, (features @ root @ root.mT @ features.mT).diagonal(dim1=-2, dim2=-1))
