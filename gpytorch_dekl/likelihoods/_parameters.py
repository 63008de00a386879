"""A likelihood's free parameters θ, as inference moves them."""

import torch
from torch import Tensor

from .._gpytorch.parameters import FreeParameters
from .._gpytorch.priors import log_priors
from ._noise import NOISE_PARAMETERS, STOCK_FLOOR, least_to_shape
from ._responses import Response

# Of the targets' variance. Float32 features cannot resolve less noise than this.
_LEAST_NOISE = 1e-8


class LikelihoodParameters(FreeParameters):
    """Those of a float64 likelihood, whose latent functions have the spread ``unit`` ``(L,)``.

    GPyTorch's floor on the noise is meant for standardised targets, so one in these units takes its place.
    Any other stays.
    """

    def __init__(self, response: Response, unit: Tensor) -> None:
        super().__init__(response.likelihood)
        self.response, self.unit = response, unit
        self.margins = dict.fromkeys(NOISE_PARAMETERS, _LEAST_NOISE * unit.min().square())
        for _, _, constraint in self.entries:
            if constraint is not None:
                is_stock = constraint.lower_bound.float() == STOCK_FLOOR
                constraint.lower_bound = constraint.lower_bound.masked_fill(is_stock, 0)

    def start(self, noise_share: Tensor) -> Tensor:
        """Return a first θ, in which each noise variance is this share ``(L,)`` of its targets' variance."""
        values = self.read(like=self.unit)
        if any(self.response.likelihood.named_priors()):  # Another start might lie outside their support.
            return values
        if self.response.first_parameters is not None:
            return torch.full_like(values, self.response.first_parameters)
        is_noise = self.of_noise(torch.ones_like(self.unit)) > 0
        return values.where(~is_noise, self.of_noise((noise_share * self.unit.square()).log()))

    def of_noise(self, values: Tensor) -> Tensor:
        """Return a vector like θ, with each latent function's value ``(L,)`` at its log noise and 0 elsewhere."""
        parts = [values[:0]]
        for name, parameter, floor in self.entries:
            own = least_to_shape(values, parameter.shape).flatten()
            parts.append(own if floor is not None and name in NOISE_PARAMETERS else torch.zeros_like(own))
        return torch.cat(parts)

    def log_prior(self) -> Tensor | float:
        """Return the log density of any priors that the user has put on the likelihood."""
        return log_priors(self.response.likelihood, 1)
