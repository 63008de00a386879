"""Likelihoods that GPyTorch lacks."""

from ._categorical import CategoricalLikelihood, expected_log_softmax, likelihood_of_labels, moderated_logits
from ._count import CountLikelihood, count_derivatives, expected_log_count
from ._heteroscedastic import HeteroscedasticGaussianLikelihood
from ._noise import (
    ENDLESS_NOISE,
    NOISE_PARAMETERS,
    constant_noise,
    gaussian_likelihood,
    least_to_shape,
    noise_margin,
    tail_margin,
    without_gaps,
)
from ._noise_curve import NoiseCurve, PowerNoise
from ._responses import Response, response_of
from ._units import OfNumberedRows, in_units

__all__ = ["CategoricalLikelihood", "CountLikelihood", "HeteroscedasticGaussianLikelihood"]
