"""The default way to fit tabular data, which the estimators and the surrogate share. See ``docs/estimators.md``."""

from ._classification import build_classifier, class_probabilities, fit_classifier
from ._exploration import fit_explorer
from ._members import Settings
from ._regression import NoiseModel, RegressionMoments, build_regressor, fit_regressor

__all__ = [
    "NoiseModel",
    "RegressionMoments",
    "Settings",
    "build_classifier",
    "build_regressor",
    "class_probabilities",
    "fit_classifier",
    "fit_explorer",
    "fit_regressor",
]
