"""The levels of a category, which are known by digests and not by their names."""

import datetime
import hashlib
import re
import unicodedata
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
    codes = []
    for text in texts:
        # Files before format 4 know a level by its text as it was typed.
        typed, usual_text = Level.named(text), normalized(text)
        usual = typed if usual_text == text else Level.named(usual_text)
        matches = by_spelling.get(typed.spelling), by_spelling.get(usual.spelling), by_value.get(typed.value)
        codes.append(next((code for code in matches if code is not None), by_value.get(usual.value, -1)))
    return codes


def normalized(text: str) -> str:
    """Return one text for all the ways in which Unicode writes it, such as a composed accent or a no-break space."""
    return unicodedata.normalize("NFKC", text)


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
