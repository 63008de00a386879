"""Estimators with scikit-learn's interface, for tabular data in any units. They need no tuning.

A table passes through ``_columns``, which reads it as numbers, and ``_features``, which feeds the latent function.
``_targets`` turns that function into the distribution of y. ``_regression`` and ``_classification`` fit the three in
turn. A module that a file can name (see ``_saving``) never changes what it computes: new behaviour is a new module.

The names outside ``__all__`` are for the BoTorch adapter, whose surrogate may wrap an estimator's ``model_``.
"""

from ._classifier import DEKLClassifier
from ._features.calendar import Calendar
from ._features.members import Settings, member_network
from ._features.scaling import InputScaler, Select
from ._regressor import DEKLRegressor
from ._saving.networks import TableNetwork
from ._targets.codes import NINES, is_code
from ._targets.masses import far_targets

__all__ = ["DEKLClassifier", "DEKLRegressor"]
