"""The classifier."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from sklearn.base import ClassifierMixin
from sklearn.utils.class_weight import compute_class_weight
from sklearn.utils.multiclass import check_classification_targets
from torch import Tensor

from .._utils.memory import CHUNK_SIZE
from ._base import Estimator, RandomState, Training
from ._classification import fit_classifier, recalibrated_link
from ._inputs import check_labels, check_weights
from ._legacy.links import NoveltyProbabilities, NoveltySoftmax
from ._predictors import ClassProbabilities
from ._saving.estimators import FittedFunction


class DEKLClassifier(ClassifierMixin, Estimator):
    """Classification of tables of numbers, categories and dates.

    Six small DEKL models train on overlapping folds, stop at the best held-out log loss, and are merged and calibrated.
    It takes the options of :class:`DEKLRegressor`, with ``class_weight`` in place of ``drop_nines``.

    Args:
        class_weight: A dictionary from labels to weights, or ``"balanced"``. A weight multiplies its class's odds.

    Attributes:
        model_: The :class:`~gpytorch_dekl.DEKL` posterior of the logits, in float64, for the result of
            :meth:`encode`. It leaves out any :meth:`calibrate` and the classes' weights.
        classes_: The labels, in the order of the columns of :meth:`predict_proba`.
        feature_importances_: Each column's part of the change in the logits when its values are shuffled. The parts sum
            to 1.
        hidden_sizes_: The widths that were used.
        n_features_in_: The number of columns.
        feature_names_in_: Their names, if X was a DataFrame.

    Example:
        >>> X = torch.randn(100, 2).numpy()
        >>> labels = ["left" if value < 0 else "right" for value in X[:, 0]]
        >>> DEKLClassifier(num_steps=50, random_state=0).fit(X, labels).predict([[-1, 0], [1, 0]]).tolist()
        ['left', 'right']
    """

    _kind = "DEKLClassifier"

    def __init__(
        self,
        *,
        hidden_sizes: Sequence[int] | None = None,
        num_steps: int | None = None,
        lr: float = 0.02,
        categorical_features: Any = "from_dtype",
        cv: Any = None,
        class_weight: dict[Any, float] | str | None = None,
        device: str | torch.device = "cpu",
        progress: bool | None = None,
        random_state: RandomState = None,
    ) -> None:
        self.hidden_sizes = hidden_sizes
        self.num_steps = num_steps
        self.lr = lr
        self.categorical_features = categorical_features
        self.cv = cv
        self.class_weight = class_weight
        self.device = device
        self.progress = progress
        self.random_state = random_state

    def fit(self, X: Any, y: Any, sample_weight: Any = None, *, groups: Any = None) -> "DEKLClassifier":
        """Fit rows of two or more classes. If this fails, any earlier fit is kept.

        Args:
            X: A pandas, polars or pyarrow table, an array or a sparse matrix, ``(N, D)``. Values may be missing.
            y: Labels, ``(N,)``: strings, integers or booleans.
            sample_weight: Each row's relative importance. A row of weight 0 is left out.
            groups: Each row's subject, ``(N,)``. The probabilities are then those for new subjects.
        """
        with self._fitting() as draft:
            x = draft._read_first(X, y)
            y, weights = check_labels(y, len(x)), check_weights(sample_weight, len(x))
            check_classification_targets(y)
            draft.classes_, labels = np.unique(y, return_inverse=True)
            if len(draft.classes_) < 2:
                raise ValueError(f"A classifier needs at least 2 classes, but y has 1 class, {y[0]}.")
            weights, class_weight = draft._split_weights(labels, weights)
            training = draft._training(x, labels, weights, groups)
            tested = [draft._backtest(training, class_weight, *rows) for rows in training.backtests]
            settings = draft._settings(training.y)
            function, draft._report = fit_classifier(training.table, training.y, class_weight, settings)
            if tested:
                logits, later_labels = map(torch.cat, zip(*tested, strict=True))
                function = function._replace(noise=recalibrated_link(function.noise, logits, later_labels))
            draft._adopt(function)
        return self

    def calibrate(self, X: Any, y: Any) -> "DEKLClassifier":
        """Fit the sharpness of the probabilities and the classes' biases to rows that the model has not seen."""
        x = self.encode(X)
        indices = {label: index for index, label in enumerate(self.classes_.tolist())}
        labels = check_labels(y, len(x)).tolist()
        if unknown := [label for label in labels if label not in indices]:
            raise ValueError(f"y holds the label {unknown[0]!r}, which the fit did not have.")
        with self._updating():
            function = self._current_function()
            numbers = self._tensor(np.array([indices[label] for label in labels]))
            self._adopt(function._replace(noise=recalibrated_link(function.noise, self._logits(function, x), numbers)))
        return self

    def predict_proba(self, X: Any) -> np.ndarray:
        """Return each class's probability, ``(N, C)``, averaged over the model's uncertainty."""
        return self._map_rows(X, lambda predictor, x: predictor(x).mT).mT.cpu().numpy()

    def predict(self, X: Any) -> np.ndarray:
        """Return the most probable labels, ``(N,)``."""
        indices = self._map_rows(X, lambda predictor, x: predictor(x).argmax(-1))
        return self.classes_[indices.cpu().numpy()]

    def predict_uncertainty(self, X: Any) -> tuple[np.ndarray, np.ndarray]:
        """Return the model's part of each prediction's entropy, and the noise's, in nats: ``(N,)`` each.

        The model's part is what more rows could remove: the mutual information between the label and the logits.
        """
        model, noise = self._map_rows(X, lambda predictor, x: predictor.entropies(x)).cpu().numpy()
        return model, noise

    def _make_predictor(self, function: FittedFunction) -> ClassProbabilities:
        if isinstance(function.noise, NoveltySoftmax):
            return NoveltyProbabilities(*function)
        return ClassProbabilities(function.model, function.noise)

    @torch.no_grad()
    def _logits(self, function: FittedFunction, x: Tensor) -> Tensor:
        """Return the logits before calibration."""
        predictor = self._make_predictor(function)
        return torch.cat([function.noise.moderate(*predictor.logits(rows)) for rows in x.split(CHUNK_SIZE)])

    def _split_weights(self, labels: np.ndarray, weights: np.ndarray) -> tuple[np.ndarray, Tensor]:
        """Return row weights that average 1 in every class, and the classes' weights.

        To repeat the rows of a rare class would only teach them by heart. Its odds are multiplied afterwards.
        """
        totals, counts = np.bincount(labels, weights), np.bincount(labels, weights > 0)
        means = totals / counts.clip(1)
        if isinstance(self.class_weight, str) and self.class_weight == "balanced":
            given = 1 / np.where(totals > 0, totals, np.inf)
        elif self.class_weight is None or isinstance(self.class_weight, dict):
            given = compute_class_weight(self.class_weight, classes=self.classes_, y=self.classes_[labels])
        else:
            raise ValueError(f"class_weight must be a dictionary, 'balanced' or None; got {self.class_weight!r}.")
        if not (np.isfinite(given).all() and (given >= 0).all() and (given * means).any()):
            raise ValueError(f"class_weight must be finite, not negative and not all zero; got {self.class_weight}.")
        return weights / np.where(means > 0, means, 1)[labels], torch.as_tensor(given * means, device=self.device)

    def _backtest(self, training: Training, class_weight: Tensor, train: Tensor, test: Tensor) -> tuple[Tensor, Tensor]:
        """Fit some of the rows, and return the logits and labels of others."""
        settings = self._settings(training.y[train])
        function, _ = fit_classifier(training.table.take(train), training.y[train], class_weight, settings)
        return self._logits(function, training.table.x[test]), training.y[test]
