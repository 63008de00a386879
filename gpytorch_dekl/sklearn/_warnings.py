"""Warnings of data that fits, but whose error bars may mislead."""

import warnings
from collections.abc import Sequence
from itertools import combinations

import numpy as np
from scipy.stats import spearmanr

# Rows that belong together mostly stand together, so the first ones are enough.
_MAX_ROWS, _MAX_COLUMNS = 5000, 12
_MIN_SUBJECTS = 15
# Each of two traits tells apart this part of the subjects that both do. Columns that repeat by chance are far below it.
_MIN_IDENTIFIED = 0.85
# Columns whose ranks agree more than this are one quantity twice.
_MAX_CORRELATION = 0.9
_MAX_NAMED_ROWS = 5


def warn_of_subjects(x: np.ndarray, numbers: dict[str, int]) -> None:
    """Warn if rows come several to a subject. Only the user knows whether new rows will be of new subjects.

    Args:
        x: The distinct rows of the encoded table.
        numbers: The names and places of its columns of numbers.
    """
    if pair := _columns_of_subjects(np.nan_to_num(x[:_MAX_ROWS], nan=np.inf), numbers):
        warnings.warn(
            f"Rows come in sets that share their values in the columns {pair[0]} and {pair[1]}, as those of one "
            "subject do. To predict new subjects, pass groups= to fit.",
            stacklevel=4,
        )


def name_rows(rows: Sequence[int] | np.ndarray, values: np.ndarray) -> str:
    """Return the first few rows with their values, as in "row 7 (-9999)"."""
    named = ", ".join(f"{row} ({value:g})" for row, value in zip(rows[:_MAX_NAMED_ROWS], values, strict=False))
    more = f" and {len(rows) - _MAX_NAMED_ROWS} more" if len(rows) > _MAX_NAMED_ROWS else ""
    return f"row{'s' * (len(rows) > 1)} {named}{more}"


def _columns_of_subjects(rows: np.ndarray, numbers: dict[str, int]) -> tuple[str, str] | None:
    """Return two columns that each take many values, and repeat together."""
    sizes = {name: len(np.unique(rows[:, place])) for name, place in numbers.items()}
    repeating = [name for name, size in sizes.items() if _MIN_SUBJECTS <= size <= len(rows) / 2]
    for pair in combinations(sorted(repeating, key=sizes.__getitem__, reverse=True)[:_MAX_COLUMNS], 2):
        values = rows[:, [numbers[name] for name in pair]]
        num_subjects = len(np.unique(values, axis=0))
        are_traits = min(sizes[name] for name in pair) >= _MIN_IDENTIFIED * num_subjects
        if are_traits and abs(spearmanr(values).statistic) < _MAX_CORRELATION:
            return pair
    return None
