"""What the option ``cv`` asks of a fit, and its form in a file."""

import inspect
from collections.abc import Mapping
from typing import Any

import numpy as np
from sklearn import model_selection

# Of splits that do not partition the rows, this many of the last are each fitted once more.
_MAX_BACKTESTS = 3
_NOT_SAVED = "not saved"


def read_splits(
    cv: Any, x: np.ndarray, y: np.ndarray, groups: Any, *, classifier: bool
) -> tuple[np.ndarray | None, list[tuple[np.ndarray, np.ndarray]]]:
    """Return each row's fold if the test sets partition the rows, and else the backtests.

    A backtest is a pair: rows to fit, and rows to measure that fit's error on, such as earlier and later ones.
    """
    if cv is None:
        return None, []
    if isinstance(cv, str) and cv == _NOT_SAVED:
        raise ValueError("This estimator was fitted with a cv that its file could not hold. Set cv again, or to None.")
    rows, splitter = np.arange(len(x)), model_selection.check_cv(cv, y, classifier=classifier)
    # Indexing reads a mask as a mask.
    splits = [(rows[np.asarray(train)], rows[np.asarray(test)]) for train, test in splitter.split(x, y, groups)]
    tests = [test for _, test in splits]
    tested = np.concatenate(tests)
    if np.array_equal(np.sort(tested), rows):
        return np.repeat(np.arange(len(tests)), list(map(len, tests)))[tested.argsort()], []
    # A model is used for longer than one test set, so each is also tested on those of the later splits.
    last = list(enumerate(splits))[-_MAX_BACKTESTS:]
    return None, [(train, np.setdiff1d(np.concatenate(tests[index:]), train)) for index, (train, _) in last]


def keeping_whole(folds: np.ndarray, groups: np.ndarray) -> np.ndarray:
    """Give all the rows of a group the fold of a random one of them, as copies can lie in any fold."""
    order = np.random.default_rng(0).permutation(len(groups))
    _, chosen, group = np.unique(groups[order], return_index=True, return_inverse=True)
    return folds[order][chosen][group][order.argsort()]


def pack_cv(cv: Any) -> Any:
    """Describe a splitter of scikit-learn by its name and arguments. Row numbers would tell of single rows."""
    if cv is None or isinstance(cv, int | np.integer):
        return cv
    kind = type(cv)
    if getattr(model_selection, kind.__name__, None) is not kind or kind is model_selection.PredefinedSplit:
        return _NOT_SAVED
    values = vars(cv) | getattr(cv, "cvargs", {})
    return {"splitter": kind.__name__, **{name: values[name] for name in inspect.signature(kind).parameters}}


def unpack_cv(saved: Any) -> Any:
    """Undo :func:`pack_cv`."""
    if not isinstance(saved, Mapping):
        return saved
    arguments = dict(saved)
    kind = getattr(model_selection, arguments.pop("splitter"))
    if not hasattr(kind, "get_n_splits"):
        raise ValueError(f"The file names {kind.__name__} as its cv, which is no splitter.")
    return kind(**arguments)
