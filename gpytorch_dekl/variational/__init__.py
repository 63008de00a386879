"""Variational inference over the weights of the features (sections 2.2 and 2.3)."""

from ._families import LowRankVariationalDistribution
from ._strategy import DEKLVariationalStrategy

__all__ = ["DEKLVariationalStrategy", "LowRankVariationalDistribution"]
