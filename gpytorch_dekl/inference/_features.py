"""Choosing the features of a refined model."""

from typing import NamedTuple

import torch
from torch import Tensor

from .._utils.checks import check_computed
from .._utils.inputs import Inputs, leaves
from .._utils.layouts import Joined, RowsFirst
from .._utils.random import fill_normal
from ..learners import MAX_TABLE_WIDTH, FourierFeatures, Remoteness, Standardized, projection_for
from ..models import MAX_KERNEL_TARGETS, fit_kernel
from ._functions import Trained
from ._layers import choose_tangent
from ._network import RefinedFeatures

# Of the tangent and of the Fourier block. The posterior costs the cube of their sum.
_NUM_FEATURES = 512
# A head keeps its features as they are up to this many, which is the width of most pretrained networks.
_MAX_HEAD_FEATURES = 2048
# In more columns than this the random features are too few to stand for a GP, and would overfit at its variance.
_WELL_COVERED_WIDTH = 12
# The frequencies follow Student's t, which makes the kernel a Matérn 5/2. An RBF is too sure of what a gap holds.
# A task that is unlike the others may vary faster than they do, so the kernel of tasks is rougher.
_DEGREES_OF_FREEDOM, _DEGREES_FOR_TASKS = 5, 2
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
    trained: Trained,
    sample: list[Inputs],
    targets: Tensor,
    generator: torch.Generator,
    *,
    for_labels: bool,
) -> tuple[RefinedFeatures, Layout]:
    """Take pieces of a sample of rows, and numbers ``(N, T)`` that stand for their targets."""
    first, is_head = sample[0], trained.features is not None
    features = RefinedFeatures(trained, {RowsFirst: "rows", Joined: "joined"}.get(type(first), "columns"))
    if not is_head:
        features.tangent, features.chunk_rows = choose_tangent(trained, sample, generator)
    linear = check_computed(torch.cat([features.linear_block(x)[0] for x in sample]))
    if linear.size(-1) > (width := _MAX_HEAD_FEATURES if is_head else _NUM_FEATURES):
        scale = Standardized.of_columns(linear).scale if is_head else linear.new_ones(1)
        features.projection = projection_for(linear / scale, width, generator) / scale[:, None]
        linear = linear @ features.projection
    has_columns = is_head and features.projection is None
    features.linear_units = Standardized.of_columns(linear) if has_columns else Standardized(linear, by_column=False)

    is_numeric = isinstance(first, Tensor) and first.is_floating_point()
    is_table = is_numeric and leaves(first)[0].size(-1) <= MAX_TABLE_WIDTH
    # A frozen trunk on a table may have trained on these very rows. One on images or text is taken for pretrained.
    is_flattered = not is_head or (is_table and any(True for _ in features.trained.parameters()))
    # Learned features can be blind to what is new in a row, so distances are taken in x wherever it has columns.
    columns = linear
    if is_flattered and is_numeric:
        columns = torch.cat(sample).to(linear.dtype)  # type: ignore[arg-type]
        features.input_units = Standardized.of_columns(columns)
    columns = (features.input_units or features.linear_units)(columns)
    features.fourier, signal = matern_features(columns, targets, generator)
    features.remoteness = Remoteness.of(columns, features.fourier) if for_labels else None
    num_scales = columns.size(-1) if signal else 0
    return features, Layout(linear.size(-1) + 1, features.fourier.out_features, signal, num_scales, is_flattered)


def remote_weight(labels: Tensor, num_outputs: int | None) -> Tensor:
    """Return the mean ``(T, 1)`` of a :class:`Remoteness`'s weight, whose deviation is 1, that leads to the base rates.

    A categorical likelihood holds those itself. A probit gives Φ(mean / deviation) once both are large.
    """
    if num_outputs is not None:
        return labels.new_zeros(num_outputs, 1, dtype=torch.float64)
    return torch.special.ndtri((labels.double().sum() + 0.5) / (len(labels) + 1)).view(1, 1)


def matern_features(
    x: Tensor, y: Tensor, generator: torch.Generator, *, tasks: Tensor | None = None
) -> tuple[FourierFeatures, float]:
    """Return features of unit variance for standardised columns, and the :class:`Layout`'s ``signal``."""
    if x.size(-1) > MAX_TABLE_WIDTH:
        options = {"lengthscale": x.size(-1) ** 0.5, "device": x.device, "dtype": x.dtype, "generator": generator}
        features, signal = FourierFeatures(x.size(-1), _NUM_FEATURES, **options), 0.0
    else:
        if y.size(-1) > MAX_KERNEL_TARGETS:  # Random blends hold every class, where a few columns would not.
            y = y @ fill_normal(y.new_empty(y.size(-1), MAX_KERNEL_TARGETS), generator)
        y = Standardized(y, by_column=True)(y)
        kernel = fit_kernel(x, y, y.new_ones(len(y)), generator, tasks=tasks)
        features = kernel.features(_NUM_FEATURES, like=x, generator=generator)
        outputscale = features(x[:1]).square().sum()
        features.amplitude /= outputscale.sqrt()
        signal = min(outputscale.item(), 1.0) * min(1.0, _WELL_COVERED_WIDTH / x.size(-1)) ** 2
    draws = fill_normal(
        x.new_empty(len(features.frequency), _DEGREES_OF_FREEDOM if tasks is None else _DEGREES_FOR_TASKS), generator
    )
    shortening = _SHORTENING ** (min(1.0, _FINE_WIDTH / x.size(-1)) ** 2) if signal else _SHORTENING
    features.frequency *= shortening * draws.square().mean(-1, keepdim=True).rsqrt()
    return features, signal
