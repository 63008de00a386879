"""Rows that are one observation several times, or replicates of one input. They are held out together.

If the columns were independent, n distinct rows would hit a given row n·Π pⱼ times, where pⱼ is the frequency of its
value in column j. A repeat that this makes unlikely is a copy. Any other is a cell of a grid.
"""

from typing import Any

import numpy as np
import torch
from torch import Tensor

# A row that independent columns would repeat this often among the distinct rows is a cell of a grid. New rows
# will fall on that too.
_CHANCE_REPEATS = 0.1
# Up to this many cells for each repeat, with equal counts, are a balanced design and not a table that was given twice.
_MAX_DESIGN_CELLS = 10


def label_copies(x: Tensor, y: Tensor) -> Tensor:
    """Number rows ``(N, D)`` with targets ``(N, T)`` from 0. Those with the same inputs share a number."""
    same_inputs, chance = _cells(x)
    same_rows, chance_of_row = _cells(y, same_inputs, chance)
    size = same_inputs.bincount()[same_inputs]
    num_cells = same_inputs.max() + 1
    are_replicates = num_cells * chance < _CHANCE_REPEATS
    are_copies = (num_cells * chance_of_row < _CHANCE_REPEATS) & (size == same_rows.bincount()[same_rows])
    first = first_of_each(same_inputs).where(are_replicates | are_copies, _first_repeat(same_rows))
    return first.unique(return_inverse=True)[1]


def agree_by_chance(x: Tensor, y: Tensor) -> Tensor:
    """Return which rows may be trials of one input that came out alike, as labels ``(N,)`` often do.

    They are trials if rows with the same inputs ``(N, D)`` differ in their targets a fair part as often as any two do.
    """
    same_inputs, _ = _cells(x)
    first, num_repeats = first_of_each(same_inputs), len(x) - 1 - same_inputs.max()
    _, value, counts = y.unique(return_inverse=True, return_counts=True)
    frequency = counts[value] / len(y)
    are_trials = (y != y[first]).sum() > _CHANCE_REPEATS * (1 - frequency.mean()) * num_repeats
    return are_trials & (frequency > _CHANCE_REPEATS)


def are_measurements(x: Tensor, y: Tensor, labels: Tensor) -> Tensor:
    """Return which rows are no copy of an earlier one, given :func:`label_copies`. Differing replicates all count."""
    return first_copies(labels) | first_copies(_cells(torch.cat([x, y], dim=-1))[0])


def first_of_each(labels: Tensor) -> Tensor:
    """Return the place of the first row that has each row's label. Labels are below the number of rows."""
    own = torch.arange(len(labels), device=labels.device)
    return own.scatter_reduce(0, labels, own, "amin", include_self=False)[labels]


def first_copies(labels: Tensor) -> Tensor:
    """Return which rows are the first with their label."""
    return first_of_each(labels) == torch.arange(len(labels), device=labels.device)


def _first_repeat(same_rows: Tensor) -> Tensor:
    """Return each row's own number, or in a table that holds every row k times, that of the first of its k."""
    counts = same_rows.bincount()
    repeats = int(np.gcd.reduce(counts.cpu().numpy()))
    if len(counts) <= _MAX_DESIGN_CELLS * repeats:
        repeats = 1
    order = same_rows.argsort(stable=True)
    return order[::repeats].repeat_interleave(repeats)[order.argsort()]


def _cells(columns: Tensor, cell: Tensor | None = None, chance: Tensor | float = 1.0) -> tuple[Tensor, Any]:
    """Split cells of equal rows by further columns, and multiply each row's chance by its values' frequencies."""
    cell = columns.new_zeros(len(columns), dtype=torch.long) if cell is None else cell
    for column in columns.mT:
        if cell.max() + 1 == len(cell):
            break
        _, value, counts = column.double().nan_to_num(torch.inf).unique(return_inverse=True, return_counts=True)
        cell = (cell * len(counts) + value).unique(return_inverse=True)[1]
        chance = chance * counts[value].double() / len(column)
    return cell, chance
