"""The algebra of a Gaussian over feature weights, in plain torch. Equation numbers are the DEKL paper's."""

from .conditioning import WhitenedRows, unwhiten
from .gaussians import KNOWN, FullRank, Gaussian, LowRankPlusDiagonal, PointMass, draw
from .mixtures import BlocksPlusLowRank, mix, scatter, with_shared_covariance
from .ridge import Ridge, lower_root
from .updates import Update
