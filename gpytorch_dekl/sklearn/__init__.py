"""Estimators with scikit-learn's interface, for tabular data in any units. They need no tuning.

The names outside ``__all__`` are for the BoTorch adapter, whose surrogate may wrap an estimator's ``model_``.
"""

from ._classifier import DEKLClassifier
from ._features.calendar import Calendar
from ._features.members import Settings, member_network
from ._features.scaling import InputScaler, Select
from ._regressor import DEKLRegressor
from ._saving.networks import TableNetwork
from ._targets.codes import is_code

__all__ = ["DEKLClassifier", "DEKLRegressor"]
