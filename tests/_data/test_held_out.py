"""Error is measured on rows that nothing was fitted on."""

import numpy as np
import pytest
import torch
from estimators import regressor
from sklearn.model_selection import GroupKFold, RepeatedKFold, TimeSeriesSplit

from gpytorch_dekl._data.copies import label_copies


def rows(num_rows, seed):
    rng = np.random.default_rng(seed)
    X = rng.normal(size=(num_rows, 8))
    return X, np.sin(X[:, 0]) + 0.5 * X[:, 1] + 0.3 * rng.normal(size=num_rows)


def coverage(model, X, y):
    low, high = model.predict_interval(X, 0.9)
    return np.mean((low <= y) & (y <= high))


@pytest.mark.parametrize("seed", range(3))
def test_copies_share_a_label_and_cells_of_a_grid_do_not(seed):
    generator = torch.Generator().manual_seed(seed)
    x, y = torch.randn(100, 1 + seed, generator=generator), torch.randn(100, 1, generator=generator)
    drawn = torch.randint(100, (300,), generator=generator)
    labels = label_copies(x[drawn], y[drawn])
    assert ((labels[:, None] == labels) == (drawn[:, None] == drawn)).double().mean() > 0.999
    wide = torch.randn(50, 4, generator=generator).repeat(3, 1)
    assert label_copies(wide, torch.randn(150, 1)).tolist() == [*range(50)] * 3
    for grid in (torch.randint(3, (300, 3), generator=generator), torch.eye(50)[drawn % 50]):
        assert len(label_copies(grid.double(), (drawn % 2).double()[:, None]).unique()) > 280


@pytest.mark.parametrize("repeats", [2, 12])
def test_copies_leave_the_intervals_honest(repeats):
    X, y = rows(150, 0)
    model = regressor(num_steps=150).fit(np.tile(X, (repeats, 1)), np.tile(y, repeats))
    assert coverage(model, *rows(1000, 1)) > 0.84


@pytest.mark.parametrize("num_heavy", [1, 3])
def test_a_dominant_weight_widens_the_intervals(num_heavy):
    model = regressor().fit(*rows(200, 0), sample_weight=np.where(np.arange(200) < num_heavy, 1e5, 1))
    assert coverage(model, *rows(1000, 1)) > 0.84


@pytest.mark.parametrize("splitter", [GroupKFold(3), TimeSeriesSplit(2)])
@pytest.mark.usefixtures("few_features")
def test_masks_are_row_numbers(splitter):
    X, y = rows(60, 0)
    numbers = list(splitter.split(X, y, np.arange(60) // 4 if isinstance(splitter, GroupKFold) else None))
    masks = [[np.isin(np.arange(60), part) for part in split] for split in numbers]
    np.testing.assert_array_equal(
        *(regressor(num_steps=2, cv=cv).fit(X, y).predict(X, True) for cv in (numbers, masks))
    )


@pytest.mark.parametrize("cv", [TimeSeriesSplit(2, gap=3), RepeatedKFold(n_splits=2, n_repeats=2, random_state=1), 3])
@pytest.mark.usefixtures("few_features", "rough_fits")
def test_a_splitter_survives_save(cv, tmp_path):
    X, y = rows(60, 0)
    model = regressor(num_steps=2, cv=cv).fit(X, y)
    model.save(tmp_path / "model.pt")
    loaded = type(model).load(tmp_path / "model.pt")
    np.testing.assert_array_equal(loaded.predict(X, True), model.predict(X, True))
    np.testing.assert_array_equal(loaded.fit(X, y).predict(X, True), model.predict(X, True))


def test_splits_that_a_file_cannot_hold_are_asked_for_again(tmp_path):
    X, y = rows(60, 0)
    model = regressor(num_steps=2, cv=list(TimeSeriesSplit(2).split(X))).fit(X, y)
    model.save(tmp_path / "model.pt")
    loaded = type(model).load(tmp_path / "model.pt")
    with pytest.raises(ValueError, match="Set cv again"):
        loaded.fit(X, y)
    loaded.set_params(cv=None).fit(X, y)


@pytest.mark.usefixtures("few_features")
def test_later_rows_of_drifting_tables_are_covered():
    found = []
    for seed in range(3):
        X, y = rows(900, seed)
        y += 0.03 * np.random.default_rng(seed + 9).normal(size=900).cumsum()
        found.append(coverage(regressor(cv=TimeSeriesSplit()).fit(X[:600, :3], y[:600]), X[600:, :3], y[600:]))
    assert np.mean(found) > 0.82


def test_a_grid_that_is_given_twice_is_copies():
    x, y = torch.randint(5, (300, 4)).double(), torch.randint(2, (300, 1)).double()
    labels = label_copies(x.repeat(2, 1), y.repeat(2, 1))
    assert (labels.bincount() == 2).all()
    assert all(len(x.repeat(2, 1)[labels == label].unique(dim=0)) == 1 for label in range(300))


@pytest.mark.parametrize("cv", [2, 5])
def test_the_users_folds_keep_copies_together(cv):
    X, y = rows(150, 0)
    assert coverage(regressor(num_steps=150, cv=cv).fit(np.tile(X, (2, 1)), np.tile(y, 2)), *rows(1000, 1)) > 0.84


def test_a_fold_is_not_counted_as_one_row():
    plain, split = (regressor(cv=cv).fit(*rows(300, 0)).predict(rows(300, 1)[0], True)[1] for cv in (None, 5))
    assert split.mean() == pytest.approx(plain.mean(), rel=0.12)
