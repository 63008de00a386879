"""The default way to fit tabular data, which the estimators and the surrogate share. See ``docs/estimators.md``."""

from ._classification import fit_classifier, recalibrated_link
from ._encoding import Table
from ._exploration import fit_for_search
from ._networks import Settings
from ._new_levels import with_levels
from ._regression import fit_regressor
from ._related import fit_related
from ._space import Space
from ._updates import LaterRows, best_spread, update_regressor, usual_targets, with_spread
