"""Choosing the features of a refined model."""

from typing import NamedTuple

import torch
from torch import Tensor

from .._utils.checks import check_computed
from .._utils.inputs import Inputs, select_rows
from .._utils.random import fill_normal
from ..learners import FourierFeatures, Standardized, Tangent, projection_for
from ..models import MAX_KERNEL_TARGETS, fit_kernel
from ._functions import Trained
from ._network import RefinedFeatures

# Of the tangent and of the Fourier block. The posterior costs the cube of their sum.
_NUM_FEATURES = 512
# A head keeps its features as they are up to this many, which is the width of most pretrained networks.
_MAX_HEAD_FEATURES = 2048
# Up to this many columns are measurements, each with its own units and length scale. More are pixels or an embedding.
MAX_TABLE_WIDTH = 64
# In more columns than this the random features are too few to stand for a GP, and would overfit at its variance.
_WELL_COVERED_WIDTH = 12
# The frequencies follow Student's t, which makes the kernel a Matérn 5/2. An RBF is too sure of what a gap holds.
_DEGREES_OF_FREEDOM = 5
# The linear block takes the broad shape, and leaves finer detail. With a GP's own length scales, gaps look too sure.
_SHORTENING = 1.6


class Layout(NamedTuple):
    """The blocks' sizes, and the variance in the standardised targets that the Fourier block can answer for."""

    num_linear: int
    num_fourier: int
    signal: float

    def spread(self, linear: float, fourier: float) -> Tensor:
        """Return one float64 value for each feature."""
        return torch.tensor([linear] * self.num_linear + [fourier] * self.num_fourier, dtype=torch.float64)


def choose_features(
    trained: Trained, sample: list[Inputs], targets: Tensor, generator: torch.Generator
) -> tuple[RefinedFeatures, Layout]:
    """Take pieces of a sample of rows, and numbers ``(N, T)`` that stand for their targets."""
    is_head, network = trained.features is not None, trained.features or trained.function
    tangent = None if is_head else Tangent(network, trained.names, _first_row(sample[0]), generator)
    linear, projection = check_computed(torch.cat([(tangent or network)(x) for x in sample])), None
    if linear.size(-1) > (width := _MAX_HEAD_FEATURES if is_head else _NUM_FEATURES):
        projection = projection_for(linear, width, generator)
        linear = linear @ projection
    linear_units = Standardized(linear, by_column=is_head and linear.size(-1) <= MAX_TABLE_WIDTH)

    # Learned features can be blind to what is new in a row, so distances are taken in x wherever it has any.
    columns, input_units = linear, None
    if not is_head and isinstance(sample[0], Tensor) and sample[0].is_floating_point():
        columns = torch.cat(sample).to(linear.dtype)  # type: ignore[arg-type]
        input_units = Standardized(columns, by_column=columns.size(-1) <= MAX_TABLE_WIDTH)
    fourier, signal = _matern_features((input_units or linear_units)(columns), targets, generator)
    features = RefinedFeatures(network, tangent, projection, linear_units, input_units, fourier)
    return features, Layout(linear.size(-1) + 1, fourier.out_features, signal)


def _first_row(x: Inputs) -> Inputs:
    return select_rows(x, Tensor.narrow, 0, 1)


def _matern_features(x: Tensor, y: Tensor, generator: torch.Generator) -> tuple[FourierFeatures, float]:
    """Return features of unit variance for standardised columns, and the :class:`Layout`'s ``signal``."""
    if x.size(-1) > MAX_TABLE_WIDTH:
        options = {"lengthscale": x.size(-1) ** 0.5, "device": x.device, "dtype": x.dtype, "generator": generator}
        features, signal = FourierFeatures(x.size(-1), _NUM_FEATURES, **options), 0.0
    else:
        if y.size(-1) > MAX_KERNEL_TARGETS:  # Random blends hold every class, where a few columns would not.
            y = y @ fill_normal(y.new_empty(y.size(-1), MAX_KERNEL_TARGETS), generator)
        y = Standardized(y, by_column=True)(y)
        kernel = fit_kernel(x, y, y.new_ones(len(y)), generator)
        features = kernel.features(_NUM_FEATURES, like=x, generator=generator)
        outputscale = features(x[:1]).square().sum()
        features.amplitude /= outputscale.sqrt()
        signal = min(outputscale.item(), 1.0) * min(1.0, _WELL_COVERED_WIDTH / x.size(-1)) ** 2
    draws = fill_normal(x.new_empty(len(features.frequency), _DEGREES_OF_FREEDOM), generator)
    features.frequency *= _SHORTENING * draws.square().mean(-1, keepdim=True).rsqrt()
    return features, signal
