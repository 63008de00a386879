"""How unlike the training rows a row is.

score(x) = min ‖x - c‖ / q over the centres c of k-means, where q is that distance's 95% quantile on held-out rows.
"""

import torch
from torch import Tensor, nn

from .._utils.checks import check_count, check_width
from .._utils.memory import CHUNK_ROWS
from .._utils.privacy import GRID_STEP, MIN_CELL
from .._utils.random import permutation

# The part of ordinary new rows whose score is under 1.
_ORDINARY_SHARE = 0.95
# This part of the rows is held out at a time, until there are enough to measure that quantile.
_HELD_OUT_SHARE, _ENOUGH_HELD_OUT = 0.2, 400
# Of k-means. The centres need only cover the rows, not converge.
_NUM_ROUNDS = 3
# More rows than this for each centre would hardly move it.
_MAX_ROWS_PER_CENTER = 20
# Where most rows repeat, the unit of distance is this part of their spread, and not zero.
_MIN_UNIT = 0.01


class NoveltyScorer(nn.Module):
    """Scores a row by its distance to the nearest of many small clusters of training rows.

    About 5% of new rows that are like the training rows score above 1. A score of 2 is twice as far away as that. It
    takes any features in which Euclidean distance makes sense, such as embeddings or standardised columns. It keeps the
    clusters' centres, each the mean of five or more distinct rows, and rounded.

    Args:
        in_features: The width D.
        num_centers: The most clusters. With more, the score comes closer to a nearest neighbour's.

    Shape:
        - Input: ``(..., N, D)``.
        - Output: ``(..., N)``.

    Example:
        >>> scorer = NoveltyScorer(2).fit(torch.randn(500, 2))
        >>> (scorer(torch.tensor([[0.0, 0.0], [6.0, 6.0]])) > 1).tolist()
        [False, True]
    """

    origin: Tensor
    centers: Tensor
    unit: Tensor

    def __init__(self, in_features: int, num_centers: int = 1024) -> None:
        super().__init__()
        check_count("in_features", in_features)
        check_count("num_centers", num_centers)
        self.in_features, self.num_centers = in_features, num_centers
        self.register_buffer("origin", torch.zeros(in_features))
        self.register_buffer("centers", torch.zeros(num_centers, in_features))
        self.register_buffer("unit", torch.tensor(torch.nan))

    @torch.no_grad()
    def fit(self, features: Tensor, *, generator: torch.Generator | None = None) -> "NoveltyScorer":
        """Cluster two or more rows ``(N, D)``, take on their device and dtype, and return this scorer."""
        check_width(features, self.in_features)
        if features.dim() != 2 or len(features) < 2 or not features.is_floating_point():
            raise ValueError(
                f"features must be two or more rows of floats, got {features.dtype} {tuple(features.shape)}."
            )
        if not features.isfinite().all():
            raise ValueError(f"features holds NaN or infinity at row {(~features.isfinite()).nonzero()[0, 0].item()}.")
        order = permutation(len(features), features.device, generator)
        rows = features[order[: _MAX_ROWS_PER_CENTER * self.num_centers]]
        rows = rows.unique(dim=0)
        rows = rows[permutation(len(rows), rows.device, generator)].repeat(1 + (len(rows) == 1), 1)
        origin, step = rows.mean(0), 2 * GRID_STEP * rows.std(0).clamp_min(torch.finfo(rows.dtype).tiny)
        rows = rows - origin  # Distances by inner products would lose their precision far from zero.

        # The unit comes from rows that had no part in the clusters. They join afterwards.
        size, distances = max(1, round(_HELD_OUT_SHARE * len(rows))), []
        for start in range(0, min(len(rows), _ENOUGH_HELD_OUT), size):
            held_out, others = rows.roll(-start, 0).tensor_split([size])
            centers = others[: min(self.num_centers, max(1, len(others) // MIN_CELL))]
            for _ in range(_NUM_ROUNDS):
                centers, _ = cluster_means(others, centers)
            distances.append(_nearest(held_out, (centers / step).round() * step)[0])
        unit = torch.cat(distances).quantile(_ORDINARY_SHARE)
        # Rows that differ may still be one person's, whose traits a mean would give exactly.
        centers = (cluster_means(rows, centers)[0] / step).round() * step

        self.origin = origin
        # Repeats keep the shape that a state dict must have. Float32 is precise enough, and halves a file.
        self.centers = centers[torch.arange(self.num_centers, device=rows.device) % len(centers)].float().to(rows.dtype)
        spread = rows.square().sum(-1).mean().sqrt()
        self.unit = torch.maximum(unit, _MIN_UNIT * spread).clamp_min(torch.finfo(rows.dtype).eps)
        return self

    def forward(self, features: Tensor) -> Tensor:
        """Return the scores. Before :meth:`fit` they are NaN."""
        check_width(features, self.in_features)
        return _distance_and_index(features - self.origin, self.centers)[0] / self.unit


def _distance_and_index(rows: Tensor, centers: Tensor) -> tuple[Tensor, Tensor]:
    squares, indices = (centers.square().sum(-1) - 2 * rows @ centers.mT).min(-1)
    return (squares + rows.square().sum(-1)).clamp_min(0).sqrt(), indices


def _nearest(rows: Tensor, centers: Tensor) -> tuple[Tensor, Tensor]:
    distances, indices = zip(*(_distance_and_index(chunk, centers) for chunk in rows.split(CHUNK_ROWS)), strict=True)
    return torch.cat(distances), torch.cat(indices)


def cluster_means(rows: Tensor, centers: Tensor) -> tuple[Tensor, Tensor]:
    """Take a step of k-means, and return the means and each row's cluster.

    The smaller half of the clusters with too few rows give them up, until there are none.
    """
    while True:
        indices = _nearest(rows, centers)[1]
        counts = indices.bincount(minlength=len(centers))
        num_small = int((counts < min(MIN_CELL, len(rows))).sum())
        if not num_small:
            return torch.zeros_like(centers).index_add(0, indices, rows) / counts[:, None], indices
        centers = centers[counts.argsort(stable=True)[(num_small + 1) // 2 :]]
