"""Rows that are not independent: those of one subject, and neighbours in a series.

An error that is measured on one of them, by a model that was trained on another, is too small. So they are held out
together, as in blocked cross-validation.
"""

from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.distributed import ProcessGroup

from .._utils.checks import is_missing
from .._utils.scales import normal_scores
from .copies import first_of_each, label_copies
from .standardization import Standardized
from .summaries import Summary

# The first rows that are examined for a series, and how many of those are compared with all the others.
_EXAMINED_ROWS, _COMPARED_ROWS = 8192, 256
# Targets with less autocorrelation than this count as independent. Sharing 4% of their variance hides little error.
_INDEPENDENT = 0.2
# Rows that lie at most this many places apart are neighbours. Near twins among less than this share of the rows hide
# little error.
_NEIGHBOURS, _TWIN_SHARE = 3, 0.05
# A run is this many times as long as the targets stay correlated, so that most of its rows are far from its ends.
# It is shorter if that is needed to leave this many runs.
_RUN_LENGTH, _MIN_RUNS = 4, 5
# A prior needs about this many rows, however few the groups are.
MIN_ROWS = 50


def check_groups(groups: Any, num_rows: int | None) -> Tensor:
    """Return each row's group as a number from 0."""
    if isinstance(groups, ProcessGroup):
        raise TypeError("groups= takes each row's subject, but got a process group. Pass that as group=.")
    if num_rows is None:
        raise ValueError(
            "groups= labels rows by their places, which a stream lacks. Pass (x, y), or a data set of rows."
        )
    labels = np.asarray(groups.cpu() if isinstance(groups, Tensor) else groups)
    if labels.shape != (num_rows,):
        raise ValueError(f"groups must have shape ({num_rows},), one label per row; got {labels.shape}.")
    is_absent = [is_missing(label) for label in labels]
    if any(is_absent):
        raise ValueError(f"groups has no label at row {is_absent.index(True)}. Give such a row a label of its own.")
    return torch.from_numpy(np.unique(labels.astype(str) if labels.dtype.kind == "O" else labels, False, True)[1])


def find_groups(summary: Summary) -> Tensor:
    """Number the rows, so that copies share a number, and so do runs of neighbours if the rows are a series."""
    return in_runs(summary, label_copies(summary.x, summary.y[:, None]))


def in_runs(summary: Summary, copies: Tensor) -> Tensor:
    """Join the labels of copies into those of runs. A copy goes with the run of its first row."""
    if (length := run_length(summary)) == 1:
        return copies
    return (first_of_each(copies) * (len(copies) // length) // len(copies)).unique(return_inverse=True)[1]


def few_of_each(rows: Tensor, groups: Tensor | None) -> Tensor:
    """Keep the first few of these rows in each group ``(N,)``. From all, a prior would tell the groups apart."""
    if groups is None or not len(rows):
        return rows
    ordered, by_group = groups[rows].sort(stable=True)
    rank = torch.arange(len(rows), device=rows.device) - torch.searchsorted(ordered, ordered)
    return rows[by_group[rank < MIN_ROWS / (rank == 0).sum()].sort().values]


def run_length(summary: Summary) -> int:
    """Return how many consecutive rows belong together, which is 1 unless they are a series of near twins."""
    x, y = summary.x[:_EXAMINED_ROWS], summary.y[:_EXAMINED_ROWS]
    lag = _first_independent_lag(y)
    if lag <= 1 or _is_sorted(y) or not _are_neighbours_nearest(x):
        return 1
    return max(1, min(_RUN_LENGTH * lag, len(y) // _MIN_RUNS))


def _first_independent_lag(y: Tensor) -> int:
    scores = normal_scores(y)
    power = torch.fft.rfft(scores - scores.mean(), 2 * len(y)).abs().square()
    autocovariance = torch.fft.irfft(power)
    return int((autocovariance <= _INDEPENDENT * autocovariance[0]).byte().argmax())


def _are_neighbours_nearest(x: Tensor) -> bool:
    """Whether clearly more rows than by chance are more like one of their neighbours than like any other row.

    A column that the rows are sorted by is left out. New rows may fall anywhere in it, also between two of these.
    """
    columns = x[:, ~_is_sorted(x)]
    columns = Standardized.of_columns(columns)(columns)
    places = torch.arange(len(x), device=x.device)
    compared = places[:: -(-len(x) // _COMPARED_ROWS)]
    distances, apart = torch.cdist(columns[compared], columns), (compared[:, None] - places).abs()
    to_neighbour = distances.masked_fill((apart == 0) | (apart > _NEIGHBOURS), torch.inf).amin(-1)
    to_other = distances.masked_fill(apart <= _NEIGHBOURS, torch.inf).amin(-1)
    by_chance = 2 * _NEIGHBOURS / len(x)
    return bool((to_neighbour < to_other).double().mean() > _TWIN_SHARE + 2 * by_chance)


def _is_sorted(values: Tensor) -> Tensor:
    steps = values.diff(dim=0)
    return (steps >= 0).all(0) | (steps <= 0).all(0)
