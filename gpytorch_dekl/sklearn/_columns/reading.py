"""What each column of a table is, and its values as one number each."""

import datetime
import re
import warnings
from collections import Counter
from collections.abc import Sequence
from contextlib import suppress
from itertools import compress
from numbers import Integral
from typing import Any

import numpy as np

from ..._utils.privacy import MIN_CELL
from .cells import Cells
from .column import Column
from .levels import Level, level_codes

# Text that is meant as a number or a date, such as "1,250", "USD 3", "40%", "12.5kg", "31/1/2020 9:00" or "5 Jan 2020".
_CURRENCIES = "$¢£¥\u20a0-\u20c0"
_MONTH = "(jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)[a-z]*"
_PREFIX = rf"[-+\N{{MINUS SIGN}}({_CURRENCIES}\s]|(?-i:[A-Z]{{3}})\s|{_MONTH}[-\s]"
_UNIT = rf"[%){_CURRENCIES}]|(°|[^\W\d])\D{{0,11}}"
_NUMERIC_TEXT = re.compile(rf"({_PREFIX})*\d([-+\d.,;:/'TZ\s]|{_MONTH}[-\s])*({_UNIT})?", re.IGNORECASE)
# More different texts than this that look like numbers are not the names of levels.
_MAX_NUMERIC_LEVELS = 20
_DECLARE = "If its values are the names of levels, list it in categorical_features."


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
                f"categorical_features lists {item!r}, which is no name or place of X's {len(table)} columns."
            )
    return {indices[item] for item in items}


def without_rare_values(
    x: np.ndarray, columns: Sequence[Column], is_first: np.ndarray, groups: np.ndarray | None
) -> tuple[Column, ...]:
    """Forget what may not be stored, and code ``x`` anew in place.

    That is a level of few rows or of one group, and a column of numbers that only a few rows have.
    """
    kept_columns = list(columns)
    for index, column in enumerate(columns):
        if column.kind == "categories":
            codes, size = x[:, index].astype(int), len(column.levels)
            codes = _with_rare_spellings_joined(codes, column.levels)
            is_kept = np.bincount(codes[is_first], minlength=size) >= MIN_CELL
            if groups is not None:
                is_kept &= np.bincount(np.unique(np.stack([codes, groups]), axis=1)[0], minlength=size) > 1
            x[:, index] = np.where(is_kept, is_kept.cumsum() - 1, -1)[codes]
            kept_columns[index] = column._replace(levels=tuple(compress(column.levels, is_kept)))
        elif np.count_nonzero(~np.isnan(x[is_first, index])) < min(MIN_CELL, is_first.sum() / 2):
            x[:, index] = np.nan
    return tuple(kept_columns)


def with_new_levels(table: list[Cells], columns: Sequence[Column], counts_in: np.ndarray) -> tuple[Column, ...]:
    """Append the levels that enough of the chosen cells ``(N, D)`` hold."""
    longer_columns = list(columns)
    for index, (cells, column) in enumerate(zip(table, columns, strict=True)):
        if column.kind == "categories":
            counts = Counter(compress(cells.texts(), counts_in[:, index]))
            added = [Level.named(name) for name in sorted(counts) if counts[name] >= MIN_CELL]
            longer_columns[index] = column._replace(levels=(*column.levels, *added))
    return tuple(longer_columns)


def _with_rare_spellings_joined(codes: np.ndarray, levels: Sequence[Level]) -> np.ndarray:
    """Give a rare spelling the code of its value's commonest one, as it will get at prediction."""
    counts = np.bincount(codes, minlength=len(levels))
    commonest = {levels[code].value: code for code in counts.argsort(kind="stable")}
    return np.where(counts < MIN_CELL, [commonest[level.value] for level in levels], np.arange(len(levels)))[codes]


def _categories(texts: list[str]) -> Column:
    names = sorted(set(texts))
    num_words = sum(not _NUMERIC_TEXT.fullmatch(name) for name in names if name)
    return Column("categories", tuple(map(Level.named, names)), has_words=num_words > len(names) / 2)


def _choose(cells: Cells) -> Column:
    kind, _ = cells.read()
    if kind == "dates with a time zone":
        return Column(kind, zone=cells.zone())
    if kind != "text":
        return Column("numbers" if kind == "nothing" else kind)
    levels = sorted(set(cells.texts()) - {""})
    words = [level for level in levels if _number(level) is None]
    if not words:
        warnings.warn(f"{cells.where} holds numbers as text, and is read as numbers. {_DECLARE}", stacklevel=6)
        return Column("numbers")
    with suppress(ValueError):
        cells = cells.parsed(_iso_date)
    if cells.read()[0] != "text":
        return _choose(cells)
    num_numeric = sum(bool(_NUMERIC_TEXT.fullmatch(word)) for word in words) + len(levels) - len(words)
    if num_numeric > max(_MAX_NUMERIC_LEVELS, len(levels) / 2):
        raise ValueError(
            f"{cells.where} looks like numbers or dates, but holds text such as {words[0]!r}. Convert it, with NaN for "
            f"a missing value. {_DECLARE}"
        )
    if len(levels) - len(words) > len(words):
        message = f"{cells.where} mixes numbers with text such as {words[0]!r}, and is read as categories."
        warnings.warn(f"{message} Convert it, or list it in categorical_features.", stacklevel=6)
    return _categories(cells.texts())


def _encode(cells: Cells, column: Column) -> np.ndarray:
    if column.kind == "categories":
        return _codes(cells, column)
    kind, numbers = cells.read(column.zone)
    if kind == "text" and column.kind != "durations":
        try:
            cells = cells.parsed(_iso_date if column.is_date else float)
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
    if column.has_words and is_all_new and not is_text and _NUMERIC_TEXT.fullmatch(given[0]):
        raise ValueError(f"{cells.where} must hold categories that are words, but holds {given[0]}.")
    return np.array([codes[text] for text in texts], dtype=np.float64)


def _iso_date(text: str) -> datetime.datetime:
    is_month = len(text) == len("2020-01") and text[4] == "-"
    return datetime.datetime.fromisoformat(f"{text}-01" if is_month else text)


def _number(text: str) -> float | None:
    try:
        return float(text)
    except ValueError:
        return None
