"""Files of fitted functions. Nothing here knows how they were fitted."""

from . import archive, parts, version1
from .estimators import FittedEstimator, FittedFunction, load_estimator, save_estimator
from .networks import StoredNetwork, as_bytes, from_bytes, model_of_the_mean, pack_model, stored_model, unpack_model
