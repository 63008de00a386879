"""Likelihoods that GPyTorch lacks."""

from ._categorical import CategoricalLikelihood, adopt_base_rates, moderated_logits
from ._count import CountLikelihood
from ._each_output import EachOutput, SummedOverOutputs, response_to, without_nan
from ._heteroscedastic import HeteroscedasticGaussianLikelihood
from ._logistic import LogisticLikelihood
from ._noise import (
    ENDLESS_NOISE,
    NOISE_PARAMETERS,
    STOCK_FLOOR,
    constant_noise,
    least_to_shape,
    without_gaps,
)
from ._noise_curve import CurveResponse, NoiseCurve, PowerNoise, WithLogNoise
from ._parameters import LikelihoodParameters
from ._responses import DirichletLabels, GaussianResponse, Response, normal_nodes, response_of

__all__ = ["CategoricalLikelihood", "CountLikelihood", "HeteroscedasticGaussianLikelihood", "LogisticLikelihood"]
