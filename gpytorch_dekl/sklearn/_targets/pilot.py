"""A quick pilot regression, for the choices that must be made before the members train.

It minimises ‖y - Φa‖² + λ‖a‖² over linear and Fourier features Φ. The penalty λ has the least sum of squared
leave-one-out residuals, (y - ŷ) / (1 - h) for a row of leverage h.
"""

import math

import torch
from torch import Tensor

from ..._utils.memory import CHUNK_SIZE
from ..._utils.random import permutation
from ...inference import linear_features
from ...learners import Concatenated, FourierFeatures

# Small enough to be a trifle beside the members' training.
_MAX_ROWS, _NUM_FOURIER_FEATURES = 2000, 192
# In few columns, the frequencies range up by this factor over their number. Detail that is missed would pass for skew.
_FINE_DETAIL = 6
# For features whose squares sum to about 1: from an exact fit to none at all.
_PENALTIES = torch.logspace(-4, 3, 15, dtype=torch.float64)


class PilotRidge:
    """Ridge regression on standardised columns ``(N, D)`` and Fourier features of them.

    The indicators of a category count as one of the ``num_variables``.

    Attributes:
        rows: The sample that it fits, of the rows where ``is_candidate``.
    """

    def __init__(self, x: Tensor, num_variables: int, is_candidate: Tensor, generator: torch.Generator) -> None:
        width, candidates = x.size(-1), is_candidate.nonzero()[:, 0]
        self._x, self.rows = x, candidates[permutation(len(candidates), x.device, generator)[:_MAX_ROWS]]
        options = {
            "lengthscale": (num_variables / 2) ** 0.5,
            "device": x.device,
            "dtype": x.dtype,
            "generator": generator,
        }
        fourier = FourierFeatures(width, _NUM_FOURIER_FEATURES, **options)
        finest = math.log(max(1.0, _FINE_DETAIL / num_variables))
        fourier.frequency *= torch.linspace(0, finest, _NUM_FOURIER_FEATURES // 2).to(x).exp()[:, None]
        self._network = Concatenated([linear_features(x, num_variables, generator), fourier])
        features = self._network(x[self.rows])
        # In the eigenvectors of the Gram matrix, the weights are independent under every penalty.
        eigenvalues, self._basis = torch.linalg.eigh(features.mT @ features)
        self._variances = 1 / (eigenvalues[:, None] + _PENALTIES.to(x.device))
        self._rotated = features @ self._basis
        self._leverage = self._rotated.square() @ self._variances

    def leave_one_out(self, y: Tensor) -> Tensor:
        """Predict each of the targets of :attr:`rows` from the others."""
        return self._fit(y)[1]

    def predict_all(self, y: Tensor) -> Tensor:
        """Predict all N rows from the targets of :attr:`rows`. None of those sees its own."""
        weights, leave_one_out = self._fit(y)
        means = torch.cat([self._network(x) @ weights for x in self._x.split(CHUNK_SIZE)]) + y.mean()
        return means.index_copy(0, self.rows, leave_one_out)

    def _fit(self, y: Tensor) -> tuple[Tensor, Tensor]:
        centred = (y - y.mean())[:, None]
        weights = self._variances * (self._rotated.mT @ centred)
        errors = (centred - self._rotated @ weights) / (1 - self._leverage)
        best = errors.square().sum(0).argmin()
        return self._basis @ weights[:, best], y - errors[:, best]
