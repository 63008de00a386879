"""Rows that are not independent: those of one subject, and overlapping windows of a series.

An error that is measured on one of them, by a model that was trained on another, is too small. So they are held out
together, as in blocked cross-validation.
"""

from collections.abc import Iterable
from itertools import chain, islice
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.distributed import ProcessGroup

from .._utils.checks import is_missing
from .._utils.inputs import Inputs
from .._utils.scales import normal_scores
from .copies import first_of_each, label_copies
from .rows import Rows
from .summaries import Summary, rows_first

# The first rows show whether they are windows. A few of their first columns are sought in the row before.
_EXAMINED_ROWS, _EXAMINED_COLUMNS, _SOUGHT_COLUMNS = 128, 2048, 16
# Among fewer rows, columns repeat each other by chance.
_MIN_EXAMINED = 30
# A column repeats another of the row before, if it differs from that by this part of what it does within a row.
_REPEATS = 0.25
# Targets with less autocorrelation than this count as independent. Sharing 4% of their variance hides little error.
_INDEPENDENT = 0.2
# A run is this many times as long as the targets stay correlated, so that most of its rows are far from its ends.
# It is shorter if that is needed to leave this many runs, of each class if the targets are labels.
_RUN_LENGTH, _MIN_RUNS = 4, 5
# A prior needs about this many rows, however few the groups are.
MIN_ROWS = 50


def check_groups(groups: Any, num_rows: int | None) -> Tensor:
    """Return each row's group as a number from 0."""
    if isinstance(groups, ProcessGroup):
        raise TypeError("groups= takes each row's subject, but got a process group. Pass that as group=.")
    if num_rows is None:
        raise ValueError(
            "groups= needs an index for each row, which a stream lacks. Pass (x, y), or an indexed Dataset."
        )
    labels = np.asarray(groups.cpu() if isinstance(groups, Tensor) else groups)
    if labels.shape != (num_rows,):
        raise ValueError(f"groups must have shape ({num_rows},), one label per row; got {labels.shape}.")
    is_absent = [is_missing(label) for label in labels]
    if any(is_absent):
        raise ValueError(f"groups has no label at row {is_absent.index(True)}. Give such a row a label of its own.")
    return torch.from_numpy(np.unique(labels.astype(str) if labels.dtype.kind == "O" else labels, False, True)[1])


def are_windows(chunks: Iterable[Rows]) -> bool:
    """Whether the rows of a pass are overlapping windows of a series: x[i + 1, j] ≈ x[i, k] for some other column k.

    Mere likeness of neighbours would not do. Tables that are listed by class, town or recipe have that too.
    """
    first = list(islice(chain.from_iterable(map(_as_vectors, chunks)), _EXAMINED_ROWS))
    width = min(map(len, first))
    x = torch.stack([row[:width] for row in first])
    # Indicators of levels that come in turn repeat each other too, so only columns of many values count.
    x = x[:, 4 * (x.sort(0).values.diff(dim=0) > 0).sum(0) > len(x)]
    if x.size(-1) < 2 or len(x) < _MIN_EXAMINED:
        return False
    earlier, later = ((part - part.mean(0)) / part.std(0) for part in (x[:-1], x[1:]))
    sought = later.mT[:: -(-x.size(-1) // _SOUGHT_COLUMNS)]
    to_earlier, to_same = (torch.cdist(sought, part.mT, p=1) for part in (earlier, later))
    return bool((to_earlier < _REPEATS * to_same).any())


def find_groups(summary: Summary, *, are_windows: bool, are_labels: bool) -> tuple[Tensor, Tensor | None]:
    """Number the rows, so that copies share a number. For windows with correlated targets, also number their runs."""
    copies = label_copies(summary.x, summary.y[:, None])
    return copies, label_runs(copies, summary.y, are_labels=are_labels) if are_windows else None


def label_runs(copies: Tensor, y: Tensor, *, are_labels: bool) -> Tensor | None:
    """Number runs of consecutive windows, unless their targets ``(N,)`` are independent. Copies go with their first."""
    if (lag := _first_independent_lag(y.cpu())) <= 1:
        return None
    least = _MIN_RUNS * (len(y.unique()) if are_labels else 1)
    num_runs = max(least, len(y) // (_RUN_LENGTH * lag))
    return (first_of_each(copies) * num_runs // len(y)).unique(return_inverse=True)[1]


def groups_of_table(x: Inputs, y: Tensor, *, are_labels: bool) -> tuple[Tensor, Tensor]:
    """Number the copies among rows that are at hand, with targets ``(N, T)``, and then the blocks of their folds."""
    rows = Rows(x, y, None, -2)
    copies, runs = find_groups(Summary.of_rows(rows), are_windows=are_windows([rows]), are_labels=are_labels)
    return copies.to(y.device), (copies if runs is None else runs).to(y.device)


def few_of_each(rows: Tensor, groups: Tensor | None) -> Tensor:
    """Keep the first few of these rows in each group ``(N,)``. From all, a prior would tell the groups apart."""
    if groups is None or not len(rows):
        return rows
    ordered, by_group = groups[rows].sort(stable=True)
    rank = torch.arange(len(rows), device=rows.device) - torch.searchsorted(ordered, ordered)
    return rows[by_group[rank < MIN_ROWS / (rank == 0).sum()].sort().values]


def _as_vectors(rows: Rows) -> Tensor:
    parts = [part[:_EXAMINED_ROWS].detach().unsqueeze(-1).flatten(1) for part in rows_first(rows.x)]
    return torch.cat([part[:, :_EXAMINED_COLUMNS].cpu().double() for part in parts], dim=-1).nan_to_num()


def _first_independent_lag(y: Tensor) -> int:
    scores = normal_scores(y)
    power = torch.fft.rfft(scores - scores.mean(), 2 * len(y)).abs().square()
    autocovariance = torch.fft.irfft(power)
    return int((autocovariance <= _INDEPENDENT * autocovariance[0]).byte().argmax())
