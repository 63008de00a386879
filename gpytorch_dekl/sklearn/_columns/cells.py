"""One column of any table, as numbers or as text."""

import datetime
from collections.abc import Callable
from functools import cache
from numbers import Real
from typing import Any, Literal, NamedTuple
from zoneinfo import ZoneInfo

import narwhals.stable.v2 as nw
import numpy as np
from sklearn.utils import check_array

from ..._utils.checks import is_missing
from .column import Kind

_SECOND = np.timedelta64(1, "s")


class Cells(NamedTuple):
    """A column as it came.

    Attributes:
        where: How a message names it.
        values: Of any dtype. Among objects, a missing value is ``None``.
        is_categorical: Whether its dtype said so.
        first_row: The index of its first value in the user's table.
    """

    where: str
    values: np.ndarray
    is_categorical: bool = False
    first_row: int = 0

    def read(self, zone: str = "") -> tuple[Kind | Literal["text", "nothing"], np.ndarray]:
        """Return what it holds, and its float64 values. Text has none, and gives NaN. See :class:`Column`."""
        kind, numbers = self._read_objects(zone) if self.values.dtype.kind == "O" else self._read_array()
        if np.isinf(numbers).any():
            row = self.first_row + np.isinf(numbers).argmax()
            raise ValueError(f"{self.where} holds infinity, first at row {row}. Make it NaN.")
        return "nothing" if kind != "text" and np.isnan(numbers).all() else kind, numbers

    def texts(self) -> list[str]:
        """Return each value as text, which is empty for a missing one. 3 and 3.0 are the same."""
        return list(map(_text, self.values.tolist()))

    def parsed(self, parse: Callable[[str], Any]) -> "Cells":
        """Return the column with a function's values for its texts, which raises ``ValueError`` if it has none."""
        values = np.full(len(self.values), None)
        for row, text in enumerate(self.texts()):
            try:
                values[row] = parse(text) if text else None
            except ValueError:
                raise ValueError(f"the text {text!r} at row {self.first_row + row}") from None
        return self._replace(values=values)

    def zone(self) -> str:
        """Return the one time zone that its dates share, or else nothing."""
        dates = [value for value in self.values if value is not None]
        names = {getattr(date.tzinfo, "key", None) or getattr(date.tzinfo, "zone", f"{date:%z}") for date in dates}
        return names.pop() if len(names) == 1 else ""

    def _read_array(self) -> tuple[Kind, np.ndarray]:
        if self.values.dtype.kind == "M":
            return "dates", _seconds(self.values)
        if self.values.dtype.kind == "m":
            return "durations", self.values / _SECOND
        return "numbers", self.values.astype(np.float64)

    def _read_objects(self, zone: str) -> tuple[Kind | Literal["text"], np.ndarray]:
        if any(isinstance(value, str) for value in self.values):
            return "text", np.full(len(self.values), np.nan)
        try:
            read = [(None, np.nan) if value is None else _kind_and_number(value, zone) for value in self.values]
        except TypeError as error:
            raise TypeError(f"{self.where} must be converted to numbers, dates or text first: {error}") from None
        kinds = {kind for kind, _ in read if kind is not None}
        if len(kinds) > 1:
            raise ValueError(f"{self.where} mixes {' and '.join(sorted(kinds))}. Convert it to one of them.")
        return kinds.pop() if kinds else "numbers", np.array([number for _, number in read], dtype=np.float64)


def split_table(table: Any, name: str) -> list[Cells]:
    """Return the columns of a frame, a series, an array or a list of rows."""
    frame = nw.from_native(table, allow_series=name == "y", pass_through=True)
    if isinstance(frame, nw.LazyFrame):
        raise TypeError(f"{name} is a lazy frame. Collect it first.")
    if isinstance(frame, nw.Series | nw.DataFrame) and 0 in frame.shape:
        raise ValueError(f"{name} has the shape {frame.shape}, but needs a row and a column.")
    if isinstance(frame, nw.Series):
        return [_of_series(frame, name)]
    if isinstance(frame, nw.DataFrame):
        return [_of_series(series, f"Column {series.name!r} of {name}") for series in frame.iter_columns()]
    options = {"ensure_all_finite": False, "ensure_2d": name != "y", "input_name": name}
    array = check_array(table, dtype=None, **options)
    if array.dtype.kind in "OUS":  # From a list, NumPy would turn the numbers beside a word into text.
        objects = check_array(table if array.dtype.kind != "S" else array.astype(str), dtype=object, **options)
        array = np.frompyfunc(_or_none, 1, 1)(objects)
    columns = array.reshape(len(array), -1).T
    return [Cells(f"Column {index} of {name}", column) for index, column in enumerate(columns)]


def column_names(table: Any) -> np.ndarray | None:
    """Return a frame's names, if all are text."""
    frame = nw.from_native(table, pass_through=True)
    if isinstance(frame, nw.DataFrame) and all(isinstance(name, str) for name in frame.columns):
        return np.array(frame.columns, dtype=object)
    return None


def _of_series(series: Any, where: str) -> Cells:
    dtype = series.dtype
    is_naive_time = isinstance(dtype, nw.Datetime | nw.Duration) and getattr(dtype, "time_zone", None) is None
    # With a missing value, an array of integers would be one of floats, in which large identifiers collide.
    if dtype.is_float() or is_naive_time or (dtype.is_integer() and not series.null_count()):
        return Cells(where, series.to_numpy())
    values = np.fromiter(map(_or_none, series.to_list()), dtype=object, count=len(series))
    return Cells(where, values, is_categorical=isinstance(dtype, nw.Categorical | nw.Enum))


def _seconds(dates: np.ndarray) -> np.ndarray:
    """Go through microseconds, so that the same instant rounds alike from any unit."""
    return (dates.astype("datetime64[us]") - np.datetime64(0, "us")) / _SECOND


def _or_none(value: Any) -> Any:
    return None if is_missing(value) else value


def _text(value: Any) -> str:
    if isinstance(value, str):
        return value.strip()
    if is_missing(value):
        return ""
    return str(int(value)) if isinstance(value, Real | np.bool_) and value % 1 == 0 else str(value)  # type: ignore[arg-type]


@cache
def _time_zone(zone: str) -> datetime.tzinfo | None:
    return datetime.datetime.strptime(zone, "%z").tzinfo if zone[0] in "+-" else ZoneInfo(zone)


def _kind_and_number(value: Any, zone: str) -> tuple[Kind, float]:
    if isinstance(value, datetime.datetime) and value.tzinfo is not None:
        local = value.astimezone(_time_zone(zone)) if zone else value
        return "dates with a time zone", local.replace(tzinfo=datetime.UTC).timestamp()
    if isinstance(value, datetime.date | np.datetime64):
        return "dates", float(_seconds(np.array(value, dtype="datetime64[us]")))
    if isinstance(value, datetime.time):
        return "durations", 3600 * value.hour + 60 * value.minute + value.second + value.microsecond / 1e6
    if isinstance(value, datetime.timedelta | np.timedelta64):
        return "durations", np.timedelta64(value, "us") / _SECOND
    return "numbers", float(value)
