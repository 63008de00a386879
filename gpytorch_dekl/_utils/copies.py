"""Rows that are one observation several times, or replicates of one input. They are held out together."""

import torch
from torch import Tensor

# A row that independent columns would repeat this often among the distinct rows is a cell of a grid. New rows
# will fall on that too.
_CHANCE_REPEATS = 0.1
# Inputs that recur more often than this with differing targets are a level, such as a shop with its traits.
_MAX_REPLICATES = 10


def label_copies(x: Tensor, y: Tensor) -> Tensor:
    """Number rows ``(N, D)`` with targets ``(N, T)`` from 0. Those with the same inputs share a number."""
    own = torch.arange(len(x), device=x.device)
    same_inputs, chance = _cells(x, torch.zeros_like(own), torch.ones_like(own, dtype=torch.float64))
    same_rows, chance_of_row = _cells(y, same_inputs, chance)
    size = same_inputs.bincount()[same_inputs]
    num_cells = same_inputs.max() + 1
    are_replicates = (num_cells * chance < _CHANCE_REPEATS) & (size <= _MAX_REPLICATES)
    are_copies = (num_cells * chance_of_row < _CHANCE_REPEATS) & (size == same_rows.bincount()[same_rows])
    first = torch.full_like(own, len(x)).scatter_reduce(0, same_inputs, own, "amin")[same_inputs]
    return torch.where(are_replicates | are_copies, first, own).unique(return_inverse=True)[1]


def _cells(columns: Tensor, cell: Tensor, chance: Tensor) -> tuple[Tensor, Tensor]:
    """Split cells of equal rows by further columns, and multiply each row's chance by its values' frequencies."""
    for column in columns.mT:
        if cell.max() + 1 == len(cell):
            break
        _, value, counts = column.double().nan_to_num(torch.inf).unique(return_inverse=True, return_counts=True)
        cell = (cell * len(counts) + value).unique(return_inverse=True)[1]
        chance = chance * counts[value] / len(column)
    return cell, chance
