"""The kernel block: finitely many features that stand for a GPyTorch kernel.

For landmarks Z with k(Z, Z) = LLᵀ, the Nyström features are φ(x) = L⁻¹k(Z, x) (Williams and Seeger, 2001). They miss
the variance k(x, x) - |φ(x)|², which is all of it far from the landmarks. A few random features carry that part, so
that the features' variance is the kernel's everywhere.
"""

from collections.abc import Callable
from typing import Any, Self

import torch
from gpytorch.constraints import GreaterThan
from gpytorch.kernels import Kernel, MaternKernel
from linear_operator import to_dense
from torch import Tensor, nn
from torch.nn.functional import pad

from .._data.copies import first_copies
from .._gpytorch.kernels import KernelSum
from .._utils.privacy import GRID_STEP, MIN_CELL
from .._utils.random import fill_normal, fill_uniform, permutation
from .._utils.scales import moments
from ..learners import FourierFeatures, cluster_means

# Added to the diagonal of k(Z, Z). Saved features depend on it, so it never changes.
_JITTER = 1e-6
# A posterior costs the cube of the landmarks, and a prediction their square.
_MAX_LANDMARKS = 384
# The second half of the landmarks must cut the unexplained variance by this factor.
MIN_GAIN = 1.05
# A kernel of the user's may be as rough as Tanimoto's, which needs a landmark for every row. They are added in rounds
# that start with this many and double, up to that many.
_FIRST_ROWS, _MAX_ROWS = 64, 1024
# That many landmarks cannot follow a kernel that is finer than this part of a column's deviation.
_LEAST_LENGTHSCALE = 0.02


class Matern(MaternKernel):
    """The Matérn 5/2 kernel with a length scale for each of D standardised columns. They start at √D, as distances do.

    It is rough enough not to be sure of what a gap holds. Unlike its parent, it never reads a value from the device or
    looks at the other rows of a batch, so it exports.
    """

    def __init__(self, in_features: int) -> None:
        super().__init__(nu=2.5, ard_num_dims=in_features, lengthscale_constraint=GreaterThan(_LEAST_LENGTHSCALE))
        self.lengthscale = in_features**0.5

    def forward(self, x1: Tensor, x2: Tensor, diag: bool = False, **params: Any) -> Tensor:
        """Return k(x1, x2). Its diagonal is only given for x1 = x2."""
        if diag:
            return torch.ones_like(x1[..., 0])
        rate = 5**0.5 / self.lengthscale
        x1, x2 = rate * x1, rate * x2
        squares = (x1 * x1).sum(-1, keepdim=True) + (x2 * x2).sum(-1).unsqueeze(-2) - (2 * x1) @ x2.mT
        squares = squares.clamp(1e-30, 1e4)  # The root has no slope at 0, and the kernel has vanished long before 100.
        distance = squares.sqrt()
        return (1 + distance + squares / 3) * (-distance).exp()


class KernelFeatures(nn.Module):
    """Maps ``(..., N, D)`` to M Nyström features, followed by R that carry the variance which those miss.

    It stays in float64 whatever the model round it, because that variance is a small difference.

    Args:
        kernel: A fitted kernel, which this module takes over.
        landmarks: Z, ``(M, D)``.
        spread: Features with a variance of 1, over which the missed variance is spread.

    Attributes:
        exponent: The power to which the missed variance is taken where it is below 1. For a kernel of variance 1, that
            makes it smaller near the landmarks, and leaves it whole far from them.
        center: The mean of φ, if that is taken off. One constant feature then follows φ and gives the level, so a
            linear kernel need not pass through the origin of x.
    """

    landmarks: Tensor
    exponent: Tensor
    center: Tensor | None
    whitening: Tensor

    def __init__(self, kernel: Kernel | KernelSum, landmarks: Tensor, spread: FourierFeatures) -> None:
        super().__init__()
        self.kernel, self.spread = kernel.double(), spread.double()
        for owner in kernel.modules():  # As buffers they stay fixed, whatever trains the model round them.
            for name, parameter in list(owner.named_parameters(recurse=False)):
                delattr(owner, name)
                owner.register_buffer(name, parameter.detach())
        self.in_features, self.num_landmarks = landmarks.size(-1), len(landmarks)
        self.register_buffer("landmarks", landmarks.double())
        self.register_buffer("exponent", self.landmarks.new_ones(()))
        self.register_buffer("center", None)
        self.register_load_state_dict_post_hook(KernelFeatures._factorize)
        self._factorize()

    @property
    def out_features(self) -> int:
        """The number of all features."""
        return self.num_landmarks + (self.center is not None) + self.spread.out_features

    @classmethod
    def of_size(
        cls, kernel: Kernel, x: Tensor, num_landmarks: int, num_spread: int, generator: torch.Generator
    ) -> "KernelFeatures":
        """Return features that are most exact near a sample of float64 rows ``(N, D)``. R must be even."""
        lengthscale = kernel.lengthscale.detach()[0]
        landmarks = lengthscale * _landmarks(x / lengthscale, num_landmarks, generator)
        spread = fourier_features(kernel, num_spread, generator)
        spread.frequency *= 2  # What the landmarks miss varies faster than the kernel does.
        return cls(kernel, landmarks, spread)

    @classmethod
    def around(
        cls, kernel: Kernel, x: Tensor, noise: Tensor | float, generator: torch.Generator, min_gain: float = MIN_GAIN
    ) -> "KernelFeatures":
        """Return features as :meth:`of_size` does, but only as many as the targets' precision calls for.

        Args:
            kernel: k.
            x: The sample.
            noise: The targets', in units of the kernel's variance.
            generator: The source of all draws.
            min_gain: The factor by which twice the landmarks must cut the sum of the noise and the missed variance.
        """
        fewer, more = (
            cls.of_size(kernel, x, count, 2 * (count // 6), generator)
            for count in (_MAX_LANDMARKS // 2, _MAX_LANDMARKS)
        )
        with_fewer, with_more = (noise + each.nystrom(x)[1].mean() for each in (fewer, more))
        return more if with_fewer > min_gain * with_more else fewer

    @classmethod
    def of_any(
        cls, kernel: KernelSum, x: Tensor, noise: Tensor | float, generator: torch.Generator, *, keeps_rows: bool
    ) -> "KernelFeatures":
        """Return the features of a kernel whose functions vary by about 1, and whose length scales are not known.

        With ``keeps_rows``, the landmarks are rows of the sample x, as not every kernel makes sense between rows.
        """
        scale = moments(x)[1]
        if keeps_rows:
            landmarks = _pivots(kernel, x, noise, generator)
        else:
            landmarks = scale * _landmarks(x / scale, _MAX_LANDMARKS, generator)
        # What the landmarks miss varies over the distance between them, in the columns that the kernel reads.
        rate = _is_read(kernel, x) / scale
        points = (rate * landmarks).nan_to_num()
        gaps = torch.cdist(points, points).fill_diagonal_(torch.inf).amin(-1)
        spread = FourierFeatures(x.size(-1), 2 * (_MAX_LANDMARKS // 3), generator=generator).to(x)
        spread.frequency *= rate / gaps[gaps > 0].median().nan_to_num(1, posinf=1)
        block = cls(kernel, landmarks, spread)
        block.center = block.nystrom(x)[0].mean(0)
        return block

    def forward(self, x: Tensor) -> Tensor:
        """Compute the features, in the dtype of x."""
        rows = x.double()
        features, missed = self.nystrom(rows)
        stddev = missed.sqrt() * missed.clamp_max(1) ** ((self.exponent - 1) / 2)
        # A column that the kernel does not read may hold NaN.
        return torch.cat([features, stddev * self.spread(rows.nan_to_num())], dim=-1).to(x.dtype)

    def nystrom(self, x: Tensor) -> tuple[Tensor, Tensor]:
        """Return φ(x) ``(..., N, M)`` and the variance that it misses ``(..., N, 1)``, for float64 rows."""
        features, missed = _nystrom(self.kernel, self.landmarks, self.whitening, x)
        return features if self.center is None else pad(features - self.center, (0, 1), value=1), missed

    def _factorize(self, *_: object) -> None:
        """L⁻ᵀ would be most of a state, so it is computed again from that."""
        self.register_buffer("whitening", _whitening(self.kernel, self.landmarks), persistent=False)

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        """Follow a move to another device, but not to another dtype."""
        return super()._apply(lambda tensor: tensor.to(fn(tensor).device), recurse)


def fourier_features(kernel: Kernel, num_features: int, generator: torch.Generator | None) -> FourierFeatures:
    """Return the random features of an RBF kernel of variance 1 that has this kernel's length scales."""
    lengthscale = kernel.lengthscale.detach()[0]
    options: dict[str, Any] = {"device": lengthscale.device, "dtype": lengthscale.dtype, "generator": generator}
    return FourierFeatures(len(lengthscale), num_features, lengthscale=lengthscale, **options)


def _whitening(kernel: Kernel | KernelSum, landmarks: Tensor) -> Tensor:
    """Return L⁻ᵀ. A block that is about to load its state may have no valid one."""
    identity = torch.eye(len(landmarks)).to(landmarks)
    covariance = to_dense(kernel.forward(landmarks, landmarks))
    rounding = len(landmarks) * torch.finfo(covariance.dtype).eps * covariance  # A linear kernel may be huge.
    root = torch.linalg.cholesky_ex(covariance + (_JITTER + rounding) * identity).L
    return torch.linalg.solve_triangular(root.mT, identity, upper=True)


def _nystrom(kernel: Kernel | KernelSum, landmarks: Tensor, whitening: Tensor, x: Tensor) -> tuple[Tensor, Tensor]:
    features = to_dense(kernel.forward(x, landmarks)) @ whitening
    missed = kernel.forward(x, x, diag=True) - (features * features).sum(-1)
    return features, missed.unsqueeze(-1).clamp_min(_JITTER**2)


def _pivots(kernel: KernelSum, x: Tensor, noise: Tensor | float, generator: torch.Generator) -> Tensor:
    """Draw rows by the variance that the earlier ones miss, until that is small beside the noise.

    This is randomly pivoted Cholesky, in blocks (Chen, Epperly, Tropp and Webber, 2022).
    """
    x = x[first_copies(x.nan_to_num().unique(dim=0, return_inverse=True)[1])]
    is_chosen, missed = torch.zeros_like(x[:, 0], dtype=torch.bool), kernel(x, x, diag=True)
    count = min(_FIRST_ROWS, len(x))
    while True:
        priority = (missed / fill_uniform(torch.empty_like(missed), 0, 1, generator)).masked_fill(is_chosen, torch.inf)
        is_chosen = is_chosen.index_fill(0, priority.topk(count).indices, True)
        missed = _nystrom(kernel, x[is_chosen], _whitening(kernel, x[is_chosen]), x)[1][:, 0]
        if count == min(_MAX_ROWS, len(x)) or noise + missed.mean() < MIN_GAIN * noise:
            return x[is_chosen]
        count = min(2 * count, _MAX_ROWS, len(x))


def _is_read(kernel: KernelSum, x: Tensor) -> Tensor:
    """Return for each column whether the kernel changes when some rows swap their values of it."""
    x, is_column = x[:_FIRST_ROWS], torch.eye(x.size(-1), dtype=torch.bool, device=x.device)
    before = kernel(x, x, diag=True)
    return torch.stack([(kernel(x, x.roll(1, 0).where(own, x), diag=True) != before).any() for own in is_column])


def _landmarks(x: Tensor, count: int, generator: torch.Generator) -> Tensor:
    """Return points that follow the rows but are none of them: draws round the means of small clusters.

    The rows are in units of the length scales, so the clusters follow the columns that matter.
    """
    rows = x.unique(dim=0)
    rows = rows[permutation(len(rows), x.device, generator)]
    centers, cluster = cluster_means(rows, rows[: min(count, max(1, len(rows) // MIN_CELL))])
    covariance_root = torch.linalg.qr(rows - centers[cluster], mode="r").R / len(rows) ** 0.5
    offsets = fill_normal(x.new_empty(count, len(covariance_root)), generator) @ covariance_root
    offsets[: len(centers)] = 0
    # The rows of a cluster may be one person's, whose traits its mean would give exactly.
    blur = GRID_STEP * rows.std(0, correction=0).clamp_max(1) * fill_normal(torch.empty_like(offsets), generator)
    return centers[torch.arange(count, device=x.device) % len(centers)] + offsets + blur
