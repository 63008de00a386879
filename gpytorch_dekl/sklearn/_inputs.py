"""Tables, checked column by column so that an error can name the one at fault."""

from typing import Any

import numpy as np
from sklearn.base import BaseEstimator
from sklearn.utils import check_array
from sklearn.utils.validation import validate_data


def check_table(estimator: BaseEstimator, X: Any, y: Any = "no_validation", *, reset: bool, **options: Any) -> Any:
    """Return X as a finite float64 array, with y if it is given. ``reset`` records the columns, or else checks them."""
    _refuse_other_types(X)
    checked = validate_data(estimator, X, y, reset=reset, dtype=np.float64, ensure_all_finite=False, **options)
    values = checked[0] if isinstance(checked, tuple) else checked
    if not np.isfinite(values).all():
        row, column = np.argwhere(~np.isfinite(values))[0]
        raise ValueError(
            f"X holds {'NaN' if np.isnan(values[row, column]) else 'infinity'} in column {_name(X, column)}, first at "
            f"row {row}. Drop such rows, or put sklearn.impute.SimpleImputer before this step in a Pipeline."
        )
    return checked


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


def _refuse_other_types(X: Any) -> None:
    if hasattr(X, "iloc") and X.ndim == 2:
        columns = (
            (place, X.iloc[:, place].to_numpy()) for place, dtype in enumerate(X.dtypes) if dtype.kind not in "fiub"
        )
    else:
        table = np.asarray(X) if isinstance(X, list | tuple) else X
        is_suspect = isinstance(table, np.ndarray) and table.ndim == 2 and table.dtype.kind in "OSUMm"
        columns = ((place, table[:, place]) for place in range(table.shape[1] if is_suspect else 0))
    for place, column in columns:
        if column.dtype.kind in "Mm":  # They would pass as counts of nanoseconds, with NaT as a huge negative one.
            raise ValueError(f"Column {_name(X, place)} of X holds dates or durations. Convert them to numbers first.")
        for value in column:
            if isinstance(value, str | bytes) and not _is_number(value):
                raise ValueError(
                    f"Column {_name(X, place)} of X holds text, such as {str(value)!r}. Encode it first, with "
                    "sklearn.preprocessing.OneHotEncoder(sparse_output=False) in a ColumnTransformer, or drop it."
                )


def _is_number(text: str | bytes) -> bool:
    try:
        float(text)
    except ValueError:
        return False
    return True


def _name(X: Any, place: int) -> str:
    return repr(X.columns[place]) if hasattr(X, "columns") else str(place)
