"""A training loop for GPyTorch's objectives."""

from ._fit import fit
from ._history import History

__all__ = ["History", "fit"]
