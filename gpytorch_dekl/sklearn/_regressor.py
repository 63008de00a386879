"""The regressor."""

from collections.abc import Sequence
from functools import cached_property
from typing import Any

import numpy as np
import torch
from sklearn.base import MultiOutputMixin, RegressorMixin
from torch import Tensor

from .._data.copies import are_measurements, label_copies
from .._utils.checks import check_count
from .._utils.random import fill_normal
from .._utils.warning import warn
from ..models import DEKL, weights_by_output
from ._base import Estimator, RandomState, Training, make_seed
from ._columns.cells import split_table
from ._columns.reading import encode_table, with_new_levels
from ._inputs import as_dense, check_targets, check_weights, require_memory
from ._new_levels import with_levels
from ._predictors import RegressionMoments
from ._regression import fit_regressor, model_of_the_mean
from ._saving.estimators import FittedFunction
from ._targets.codes import is_code
from ._targets.distribution import TargetDistribution, targets_last
from ._targets.observation import Moments
from ._updates import NewObservations, best_spread, update_regressor, usual_targets, with_spread


class DEKLRegressor(MultiOutputMixin, RegressorMixin, Estimator):
    """Regression with a whole predictive distribution, for tables of numbers, categories and dates in any units.

    Six small DEKL models train on overlapping folds, with input-dependent noise. They are merged with the features
    of a Matérn kernel, whose variance grows away from the data, and the noise is calibrated on held-out rows.

    Args:
        hidden_sizes: The widths of each learner's hidden layers. The default follows the rows and the targets.
        num_steps: Training steps, rounded up to whole epochs. The default follows the number of rows.
        lr: The peak learning rate.
        categorical_features: The columns whose values are levels: their names, their indices or a mask. By default
            they are those of a categorical dtype. Columns of text always are.
        cv: A scikit-learn splitter, for rows that are not independent. If its test sets partition the rows, they become
            the members' folds. Otherwise, as with ``TimeSeriesSplit``, its last three splits are each fitted once more,
            and their test rows calibrate the result.
        drop_nines: Whether a target such as -999 or 9999.9, far from all the others, is a code for a missing value.
            It is then left out, with a warning. Pass ``False`` if such values are measurements.
        device: Where to train and predict.
        progress: Whether to show a bar. By default there is one on a terminal and in a notebook.
        random_state: Makes the fit repeatable. The global random states are never touched.

    Attributes:
        model_: The :class:`~gpytorch_dekl.DEKL` posterior of the noise-free function. It is in float64, and maps the
            result of :meth:`encode` to the target's own units.
        feature_importances_: Each column's part of the change in the predictions when its values are shuffled. The
            parts sum to 1.
        hidden_sizes_: The widths that were used.
        n_features_in_: The number of columns.
        feature_names_in_: Their names, if X was a DataFrame.

    Example:
        >>> X = torch.rand(100, 2).numpy()
        >>> regressor = DEKLRegressor(num_steps=50, random_state=0).fit(X, X[:, 0] + X[:, 1])
        >>> mean, std = regressor.predict([[0.5, 0.5]], return_std=True)
        >>> round(mean.item(), 1)
        1.0
    """

    _kind = "DEKLRegressor"

    def __init__(
        self,
        *,
        hidden_sizes: Sequence[int] | None = None,
        num_steps: int | None = None,
        lr: float = 0.02,
        categorical_features: Any = "from_dtype",
        cv: Any = None,
        drop_nines: bool = True,
        device: str | torch.device = "cpu",
        progress: bool | None = None,
        random_state: RandomState = None,
    ) -> None:
        self.hidden_sizes = hidden_sizes
        self.num_steps = num_steps
        self.lr = lr
        self.categorical_features = categorical_features
        self.cv = cv
        self.drop_nines = drop_nines
        self.device = device
        self.progress = progress
        self.random_state = random_state

    def fit(self, X: Any, y: Any, sample_weight: Any = None, *, groups: Any = None) -> "DEKLRegressor":
        """Fit two or more rows. If this fails, any earlier fit is kept.

        Args:
            X: A pandas, polars or pyarrow table, an array or a sparse matrix, ``(N, D)``. Values may be missing.
            y: Targets, ``(N,)`` or ``(N, T)``. A single column is treated as ``(N,)``. Of several, some may be NaN.
            sample_weight: Each row's relative importance. A row of weight 0 is left out.
            groups: Each row's subject, ``(N,)``. The error bars are then those for new subjects.
        """
        with self._fitting() as draft:
            x = draft._read_first(X, y)
            weights = check_weights(sample_weight, len(x))
            targets = check_targets(y, len(x), is_counted=weights > 0)
            training = draft._training(x, targets, weights, groups)
            if self.drop_nines:
                training = training._replace(y=_without_missing_codes(training.y, training.indices))
            spreads = [draft._backtest(training, *rows) for rows in training.backtests]
            function, draft._report = fit_regressor(training.table, training.y, draft._settings(training.y))
            if spreads:  # The rows of one test set share their drift, so a calm one proves little.
                spread = torch.stack(spreads).amax(0).clamp_min(1)
                function = function._replace(noise=with_spread(function.noise, spread))
            draft._adopt(function)
        return self

    def update(self, X: Any, y: Any) -> "DEKLRegressor":
        """Add new rows to the posterior in closed form. The learners and the noise model stay as they are.

        A new level that two of the rows hold gets a weight of its own. A target that is far from its prediction
        brings a warning, and widens the intervals round it. It counts for less, unless other rows confirm it.
        """
        with self._updating():
            x, targets = self._new_rows(X, y)
            model, observation, novelty = self._current_function()
            table = split_table(as_dense(X), "X")
            is_new = (x < 0) & are_measurements(x, targets, label_copies(x, targets))[:, None]
            columns = with_new_levels(table, self._columns, is_new.cpu().numpy())
            added = [
                (index, code)
                for index, (old, new) in enumerate(zip(self._columns, columns, strict=True))
                for code in range(len(old.levels), len(new.levels))
            ]
            if added:
                model, observation = with_levels(model, observation, *map(list, zip(*added, strict=True)))
                x = self._tensor(encode_table(table, columns))
            rows = NewObservations.of(model, observation, x, targets, None)
            categories = [index for index, column in enumerate(columns) if column.kind == "categories"]
            model, is_far = update_regressor(model, rows, x, categories)
            _warn_of_far_targets(is_far, targets)
            self._adopt(FittedFunction(model, rows.observation, novelty))
            self._columns = columns
        return self

    def calibrate(self, X: Any, y: Any) -> "DEKLRegressor":
        """Scale the spread of the predictions to suit these rows, such as the latest ones.

        The model must not have seen them, so call this before you :meth:`update` with the same rows.
        """
        with self._updating():
            function = self._current_function()
            x, targets = self._new_rows(X, y)
            observation, spread, is_far = best_spread(function, x, targets)
            _warn_of_far_targets(is_far, targets)
            self._adopt(function._replace(noise=with_spread(observation, spread)))
        return self

    @torch.no_grad()
    def predict(self, X: Any, return_std: bool = False, return_cov: bool = False, *, quantiles: Any = None) -> Any:
        """Return the mean of y, ``(N,)`` or ``(N, T)``.

        Args:
            X: A table with the columns of the fit.
            return_std: Also return the standard deviation of y, which includes the noise.
            return_cov: Also return the covariance of y with the noise, ``(N, N)`` or ``(N, N, T)``.
            quantiles: Q probabilities. Return these quantiles in place of the mean, ``(N, Q)`` or ``(N, T, Q)``. For
                a single number there is no last dimension.
        """
        if bool(return_std) + bool(return_cov) + (quantiles is not None) > 1:
            raise ValueError("Pass at most one of return_std, return_cov and quantiles.")
        if quantiles is not None:
            return self._quantiles(X, np.asarray(quantiles, dtype=np.float64))
        if return_std:
            mean, variance = self._map_rows(X, lambda predictor, x: torch.stack(predictor.marginals(x)[:2]))
            return targets_last(mean), np.sqrt(targets_last(variance))
        if not return_cov:
            return targets_last(self._map_rows(X, RegressionMoments.means))
        x, num_targets = self.encode(X), self._function.noise.num_targets
        require_memory(num_targets * len(x) ** 2, f"The covariance of {len(x):,} rows", "Use return_std or sample_y.")
        mean, covariance = self._predictor().joint(x)
        return targets_last(mean), targets_last(covariance)

    def predict_distribution(self, X: Any) -> TargetDistribution:
        """Return the distribution of y at each row.

        It has the methods ``mean``, ``std``, ``var``, ``cdf``, ``sf``, ``ppf``, ``logpdf`` and ``rvs`` of a frozen
        distribution of ``scipy.stats``, and their arguments broadcast against its shape, ``(N,)`` or ``(N, T)``. At a
        count or a mass, ``logpdf`` is the log probability.
        """
        moments = self._marginals(X)
        return TargetDistribution(self._function.noise, moments)

    def predict_interval(self, X: Any, level: float = 0.95) -> tuple[np.ndarray, np.ndarray]:
        """Return the lower and upper ends of the central interval that holds y with probability ``level``.

        The ends belong to it, so at a count or a mass it holds y more often than that.
        """
        if not 0 < level < 1:
            raise ValueError(f"level must be between 0 and 1, such as 0.95; got {level}.")
        distribution = self.predict_distribution(X)
        return distribution.ppf((1 - level) / 2), distribution.ppf((1 + level) / 2)

    def predict_uncertainty(self, X: Any) -> tuple[np.ndarray, np.ndarray]:
        """Return the model's standard deviation and the noise's. Their squares sum to the variance of y."""
        moments = self._marginals(X)
        model = moments.slope.square() * moments.latent_variance
        return targets_last(model.sqrt()), targets_last((moments.variance - model).clamp_min(0).sqrt())

    @torch.no_grad()
    def sample_y(self, X: Any, n_samples: int = 1, random_state: RandomState = 0) -> np.ndarray:
        """Draw y jointly at all rows, with the noise: ``(N, n_samples)`` or ``(N, T, n_samples)``.

        For draws without the noise, use ``model_.sample_functions``.
        """
        check_count("n_samples", n_samples)
        x, (model, observation, _) = self.encode(X), self._current_function()
        size = 2 * n_samples * observation.num_targets * (len(x) + model.num_features)
        require_memory(size, f"Drawing {n_samples:,} samples", "Draw fewer at a time, or use predict_distribution.")
        generator = torch.Generator().manual_seed(make_seed(random_state))
        _, root = weights_by_output(model).predict(torch.eye(model.num_features).to(x))  # (T, F, K)

        def normal(size: int) -> Tensor:
            """Return ``(T, size, S)``, with the correlations of the targets' errors."""
            draws = fill_normal(x.new_empty(observation.num_targets, size * n_samples), generator)
            draws = draws if observation.correlation_root is None else observation.correlation_root @ draws
            return draws.unflatten(-1, (size, n_samples))

        weight_errors = root @ normal(root.size(-1))

        def draw(predictor: RegressionMoments, x: Tensor) -> Tensor:
            moments = predictor.marginals(x)
            errors = model.feature_network(x) @ weight_errors + moments.latent_noise.sqrt()[..., None] * normal(len(x))
            # The latent draws set the dependence between the rows, and each row's own distribution sets its shape.
            scores = errors.mT / moments.latent_stddev[:, None]
            return TargetDistribution(observation, moments)._at_scores(scores)

        return self._map_rows(X, draw).movedim(-1, 0).squeeze(1).cpu().numpy()

    @cached_property
    def model_(self) -> DEKL:  # type: ignore[override]
        """The posterior of the noise-free function. It is built when first used, as many targets can make it large."""
        return model_of_the_mean(self._function.model, self._function.noise)

    def _adopt(self, function: FittedFunction) -> None:
        self._function = function
        self.__dict__.pop("model_", None)

    def _current_function(self) -> FittedFunction:
        is_in_use = "model_" in self.__dict__ and self._function.noise.keeps_mean
        return super()._current_function() if is_in_use else self._function

    def _backtest(self, training: Training, train: Tensor, test: Tensor) -> Tensor:
        """Fit some of the rows, and return the factors on the spread that others ask for."""
        function, _ = fit_regressor(training.table.take(train), training.y[train], self._settings(training.y[train]))
        _, spread, _ = best_spread(function, training.table.x[test], training.y[test])
        return spread

    def _new_rows(self, X: Any, y: Any) -> tuple[Tensor, Tensor]:
        x = self.encode(X)
        targets = self._tensor(check_targets(y, len(x)))
        if targets.size(1) != (num_targets := self._function.noise.num_targets):
            raise ValueError(f"The regressor was fitted to {num_targets} target(s), but y has {targets.size(1)}.")
        if self.drop_nines:
            usual = usual_targets(*self._current_function()[:2], x)
            targets = _without_missing_codes(targets, np.arange(len(x)), usual)
        return x, targets

    def _make_predictor(self, function: FittedFunction) -> RegressionMoments:
        return RegressionMoments(function.model, function.noise)

    def _marginals(self, X: Any) -> Moments:
        return Moments.unpack(self._map_rows(X, lambda predictor, x: predictor.marginals(x).pack()))

    def _quantiles(self, X: Any, levels: np.ndarray) -> np.ndarray:
        if levels.ndim > 1 or not levels.size or not ((levels >= 0) & (levels <= 1)).all():
            raise ValueError(f"quantiles must be one or more probabilities from 0 to 1, got {levels.tolist()}.")
        distribution = self.predict_distribution(X)
        columns = [distribution.ppf(level) for level in np.atleast_1d(levels)]
        return np.stack(columns, axis=-1) if levels.ndim else columns[0]


def _without_missing_codes(y: Tensor, indices: np.ndarray, known: Tensor | None = None) -> Tensor:
    if (is_left_out := is_code(y, known)).any():
        warn(
            f"y holds a number of nines far from its other values at {_describe_rows(is_left_out, y, indices)}. "
            "Such a code for a missing value is left out. If it is a measurement, set drop_nines=False."
        )
    return y.masked_fill(is_left_out, torch.nan)


def _warn_of_far_targets(is_far: Tensor, y: Tensor) -> None:
    if is_far.any():
        warn(
            f"y is far from its prediction at {_describe_rows(is_far, y, np.arange(len(y)))}. Without a new fit, the "
            "model can follow such values only in part. If they are real, fit again with them."
        )


def _describe_rows(is_chosen: Tensor, y: Tensor, indices: np.ndarray) -> str:
    """Return the first few rows with their values, as in "row 7 (-9999)"."""
    rows = indices[is_chosen.nonzero()[:, 0].cpu().numpy()]
    named = [f"{row} ({value:g})" for row, value in zip(rows[:5], y[is_chosen].tolist(), strict=False)]
    more = f" and {len(rows) - len(named)} more" if len(rows) > len(named) else ""
    return f"row{'s' * (len(rows) > 1)} {', '.join(named)}{more}"
