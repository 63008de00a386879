"""Ready-made DEKL models, and functions of them."""

from ._dekl import DEKL, constant_mean, from_weights
from ._exact import ExactLogEvidence, log_evidence
from ._fourier import MAX_KERNEL_TARGETS, FittedKernel, fit_fourier, fit_kernel
from ._groups import parameter_groups
from ._layer import DEKLLayer
from ._merge import merge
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
from ._rbf import LEAST_NOISE, gp_evidence, rbf, sample_for_kernel

__all__ = ["DEKL", "DEKLLayer", "ExactLogEvidence", "fit_fourier", "log_evidence", "merge", "parameter_groups"]
