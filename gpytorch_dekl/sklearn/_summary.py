"""What a fit did: how it read each column, how much each matters, and its error on held-out rows."""

from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

from ..inference import Scores
from ._columns.column import Column

# A column may have thousands of unknown levels. The printed table names this many.
_NUM_NAMED = 5


class FitReport(NamedTuple):
    """What a fit measures beside the function: each column's importance, and each score for each target."""

    importances: Sequence[float]
    scores: dict[str, Sequence[float]]

    @classmethod
    def of(cls, importances: Sequence[float], by_target: Sequence[Scores]) -> "FitReport":
        """Keep the scores that apply."""
        scores = zip(Scores._fields, zip(*by_target, strict=True), strict=True)
        return cls(importances, {name: list(values) for name, values in scores if values[0] is not None})


class Summary(NamedTuple):
    """What a fit did.

    Attributes:
        columns: A dictionary for each column, with its name, how it was read and its importance. For categories it also
            has the number of levels, the number that were too rare and were pooled, and the names of any unknown ones.
        scores: The held-out :class:`~gpytorch_dekl.Scores` by name, with a value for each target. The held-out rows
            also chose when to stop training and calibrated the model, so on a few dozen rows the scores are somewhat
            hopeful. Files before format 4 have no scores, importances or numbers of pooled levels.
    """

    columns: list[dict[str, Any]]
    scores: dict[str, Sequence[float]]

    @classmethod
    def of(
        cls, names: Iterable[Any], columns: Sequence[Column], report: FitReport | None, unknown: list[list[str]] | None
    ) -> "Summary":
        """Take each column's name and any names of its unknown levels."""
        rows = []
        for index, (name, column) in enumerate(zip(names, columns, strict=True)):
            row: dict[str, Any] = {"column": name, "read as": column.kind}
            if report is not None:
                row["importance"] = report.importances[index]
            if column.kind == "categories":
                row |= {"levels": len(column.levels), "pooled": column.num_pooled}
            if unknown is not None and unknown[index]:
                row["unknown"] = unknown[index]
            rows.append(row)
        return cls(rows, {} if report is None else dict(report.scores))

    def __repr__(self) -> str:
        headings = list(dict.fromkeys(heading for row in self.columns for heading in row))
        table = [headings, *([_text(row.get(heading)) for heading in headings] for row in self.columns)]
        widths = [max(map(len, column)) for column in zip(*table, strict=True)]
        lines = ["  ".join(map(str.ljust, row, widths)).rstrip() for row in table]
        scores = [f"Held-out {name}: {_text(list(values))}" for name, values in self.scores.items()]
        return "\n".join([*lines, "", *scores])


def _text(value: Any) -> str:
    if isinstance(value, list):
        return ", ".join(map(_text, value[:_NUM_NAMED])) + (", ..." if len(value) > _NUM_NAMED else "")
    if isinstance(value, float):
        return f"{value:.3g}"
    return "" if value is None else str(value)
