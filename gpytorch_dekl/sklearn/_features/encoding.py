"""The learners' inputs: a table's scaled numbers, then its categories' encodings, and then their codes."""

from itertools import accumulate
from typing import NamedTuple

import torch
from torch import Tensor, nn

from ..._data.folds import Folds
from ..._utils.memory import by_columns, by_rows
from ..._utils.privacy import GRID_STEP, MIN_CELL
from ..._utils.random import fill_normal
from ..._utils.scales import are_close, extremes
from ...inference import linear_features
from ...learners import Concatenated
from .._columns.table import Table
from .calendar import CALENDAR_LEVELS, Calendar
from .categories import EncodedColumn, Factor, Indicators, Lookup, dummy_encoding, embedding_codes, target_encodings
from .scaling import InputScaler, Select, scaler_of

# More targets or classes than this are blended at random, for the statistics of a level.
_MAX_STATISTICS = 10
# Each indicator costs every prediction as much as a column does.
_MAX_INDICATORS = 96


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
        numbers: Takes the inputs that are numbers, with 0 for the missing ones. They come first.
        num_codes: For each input that is the code of an embedding, its index and its number of levels. They come next.
        columns: From the inputs to those of the linear model and the kernel. A category of few levels has indicators
            there, because those models weigh them exactly, where a target encoding of few rows is noisy.
        origins: For each of those, the number of its variable. A category's indicators share one.
    """

    calendar: Calendar
    num_levels: list[int]
    scaled_columns: list[int]
    scaler: InputScaler
    encoder: nn.Module
    inputs: Tensor
    ranges: Tensor
    numbers: Select
    num_codes: dict[int, int]
    columns: nn.Module
    origins: list[int]


def encode(table: Table, targets: Tensor, folds: Folds, generator: torch.Generator) -> Encoding:
    """Choose the encoding, for targets ``(N, T)`` on a scale of about 1."""
    dates = [index for index, column in enumerate(table.columns) if column.is_date]
    calendar = Calendar(len(table.columns), dates)
    x = calendar(table.x)
    # A category whose levels are all too rare to be kept still holds codes.
    num_levels = [max(len(column.levels), column.kind == "categories") for column in table.columns]
    num_levels += CALENDAR_LEVELS * len(dates)
    numbers, factors = _varying_columns(x, num_levels)
    if targets.size(-1) > _MAX_STATISTICS:
        blend = fill_normal(targets.new_empty(targets.size(-1), _MAX_STATISTICS), generator)
        targets = targets @ blend / targets.size(-1) ** 0.5

    # Dummy variables say all that there is to say of a column, so they serve unless a target encoding is narrower.
    coarse = [levels for levels in factors if num_levels[levels.column] <= max(targets.size(-1), 2)]
    fine = factors[len(coarse) :]
    dummies = [each for levels in coarse for each in dummy_encoding(levels)]

    # The learners need a number, so a table with none gets one that is always zero.
    select = Select(numbers or ([] if factors else [0])).to(x.device)
    scaler = scaler_of(select(x) if numbers else x.new_zeros(1, 1))
    parts: list[nn.Module] = [nn.Sequential(select, scaler)] if select.columns else []
    inputs = [by_rows(part, x) for part in parts] + [each.of_rows[:, None] for each in dummies]
    weight = table.weight / table.weight.mean()
    statistics = target_encodings(fine, _covariates(inputs, x, generator), targets, weight, folds) if fine else []
    codes = [each for levels in factors for each in embedding_codes(levels)]
    inputs += [each.of_rows[:, None] for each in statistics + codes]
    if looked_up := dummies + statistics + codes:
        parts.append(_lookup(looked_up).to(x.device))
    # The coarsest columns are also passed on as they are, for their indicators.
    totals = accumulate(num_levels[levels.column] for levels in fine)
    indicated = [levels.column for levels, total in zip(fine, totals, strict=True) if total <= _MAX_INDICATORS]
    if indicated:
        parts.append(Select(indicated).to(x.device))
    joined = torch.cat([*inputs, x[:, indicated]], dim=-1)
    first_statistic = len(select.columns) + len(dummies)
    first_code = first_statistic + len(statistics)
    num_codes = {first_code + index: int(each.values.max()) + 1 for index, each in enumerate(codes)}
    # The linear model and the kernel read the indicators in place of those columns' statistics, which come first.
    others = [*range(first_statistic), *range(first_statistic + len(indicated) * targets.size(-1), first_code)]
    columns, origins = _reference_columns(others, first_code + len(codes), [num_levels[each] for each in indicated])

    ranges = joined.new_tensor([[-torch.inf], [torch.inf]]).repeat(1, joined.size(-1))
    if numbers:
        ranges[:, : len(numbers)] = by_columns(_ends, inputs[0][table.is_measurement])
    return Encoding(
        calendar,
        num_levels,
        numbers,
        scaler,
        Concatenated(parts),
        joined,
        ranges,
        Select(range(first_code), fills=True).to(x.device),
        num_codes,
        columns.to(x.device),
        origins,
    )


def _varying_columns(x: Tensor, num_levels: list[int]) -> tuple[list[int], list[Factor]]:
    """Return the columns of numbers that vary, and those of levels that do, from the coarsest to the finest."""
    is_missing = x.isnan()
    varies = ~are_close(*extremes(x)) | (is_missing.any(0) & ~is_missing.all(0))
    columns = sorted(varies.nonzero()[:, 0].tolist(), key=num_levels.__getitem__)
    factors = [Factor(at, (x[:, at].nan_to_num(-1) + 1).long(), num_levels[at] + 1) for at in columns if num_levels[at]]
    return [at for at in columns if not num_levels[at]], factors


def _covariates(inputs: list[Tensor], x: Tensor, generator: torch.Generator) -> Tensor:
    """Return the features of the regression whose residuals the levels' intercepts explain."""
    if not inputs:
        return torch.ones_like(x[:, :1])
    plain = torch.cat(inputs, dim=-1).nan_to_num()
    return linear_features(plain, plain.size(-1), generator)(plain)


def _lookup(columns: list[EncodedColumn]) -> Lookup:
    lookup = Lookup([each.column for each in columns], [len(each.values) - 1 for each in columns])
    lookup.values = torch.cat([each.values for each in columns])
    return lookup


def _reference_columns(numbers: list[int], start: int, num_levels: list[int]) -> tuple[nn.Module, list[int]]:
    """Return some inputs, followed by the indicators of those from ``start`` on, and the variable behind each."""
    pairs = [(place, code) for place, size in enumerate(num_levels) for code in range(size)]
    indicators = Indicators([start + place for place, _ in pairs], [code for _, code in pairs])
    origins = [*range(len(numbers)), *(len(numbers) + place for place, _ in pairs)]
    selected = Select(numbers, fills=True)
    return Concatenated([selected, indicators]) if pairs else selected, origins


def _ends(scaled: Tensor) -> Tensor:
    """Return each column's range on a grid, without any outliers beyond it, whose values it would give away."""
    both = torch.stack([-scaled, scaled]).nan_to_num(0).topk(min(MIN_CELL, len(scaled)), dim=1).values
    ends = torch.minimum(both[:, 0], both[:, -1] + 1.5).clamp_min(0)
    return GRID_STEP * (ends / GRID_STEP).ceil() * ends.new_tensor([[-1], [1]])
