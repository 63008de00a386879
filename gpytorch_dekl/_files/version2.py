"""The reader of what format version 2 stored in another way than today's. It is frozen."""

from typing import Any

from .._tables import Column, Level, ProbitSoftmax

# That format did not count the rows. This many keep the far values of one update from outweighing the fit.
ASSUMED_ROWS = 1000


def estimator(content: dict[str, Any], num_outputs: int | None) -> dict[str, Any]:
    """Return an estimator's file in today's form. One with no scorer of novelty had come from format 1."""
    columns = [_column(*column, takes_missing=content["novelty"] is not None) for column in content["columns"]]
    noise = content["noise"]
    if noise["name"] == "probit_softmax":  # It had no calibration.
        given = {"num_classes": num_outputs, **noise["arguments"]}
        noise = {**noise, "arguments": given, "state": ProbitSoftmax(**given).state_dict()}
    return {**content, "columns": columns, "noise": noise}


def arguments(name: str, given: dict[str, Any]) -> dict[str, Any]:
    """Return a part's arguments under today's names. Those of a later format pass."""
    if "misfit" not in given:
        return given
    renamed = {key.replace("misfit", "lack_of_fit"): value for key, value in given.items()}
    implied = {"is_linear": False, "is_latent": True} if name == "linearised" else {}
    return renamed | implied | {"num_rows": ASSUMED_ROWS, "recentres": False}


def _column(kind: Any, names: tuple[str, ...], *, takes_missing: bool) -> Column:
    """Its levels were names, and its dates with a time zone were read in UTC."""
    has_words = sum(name[:1].isalpha() for name in names) > len(names) / 2
    return Column(kind, tuple(map(Level.named, names)), has_words, "+0000", takes_missing)
