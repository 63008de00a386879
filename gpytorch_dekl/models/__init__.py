"""Ready-made DEKL models, and functions of them."""

from ._dekl import DEKL, constant_mean, from_weights
from ._design import Design, store
from ._evidence import LEAST_NOISE, USUAL_NOISE, KernelFit, fit_kernel, gp_evidence, sample_for_kernel
from ._exact import ExactLogEvidence, log_evidence
from ._fourier import fit_fourier, rbf_kernel
from ._groups import parameter_groups
from ._kernel_features import MIN_GAIN, KernelFeatures, Matern, fourier_features
from ._layer import DEKLLayer
from ._merge import merge
from ._posterior import MAX_OWN_COVARIANCES, Posterior, Prior
from ._prediction import (
    Basis,
    FeaturesAndMean,
    FunctionMean,
    Predictor,
    basis_of,
    in_target_units,
    is_stock,
    prior_mean,
    weights_by_output,
)

__all__ = ["DEKL", "DEKLLayer", "ExactLogEvidence", "fit_fourier", "log_evidence", "merge", "parameter_groups"]
