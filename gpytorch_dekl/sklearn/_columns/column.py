"""What a fit records of each column, so that later tables are read in the same way."""

from typing import Literal, NamedTuple

from .levels import Level

Kind = Literal["numbers", "categories", "dates", "dates with a time zone", "durations"]


class Column(NamedTuple):
    """How a column becomes numbers. Dates are seconds since 1970 on the local clock, and durations seconds.

    Attributes:
        kind: What it holds.
        levels: A category is coded by its index among these, or as -1.
        has_words: Whether most levels are words, so that a column of numbers must be another column.
        zone: The time zone whose clock counts: a name or an offset. If it is empty, each date keeps its own.
        takes_missing: Whether the model can read NaN in it.
        num_pooled: How many further levels the fit saw, which were too rare to keep.
    """

    kind: Kind
    levels: tuple[Level, ...] = ()
    has_words: bool = False
    zone: str = ""
    takes_missing: bool = True
    num_pooled: int | None = None

    @property
    def is_date(self) -> bool:
        """With a time zone or without."""
        return self.kind.startswith("dates")
