"""Tables as people have them: text, dates, missing values and sparse matrices, from three libraries."""

import datetime
import decimal

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
import torch
from estimators import classifier, regressor, table
from scipy import sparse
from torch import nn
from torch.testing import assert_close

from gpytorch_dekl import DEKLKernel, MixedFeatures, MLPEnsemble
from gpytorch_dekl._data.folds import Folds
from gpytorch_dekl.sklearn._columns.column import Column
from gpytorch_dekl.sklearn._columns.table import Table
from gpytorch_dekl.sklearn._features.encoding import encode

EFFECTS = {"north": 1.0, "süd": -1.0, "007": 0.5, "$x_1$": 0.0}


def messy(num_rows=500, seed=0):
    """Return a frame, and the noise-free target."""
    rng = np.random.default_rng(seed)
    size, region = rng.normal(size=num_rows), rng.choice(list(EFFECTS), num_rows)
    when = pd.Timestamp("2021-01-04") + pd.to_timedelta(rng.integers(24 * 700, size=num_rows), unit="h")
    size[rng.random(num_rows) < 0.15] = np.nan
    frame = pd.DataFrame({"size": size, "region": region, "when": when, "is_new": rng.random(num_rows) < 0.5})
    frame.loc[rng.random(num_rows) < 0.1, "region"] = None
    frame["wait"] = pd.to_timedelta(rng.integers(100, size=num_rows), unit="m")
    calendar = (when.dayofweek >= 5) + np.cos(2 * np.pi * when.hour / 24) + (when - when.min()).days / 700
    return frame, (
        frame["size"].fillna(2) + frame["region"].map(EFFECTS).fillna(-2) + frame["is_new"]
    ).to_numpy() + calendar.to_numpy()


def noisy(f):
    return f + 0.1 * np.random.default_rng(9).normal(size=len(f))


@pytest.fixture(scope="module")
def fitted():
    frame, f = messy()
    return regressor(num_steps=200).fit(frame, noisy(f))


def test_every_kind_of_column_is_learned(fitted):
    frame, f = messy(seed=1)
    assert np.std(fitted.predict(frame) - f) < 0.13


FORMS = {
    "polars": pl.from_pandas,
    "pyarrow": pa.Table.from_pandas,
    "dictionaries": lambda frame: pa.Table.from_pandas(frame.astype({"region": "category"})),
    "nullable": lambda frame: frame.convert_dtypes(),
    "arrow dtypes": lambda frame: frame.convert_dtypes(dtype_backend="pyarrow"),
    "objects": lambda frame: frame.astype(object),
    "seconds": lambda frame: frame.astype({"when": "datetime64[s]", "wait": "timedelta64[s]"}),
    "milliseconds": lambda frame: pl.from_pandas(frame).cast({"when": pl.Datetime("ms"), "wait": pl.Duration("ms")}),
    "other levels": lambda frame: frame.astype({"region": pd.CategoricalDtype(["unused", *EFFECTS], ordered=True)}),
    "padded, and blank for missing": lambda frame: frame.assign(region=frame["region"].fillna("") + " "),
    "decimals": lambda frame: frame.assign(size=[None if np.isnan(v) else decimal.Decimal(v) for v in frame["size"]]),
}


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.usefixtures("few_features", "rough_fits")
def test_the_same_table_in_another_form_is_read_alike(fitted, form):
    frame, f = messy()
    assert_close(fitted.encode(FORMS[form](frame)), fitted.encode(frame), rtol=0, atol=0, equal_nan=True)
    first, other = (regressor(num_steps=1).fit(rows, f[:20]) for rows in (frame[:20], FORMS[form](frame[:20])))
    np.testing.assert_array_equal(other.predict(frame), first.predict(frame))


def test_dates_are_instants():
    days = [datetime.date(2020, 1, day) for day in range(1, 9)]
    zoned = pd.DataFrame({"a": pd.to_datetime(days, utc=True)})
    model = regressor(num_steps=1).fit(zoned, np.arange(8))
    elsewhere = zoned.assign(a=zoned["a"].dt.tz_convert("Asia/Tokyo"))
    for form in (elsewhere, pl.from_pandas(elsewhere), pa.Table.from_pandas(elsewhere), elsewhere.astype(object)):
        assert model.encode(form)[0].item() == 18_262 * 86_400
    with pytest.raises(ValueError, match="'a' of X must hold dates with a time zone, but holds dates"):
        model.predict(pl.DataFrame({"a": days}))


@pytest.mark.usefixtures("few_features")
def test_sparse_matrices_are_their_dense_ones():
    X, y = table(3000)
    X[X < 1] = 0
    model = regressor(num_steps=2).fit(sparse.coo_array(X[:50]), y[:50])
    expected = regressor(num_steps=2).fit(X[:50], y[:50]).predict(X)
    np.testing.assert_array_equal(model.predict(sparse.csc_matrix(X)), expected)
    with pytest.raises(ValueError, match=r"GB.*TruncatedSVD"):
        model.fit(sparse.csr_array((10**6, 10**9)), y)


def test_a_new_level_is_a_typical_one_with_a_wider_interval(fitted):
    row = messy(1)[0].assign(size=0.0)
    means, stds = zip(
        *(fitted.predict(row.assign(region=name), return_std=True) for name in ["west", *EFFECTS]), strict=True
    )
    assert abs(means[0] - np.mean(means[1:])) < 0.6
    assert stds[0] > 3 * max(stds[1:])


def test_many_levels_are_learned_and_identifiers_are_not():
    rng = np.random.default_rng(0)
    effect, level = rng.normal(size=300), np.arange(2500) % 300  # Five rows each, the fewest that are kept.
    frame = pd.DataFrame({"shop": [f"s{each}" for each in level], "id": [f"r{row}" for row in range(2500)]})
    y = effect[level] + 0.5 * rng.normal(size=2500)
    mean, std = regressor(num_steps=100).fit(frame[:1500], y[:1500]).predict(frame[1500:], return_std=True)
    assert np.std(mean - y[1500:]) < 0.62
    assert np.std((mean - y[1500:]) / std) == pytest.approx(1, abs=0.12)


def test_a_rows_own_target_does_not_reach_its_inputs():
    x, weight, y = torch.randint(30, (200, 1)).double(), torch.ones(200).double(), torch.randn(200, 1).double()
    rows, folds = (
        Table(x, (Column("categories", ("",) * 30),), weight, None, weight > 0),
        Folds.draw(weight, 6, torch.Generator()),
    )
    changed = y.index_fill(0, torch.tensor([5]), 50.0)
    before, after = (encode(rows, targets, folds, torch.Generator()).inputs for targets in (y, changed))
    assert torch.equal(before[5], after[5])
    assert not torch.equal(before, after)


@pytest.mark.parametrize("to_target", [np.asarray, np.exp])
@pytest.mark.parametrize("constant", [0.0, 3e-9])
def test_a_constant_column_has_no_effect_on_the_mean(to_target, constant):
    X, y = table()
    model = regressor().fit(np.c_[X, np.full(120, constant)], to_target(2 * y))
    (mean, std), (new_mean, new_std) = (
        model.predict(np.c_[X, np.full(120, value)], True) for value in (constant, 1e-8)
    )
    np.testing.assert_allclose(new_mean, mean, rtol=1e-3)
    assert np.median(new_std / std) > 2


@pytest.mark.parametrize("constant", [7e4, -3e-9])
def test_a_constant_target_keeps_its_units(constant):
    X, _ = table(30)
    mean, std = regressor().fit(X, np.full(30, constant)).predict(X, return_std=True)
    np.testing.assert_allclose(mean, constant, rtol=1e-3)
    assert (std < 1e-2 * abs(constant)).all()


def test_missing_targets_leave_the_known_ones_in_use():
    (X, y), (X_test, y_test) = table(200), table(seed=1)
    Y = np.c_[y, y + X[:, 1]]
    Y[:100, 0] = Y[100:, 1] = np.nan
    model = regressor(num_steps=80).fit(X, Y).update(X_test[:2], [[np.nan, np.nan], [y_test[1], np.nan]])
    mean, std = model.predict(X_test, return_std=True)
    assert (np.std(mean - np.c_[y_test, y_test + X_test[:, 1]], axis=0) < 0.13).all()
    np.testing.assert_allclose(std.mean(0), 0.11, atol=0.03)
    with pytest.raises(ValueError, match="Column 'b' of y has 0 values"):
        model.fit(X, pd.DataFrame({"a": y, "b": np.nan}))


@pytest.mark.parametrize("kind", [regressor, classifier])
@pytest.mark.usefixtures("few_features", "rough_fits")
def test_files_and_modules_keep_everything(kind, tmp_path):
    (frame, f), new = messy(100), messy(9, seed=1)[0].assign(region="west")
    options = {"categorical_features": np.array(["is_new"]), "num_steps": 3}
    if kind is classifier:
        model, method = classifier(**options, class_weight={np.True_: 3}).fit(frame, f > 1), "predict_proba"
    else:
        model, method = regressor(**options).fit(frame, np.exp(f).clip(2)), "predict"
    model.save(tmp_path / "model.pt")
    loaded = type(model).load(tmp_path / "model.pt")
    for name in (method, "predict_uncertainty", "novelty_score"):
        np.testing.assert_array_equal(getattr(loaded, name)(new), getattr(model, name)(new))
    shapes = [{0: torch.export.Dim("rows")}]
    found = torch.export.export(loaded.to_module(), (loaded.encode(frame),), dynamic_shapes=shapes).module()(
        loaded.encode(new)
    )
    np.testing.assert_allclose(found if kind is classifier else found[0], getattr(model, method)(new))


@pytest.mark.parametrize(
    ("column", "message"),
    [
        ([*map(str, range(29)), "n/a"], "looks like numbers or dates.*'n/a'"),
        ([f"{number},5" for number in range(30)], "looks like numbers"),
        ([f"${number}" for number in range(30)], "looks like numbers"),
        ([f"{number} kg" for number in range(30)], "looks like numbers"),
        ([f"2020-02-{day:02}" for day in range(1, 31)], "looks like numbers or dates"),
        ([f"{day} January 2020" for day in range(1, 31)], "looks like numbers or dates"),
        ([*range(29), "?"], "looks like numbers"),
        ([*range(29), datetime.date(2020, 1, 1)], "mixes dates and numbers"),
        ([1.0, 2.0, np.inf] * 10, "holds infinity, first at row 2"),
    ],
)
def test_numbers_never_pass_for_levels_in_silence(column, message):
    frame = pd.DataFrame({"a": np.arange(30), "b": column})
    with pytest.raises(ValueError, match=f"Column 'b' of X {message}"):
        classifier().fit(frame, np.arange(30) % 2)


def test_numbers_as_text_are_read_as_numbers_unless_they_are_declared():
    frame, y = pd.DataFrame({"zip": ["010", "10", "7.5"] * 5}), np.arange(15)
    with pytest.warns(match="'zip' of X holds numbers as text"):
        assert regressor(num_steps=1).fit(frame, y).encode(frame[:3])[:, 0].tolist() == [10, 10, 7.5]
    for option in (["zip"], [0], [True]):
        model = regressor(num_steps=1, categorical_features=option).fit(frame, y)
        assert model.encode(pd.DataFrame({"zip": ["010", 10.0, "9"]}))[:, 0].tolist() == [0, 1, -1]
    with pytest.raises(ValueError, match="lists 'code'"):
        regressor(categorical_features=["code"]).fit(frame, y)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda frame: frame[:0], "needs a row"),
        (lambda frame: frame.drop(columns="when"), "missing:\n- when"),
        (lambda frame: frame.rename(columns={"size": "Size"}), "unseen at fit time:\n- Size"),
        (lambda frame: frame.assign(size="large"), "'size' of X must hold numbers.*'large' at row 0"),
        (lambda frame: frame.assign(when=1.6e9), "'when' of X must hold dates, but holds numbers"),
        (lambda frame: frame.assign(wait=frame["when"]), "'wait' of X must hold durations"),
        (lambda frame: frame.assign(region=2), "'region' of X must hold categories"),
    ],
)
def test_a_changed_column_is_named(fitted, change, message):
    with pytest.raises(ValueError, match=message):
        fitted.predict(change(messy(5)[0]))


def test_a_row_with_nothing_known_gets_a_wide_prediction(fitted):
    frame = messy(20)[0]
    _, std = fitted.predict(pd.DataFrame([[None] * 5], columns=frame.columns), return_std=True)
    assert 3 * np.median(fitted.predict(frame, return_std=True)[1]) < std < 5


def test_mixed_features_are_a_one_hot_layer():
    mixed = MixedFeatures(4, {1: 3, 3: 2}, embedding_size=5, num_frequencies=0, batch_shape=[2])
    nn.init.normal_(mixed.absence_vectors)
    x = torch.tensor([[0.5, 2, torch.nan, 0], [1.5, -1, 2, torch.nan]])
    levels, absent = torch.tensor([[0, 0, 1, 1, 0], [1 / 3, 1 / 3, 1 / 3, 0.5, 0.5]]), torch.tensor([[0.0, 1], [0, 0]])
    assert_close(mixed(x)[..., 2:], levels @ mixed.level_vectors + absent @ mixed.absence_vectors)
    assert mixed(x)[1, :, :2].tolist() == [[0.5, 0], [1.5, 2]]
    only_levels = MixedFeatures(1, {0: 3})
    kernel = DEKLKernel(nn.Sequential(only_levels, MLPEnsemble(only_levels.out_features)))
    assert kernel(x[:, 1:2]).to_dense().isfinite().all()
