"""What the two estimators share: options, tables, folds, chunks and files."""

import copy
import os
import threading
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple, Self
from weakref import WeakKeyDictionary

import numpy as np
import torch
from scipy import sparse
from sklearn.base import BaseEstimator, is_classifier
from sklearn.utils import Tags, check_random_state
from sklearn.utils.validation import check_is_fitted, validate_data
from torch import Tensor, nn

from .._data.copies import are_measurements, label_copies
from .._data.groups import are_windows, check_groups, label_runs
from .._data.rows import Rows
from .._files import archive
from .._utils.memory import CHUNK_NUMEL, CHUNK_ROWS, join_rows
from .._utils.modes import frozen_copy
from ..models import DEKL, Predictor
from ..variational import family_of
from ._columns.cells import column_names, split_table
from ._columns.column import Column
from ._columns.reading import choose_columns, encode_table, unknown_levels, without_rare_values
from ._columns.table import Table
from ._features.members import Settings
from ._inputs import as_dense, check_names
from ._saving.estimators import FittedEstimator, FittedFunction, load_estimator, save_estimator
from ._splits import keeping_whole, pack_cv, read_splits, unpack_cv
from ._summary import FitReport, Summary

RandomState = int | np.random.RandomState | None

# The numbers that the quadrature of one target holds for each row.
_NUMEL_OF_OUTCOME = 200
# The cells of a table that are read at a time.
_BLOCK_NUMEL = 2**19
# Kept outside the estimators, which must pickle. A forked child has none of the threads that held them.
_LOCKS: WeakKeyDictionary["Estimator", threading.Lock] = WeakKeyDictionary()
_PREDICTORS: WeakKeyDictionary["Estimator", tuple[tuple[Any, ...], Predictor]] = WeakKeyDictionary()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_LOCKS.clear)


class Training(NamedTuple):
    """The rows that have weight.

    Attributes:
        table: Their inputs.
        y: Their targets.
        indices: Their row numbers in what the user gave.
        backtests: Pairs of rows to fit and rows to calibrate on, such as earlier and later ones.
    """

    table: Table
    y: Tensor
    indices: np.ndarray
    backtests: list[tuple[Tensor, Tensor]]


class Estimator(BaseEstimator):
    """The options are documented on :class:`DEKLRegressor`."""

    model_: DEKL
    hidden_sizes_: tuple[int, ...]
    n_features_in_: int
    _kind: str
    _columns: tuple[Column, ...]
    _function: FittedFunction
    _report: FitReport | None
    categorical_features: Any
    cv: Any
    device: str | torch.device
    random_state: RandomState

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.input_tags.allow_nan = tags.input_tags.sparse = True
        return tags

    def encode(self, X: Any) -> Tensor:
        """Return a table as the float64 tensor ``(N, D)`` that ``model_`` and :meth:`to_module` take.

        Numbers stay as they are, and a missing one is NaN. A date becomes seconds since 1970 on the local clock of the
        fit, and a duration seconds. A category becomes its index among the sorted levels that the fit kept, followed
        by any that ``update`` added, or else -1.
        """
        check_is_fitted(self)
        return self._tensor(self._read(X))

    def novelty_score(self, X: Any) -> np.ndarray:
        """Return how unlike the rows of the fit each row is, ``(N,)``.

        About 5% of ordinary new rows score above 1, and a score of 2 is twice as far from the data as those begin. See
        :class:`~gpytorch_dekl.NoveltyScorer`. Rows that :meth:`update` added do not count.
        """
        check_is_fitted(self)
        if (scorer := self._function.novelty) is None:
            raise ValueError("This estimator came from a file of format 1, which has no novelty_score. Fit it again.")
        return self._map_rows(X, lambda _, x: scorer(x)).cpu().numpy()

    @property
    def feature_importances_(self) -> np.ndarray:
        """Each column's part of the change in the predictions when its values are shuffled, ``(D,)``."""
        check_is_fitted(self)
        if self._report is None:
            raise AttributeError("This estimator came from an older file, with no feature_importances_. Fit it again.")
        return np.array(self._report.importances)

    def summary(self, X: Any = None) -> Summary:
        """Return how the fit read each column, and its scores on held-out rows. It prints as a table.

        Args:
            X: The estimator keeps no level's name. Pass the table of the fit, or another with its columns, to have the
                levels named that count as unknown.
        """
        check_is_fitted(self)
        names = getattr(self, "feature_names_in_", range(self.n_features_in_))
        unknown = None if X is None else unknown_levels(self._read(X), split_table(as_dense(X), "X"), self._columns)
        return Summary.of(names, self._columns, self._report, unknown)

    def to_module(self) -> nn.Module:
        """Return a frozen copy as a plain module, which ``torch.export`` can take.

        It takes the result of :meth:`encode`, and gives float64: a regressor's mean and variance of y, with the noise,
        or a classifier's probabilities, as from ``predict_proba``.
        """
        check_is_fitted(self)
        return frozen_copy(self._make_predictor(self._current_function()))

    def save(self, path: archive.FilePath) -> None:
        """Write the fitted estimator to one file, atomically.

        It holds no rows, no level's name, and no number of one row. It does reveal:

        - The names of the columns and of the classes, and the options.
        - Each number's centre and spread, and its range to an eighth of that spread.
        - What :meth:`summary` gives.
        - For each level of two measurements or more, a digest of its name. Someone who guesses the name can confirm it,
          and can then estimate its frequency and mean target. Of two rows, whoever knows one target learns the other.
          If a person has several rows, pass ``groups``, so that a level needs two persons. ``update`` counts rows.
        - The shape of the target's distribution, with the size of any far value to within a fifth.
        - The rounded centres of clusters of five rows or more.
        - The model itself. Like any, it fits its own rows better than others, so it does not make them anonymous.
        """
        check_is_fitted(self)
        options = {name: value for name, value in self.get_params(deep=False).items() if name != "device"}
        options["cv"] = pack_cv(self.cv)
        arrays = {
            name: value for name, value in vars(self).items() if name.endswith("_") and isinstance(value, np.ndarray)
        }
        fitted = FittedEstimator(
            options, arrays, self._columns, self.hidden_sizes_, self._current_function(), self._report
        )
        save_estimator(path, self._kind, fitted)

    @classmethod
    def load(cls, path: archive.FilePath, *, device: str | torch.device = "cpu") -> Self:
        """Read a file that :meth:`save` wrote. No code in the file is run.

        Args:
            path: The file.
            device: Where to predict.
        """
        _check_device(device)
        fitted = load_estimator(path, cls._kind)
        estimator = cls(**fitted.options, device=device)
        estimator.cv = unpack_cv(estimator.cv)
        estimator.__dict__.update(fitted.arrays, n_features_in_=len(fitted.columns), hidden_sizes_=fitted.hidden_sizes)
        estimator._columns, estimator._report = fitted.columns, fitted.report
        nn.ModuleList(part for part in fitted.function if part is not None).to(device)
        estimator._adopt(fitted.function)
        return estimator

    def _adopt(self, function: FittedFunction) -> None:
        """Predict with this from now on."""
        self.__dict__.update(_function=function, model_=function.model)

    def _current_function(self) -> FittedFunction:
        """Return the fitted function, with any model that the user has put in ``model_``."""
        return self._function._replace(model=self.model_)

    @contextmanager
    def _fitting(self) -> Iterator[Self]:
        """Yield a draft, whose attributes replace this estimator's only if the whole fit succeeds."""
        _check_device(self.device)
        draft = copy.copy(self)
        with torch.inference_mode(False):
            yield draft
        self.__dict__ = draft.__dict__

    def _updating(self) -> threading.Lock:
        """Return the lock under which one thread at a time replaces this estimator's fitted parts."""
        return _LOCKS.setdefault(self, threading.Lock())

    def _read_first(self, X: Any, y: Any) -> np.ndarray:
        """Record the columns of a training table, and return it encoded."""
        table = split_table(X := as_dense(X), "X")
        validate_data(self, np.empty((0, len(table))), y, reset=True, skip_check_array=True)
        if (names := column_names(X)) is not None:
            self.feature_names_in_ = names
        self._columns = choose_columns(table, getattr(self, "feature_names_in_", ()), self.categorical_features)
        return encode_table(table, self._columns)

    def _read(self, X: Any, first_row: int = 0) -> np.ndarray:
        """Return a table with the fitted columns, encoded. It may be the part of a larger one from ``first_row``."""
        if self._is_encoded(X):
            return X.astype(np.float64)
        X = as_dense(X)
        table = [cells._replace(first_row=first_row) for cells in split_table(X, "X")]
        # Which frames scikit-learn can read the names of depends on both libraries' versions.
        if (names := column_names(X)) is not None and hasattr(self, "feature_names_in_"):
            check_names(names, self.feature_names_in_)
        else:
            validate_data(self, X, reset=False, skip_check_array=True)
        return encode_table(table, self._columns)

    def _is_encoded(self, X: Any) -> bool:
        """Whether this is an array of finite floats that needs no more checks. For one row they are half the time."""
        is_array = type(X) is np.ndarray and X.dtype.kind == "f" and X.shape[1:] == (self.n_features_in_,)
        if not is_array or hasattr(self, "feature_names_in_"):
            return False
        return X.size > 0 and all(column.kind == "numbers" for column in self._columns) and bool(np.isfinite(X).all())

    def _training(self, x: np.ndarray, y: np.ndarray, weights: np.ndarray, groups: Any) -> Training:
        """Check the folds that the user asks for, and keep the rows that have weight."""
        subjects = None if groups is None else check_groups(groups, len(x)).numpy()
        folds, backtests = read_splits(self.cv, x, y, groups, classifier=is_classifier(self))
        indices = np.flatnonzero(weights)
        if len(indices) < len(x):
            x, y = x[indices], y[indices]

        def tensor(values: Any) -> Tensor:
            return torch.as_tensor(values, device=self.device)

        targets = tensor(y).view(len(y), -1)
        copies = label_copies(tensor(x), targets)
        subjects = None if subjects is None else subjects[indices]
        group_ids = copies.cpu().numpy() if subjects is None else subjects
        blocks = group_ids if folds is None else keeping_whole(folds[indices], group_ids)
        if self.cv is None and groups is None and are_windows([Rows(tensor(x), targets, None, -2)]):
            runs = label_runs(copies, targets.double().nanmean(-1), are_labels=is_classifier(self))
            blocks = blocks if runs is None else runs.cpu().numpy()
        pairs = [[np.flatnonzero(np.isin(indices, rows)) for rows in backtest] for backtest in backtests]
        for own in [blocks, *(group_ids[train] for train, _ in pairs)]:
            if (count := len(np.unique(own))) < 2:
                raise ValueError(f"groups and cv must leave 2 or more groups or rows to train on; they leave {count}.")

        is_measurement = are_measurements(tensor(x), targets, copies)
        self._columns = without_rare_values(x, self._columns, is_measurement.cpu().numpy(), subjects)
        weight = tensor(weights[indices] / weights.max())
        table = Table(tensor(x), self._columns, weight, tensor(group_ids), is_measurement, tensor(blocks))
        backtest_rows = [(tensor(train), tensor(test)) for train, test in pairs if len(test)]
        return Training(table, tensor(y), indices, backtest_rows)

    def _settings(self, y: Tensor) -> Settings:
        """Return the sizes of a fit to targets ``(N, T)`` or labels ``(N,)``, and record the widths."""
        options = {name: getattr(self, name) for name in ("hidden_sizes", "num_steps", "lr", "progress")}
        settings = Settings.for_rows(len(y), make_seed(self.random_state), num_targets=y[0].numel(), **options)
        self.hidden_sizes_ = settings.hidden_sizes
        return settings

    def _predictor(self) -> Any:
        """Return the plain module that predicts. It copies Σ's root, so it is kept until the model changes."""
        function = self._current_function()
        root = [
            (part.data_ptr(), part.is_inference() or part._version) for part in family_of(function.model).parameters()
        ]
        stamp = (*function, *function.model.children(), root)
        known, predictor = _PREDICTORS.get(self, ((), None))
        if known != stamp:
            _PREDICTORS[self] = stamp, (predictor := self._make_predictor(function))
        return predictor

    def _make_predictor(self, function: FittedFunction) -> Predictor:
        raise NotImplementedError

    def _map_rows(self, X: Any, function: Callable[[Any, Tensor], Tensor]) -> Tensor:
        """Call ``function(predictor, x)`` on a table in bounded memory. Its last dimension counts the rows."""
        check_is_fitted(self)
        predictor, model = self._predictor(), self._function.model
        numel = max(self.n_features_in_, (model.num_features + _NUMEL_OF_OUTCOME) * (model.num_outputs or 1))
        size = min(CHUNK_ROWS, max(1, CHUNK_NUMEL // numel))
        block_size = size * max(1, _BLOCK_NUMEL // (size * self.n_features_in_))
        blocks: Iterable[np.ndarray]
        if len(getattr(X, "shape", ())) == 2 and (num_rows := X.shape[0]) > block_size:
            rows = sparse.csr_array(X) if sparse.issparse(X) else getattr(X, "iloc", X)
            blocks = (self._read(rows[start : start + block_size], start) for start in range(0, num_rows, block_size))
        else:
            num_rows = len(x := self._read(X))
            blocks = [x]
        chunks = (chunk for block in blocks for chunk in self._tensor(block).split(size))
        with torch.inference_mode():
            return join_rows((function(predictor, chunk) for chunk in chunks), num_rows)

    def _tensor(self, values: np.ndarray) -> Tensor:
        return torch.as_tensor(values, device=family_of(self._function.model).variational_mean.device)


def make_seed(random_state: RandomState) -> int:
    """Return a seed for torch. ``None`` takes fresh entropy, so that NumPy's global state stays as it is."""
    random = np.random.RandomState() if random_state is None else check_random_state(random_state)
    return int(random.randint(2**31 - 1))


def _check_device(device: str | torch.device) -> None:
    try:
        torch.empty(0, dtype=torch.float64, device=device)
    except (AssertionError, RuntimeError, TypeError) as error:
        raise ValueError(f"device must be 'cpu' or an available CUDA device, got {device!r}: {error}") from None
