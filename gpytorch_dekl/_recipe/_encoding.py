"""What the learners read of a table: scaled numbers, statistics of each level's targets, and the frequent levels."""

from typing import NamedTuple

import torch
from torch import Tensor, nn

from .._data.folds import Folds
from .._tables import CALENDAR_LEVELS, Calendar, Column, InputScaler, Lookup, Select
from .._utils.memory import by_columns, by_rows
from .._utils.privacy import GRID_STEP, MIN_CELL
from .._utils.random import fill_normal
from .._utils.scales import are_close, extremes
from ..learners import Concatenated
from ._scales import scaler_of

# A level with fewer rows shares its vector with the other rare ones. Its own would be learned by heart.
_MIN_ROWS = 20
# More targets or classes than this are blended at random, for the statistics of a level.
_MAX_STATISTICS = 10
# The rows' worth of the overall mean that a level's mean gets is estimated, between these.
_MIN_PRIOR_ROWS, _MAX_PRIOR_ROWS = 0.5, 100.0


class Table(NamedTuple):
    """Training rows.

    Attributes:
        x: Float64 ``(N, D)``.
        columns: What those hold.
        weight: Positive, ``(N,)``.
        groups: Rows that share one are held out together, ``(N,)``.
        is_first: False for a row that only repeats an earlier one, ``(N,)``.
        blocks: Rows that share one are in the same fold, ``(N,)``. By default they are the groups.
    """

    x: Tensor
    columns: tuple[Column, ...]
    weight: Tensor
    groups: Tensor
    is_first: Tensor
    blocks: Tensor | None = None

    @property
    def num_distinct(self) -> int:
        """The number of rows without the copies."""
        return int(self.is_first.sum())

    def take(self, rows: Tensor) -> "Table":
        """Keep some rows, for a backtest, which has no blocks."""
        return Table(self.x[rows], self.columns, self.weight[rows], self.groups[rows], self.is_first[rows])


class Encoding(NamedTuple):
    """The steps from a table to the learners' inputs: scaled numbers, then the levels' statistics, and then codes.

    Attributes:
        calendar: From the table to its columns with those of the dates' cycles.
        num_levels: For each of those columns, its number of levels, or 0 for numbers.
        scaled_columns: Those that are numbers, and vary.
        scaler: Theirs.
        encoder: From the columns to the inputs.
        inputs: The training rows' inputs. No row's own target is in them, as it would be in the encoder's.
        ranges: The ends of each scaled number's values, and endless ones for the other inputs: ``(2, P)``.
        num_codes: For each input that is a code, its place and its number of levels.
    """

    calendar: Calendar
    num_levels: list[int]
    scaled_columns: list[int]
    scaler: InputScaler
    encoder: nn.Module
    inputs: Tensor
    ranges: Tensor
    num_codes: dict[int, int]

    @property
    def numbers(self) -> Select:
        """Takes the inputs that are numbers, with 0 for the missing ones."""
        return Select(range(self.inputs.size(-1) - len(self.num_codes)), fills=True).to(self.inputs.device)


def encode(table: Table, targets: Tensor, folds: Folds, generator: torch.Generator) -> Encoding:
    """Choose the encoding, for targets ``(N, T)`` on a scale of about 1."""
    dates = [place for place, column in enumerate(table.columns) if column.is_date]
    calendar = Calendar(len(table.columns), dates)
    x = calendar(table.x)
    # A category whose levels are all too rare to be kept still holds codes.
    num_levels = [max(len(column.levels), column.kind == "categories") for column in table.columns]
    num_levels += CALENDAR_LEVELS * len(dates)
    is_missing = x.isnan()
    varies = (~are_close(*extremes(x)) | (is_missing.any(0) & ~is_missing.all(0))).tolist()
    numbers = [place for place, size in enumerate(num_levels) if varies[place] and not size]
    categories = [place for place, size in enumerate(num_levels) if varies[place] and size]

    if targets.size(-1) > _MAX_STATISTICS:
        blend = fill_normal(targets.new_empty(targets.size(-1), _MAX_STATISTICS), generator)
        targets = targets @ blend / targets.size(-1) ** 0.5
    statistics, codes = [], []
    for place in categories:
        levels = _Levels(place, (x[:, place].nan_to_num(-1) + 1).long(), num_levels[place] + 1)
        if num_levels[place] > max(targets.size(-1), 2):
            statistics += _statistics(levels, targets, table.weight / table.weight.mean(), folds)
        else:
            statistics += _indicators(levels)
        codes += _frequent_codes(levels)

    # The learners need a number, so a table with none gets one that is always zero.
    select = Select(numbers or ([] if statistics else [0])).to(x.device)
    scaler = scaler_of(select(x) if numbers else x.new_zeros(1, 1))
    parts: list[nn.Module] = [nn.Sequential(select, scaler)] if select.columns else []
    inputs = [by_rows(part, x) for part in parts]
    if looked_up := statistics + codes:
        lookup = Lookup([each.column for each in looked_up], [len(each.values) - 1 for each in looked_up])
        lookup.values = torch.cat([each.values for each in looked_up])
        parts.append(lookup.to(x.device))
        inputs += [each.of_rows[:, None] for each in looked_up]
    first_code = len(select.columns) + len(statistics)
    num_codes = {first_code + place: int(each.values.max()) + 1 for place, each in enumerate(codes)}
    joined = torch.cat(inputs, dim=-1)
    ranges = joined.new_tensor([[-torch.inf], [torch.inf]]).repeat(1, joined.size(-1))
    if numbers:
        ranges[:, : len(numbers)] = by_columns(_ends, inputs[0][table.is_first])
    return Encoding(calendar, num_levels, numbers, scaler, Concatenated(parts), joined, ranges, num_codes)


def _ends(scaled: Tensor) -> Tensor:
    """Return each column's range on a grid, without any stragglers beyond it, whose values it would give away."""
    both = torch.stack([-scaled, scaled]).nan_to_num(0).topk(min(MIN_CELL, len(scaled)), dim=1).values
    ends = torch.minimum(both[:, 0], both[:, -1] + 1.5).clamp_min(0)
    return GRID_STEP * (ends / GRID_STEP).ceil() * ends.new_tensor([[-1], [1]])


class _Levels(NamedTuple):
    """A column's place, each row's level, and the number of levels. Level 0 is the unknown one."""

    column: int
    of_rows: Tensor
    size: int

    def totals(self, values: Tensor) -> Tensor:
        """Add up values ``(N, T)`` by level."""
        return values.new_zeros(self.size, values.size(-1)).index_add(0, self.of_rows, values)


class _Input(NamedTuple):
    """One input from a column of levels: its value for each level, and for each training row."""

    column: int
    values: Tensor
    of_rows: Tensor


def _statistics(levels: _Levels, targets: Tensor, weight: Tensor, folds: Folds) -> list[_Input]:
    """Return each target's shrunken mean by level, and if some levels are rare, how rare each one is."""

    def by_level(weight: Tensor) -> Tensor:
        prior_rows = _prior_rows(levels._replace(of_rows=levels.of_rows[weight > 0]), targets[weight > 0])
        center = weight @ targets / weight.sum()
        weight = weight * (levels.of_rows > 0)  # The unknown level may be that of one row.
        counts, centred = levels.totals(weight[:, None]), targets - center
        means = levels.totals(weight[:, None] * centred) / (counts + prior_rows)
        return torch.cat([means, (1 + counts).rsqrt()], dim=-1)

    values = by_level(weight)
    of_rows = values[levels.of_rows]
    for rows in folds.parts():
        of_rows[rows] = by_level(weight.index_fill(0, rows, 0))[levels.of_rows[rows]]
    is_rare = (levels.of_rows.bincount()[levels.of_rows] < _MIN_ROWS) | (levels.of_rows == 0)
    has_rare_levels = is_rare.sum() >= _MIN_ROWS
    width = targets.size(-1) + int(has_rare_levels)
    return [_Input(levels.column, values[:, place], of_rows[:, place]) for place in range(width)]


def _indicators(levels: _Levels) -> list[_Input]:
    """Return a centred indicator for each level that is not implied by the others. The unknown one gets the centre."""
    shares = levels.of_rows.bincount(minlength=levels.size) / len(levels.of_rows)
    values = 2 * (torch.eye(levels.size, dtype=torch.float64, device=shares.device) - shares)
    values[0] = 0
    return [_Input(levels.column, column, column[levels.of_rows]) for column in values.mT[1 + (levels.size == 3) :]]


def _prior_rows(levels: _Levels, targets: Tensor) -> Tensor:
    """Return the variance within the levels over that between them."""
    counts = levels.totals(torch.ones_like(targets[:, :1]))
    residuals = targets - (levels.totals(targets) / counts)[levels.of_rows]
    total = targets.var(0, correction=0).sum()
    # One more row, of the whole variance, stands in where no level has two.
    within = (residuals.square().sum() + total) / (len(targets) - counts.count_nonzero() + 1)
    ratio = within / (total - within).clamp_min(0)
    return ratio.nan_to_num(_MAX_PRIOR_ROWS).clamp(_MIN_PRIOR_ROWS, _MAX_PRIOR_ROWS)


def _frequent_codes(levels: _Levels) -> list[_Input]:
    """Number the frequent levels. The others share a code if they have enough rows, and else get -1."""
    counts = levels.of_rows.bincount(minlength=levels.size)
    is_frequent = counts >= min(_MIN_ROWS, MIN_CELL + len(levels.of_rows) // 50)
    num_frequent = int(is_frequent.sum())
    has_pool = counts[~is_frequent].sum() >= _MIN_ROWS
    codes = torch.where(is_frequent, is_frequent.cumsum(0) - 1, num_frequent if has_pool else -1).double()
    return [_Input(levels.column, codes, codes[levels.of_rows])] if num_frequent else []
