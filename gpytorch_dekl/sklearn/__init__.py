"""Estimators with scikit-learn's interface, for tabular data in any units. They need no tuning."""

from ._classifier import DEKLClassifier
from ._regressor import DEKLRegressor

__all__ = ["DEKLClassifier", "DEKLRegressor"]
