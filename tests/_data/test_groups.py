"""Which rows belong together, and which of them are held out."""

import pytest
import torch
from helpers import sliding_windows

from gpytorch_dekl._data.folds import hold_out
from gpytorch_dekl._data.groups import are_windows, groups_of_table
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
    "listed by class": lambda: 5 * torch.randn(20, 8).repeat_interleave(20, 0) + torch.randn(400, 8),
    "powers of a sorted line": lambda: torch.linspace(-3, 3, 400)[:, None] ** torch.arange(1, 7),
    "levels in turn": lambda: torch.cat([torch.eye(8).repeat(50, 1), torch.randn(400, 2).cumsum(0)], dim=-1),
    "slow sensors": lambda: torch.randn(400, 6).cumsum(0),
    "grid": lambda: torch.cartesian_prod(torch.linspace(-2, 2, 10), torch.linspace(-2, 2, 40)),
}


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("kind", INDEPENDENT)
def test_independent_rows_are_no_series_however_they_are_sorted(kind, seed):
    torch.manual_seed(seed)
    assert not are_windows([Rows(INDEPENDENT[kind](), torch.zeros(400), None, -1)])


WINDOWS = {
    "plain": lambda x: x,
    "newest first": lambda x: x.flip(-1),
    "scaled by column": lambda x: (x - x.mean(0)) / x.std(0) * torch.rand(x.size(-1)).add(1),
    "jittered": lambda x: x + 0.02 * torch.randn_like(x),
    "among other columns": lambda x: torch.cat([torch.randn(len(x), 5), x], dim=-1),
    "with channels": lambda x: {"steps": torch.stack([x, x.exp()], dim=-1)},
}


@pytest.mark.parametrize("seed", range(2))
@pytest.mark.parametrize("width", [3, 24, 100])
@pytest.mark.parametrize("kind", WINDOWS)
def test_windows_are_held_out_in_long_runs(kind, width, seed):
    torch.manual_seed(seed)
    x, y = sliding_windows(400, width)
    _, runs = groups_of_table(WINDOWS[kind](x), y[:, None], are_labels=False)
    is_held_out = hold_out(runs, y, torch.Generator().manual_seed(seed), are_labels=False)
    assert 50 <= is_held_out.sum() <= 120
    assert is_held_out.int().diff().abs().sum() <= 4


def test_windows_keep_their_copies_and_leave_every_class_on_both_sides():
    (x, _), labels = sliding_windows(600, 24), torch.randperm(6).repeat_interleave(100).double()
    _, runs = groups_of_table(x.repeat(2, 1), labels.repeat(2)[:, None], are_labels=True)
    assert torch.equal(runs[:600], runs[600:])
    _, runs = groups_of_table(x, labels[:, None], are_labels=True)
    counts = labels[hold_out(runs, labels, torch.Generator(), are_labels=True)].long().bincount(minlength=6)
    assert ((counts >= 10) & (counts <= 40)).all()


@pytest.mark.parametrize("seed", range(5))
@pytest.mark.parametrize("are_labels", [False, True])
def test_rare_events_are_on_both_sides(are_labels, seed):
    y = (torch.randperm(500) < 10).double()
    is_held_out = hold_out(torch.arange(500), y, torch.Generator().manual_seed(seed), are_labels=are_labels)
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
