"""Choosing the features of a refined model."""

from typing import NamedTuple

import torch
from torch import Tensor

from .._utils.checks import check_computed
from .._utils.inputs import Inputs, leaves, select_rows
from .._utils.random import fill_normal
from ..learners import MAX_TABLE_WIDTH, FourierFeatures, Remoteness, Standardized, Tangent, projection_for
from ..models import MAX_KERNEL_TARGETS, fit_kernel
from ._functions import Trained
from ._network import RefinedFeatures

# Of the tangent and of the Fourier block. The posterior costs the cube of their sum.
_NUM_FEATURES = 512
# A head keeps its features as they are up to this many, which is the width of most pretrained networks.
_MAX_HEAD_FEATURES = 2048
# In more columns than this the random features are too few to stand for a GP, and would overfit at its variance.
_WELL_COVERED_WIDTH = 12
# The frequencies follow Student's t, which makes the kernel a Matérn 5/2. An RBF is too sure of what a gap holds.
_DEGREES_OF_FREEDOM = 5
# The linear block takes the broad shape, and leaves finer detail. With a GP's own length scales, gaps look too sure.
# That fades above this many columns, where finer detail would take more features than there are.
_SHORTENING, _FINE_WIDTH = 1.6, 6


class Layout(NamedTuple):
    """The two blocks.

    Attributes:
        num_linear: The size of the linear block, whose last feature is a constant.
        num_fourier: The size of the Fourier block.
        signal: The variance in the standardised targets that the Fourier block can answer for.
        num_scales: How many of its length scales were fitted to the targets.
        is_flattered: Whether the linear block may have learned from the rows.
    """

    num_linear: int
    num_fourier: int
    signal: float
    num_scales: int
    is_flattered: bool

    def spread(self, linear: float, fourier: float) -> Tensor:
        """Return one float64 value for each feature."""
        return torch.tensor([linear] * self.num_linear + [fourier] * self.num_fourier, dtype=torch.float64)


def choose_features(
    trained: Trained, sample: list[Inputs], targets: Tensor, generator: torch.Generator, *, for_labels: bool
) -> tuple[RefinedFeatures, Layout]:
    """Take pieces of a sample of rows, and numbers ``(N, T)`` that stand for their targets."""
    is_head, network = trained.features is not None, trained.features or trained.function
    tangent = None if is_head else Tangent(network, trained.names, _first_row(sample[0]), generator)
    linear, projection = check_computed(torch.cat([(tangent or network)(x) for x in sample])), None
    if linear.size(-1) > (width := _MAX_HEAD_FEATURES if is_head else _NUM_FEATURES):
        scale = Standardized.of_columns(linear).scale if is_head else linear.new_ones(1)
        projection = projection_for(linear / scale, width, generator) / scale[:, None]
        linear = linear @ projection
    has_columns = is_head and projection is None
    linear_units = Standardized.of_columns(linear) if has_columns else Standardized(linear, by_column=False)

    is_numeric = isinstance(sample[0], Tensor) and sample[0].is_floating_point()
    is_table = is_numeric and leaves(sample[0])[0].size(-1) <= MAX_TABLE_WIDTH
    # A frozen trunk on a table may have trained on these very rows. One on images or text is taken for pretrained.
    is_flattered = not is_head or (is_table and any(True for _ in network.parameters()))
    # Learned features can be blind to what is new in a row, so distances are taken in x wherever it has any.
    columns, input_units = linear, None
    if is_flattered and is_numeric:
        columns = torch.cat(sample).to(linear.dtype)  # type: ignore[arg-type]
        input_units = Standardized.of_columns(columns)
    columns = (input_units or linear_units)(columns)
    fourier, signal = _matern_features(columns, targets, generator)
    remoteness = Remoteness.of(columns, fourier) if for_labels else None
    features = RefinedFeatures(network, tangent, projection, linear_units, input_units, fourier, remoteness)
    num_scales = columns.size(-1) if signal else 0
    return features, Layout(linear.size(-1) + 1, fourier.out_features, signal, num_scales, is_flattered)


def remote_weight(labels: Tensor, num_outputs: int | None) -> Tensor:
    """Return the mean ``(T, 1)`` of a :class:`Remoteness`'s weight, whose deviation is 1, that leads to the base rates.

    A categorical likelihood holds those itself. A probit gives Φ(mean / deviation) once both are large.
    """
    if num_outputs is not None:
        return labels.new_zeros(num_outputs, 1, dtype=torch.float64)
    return torch.special.ndtri((labels.double().sum() + 0.5) / (len(labels) + 1)).view(1, 1)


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
    shortening = _SHORTENING ** (min(1.0, _FINE_WIDTH / x.size(-1)) ** 2) if signal else _SHORTENING
    features.frequency *= shortening * draws.square().mean(-1, keepdim=True).rsqrt()
    return features, signal
