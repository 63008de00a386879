"""Which rows belong together, and which of them are held out."""

import pytest
import torch
from helpers import sliding_windows

from gpytorch_dekl._data.folds import hold_out, strata_of
from gpytorch_dekl._data.groups import find_groups, run_length
from gpytorch_dekl._data.rows import Rows
from gpytorch_dekl._data.standardization import Standardized
from gpytorch_dekl._data.summaries import Summary


def summary(x, y):
    return Summary.of_rows(Rows(x, y, None, -1))


def by_column(x):
    return x[x[:, 0].argsort()]


INDEPENDENT = {
    "at random": lambda: torch.randn(400, 5),
    "sorted line": lambda: torch.linspace(-3, 3, 400)[:, None],
    "sorted by a column": lambda: by_column(torch.randn(400, 3)),
    "grid": lambda: torch.cartesian_prod(torch.linspace(-2, 2, 10), torch.linspace(-2, 2, 40)),
}


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("kind", INDEPENDENT)
def test_independent_rows_are_no_series_however_they_are_sorted(kind, seed):
    torch.manual_seed(seed)
    x = INDEPENDENT[kind]()
    y = x.sum(-1).sin() + 0.1 * torch.randn(400)
    assert run_length(summary(x, y)) == 1
    assert run_length(summary(x[y.argsort()], y.sort().values)) == 1


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("width", [12, 24, 100])
def test_windows_are_held_out_in_long_runs_with_their_copies(width, seed):
    torch.manual_seed(seed)
    x, y = sliding_windows(400, width)
    groups = find_groups(summary(x.repeat(2, 1), y.repeat(2)))
    assert torch.equal(groups[:400], groups[400:])
    is_held_out = hold_out(find_groups(summary(x, y)), torch.zeros(400).long(), torch.Generator().manual_seed(seed))
    assert 50 <= is_held_out.sum() <= 120
    assert is_held_out.int().diff().abs().sum() <= 4


@pytest.mark.parametrize("seed", range(5))
@pytest.mark.parametrize("are_labels", [False, True])
def test_rare_events_are_on_both_sides(are_labels, seed):
    y = (torch.randperm(500) < 10).double()
    is_held_out = hold_out(torch.arange(500), strata_of(y, are_labels=are_labels), torch.Generator().manual_seed(seed))
    assert y[is_held_out].sum() in (2, 3)


def test_a_rows_key_depends_on_neither_its_batch_nor_its_padding():
    tokens, y = torch.randint(1, 30_000, (50, 21)), torch.randn(50)
    keys = summary(tokens, y).keys
    assert len(keys.unique()) == 50
    assert torch.equal(summary(torch.nn.functional.pad(tokens[7:9], (0, 60)), y[7:9]).keys, keys[7:9])


@pytest.mark.parametrize("far", [-1e4, 1e9])
def test_a_far_value_does_not_flatten_its_column(far):
    x = torch.randn(400, 3)
    x[:, 2] = (1.5 * x[:, 2]).exp()  # A long tail is not far.
    x[5, 0] = far
    units = Standardized.of_columns(x, clamps=True)
    z = units(x)
    assert z[6:, 0].std() > 0.5
    assert z.abs().max() <= 20
    torch.testing.assert_close(z[:, 1:], (x[:, 1:] - x[:, 1:].mean(0)) / x[:, 1:].std(0, correction=0))
    loaded = Standardized.of_columns(torch.randn(5, 3))
    loaded.load_state_dict(units.state_dict())
    assert torch.equal(loaded(x), z)
