"""Text that is meant as numbers or dates, and would lose its order if it were read as levels."""

import datetime
import re
from collections import Counter
from contextlib import suppress

_CURRENCY = r"[$¢£¥\u20a0-\u20c0]|(?-i:USD|EUR|GBP|CHF|JPY|CNY|INR|CAD|AUD)"
_MONTH = r"(jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)[a-z]*\.?"
_CLOCK = r"([\sT]+\d+:\d\d.*)?"
# One number with its sign, currency or unit, such as "USD 3", "(1,250)", "40%" or "12.5 kg".
_QUANTITY = re.compile(
    rf"([-+\N{{MINUS SIGN}}(\s]|{_CURRENCY})*"
    r"(?P<digits>\d{1,3}([,.'\s]\d{3})+([.,]\d+)?|\d*[.,]?\d+)"
    rf"\s*(?P<unit>[%)]|{_CURRENCY}|(°|[^\W\d])\D{{0,11}})?",
    re.IGNORECASE,
)
# Such as "03/04/25" or "3.4.2025 9:00", whose day could be its month. A version such as "1.2.3" is none.
_NUMERIC_DATE = re.compile(rf"(\d\d?/\d\d?/\d\d|\d\d?[-./]\d\d?[-./]\d{{4}}|\d\d[-.]\d\d[-.]\d\d){_CLOCK}")
# Such as "5 Jan 2020", "Jan 5, 2020", "2020/01/05" or "9:30".
_OTHER_DATE = re.compile(
    rf"((\d+[-\s])?{_MONTH}[-\s]+\d[\d,\s]*|\d{{4}}[-./]\d\d?([-./]\d\d?)?){_CLOCK}|\d+:\d\d(:\d\d)?", re.IGNORECASE
)
# Up to this many quantities, such as the doses "5 mg" and "10 mg", serve as levels if they recur.
_MAX_NUMERIC_LEVELS = 20


def as_number(text: str) -> float | None:
    """Return the number as Python writes one, if it is that."""
    with suppress(ValueError):
        return float(text)
    return None


def iso_date(text: str) -> datetime.datetime:
    """Read a date or a month in ISO 8601."""
    is_month = len(text) == len("2020-01") and text[4] == "-"
    return datetime.datetime.fromisoformat(f"{text}-01" if is_month else text)


def looks_numeric(text: str) -> bool:
    """Whether this alone could be a number, a quantity or a date."""
    return _is_readable(text) or any(form.fullmatch(text) for form in (_QUANTITY, _NUMERIC_DATE, _OTHER_DATE))


def unreadable_text(texts: list[str]) -> str | None:
    """Return the first text at fault, if a column is mostly numbers or dates and cannot serve as levels."""
    counts = Counter(filter(None, texts))
    # Quantities share their unit. Seats such as "12A" and "12B" do not.
    usual_unit = Counter(map(_unit, counts)).most_common(1)[0][0]
    numeric = {text for text in counts if looks_numeric(text) and _unit(text) in (usual_unit, "")}
    if 2 * len(numeric) <= len(counts):
        return None
    ambiguous = next((text for text in counts if text in numeric and _is_ambiguous(text)), None)
    num_lone = sum(counts[text] == 1 for text in numeric)
    if ambiguous is None and len(numeric) <= _MAX_NUMERIC_LEVELS and 2 * num_lone <= counts.total():
        return None
    return ambiguous or next((text for text in counts if not _is_readable(text)), next(iter(counts)))


def _is_readable(text: str) -> bool:
    with suppress(ValueError):
        return bool(as_number(text) is not None or iso_date(text))
    return False


def _unit(text: str) -> str:
    quantity = _QUANTITY.fullmatch(text)
    return ((quantity and quantity["unit"]) or "").casefold()


def _is_ambiguous(text: str) -> bool:
    """Whether it could be read in two ways, as "1,250" and "03/04/25" can."""
    quantity = _QUANTITY.fullmatch(text)
    return bool(_NUMERIC_DATE.fullmatch(text) or (quantity and "," in quantity["digits"]))
