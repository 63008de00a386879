"""What keeps a fitted model from holding any one row's values."""

import torch
from torch import Tensor

# A stored value or centre stands for at least this many distinct rows. It is the usual least cell of a published table.
MIN_CELL = 5
# A stored position, such as the end of a range, is a whole number of these steps, in deviations of its column.
GRID_STEP = 0.125


def cell_means(ordered: Tensor, max_cells: int | None = None) -> Tensor:
    """Return the means of consecutive runs of values ``(N,)``, each of ``MIN_CELL`` or more if there are that many."""
    num_cells = max(1, min(len(ordered) // MIN_CELL, max_cells or len(ordered)))
    cell = torch.arange(len(ordered), device=ordered.device) * num_cells // len(ordered)
    return ordered.new_zeros(num_cells).index_add(0, cell, ordered) / cell.bincount()


def roughly(values: Tensor) -> Tensor:
    """Round to the nearest power of √2, for a size that too few rows stand behind. It moves by at most 19%."""
    return values.sign() * (values.square().log2().round() / 2).exp2()
