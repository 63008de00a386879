"""An estimator says how it read its table, which columns matter, and how well it predicts."""

import numpy as np
import pandas as pd
import pytest
from estimators import classifier, regressor
from sklearn.exceptions import NotFittedError
from sklearn.feature_selection import SelectFromModel
from sklearn.metrics import log_loss

pytestmark = pytest.mark.usefixtures("few_features")


def runs(num_rows, seed):
    """Return a table and a target with effects of deviation 2, 1, 0 and 1, and noise of deviation 0.5."""
    rng = np.random.default_rng(seed)
    frame = pd.DataFrame({"heat": rng.normal(size=num_rows), "base": rng.choice(["KOH", "NaH"], num_rows)})
    frame["idle"] = rng.normal(size=num_rows)
    frame["day"] = pd.Timestamp("2020-01-01") + pd.to_timedelta(rng.integers(1500, size=num_rows), "D")
    season = 2**0.5 * np.sin(2 * np.pi * frame["day"].dt.dayofyear / 365)
    y = 2 * frame["heat"] + np.where(frame["base"] == "KOH", 1, -1) + season + 0.5 * rng.normal(size=num_rows)
    frame.loc[:1, "base"] = ["DBU", "LDA"]
    return frame, 100 * y.to_numpy()


@pytest.fixture(scope="module")
def fitted():
    return regressor(num_steps=100).fit(*runs(400, 0))


def test_importances_are_in_proportion_to_the_effects(fitted):
    np.testing.assert_allclose(fitted.feature_importances_, [0.5, 0.25, 0, 0.25], atol=0.07)
    assert SelectFromModel(fitted, threshold=0.1, prefit=True).get_support().tolist() == [True, True, False, True]


def test_the_summary_says_how_each_column_was_read(fitted):
    heat, base, _, day = fitted.summary().columns
    assert [each["read as"] for each in (heat, base, day)] == ["numbers", "categories", "dates"]
    assert (base["column"], base["levels"], base["pooled"]) == ("base", 2, 2)
    assert "DBU" not in str(fitted.summary())
    named = fitted.summary(runs(400, 0)[0])
    assert named.columns[1]["unknown"] == ["DBU", "LDA"]
    assert str(named).splitlines()[2].split()[:2] == ["base", "categories"]
    assert "DBU, LDA" in str(named)


def test_held_out_scores_are_those_of_new_rows(fitted):
    (frame, y), scores = runs(3000, 1), fitted.summary().scores
    lower, upper = fitted.predict_interval(frame)
    assert scores["rmse"] == pytest.approx([np.sqrt(np.mean((fitted.predict(frame) - y) ** 2))], rel=0.15)
    assert scores["coverage"] == pytest.approx([np.mean((lower < y) & (y < upper))], abs=0.03)


def test_each_target_has_its_own_scores():
    frame, y = runs(200, 0)
    targets = np.stack([y, np.where(np.arange(200) % 3, np.exp(y / 500), np.nan)], axis=-1)
    scores = regressor().fit(frame, targets).summary().scores
    assert 40 < scores["rmse"][0] < 100
    assert 0.05 < scores["rmse"][1] < 0.25
    assert min(scores["coverage"]) > 0.9


def test_the_scores_say_how_many_far_values_they_leave_out():
    frame, y = runs(100, 0)
    y[[5, 50]] = 1e5
    *_, (name, count) = regressor().fit(frame, y).summary().scores.items()
    assert (name.startswith("far values"), count) == (True, [2])


def test_a_classifiers_scores_are_those_of_new_rows():
    (frame, y), (new_frame, new_y) = runs(600, 0), runs(3000, 1)
    model = classifier(num_steps=100).fit(frame, y > 0)
    scores = model.summary().scores
    assert scores["nll"] == pytest.approx([log_loss(new_y > 0, model.predict_proba(new_frame))], rel=0.3)
    assert scores["accuracy"] == pytest.approx([model.score(new_frame, new_y > 0)], abs=0.04)
    assert model.feature_importances_.argsort()[[0, -1]].tolist() == [2, 0]


def test_both_survive_a_file(fitted, tmp_path):
    fitted.save(tmp_path / "model.pt")
    loaded = type(fitted).load(tmp_path / "model.pt")
    assert loaded.summary() == fitted.summary()
    np.testing.assert_array_equal(loaded.feature_importances_, fitted.feature_importances_)


def test_there_is_neither_before_a_fit():
    assert not hasattr(regressor(), "feature_importances_")
    with pytest.raises(NotFittedError):
        regressor().summary()
