"""Tables, checked column by column so that an error can name the one at fault."""

import warnings
from collections.abc import Iterator
from typing import Any

import numpy as np
from sklearn.base import BaseEstimator, is_regressor
from sklearn.utils import check_array
from sklearn.utils.validation import validate_data

_MAX_SHARE_OF_COPIES = 1 / 3
_MISSING = "Drop such rows, or put sklearn.impute.SimpleImputer before this step in a Pipeline."


def check_features(estimator: BaseEstimator, X: Any) -> np.ndarray:
    """Return X as a finite float64 array with the fitted columns."""
    _refuse_other_types("X", X)
    return _require_finite("X", validate_data(estimator, X, reset=False, dtype=np.float64, ensure_all_finite=False), X)


def check_table(estimator: BaseEstimator, X: Any, y: Any, *, reset: bool) -> tuple[np.ndarray, np.ndarray]:
    """Return X as a finite float64 array, and labels ``(N,)`` or targets ``(N, T)``. ``reset`` records the columns."""
    _refuse_other_types("X", X)
    is_numeric = is_regressor(estimator)
    if y is not None and is_numeric:
        _refuse_other_types("y", y)
        targets = check_array(y, ensure_2d=False, dtype=np.float64, ensure_all_finite=False, input_name="y")
        y = _require_finite("y", targets.reshape(len(targets), -1), y)
    elif y is not None and (labels := np.asarray(y)).dtype.kind == "O":
        for row in np.flatnonzero([_is_missing(label) for label in labels.flat])[:1]:
            raise ValueError(f"y holds NaN or None at row {row}. Drop such rows.")
    options = {"dtype": np.float64, "ensure_all_finite": False, "ensure_min_samples": 2 if reset else 1}
    values, y = validate_data(estimator, X, y, reset=reset, multi_output=is_numeric, **options)
    return _require_finite("X", values, X), y


def check_weights(sample_weight: Any, num_rows: int) -> np.ndarray:
    """Return one weight per row, of which at least two are positive."""
    weights = np.ones(num_rows) if sample_weight is None else sample_weight
    weights = np.full(num_rows, weights) if np.isscalar(weights) else weights
    weights = check_array(weights, ensure_2d=False, dtype=np.float64, input_name="sample_weight")
    if weights.shape != (num_rows,):
        raise ValueError(f"sample_weight must have shape ({num_rows},), one weight per row; got {weights.shape}.")
    if (weights < 0).any():
        raise ValueError(f"Negative values in sample_weight: row {weights.argmin()} has {weights.min()}.")
    if (count := np.count_nonzero(weights)) < 2:
        raise ValueError(f"At least 2 rows need a weight above zero, so that one can be held out; got {count} sample.")
    return weights


def warn_of_copies(X: np.ndarray, y: np.ndarray) -> None:
    """Warn if held-out rows will often have a twin in training. Only the user knows if new rows will, too."""
    _, counts = np.unique(np.column_stack([X, y]), axis=0, return_counts=True)
    if (share := counts[counts > 1].sum() / len(X)) > _MAX_SHARE_OF_COPIES:
        warnings.warn(
            f"{share:.0%} of the rows have an exact copy, so the model may be overconfident on unseen rows. If the "
            "copies come from resampling or a join, keep one of each and pass the counts as sample_weight.",
            stacklevel=4,
        )


def _require_finite(name: str, values: np.ndarray, table: Any) -> np.ndarray:
    if not np.isfinite(values).all():
        row, place = np.argwhere(~np.isfinite(values))[0]
        problem = "NaN" if np.isnan(values[row, place]) else "infinity"
        remedy = _MISSING if name == "X" else "Drop such rows."
        raise ValueError(f"{name} holds {problem} in column {_column(table, place)}, first at row {row}. {remedy}")
    return values


def _refuse_other_types(name: str, table: Any) -> None:
    for place, column in _suspect_columns(table):
        where = f"Column {_column(table, place)} of {name}"
        if column.dtype.kind in "Mm":  # They would pass as counts of nanoseconds, with NaT as a huge negative one.
            raise ValueError(f"{where} holds dates or durations. Convert them to numbers first.")
        for row, value in enumerate(column):
            if _is_missing(value):
                raise ValueError(f"{name} holds NaN in column {_column(table, place)}, first at row {row}. {_MISSING}")
            try:
                float(value)
            except ValueError:
                raise ValueError(
                    f"{where} holds text, such as {str(value)!r}. Encode it first, with "
                    "sklearn.preprocessing.OneHotEncoder(sparse_output=False) in a ColumnTransformer, or drop it."
                ) from None
            except TypeError as error:
                raise TypeError(f"{where} must be converted to numbers first: {error}") from None


def _suspect_columns(table: Any) -> Iterator[tuple[int, Any]]:
    """Yield the columns whose dtype is not a number's."""
    if hasattr(table, "iloc"):
        columns = [table] if table.ndim == 1 else [table.iloc[:, place] for place in range(table.shape[1])]
    else:
        array = np.asarray(table) if isinstance(table, list | tuple) else table
        columns = list(np.atleast_2d(array.T)) if isinstance(array, np.ndarray) and array.ndim in (1, 2) else []
    yield from ((place, column) for place, column in enumerate(columns) if column.dtype.kind not in "fiubc")


def _is_missing(value: Any) -> bool:
    return (
        value is None or type(value).__name__ in ("NAType", "NaTType") or (isinstance(value, float) and value != value)
    )


def _column(table: Any, place: int) -> str:
    return repr(table.columns[place]) if hasattr(table, "columns") else str(place)
