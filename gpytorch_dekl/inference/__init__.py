"""From networks to honest error bars, in three stages: hold rows out, infer the weights, and calibrate."""

from ..training import HeldOut, calibrate
from ._cross_fit import cross_fit
from ._ensemble import MEAN, average, squared_error, train_on_real_targets
from ._evaluate import evaluate
from ._loading import load_refined
from ._members import Members, Network, Problem, Schedule
from ._pooling import MAX_CALIBRATED_ROWS, LatentFit, RealFit, fit_latent, fit_real
from ._prior import fit_prior
from ._reference import linear_features
from ._refine import refine
from ._scores import Scores, Tally, coverage_by_level
from ._tasks import learn_prior

__all__ = ["Scores", "cross_fit", "evaluate", "fit_prior", "load_refined", "refine"]
