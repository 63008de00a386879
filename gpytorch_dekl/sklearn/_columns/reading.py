"""What each column of a table is, and its values as one number each."""

from collections import Counter
from collections.abc import Sequence
from contextlib import suppress
from itertools import compress
from numbers import Integral
from typing import Any

import numpy as np

from ..._utils.privacy import MIN_CELL
from ..._utils.warning import warn
from .cells import Cells
from .column import Column
from .levels import Level, level_codes, normalized
from .text import as_number, iso_date, looks_numeric, unreadable_text

_DECLARE = "If its values are the names of levels, list it in categorical_features."
# A level that one measurement alone has is an identifier. Its mean target would be that row's.
_MIN_MEASUREMENTS = 2


def choose_columns(table: list[Cells], names: Sequence[str], categorical_features: Any) -> tuple[Column, ...]:
    """Decide what each column of a training table is."""
    declared = _declared(table, names, categorical_features)
    return tuple(
        _categories(cells.texts()) if index in declared else _choose(cells) for index, cells in enumerate(table)
    )


def encode_table(table: list[Cells], columns: Sequence[Column]) -> np.ndarray:
    """Return ``(N, D)`` in float64."""
    encoded = np.empty((len(table[0].values), len(table)))
    for index, (cells, column) in enumerate(zip(table, columns, strict=True)):
        encoded[:, index] = _encode(cells, column)
    return encoded


def _declared(table: list[Cells], names: Sequence[str], option: Any) -> set[int]:
    if option is None:
        return set()
    if isinstance(option, str):
        if option != "from_dtype":
            raise ValueError(f"categorical_features must be 'from_dtype', None or a list of columns; got {option!r}.")
        return {index for index, cells in enumerate(table) if cells.is_categorical}
    items = np.atleast_1d(np.asarray(option, dtype=object)).tolist()
    if len(items) == len(table) and all(isinstance(item, bool | np.bool_) for item in items):
        return {index for index, item in enumerate(items) if item}
    indices = {name: index for index, name in enumerate(names)} | {index: index for index in range(len(table))}
    for item in items:
        if isinstance(item, bool) or not isinstance(item, str | Integral) or item not in indices:
            raise ValueError(
                f"categorical_features lists {item!r}, which is no name or index of X's {len(table)} columns."
            )
    return {indices[item] for item in items}


def without_rare_values(
    x: np.ndarray, columns: Sequence[Column], is_measurement: np.ndarray, groups: np.ndarray | None
) -> tuple[Column, ...]:
    """Forget what may not be stored, and code ``x`` anew in place.

    That is a level of one measurement, and a column of numbers that only a few have. Where there are groups, each
    counts as one. A row that is no measurement is a copy of another.
    """
    owners = (np.arange(len(x)) if groups is None else groups)[is_measurement]
    kept_columns, num_owners = list(columns), len(np.unique(owners))
    for index, column in enumerate(columns):
        values = x[is_measurement, index]
        if column.kind == "categories":
            pairs = np.unique(np.stack([values.astype(int), owners]), axis=1)
            joined = _with_rare_spellings_joined(np.bincount(pairs[0], minlength=len(column.levels)), column.levels)
            pairs = np.unique(np.stack([joined[pairs[0]], pairs[1]]), axis=1)
            is_kept = np.bincount(pairs[0], minlength=len(joined)) >= _MIN_MEASUREMENTS
            x[:, index] = np.where(is_kept, is_kept.cumsum() - 1, -1)[joined[x[:, index].astype(int)]]
            num_pooled = len(np.unique(pairs[0])) - int(is_kept.sum())
            kept_columns[index] = column._replace(levels=tuple(compress(column.levels, is_kept)), num_pooled=num_pooled)
        elif len(np.unique(owners[~np.isnan(values)])) < min(MIN_CELL, num_owners / 2):
            x[:, index] = np.nan
    return tuple(kept_columns)


def with_new_levels(table: list[Cells], columns: Sequence[Column], counts_in: np.ndarray) -> tuple[Column, ...]:
    """Append the levels that two or more of the chosen cells ``(N, D)`` hold."""
    longer_columns = list(columns)
    for index, (cells, column) in enumerate(zip(table, columns, strict=True)):
        if column.kind == "categories":
            counts = Counter(map(normalized, compress(cells.texts(), counts_in[:, index])))
            added = [Level.named(name) for name in sorted(counts) if counts[name] >= _MIN_MEASUREMENTS]
            longer_columns[index] = column._replace(levels=(*column.levels, *added))
    return tuple(longer_columns)


def unknown_levels(x: np.ndarray, table: list[Cells], columns: Sequence[Column]) -> list[list[str]]:
    """Return for each column the names of the levels that have no code in the encoded table ``x``."""
    return [
        sorted(set(compress(cells.texts(), codes < 0))) if column.kind == "categories" else []
        for codes, cells, column in zip(x.T, table, columns, strict=True)
    ]


def _with_rare_spellings_joined(counts: np.ndarray, levels: Sequence[Level]) -> np.ndarray:
    """Return each level's code. A rare spelling gets that of its value's commonest one, as it will at prediction."""
    commonest = {levels[code].value: code for code in counts.argsort(kind="stable")}
    return np.where(counts < MIN_CELL, [commonest[level.value] for level in levels], np.arange(len(levels)))


def _categories(texts: list[str]) -> Column:
    names = sorted(set(map(normalized, set(texts))))
    num_words = sum(not looks_numeric(name) for name in names if name)
    return Column("categories", tuple(map(Level.named, names)), has_words=num_words > len(names) / 2)


def _choose(cells: Cells) -> Column:
    kind, _ = cells.read()
    if kind == "dates with a time zone":
        return Column(kind, zone=cells.zone())
    if kind != "text":
        return Column("numbers" if kind == "nothing" else kind)
    texts = cells.texts()
    levels = sorted(set(texts) - {""})
    words = [level for level in levels if as_number(level) is None]
    if not words:
        warn(f"{cells.where} holds numbers as text, and is read as numbers. {_DECLARE}")
        return Column("numbers")
    with suppress(ValueError):
        cells = cells.parsed(iso_date)
    if cells.read()[0] != "text":
        return _choose(cells)
    if (text := unreadable_text(texts)) is not None:
        raise ValueError(
            f"{cells.where} looks like numbers or dates, but holds the text {text!r} at row {texts.index(text)}. "
            f"Convert it, with NaN for a missing value. {_DECLARE}"
        )
    if len(levels) - len(words) > len(words):
        message = f"{cells.where} mixes numbers with text such as {words[0]!r}, and is read as categories."
        warn(f"{message} Convert it, or list it in categorical_features.")
    return _categories(texts)


def _encode(cells: Cells, column: Column) -> np.ndarray:
    if column.kind == "categories":
        return _codes(cells, column)
    kind, numbers = cells.read(column.zone)
    if kind == "text" and column.kind != "durations":
        try:
            cells = cells.parsed(iso_date if column.is_date else float)
        except ValueError as found:
            raise ValueError(f"{cells.where} must hold {column.kind}, but has {found}.") from None
        kind, numbers = cells.read(column.zone)
    if kind not in (column.kind, "nothing"):
        raise ValueError(f"{cells.where} must hold {column.kind}, but holds {kind}.")
    if not column.takes_missing and np.isnan(numbers).any():
        raise ValueError(
            f"{cells.where} holds NaN, which an estimator from a file of format 1 cannot read. Fit it again."
        )
    return numbers


def _codes(cells: Cells, column: Column) -> np.ndarray:
    texts = cells.texts()
    names = sorted(set(texts))
    codes = dict(zip(names, level_codes(column.levels, names), strict=True))
    given = [name for name in names if name]
    is_all_new = bool(given) and all(codes[name] < 0 for name in given)
    is_text = any(isinstance(value, str) for value in cells.values)
    if column.has_words and is_all_new and not is_text and looks_numeric(given[0]):
        raise ValueError(f"{cells.where} must hold categories that are words, but holds {given[0]}.")
    return np.array([codes[text] for text in texts], dtype=np.float64)
