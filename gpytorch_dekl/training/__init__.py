"""A training loop for GPyTorch's objectives."""

from ._fit import fit
from ._history import History
from ._holdout import FitRecord, hold_out
from ._targets import TargetRules

__all__ = ["History", "fit"]
