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
