"""Numbers, missing values and categories as one vector."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from .._utils.checks import broadcast_batch_shapes, check_count, check_placement, check_shape, check_width
from .._utils.random import fill_normal
from ._periodic import PeriodicFeatures

# Small, so that a level starts as a typical one and its rows must earn any difference.
_INITIAL_STDDEV = 0.01


class MixedFeatures(nn.Module):
    """The first layer for a table of numbers and categories, either of which may be missing.

    The numbers pass through :class:`PeriodicFeatures`, with NaN as 0. Each level of a category has a trainable vector,
    and so has each number's absence. A row gets the sum of its vectors, so the width does not grow with the levels.

    Args:
        in_features: The input width D. The numbers should be standardised.
        num_levels: For each column of categories, its index and its number of levels L. It holds codes from 0 to L - 1.
            Any other value, such as -1 or NaN, gets the average of that column's vectors.
        embedding_size: The length E of the vectors.
        num_frequencies: The number of cosines K for each number.
        batch_shape: Holds one independent set of weights per entry.
        device: The device of the weights.
        dtype: The dtype of the weights.
        generator: The source of the random start. The default is torch's own.

    Attributes:
        out_features: E, and 1 + K for each column of numbers.

    Shape:
        - Input: ``(..., N, D)``, where ``...`` broadcasts with ``batch_shape``.
        - Output: ``(..., N, out_features)``, with the numbers first.

    Example:
        >>> mixed = MixedFeatures(3, {2: 1000})
        >>> kernel = DEKLKernel(nn.Sequential(mixed, MLPEnsemble(mixed.out_features)))
        >>> kernel(torch.tensor([[0.3, torch.nan, 999], [-1.2, 0.5, -1]])).shape
        torch.Size([2, 2])
    """

    _numbers: Tensor
    _categories: Tensor
    _sizes: Tensor
    _owners: Tensor

    def __init__(
        self,
        in_features: int,
        num_levels: Mapping[int, int] | None = None,
        *,
        embedding_size: int = 16,
        num_frequencies: int = 4,
        batch_shape: Sequence[int] | None = None,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
        generator: torch.Generator | None = None,
    ) -> None:
        super().__init__()
        check_count("in_features", in_features)
        self.num_levels = dict(num_levels or {})
        check_count("embedding_size", embedding_size, minimum=int(bool(self.num_levels)))
        for column, size in self.num_levels.items():
            if column not in range(in_features):
                raise ValueError(f"num_levels has the column {column!r}, but the columns are 0 to {in_features - 1}.")
            check_count(f"num_levels[{column}]", size)
        self.in_features, self.embedding_size, self.num_frequencies = in_features, embedding_size, num_frequencies
        self.batch_shape = check_shape("batch_shape", batch_shape)

        numbers = [column for column in range(in_features) if column not in self.num_levels]
        owners = [index for index, size in enumerate(self.num_levels.values()) for _ in range(size)]
        indices = {"_numbers": numbers, "_categories": [*self.num_levels], "_sizes": [*self.num_levels.values()]}
        for name, values in {**indices, "_owners": owners}.items():
            self.register_buffer(name, torch.tensor(values, dtype=torch.long, device=device), persistent=False)

        like: dict[str, Any] = {"device": device, "dtype": dtype}
        options = {"batch_shape": batch_shape, "generator": generator, **like}
        self.periodic = PeriodicFeatures(len(numbers), num_frequencies, **options) if numbers else None
        levels = fill_normal(torch.empty(*self.batch_shape, len(owners), embedding_size, **like), generator)
        self.level_vectors = nn.Parameter(_INITIAL_STDDEV * levels) if owners else None
        absences = torch.zeros(*self.batch_shape, len(numbers), embedding_size, **like)
        self.absence_vectors = nn.Parameter(absences) if absences.numel() else None
        self.out_features = len(numbers) * (1 + num_frequencies) + embedding_size

    def forward(self, x: Tensor) -> Tensor:
        """Compute the features."""
        check_width(x, self.in_features)
        check_placement(x, next(self.parameters()))
        numbers = x.index_select(-1, self._numbers) if self.num_levels else x
        parts = [] if self.periodic is None else [self.periodic(numbers.nan_to_num())]
        vectors = [] if self.absence_vectors is None else [numbers.isnan().to(x.dtype) @ self.absence_vectors]
        if self.level_vectors is not None:
            vectors.append(self._embed(x.index_select(-1, self._categories), self.level_vectors))
        if not vectors:
            return parts[0]
        return torch.cat([part.mT for part in (*parts, sum(vectors[1:], vectors[0]))], dim=-2).mT  # As MLPEnsemble's.

    def _embed(self, codes: Tensor, vectors: Tensor) -> Tensor:
        totals = vectors.new_zeros(*self.batch_shape, len(self._sizes), self.embedding_size)
        typical = totals.index_add(-2, self._owners, vectors) / self._sizes[:, None]
        table = torch.cat([vectors, typical], dim=-2)

        is_known = (codes >= 0) & (codes < self._sizes) & (codes == codes.round())
        first_level = self._sizes.cumsum(0) - self._sizes
        typical_level = len(self._owners) + torch.arange(len(self._sizes), device=codes.device)
        indices = torch.where(is_known, first_level + codes.nan_to_num().long(), typical_level)
        if self.batch_shape:
            broadcast_batch_shapes(x=codes.shape[:-2], network=self.batch_shape)
            members = torch.arange(self.batch_shape.numel(), device=codes.device).view(*self.batch_shape, 1, 1)
            indices = indices + members * table.size(-2)
        rows = table.flatten(0, -2).index_select(0, indices.flatten())
        return rows.unflatten(0, indices.shape).sum(-2)
