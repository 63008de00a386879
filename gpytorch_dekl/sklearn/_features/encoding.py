"""The learners' inputs: a table's scaled numbers, then its categories' encodings, and then codes for embeddings."""

from typing import NamedTuple

import torch
from torch import Tensor, nn

from ..._data.folds import Folds
from ..._utils.memory import by_columns, by_rows
from ..._utils.privacy import GRID_STEP, MIN_CELL
from ..._utils.random import fill_normal
from ..._utils.scales import are_close, extremes
from ...learners import Concatenated
from .._columns.table import Table
from .calendar import CALENDAR_LEVELS, Calendar
from .categories import Factor, Lookup, dummy_encoding, embedding_codes, target_encoding
from .scaling import InputScaler, Select, scaler_of

# More targets or classes than this are blended at random, for the statistics of a level.
_MAX_STATISTICS = 10


class Encoding(NamedTuple):
    """The steps from a table to the learners' inputs: scaled numbers, then the levels' statistics, and then codes.

    Attributes:
        calendar: From the table to its columns with those of the dates' cycles.
        num_levels: For each of those columns, its number of levels, or 0 for numbers.
        scaled_columns: Those that are numbers, and vary.
        scaler: Theirs.
        encoder: From the columns to the inputs.
        inputs: The training rows' inputs. No row's own target is in them, as it would be in the encoder's.
        ranges: The ends of each scaled number's values, and infinite ones for the other inputs: ``(2, P)``.
        num_codes: For each input that is a code, its index and its number of levels.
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
    dates = [index for index, column in enumerate(table.columns) if column.is_date]
    calendar = Calendar(len(table.columns), dates)
    x = calendar(table.x)
    # A category whose levels are all too rare to be kept still holds codes.
    num_levels = [max(len(column.levels), column.kind == "categories") for column in table.columns]
    num_levels += CALENDAR_LEVELS * len(dates)
    is_missing = x.isnan()
    varies = (~are_close(*extremes(x)) | (is_missing.any(0) & ~is_missing.all(0))).tolist()
    numbers = [index for index, size in enumerate(num_levels) if varies[index] and not size]
    categories = [index for index, size in enumerate(num_levels) if varies[index] and size]

    if targets.size(-1) > _MAX_STATISTICS:
        blend = fill_normal(targets.new_empty(targets.size(-1), _MAX_STATISTICS), generator)
        targets = targets @ blend / targets.size(-1) ** 0.5
    statistics, codes = [], []
    for index in categories:
        levels = Factor(index, (x[:, index].nan_to_num(-1) + 1).long(), num_levels[index] + 1)
        if num_levels[index] > max(targets.size(-1), 2):
            statistics += target_encoding(levels, targets, table.weight / table.weight.mean(), folds)
        else:
            statistics += dummy_encoding(levels)
        codes += embedding_codes(levels)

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
    num_codes = {first_code + index: int(each.values.max()) + 1 for index, each in enumerate(codes)}
    joined = torch.cat(inputs, dim=-1)
    ranges = joined.new_tensor([[-torch.inf], [torch.inf]]).repeat(1, joined.size(-1))
    if numbers:
        ranges[:, : len(numbers)] = by_columns(_ends, inputs[0][table.is_first])
    return Encoding(calendar, num_levels, numbers, scaler, Concatenated(parts), joined, ranges, num_codes)


def _ends(scaled: Tensor) -> Tensor:
    """Return each column's range on a grid, without any outliers beyond it, whose values it would give away."""
    both = torch.stack([-scaled, scaled]).nan_to_num(0).topk(min(MIN_CELL, len(scaled)), dim=1).values
    ends = torch.minimum(both[:, 0], both[:, -1] + 1.5).clamp_min(0)
    return GRID_STEP * (ends / GRID_STEP).ceil() * ends.new_tensor([[-1], [1]])
