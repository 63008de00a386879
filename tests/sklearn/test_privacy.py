"""A saved estimator tells nothing of one row."""

import numpy as np
import pandas as pd
import pytest
import torch
from estimators import classifier, regressor
from torch.utils._pytree import tree_leaves

from gpytorch_dekl import NoveltyScorer
from gpytorch_dekl.sklearn._columns.levels import Level


def people(num_people, rows_each, seed):
    rng, person = np.random.default_rng(seed), np.arange(num_people).repeat(rows_each)
    frame = pd.DataFrame({"email": [f"person{number}@example.org" for number in person]})
    frame["height"], frame["income"] = rng.normal(170, 9, num_people)[person], rng.lognormal(10, 1, num_people)[person]
    frame["town"], frame["dose"] = (
        rng.choice(["Ashford", "Elmwood"], num_people)[person],
        rng.uniform(20, 30, len(person)),
    )
    frame["bonus"] = np.where(person == 0, 7654.321, 0)
    frame["fine"] = np.where(np.arange(len(person)) == 3, 345.678, np.nan)
    y = np.exp(frame["height"] / 10 - 12 + 0.3 * rng.normal(size=len(person))).to_numpy()
    return frame, np.where(np.arange(len(y)) == 9, 87654321.9, y)


@pytest.mark.parametrize("kind", [regressor, classifier])
@pytest.mark.parametrize(("rows_each", "has_groups"), [(1, False), (3, True), (8, True)])
def test_a_file_holds_no_name_and_no_value_of_a_person(kind, rows_each, has_groups, tmp_path):
    frame, y = people(240 // rows_each, rows_each, rows_each)
    model = kind(num_steps=5).fit(
        frame, y if kind is regressor else y > 150, groups=frame["email"] if has_groups else None
    )
    model.save(tmp_path / "model.pt")
    data = (tmp_path / "model.pt").read_bytes()
    assert not [name for name in ("example.org", "Ashford") if name.encode() in data]
    assert not [email for email in frame["email"] if Level.named(email).spelling.encode() in data]
    assert Level.named("Ashford").spelling.encode() in data

    leaves = tree_leaves(torch.load(tmp_path / "model.pt"))
    stored = np.concatenate(
        [leaf.double().flatten() for leaf in leaves if torch.is_tensor(leaf) and leaf.numel() < 500]
    )
    secrets = np.unique([*frame[["height", "income", "dose"]].to_numpy().flat, 7654.321, 345.678, *y])
    assert np.abs(stored[:, None] / secrets - 1).min() > 1e-7


@pytest.mark.parametrize("rows_each", [1, 3, 10])
def test_no_centre_is_a_persons_traits(rows_each):
    traits = torch.randn(300 // rows_each, 4, dtype=torch.float64).repeat_interleave(rows_each, 0)
    scorer = NoveltyScorer(5).fit(torch.cat([traits, 0.1 * torch.randn(300, 1)], dim=-1))
    assert torch.cdist((scorer.centers + scorer.origin)[:, :4], traits).min() > 0.02
    assert len(scorer.centers.unique(dim=0)) <= 300 / 5
