"""The default way to fit tabular data, which the estimators and the surrogate share. See ``docs/estimators.md``."""

from ._classification import fit_classifier, recalibrated_link
from ._encoding import Table
from ._exploration import fit_for_search
from ._members import Settings
from ._regression import RegressionFit, fit_regressor
from ._revisions import recalibrated_observation, standardised_residuals, update_regressor, widened_support
from ._scales import are_close, extremes
from ._space import Space
