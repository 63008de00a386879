"""Likelihoods that GPyTorch lacks."""

from ._categorical import CategoricalLikelihood, adopt_base_rates, moderated_logits, remote_weight
from ._count import CountLikelihood
from ._heteroscedastic import HeteroscedasticGaussianLikelihood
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
from ._responses import DirichletLabels, Response, response_of

__all__ = ["CategoricalLikelihood", "CountLikelihood", "HeteroscedasticGaussianLikelihood"]
