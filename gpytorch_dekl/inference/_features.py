"""Choosing the linear block of a refined model, and the columns that its kernel block reads.

The linear block is φ(x) = (J(x)·P - c) / s. J is the tangent or a head's features, and P shortens many of those.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from gpytorch.kernels import Kernel
from torch import Tensor, nn

from .._data.standardization import Standardized
from .._utils.checks import check_computed
from .._utils.inputs import Inputs, leaves
from .._utils.layouts import Joined, RowsFirst
from .._utils.random import fill_normal
from ..learners import Tangent, projection_for
from ._checks import check_tangent
from ._given_kernels import block_kernel, check_columns
from ._kernel_block import GivenKernel
from ._layers import choose_tangent
from ._network import RefinedFeatures
from ._trained import Trained

# Of the tangent. The posterior costs the cube of its features.
_NUM_FEATURES = 512
# A head keeps its features as they are up to this many, which is the width of most pretrained networks.
_MAX_HEAD_FEATURES = 2048
# The length of a token's random vector. Their sum keeps most of what a bag of a few dozen words says.
_TOKEN_WIDTH = 256


def may_have_learned(trained: Trained, x: Inputs) -> bool:
    """Whether the features may have learned from the rows. A frozen trunk of images or text is taken for pretrained."""
    if trained.features is None:
        return True
    has_parameters = any(True for _ in trained.features.parameters())
    has_convolutions = any(isinstance(layer, nn.modules.conv._ConvNd) for layer in trained.features.modules())
    return _is_table(x) and has_parameters and not has_convolutions


def choose_features(
    trained: Trained, sample: list[Inputs], kernel: Kernel | None, generator: torch.Generator
) -> tuple[RefinedFeatures, GivenKernel | None, Sequence[Any]]:
    """Take pieces of a sample of rows. The kernel block is still to be fitted, with any kernel that is returned.

    The last result is the trained function's outputs for each piece, ``(T, N)``. A head has none.
    """
    first, is_head = sample[0], trained.features is not None
    if kernel is not None:
        check_columns(kernel.to(leaves(first)[0].device), first)
    features = RefinedFeatures(trained, {RowsFirst: "rows", Joined: "joined"}.get(type(first), "columns"))
    features.reads_x = kernel is not None
    if not is_head:
        features.tangent, features.chunk_rows = choose_tangent(trained, sample, generator)
    pieces, outputs = zip(*map(features.tangent_or_head, sample), strict=True)
    linear = check_computed(torch.cat(pieces))
    if isinstance(features.tangent, Tangent):
        check_tangent(features.tangent, first, pieces[0])
    if linear.size(-1) > (width := _MAX_HEAD_FEATURES if is_head else _NUM_FEATURES):
        scale = Standardized.of_columns(linear).scale if is_head else linear.new_ones(1)
        features.projection = projection_for(linear / scale, width, generator) / scale[:, None]
        linear = linear @ features.projection
    has_columns = is_head and features.projection is None
    features.linear_units = Standardized.of_columns(linear) if has_columns else Standardized.with_one_scale(linear)
    # Learned features can miss what is new in a row, so distances are taken in x wherever it has columns.
    if may_have_learned(trained, first) and _is_table(first) and kernel is None:
        features.input_units = Standardized.of_columns(torch.cat(sample).to(linear.dtype), clamps=True)  # type: ignore[arg-type]
    terms = features.adopt_own_terms(first)
    if kernel is None and not terms:
        return features, None, outputs
    width = features.blocks(first)[1].size(-1) - sum(term.columns.size(-1) for term in terms)
    # Unless the user asks for it, rows become landmarks only if the trained function holds them anyway.
    keeps_rows = kernel is not None or getattr(trained.function, "rows", None) is not None
    return features, GivenKernel(block_kernel(kernel, width, terms, trained.free), keeps_rows), outputs


def raw_columns(sample: list[Inputs], like: Tensor, generator: torch.Generator) -> Callable[[Inputs], Tensor]:
    """Return a map from any inputs to a few hundred standardised columns, which owe nothing to a network.

    Numbers stand as they are, or if their shapes vary, as sums over their steps. Integers stand as a bag of tokens. Of
    rows that are joined in a batch, as graphs are, nothing stands.
    """
    shapes = zip(*([part.shape[1:] for part in leaves(x)] for x in sample), strict=True)
    are_alike = [len(set(of_part)) == 1 for of_part in shapes]
    rates = 100 * fill_normal(like.new_empty(_TOKEN_WIDTH), generator)

    def columns(x: Any) -> Tensor:
        if isinstance(x, Joined):
            return rates.new_zeros(len(x.keys), 1)
        parts: list[Any] = []
        for part, is_alike in zip(leaves(x), are_alike, strict=True):
            values = part.reshape(len(part), -1).to(rates)
            if not part.is_floating_point():  # The sine leaves out padding with zeros.
                values = sum((token[:, None] * rates).sin() for token in values.mT)
            elif not is_alike:
                values = values.view(len(part), -1, part.size(-1) if part.dim() == 3 else 1).sum(1)
            parts.append(values)
        return torch.cat(parts, dim=-1)

    table = torch.cat([columns(x) for x in sample])
    units = Standardized.of_columns(table)
    if table.size(-1) <= _TOKEN_WIDTH:
        return lambda x: units(columns(x))
    projection = projection_for(units(table), _TOKEN_WIDTH, generator) * (_TOKEN_WIDTH / table.size(-1)) ** 0.5
    return lambda x: units(columns(x)) @ projection


def _is_table(x: Inputs) -> bool:
    return isinstance(x, Tensor) and x.is_floating_point()
