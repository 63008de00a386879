"""The levels of a category, which are known by digests and not by their names."""

import datetime
import hashlib
import re
from collections.abc import Iterable, Sequence
from contextlib import suppress
from decimal import Decimal
from typing import NamedTuple

_BOOLEANS = {"false": "0", "true": "1"}
# As Python and pandas write one.
_DURATION = re.compile(r"(?:(-?\d+) days?,? \+?)?(\d+):(\d\d):(\d\d(?:\.\d+)?)")


class Level(NamedTuple):
    """The digests of a level's own spelling, and of the value that its other spellings share."""

    spelling: str
    value: str

    @classmethod
    def named(cls, text: str) -> "Level":
        """Take the text of a cell."""
        return cls(_digest(text), _digest(_value_of(text)))


def level_codes(levels: Sequence[Level], texts: Iterable[str]) -> list[int]:
    """Return each text's index among the levels, or -1. Its own spelling comes before any other of the same value."""
    by_spelling = {level.spelling: index for index, level in enumerate(levels)}
    by_value = {level.value: index for index, level in enumerate(levels)}
    found = map(Level.named, texts)
    return [by_spelling.get(level.spelling, by_value.get(level.value, -1)) for level in found]


def _value_of(text: str) -> str:
    """Return one text for "01", "1.0" and "True", for "Ash" and "ASH", or for one instant in any unit."""
    with suppress(ValueError, OverflowError):
        number = float(text)
        # Whole numbers keep every digit. Of the others, six digits are what survives float32.
        return str(int(Decimal(text))) if number == int(number) else f"{number:.6g}"
    with suppress(ValueError):
        instant = datetime.datetime.fromisoformat(text)
        epoch = datetime.datetime(1970, 1, 1, tzinfo=instant.tzinfo and datetime.UTC)
        return str(1000 * ((instant - epoch) // datetime.timedelta(microseconds=1)))  # As NumPy lists nanoseconds.
    if duration := _DURATION.fullmatch(text):
        days, hours, minutes, seconds = (Decimal(part or 0) for part in duration.groups())
        return str(int(10**9 * (86_400 * days + 3600 * hours + 60 * minutes + seconds)))
    return _BOOLEANS.get(text.casefold(), text.casefold())


def _digest(text: str) -> str:
    return hashlib.sha256(text.encode(errors="surrogatepass")).hexdigest()[:16]
