"""Feature networks: modules that map ``(..., N, D)`` to ``(..., N, F)``."""

from ._ensemble import Ensemble
from ._mlp import MLPEnsemble

__all__ = ["Ensemble", "MLPEnsemble"]
