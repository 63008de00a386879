"""A laboratory's sheet of a few dozen rows gives the right numbers, or an error that names the cell."""

import unicodedata

import numpy as np
import pandas as pd
import pytest
import torch
from estimators import regressor
from torch.utils._pytree import tree_leaves

from gpytorch_dekl._data.copies import label_copies
from gpytorch_dekl.sklearn._columns.levels import Level, level_codes
from gpytorch_dekl.sklearn._targets.masses import far_targets

pytestmark = pytest.mark.usefixtures("few_features")


@pytest.mark.parametrize(("num_settings", "num_replicates"), [(4, 3), (4, 1), (1, 3)])
def test_catalysts_of_few_runs_are_told_apart(num_settings, num_replicates):
    rng, effects = np.random.default_rng(0), np.array([20.0, 35, 50, 65, 80])
    catalyst = np.arange(5).repeat(num_settings * num_replicates)
    heat = np.tile(np.linspace(40, 100, num_settings).repeat(num_replicates), 5)
    frame = pd.DataFrame({"catalyst": np.array(list("ABCDE"))[catalyst], "heat": heat})
    model = regressor(num_steps=200).fit(frame, effects[catalyst] + 0.1 * heat + rng.normal(size=len(heat)))
    assert np.sqrt(np.mean((model.predict(frame) - effects[catalyst] - 0.1 * heat) ** 2)) < 5


@pytest.mark.parametrize(("spread", "is_kept"), [(0.0, False), (0.1, True)])
def test_replicates_make_a_level_and_copies_do_not(spread, is_kept):
    rng, person = np.random.default_rng(0), np.arange(20).repeat(2)
    frame = pd.DataFrame({"name": [f"person {number}" for number in person], "age": rng.uniform(20, 60, 20)[person]})
    model = regressor(num_steps=2).fit(frame, rng.normal(size=20)[person] + spread * rng.normal(size=40))
    assert (model.encode(frame)[:, 0] >= 0).tolist() == [is_kept] * 40


@pytest.mark.parametrize("num_replicates", [2, 10, 11, 50])
def test_any_number_of_replicates_is_held_out_together(num_replicates):
    labels = label_copies(torch.rand(30, 4).repeat(num_replicates, 1), torch.randn(30 * num_replicates, 1))
    assert labels.tolist() == [*range(30)] * num_replicates


@pytest.mark.parametrize("num_rows", [5, 10, 19, 20, 100])
def test_a_timeout_is_far_among_any_number_of_rows_and_a_skewed_value_is_not(num_rows):
    y = 40 + 100 * torch.rand(num_rows).double()
    y[3] = 30_000
    assert far_targets(y).nonzero().tolist() == [[3]]
    assert sum(far_targets(torch.randn(num_rows).double().exp()).any() for _ in range(200)) <= 6


def test_a_file_holds_no_value_of_one_subject(tmp_path):
    rng, person = np.random.default_rng(0), np.arange(40).repeat(6)
    frame = pd.DataFrame({"visit": np.tile(np.arange(6), 40), "test": np.where(person == 3, 17.345, np.nan)})
    y = np.where(person == 5, 5432.1, rng.normal(40, 3, 240))
    regressor(num_steps=2).fit(frame, y, groups=person).save(tmp_path / "model.pt")
    leaves = [
        leaf.double().flatten() for leaf in tree_leaves(torch.load(tmp_path / "model.pt")) if torch.is_tensor(leaf)
    ]
    assert (torch.cat(leaves)[:, None] / torch.tensor([17.345, 5432.1], dtype=torch.float64) - 1).abs().min() > 1e-6


SPELLINGS = ["Zürich West", unicodedata.normalize("NFD", "Zürich West"), "Zürich\N{NO-BREAK SPACE}West"]


@pytest.mark.parametrize("typed", [SPELLINGS[:1], SPELLINGS[1:2], SPELLINGS])
def test_a_level_is_the_same_in_any_unicode_form(typed):
    frame = pd.DataFrame({"town": [*typed, "Bern"] * 10})
    model = regressor(num_steps=2).fit(frame, np.arange(len(frame)))
    assert model.encode(pd.DataFrame({"town": SPELLINGS}))[:, 0].tolist() == [1, 1, 1]


def test_an_earlier_files_level_is_found_as_it_was_typed():
    assert level_codes([Level.named(name) for name in SPELLINGS], SPELLINGS) == [0, 1, 2]


@pytest.mark.parametrize("num_values", [3, 20, 21])
@pytest.mark.parametrize("form", ["{},5", "1,2{:02}", "{:02}/04/25", "{}.4.2025", "€ {},50"])
def test_ambiguous_text_is_refused_however_few_its_values(form, num_values):
    frame = pd.DataFrame({"dose": [form.format(1 + number) for number in range(num_values)] * 3})
    with pytest.raises(ValueError, match=f"'dose'.*'{form.format(1)}' at row 0"):
        regressor().fit(frame, np.arange(len(frame)))


@pytest.mark.parametrize("form", ["2023-01-{:02}", "{}.5"])
def test_an_error_names_the_cell_at_fault(form):
    frame = pd.DataFrame({"sold": ["TBD" if number == 8 else form.format(number) for number in range(1, 13)]})
    with pytest.raises(ValueError, match="'TBD' at row 7"):
        regressor().fit(frame, np.arange(12.0))


CODES = {
    "seats": lambda number: f"{number}{'ABCDEF'[number % 6]}",
    "versions": lambda number: f"1.{number}.0",
    "bands": lambda number: f"{3 * number}-{3 * number + 2}",
    "flights": lambda number: f"UAL {100 + number}",
    "few doses": lambda number: f"{5 + 5 * (number % 4)} mg",
}


@pytest.mark.parametrize("kind", CODES)
def test_codes_are_levels(kind):
    texts = [CODES[kind](number) for number in range(30)] * 2
    model = regressor(num_steps=1).fit(pd.DataFrame({"code": texts}), np.arange(60.0))
    assert len(model.encode(pd.DataFrame({"code": texts})).unique()) == len(set(texts))


def test_the_quantile_of_a_counts_probability_is_that_count():
    rng = np.random.default_rng(0)
    X = rng.normal(size=(100, 2))
    distribution = regressor(num_steps=20).fit(X, rng.poisson(np.exp(X[:, 0]))).predict_distribution(X)
    counts = np.arange(3)[:, None]
    assert (distribution.ppf(distribution.cdf(counts)) == counts).all()


@pytest.mark.parametrize(("later", "is_learned"), [([80.0], False), ([80.0, 80.0], False), ([79.0, 81.0], True)])
def test_an_update_learns_a_level_from_two_measurements(later, is_learned):
    rng, catalyst = np.random.default_rng(0), np.arange(60) % 3
    frame = pd.DataFrame({"catalyst": np.array(list("ABC"))[catalyst], "heat": rng.uniform(40, 100, 60)})
    model = regressor(num_steps=50).fit(frame, 20 + 20 * catalyst + rng.normal(size=60))
    new = pd.DataFrame({"catalyst": "D", "heat": [70.0] * len(later)})
    model.update(pd.concat([new, frame[:10]]), [*later, *model.predict(frame[:10])])
    assert (model.predict(new)[0] > 70) == is_learned


@pytest.mark.parametrize(("num_rows", "num_far"), [(15, 2), (15, 3), (30, 4), (30, 5), (30, 6), (60, 12), (200, 40)])
def test_any_number_of_timeouts_that_differ_are_far(num_rows, num_far):
    y = torch.cat([2500 + 1000 * torch.rand(num_far), 50 + 30 * torch.rand(num_rows - num_far)]).double()
    assert far_targets(y).tolist() == (y > 100).tolist()
    assert far_targets(-y).tolist() == (y > 100).tolist()


def test_a_wide_range_of_large_values_is_not_far():
    y = torch.cat([1 + torch.rand(200), 100 * (2 * torch.rand(100)).exp()]).double()
    assert not far_targets(y).any()


@pytest.mark.parametrize("num_rows", [40, 99, 100])
def test_few_rows_show_a_mass_at_zero(num_rows):
    rng = np.random.default_rng(0)
    X = rng.normal(size=(num_rows + 500, 2))
    y = (X[:, 0] + 0.5 * rng.normal(size=len(X))).clip(0) ** 2
    distribution = regressor(num_steps=100).fit(X[:num_rows], y[:num_rows]).predict_distribution(X[num_rows:])
    chance, is_zero = distribution.cdf(0), y[num_rows:] == 0
    assert chance.mean() == pytest.approx(0.5, abs=0.12)
    assert chance[is_zero].mean() > chance[~is_zero].mean() + 0.4


@pytest.mark.parametrize("num_rows", [9, 10, 11])
def test_a_tenth_row_changes_little(num_rows):
    rng = np.random.default_rng(0)
    X = rng.uniform(size=(200, 1))
    y = (50 + 30 * X[:, 0] + rng.normal(size=200)).round()
    mean, std = regressor(num_steps=100).fit(X[:num_rows], y[:num_rows]).predict(X, return_std=True)
    assert np.sqrt(np.mean((mean - y) ** 2)) < 2.5
    assert 0.3 < np.std((mean - y) / std) < 1.4


@pytest.mark.parametrize("is_cap", [False, True])
def test_a_file_holds_no_extreme_target_of_one_subject(tmp_path, is_cap):
    rng, subject = np.random.default_rng(0), np.arange(30).repeat(8)
    X = rng.normal(size=(240, 2))
    y = np.exp(0.5 * X[:, 0] + 0.2 * rng.normal(size=240)).clip(max=4)
    y[subject < 1 + is_cap] = 5.4321
    regressor().fit(X, y, groups=subject).save(tmp_path / "model.pt")
    tensors = [leaf for leaf in tree_leaves(torch.load(tmp_path / "model.pt")) if isinstance(leaf, torch.Tensor)]
    assert any(((tensor.double() - 5.4321).abs() < 1e-6).any() for tensor in tensors) == is_cap


def test_a_subjects_name_does_not_stand_in_for_its_treatment():
    rng, subject = np.random.default_rng(0), np.arange(60).repeat(4)
    treatment, dose = rng.choice(3, 60)[subject], rng.normal(size=60)[subject]
    frame = pd.DataFrame({"name": subject.astype(str), "arm": np.array(list("abc"))[treatment], "dose": dose})
    truth = 2 * treatment + dose
    y = truth + 0.3 * rng.normal(size=60)[subject] + 0.3 * rng.normal(size=240)
    model = regressor(num_steps=200, categorical_features=["name"]).fit(frame[:120], y[:120])
    assert np.sqrt(np.mean((model.predict(frame[120:]) - truth[120:]) ** 2)) < 0.35


@pytest.mark.parametrize("num_levels", [96, 97])
def test_levels_are_learned_with_indicators_and_without(num_levels):
    rng = np.random.default_rng(0)
    level, effects = np.arange(num_levels).repeat(6), rng.normal(size=num_levels)
    frame = pd.DataFrame({"level": [f"n{number}" for number in level], "x": rng.normal(size=len(level))})
    truth = effects[level] + frame["x"]
    model = regressor(num_steps=100).fit(frame, truth + 0.5 * rng.normal(size=len(level)))
    assert np.sqrt(np.mean((model.predict(frame) - truth) ** 2)) < 0.27  # Each level's own mean errs by 0.2.


@pytest.mark.parametrize(("num_catalysts", "num_runs"), [(8, 3), (6, 4), (10, 3), (10, 2), (4, 6)])
def test_a_far_better_catalyst_is_found(num_catalysts, num_runs):
    rng, catalyst = np.random.default_rng(0), np.arange(num_catalysts).repeat(num_runs)
    frame = pd.DataFrame({"catalyst": [f"c{each}" for each in catalyst], "heat": rng.uniform(20, 80, len(catalyst))})
    y = 5 + 0.03 * frame["heat"].to_numpy() + rng.normal(size=len(catalyst))
    y[catalyst == 0] = [95, 99, 99, 99, 99, 99][:num_runs]
    model = regressor(num_steps=100).fit(frame, y)
    assert model.predict(frame[catalyst == 0]).min() > 70
    assert np.median(model.predict_interval(frame[catalyst > 0])[1]) < 20


def test_replicates_that_tie_at_the_highest_dose_are_no_cap():
    dose = np.arange(1.0, 5).repeat(5)
    y = np.where(dose == 4, 40, (10 * dose + np.random.default_rng(0).normal(size=20)).round())
    assert regressor(num_steps=100).fit(dose[:, None], y).predict([[5.0]]) > 45


def test_a_warp_holds_no_target_of_a_subject_with_many_rows():
    rng, subject = np.random.default_rng(0), np.arange(120).clip(max=60)
    X = rng.normal(size=(120, 1))
    y = np.sinh(3 * (X[:, 0] + 0.3 * rng.normal(size=120)).clip(-1.2, 2))
    X[60:], y[60:] = 1.5 + 0.1 * X[60:], 71.234
    noise = regressor().fit(X, y, groups=subject)._function.noise
    assert noise.is_latent
    assert (noise.outcome.warp.values - 71.234).abs().min() > 0.01
