"""The arguments of the estimators' methods, checked so that an error can name the column at fault."""

from typing import Any

import numpy as np
from scipy import sparse
from sklearn.utils import check_array, check_X_y

from .._utils.checks import is_missing
from ._columns.cells import split_table
from ._columns.column import Column
from ._columns.reading import encode_table


def as_dense(X: Any) -> Any:
    """Return a sparse matrix as an array, and any other table as it is."""
    if not sparse.issparse(X):
        return X
    require_memory(4 * int(np.prod(X.shape)), f"X, of shape {X.shape},", "Use fewer columns, as from TruncatedSVD.")
    return X.toarray()


def require_memory(num_values: int, what: str, remedy: str) -> None:
    """Refuse at once what the system would never grant. The memory is not touched."""
    try:
        np.empty(num_values)
    except (MemoryError, ValueError):
        raise ValueError(
            f"{what} needs about {8 * num_values / 1e9:,.0f} GB, which is more memory than there is. {remedy}"
        ) from None


def check_names(given: np.ndarray, fitted: np.ndarray) -> None:
    """Require the columns of the fit, in scikit-learn's words."""
    if given.tolist() == fitted.tolist():
        return
    faults = {
        "unseen at fit time": set(given) - set(fitted),
        "seen at fit time, yet now missing": set(fitted) - set(given),
    }
    lists = [f"Feature names {fault}:\n- " + "\n- ".join(sorted(names)[:5]) for fault, names in faults.items() if names]
    cause = "\n".join(lists) or "Feature names must be in the same order as they were in fit."
    raise ValueError(f"The feature names should match those that were passed during fit.\n{cause}\n")


def check_targets(y: Any, num_rows: int, *, is_counted: np.ndarray | None = None) -> np.ndarray:
    """Return float64 targets ``(N, T)``. Of several, some may be NaN, but each needs two among any counted rows."""
    table = split_table(y, "y")
    targets = encode_table(table, [Column("numbers")] * len(table))
    if len(targets) != num_rows:
        raise ValueError(
            f"Found input variables with inconsistent numbers of samples: X has {num_rows}, y {len(targets)}."
        )
    for cells, is_nan in zip(table, np.isnan(targets).T, strict=True):
        if len(table) == 1 and is_nan.any():
            raise ValueError(f"y holds NaN, first at row {is_nan.argmax()}. Drop such rows.")
        if is_counted is not None and (count := np.count_nonzero(is_counted & ~is_nan)) < 2:
            raise ValueError(f"{cells.where} has {count} values that are not NaN, and needs 2. Drop it.")
    return targets


def check_labels(y: Any, num_rows: int) -> np.ndarray:
    """Return labels ``(N,)``."""
    if (labels := np.asarray(y)).dtype.kind == "O":
        is_absent = [not isinstance(label, str) and is_missing(label) for label in labels.flat]
        if any(is_absent):
            raise ValueError(f"y holds NaN or None at row {is_absent.index(True)}. Drop such rows.")
    return check_X_y(np.zeros((num_rows, 1)), y)[1]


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
