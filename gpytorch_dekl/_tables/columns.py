"""A table's columns as numbers: one for each column at the door, and then what the learners read."""

import math
from collections.abc import Sequence
from itertools import accumulate
from typing import Literal, NamedTuple

import torch
from torch import Tensor, nn

from .._utils.checks import check_width
from .levels import Level

Kind = Literal["numbers", "categories", "dates", "dates with a time zone", "durations"]

_HOUR, _DAY, _YEAR = 3600, 86_400, 365.2425 * 86_400
# What Calendar adds for a date: four numbers, the day of the week and the hour.
CALENDAR_LEVELS = (0, 0, 0, 0, 7, 24)


class Column(NamedTuple):
    """How a column becomes numbers. Dates are seconds since 1970 on the local clock, and durations seconds.

    Attributes:
        kind: What it holds.
        levels: A category is coded by its place among these, or as -1.
        has_words: Whether most levels are words, so that a column of numbers must be another column.
        zone: The time zone whose clock counts: a name or an offset. If it is empty, each date keeps its own.
        takes_missing: Whether the model can read NaN in it.
    """

    kind: Kind
    levels: tuple[Level, ...] = ()
    has_words: bool = False
    zone: str = ""
    takes_missing: bool = True

    @property
    def is_date(self) -> bool:
        """With a time zone or without."""
        return self.kind.startswith("dates")


class Select(nn.Module):
    """Keeps some columns. With ``fills``, NaN becomes 0."""

    _index: Tensor

    def __init__(self, columns: Sequence[int], fills: bool = False) -> None:
        super().__init__()
        self.columns, self.fills = list(columns), fills
        self.register_buffer("_index", torch.tensor(self.columns, dtype=torch.long), persistent=False)

    def forward(self, x: Tensor) -> Tensor:
        """Map ``(..., N, D)`` to ``(..., N, len(columns))``."""
        chosen = x.index_select(-1, self._index)
        return chosen.nan_to_num() if self.fills else chosen


class Calendar(nn.Module):
    """Takes a table in, as float64, and appends each date's place in the year, the day and the week."""

    def __init__(self, in_features: int, dates: Sequence[int]) -> None:
        super().__init__()
        self.in_features, self.dates = in_features, list(dates)

    def forward(self, x: Tensor) -> Tensor:
        """Map ``(..., N, D)`` to ``(..., N, D + 6·len(dates))``."""
        check_width(x, self.in_features)
        parts = [x := x.double()]
        for column in self.dates:
            seconds = x[..., column : column + 1]
            for period in (_YEAR, _DAY):
                angle = 2 * math.pi * (seconds % period) / period
                parts += [angle.sin(), angle.cos()]
            parts += [(seconds / _DAY).floor() % 7, (seconds / _HOUR).floor() % 24]
        return torch.cat(parts, dim=-1) if self.dates else x


class Indicators(nn.Module):
    """For each of some columns, 1 where it holds a given code."""

    _codes: Tensor

    def __init__(self, columns: Sequence[int], codes: Sequence[int]) -> None:
        super().__init__()
        self.columns, self.codes, self.select = list(columns), list(codes), Select(columns)
        self.register_buffer("_codes", torch.tensor(self.codes, dtype=torch.long), persistent=False)

    def forward(self, x: Tensor) -> Tensor:
        """Map ``(..., N, D)`` to ``(..., N, len(columns))``."""
        return (self.select(x) == self._codes).double()


class Lookup(nn.Module):
    """Replaces codes by values.

    Args:
        columns: For each output, the column that holds its codes.
        num_levels: For each output, the number of codes L.

    Attributes:
        values: For each output in turn, the value of an unknown code and then those of the L others.
    """

    values: Tensor
    _sizes: Tensor
    _starts: Tensor

    def __init__(self, columns: Sequence[int], num_levels: Sequence[int]) -> None:
        super().__init__()
        self.columns, self.num_levels, self.select = list(columns), list(num_levels), Select(columns)
        *starts, length = accumulate((size + 1 for size in num_levels), initial=0)
        self.register_buffer("_sizes", torch.tensor(self.num_levels, dtype=torch.long), persistent=False)
        self.register_buffer("_starts", torch.tensor(starts, dtype=torch.long), persistent=False)
        self.register_buffer("values", torch.zeros(length, dtype=torch.float64))

    def forward(self, x: Tensor) -> Tensor:
        """Map ``(..., N, D)`` to ``(..., N, len(columns))``."""
        codes = self.select(x)
        codes = torch.where((codes >= 0) & (codes < self._sizes), codes, -1.0)
        return self.values[self._starts + 1 + codes.long()]
