"""The same table gives the same result, in other spellings, dtypes and libraries."""

import datetime
import io

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
from estimators import regressor
from torch.testing import assert_close

pytestmark = pytest.mark.usefixtures("few_features", "rough_fits")

LEVEL = np.arange(30) % 3
DAYS = pd.Series(pd.Timestamp("2024-03-01") + pd.to_timedelta(7 * LEVEL, "D"))


def fit_on(column, **options):
    return regressor(num_steps=1, **options).fit(pd.DataFrame({"a": column, "x": np.sin(np.arange(30))}), LEVEL)


def encoded(model, column):
    return model.encode(pd.DataFrame({"a": column, "x": 0.0}))[:, 0]


@pytest.mark.parametrize(
    ("at_fit", "later"),
    [
        (np.array(["01", "02", "03"])[LEVEL], LEVEL + 1),
        (LEVEL + 1, np.array(["1.0", "02", "3e0"])[LEVEL]),
        (np.array(["Ash", "Elm", "Straße"])[LEVEL], np.array(["ash", " ELM", "STRASSE"])[LEVEL]),
        (pd.Series(2**60 + LEVEL, dtype="Int64"), pd.Series([*(2**60 + LEVEL), None], dtype="Int64")),
        (0.1 * (1 + LEVEL), np.float32(0.1 * (1 + LEVEL))),
        (DAYS.astype("datetime64[ns]"), DAYS.astype("datetime64[s]")),
        (DAYS.dt.date, DAYS.dt.strftime("%Y-%m-%dT%H:%M")),
        (pd.to_timedelta(LEVEL + 1, "s"), pd.to_timedelta(LEVEL + 1, "s").astype("timedelta64[ms]")),
    ],
)
def test_a_level_is_the_same_in_another_form(at_fit, later):
    assert encoded(fit_on(at_fit, categorical_features=["a"]), later)[:30].tolist() == LEVEL.tolist()


def test_spellings_that_the_training_rows_tell_apart_stay_apart():
    model = fit_on(np.array(["01", "1", "A"])[LEVEL], categorical_features=["a"])
    assert encoded(model, ["01", 1, "a", "B"]).tolist() == [0, 1, 2, -1]


STAMPS = pd.Series(pd.date_range("2024-03-01", periods=30, freq="53h")).where(np.arange(30) != 4)
ZONED = STAMPS.dt.tz_localize("UTC").dt.tz_convert("America/New_York")


@pytest.mark.parametrize(
    "dates", [STAMPS, STAMPS.dt.normalize(), ZONED, STAMPS.dt.tz_localize("UTC")], ids=["times", "days", "zoned", "UTC"]
)
def test_dates_as_read_csv_gives_them_are_dates(dates):
    text = pd.read_csv(io.StringIO(pd.DataFrame({"a": dates, "b": 1}).to_csv()))["a"]
    local = encoded(fit_on(dates.dt.tz_localize(None)), dates.dt.tz_localize(None))
    for at_fit in (dates, text):
        model = fit_on(at_fit)
        for later in (dates, text):
            assert_close(encoded(model, later), local, rtol=0, atol=0, equal_nan=True)


def test_dates_in_another_zone_are_read_on_the_clock_of_the_fit():
    model = fit_on(ZONED)
    elsewhere = pd.DataFrame({"a": ZONED.dt.tz_convert("Asia/Tokyo"), "x": 0.0})
    for form in (elsewhere, pl.from_pandas(elsewhere), pa.Table.from_pandas(elsewhere)):
        assert_close(model.encode(form)[:, 0], encoded(model, ZONED), rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize("arrow_type", [pa.date32(), pa.date64()])
def test_arrow_dates_and_months(arrow_type):
    days = STAMPS.dt.normalize()
    model = fit_on(pd.arrays.ArrowExtensionArray(pa.array(days).cast(arrow_type)))
    assert encoded(model, ["1970-02", "1970-01-02"]).tolist() == [31 * 86_400, 86_400]
    assert encoded(model, [datetime.date(1970, 1, 2)]).tolist() == [86_400]
    with pytest.raises(ValueError, match="'a' of X must hold dates, but has the text '03/04/25' at row 0"):
        encoded(model, ["03/04/25"])


@pytest.mark.parametrize("form", ["{}.5kg", "{} years", "{}km/h", "{}°C", "{} m²", "{}W", "USD {}", "₹{}", "3/{}/25"])
def test_numbers_with_a_unit_are_refused_by_name(form):
    with pytest.raises(ValueError, match="'a' of X looks like numbers or dates"):
        fit_on([form.format(number) for number in range(30)])


@pytest.mark.parametrize("form", ["Box {}", "P{}", "19{} Q1"])
def test_codes_with_digits_are_levels(form):
    assert encoded(fit_on([form.format(number) for number in range(30)]), ["x"]).tolist() == [-1]


@pytest.mark.parametrize("at_fit", [pd.DataFrame, pl.DataFrame, pa.table])
@pytest.mark.parametrize("later", [pd.DataFrame, pl.DataFrame, pa.table])
def test_columns_in_another_order_are_refused(at_fit, later):
    model = regressor(num_steps=1).fit(at_fit({"a": np.arange(9.0), "b": np.ones(9)}), np.arange(9))
    assert model.feature_names_in_.tolist() == ["a", "b"]
    with pytest.raises(ValueError, match="same order"):
        model.predict(later({"b": [1.0], "a": [2.0]}))
