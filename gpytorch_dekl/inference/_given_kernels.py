"""The kernel of a refinement's block, where the user has given one or the model has terms of its own.

    k = k₀(x, x') + Σ kᵢ(zᵢ, z'ᵢ)

k₀ is the user's kernel, or else a Matérn. Each kᵢ is a term of the model's kernel that has no network, such as a trend
or a season, and zᵢ is what the model gives that term to read.
"""

from collections.abc import Callable, Collection, Sequence
from functools import partial
from typing import Any

import torch
from gpytorch.constraints import GreaterThan
from gpytorch.kernels import (
    AdditiveKernel,
    Kernel,
    MaternKernel,
    PeriodicKernel,
    ScaleKernel,
    SpectralMixtureKernel,
)
from torch import Tensor, nn

from .._files import build_kernel, describe_kernel
from .._gpytorch.kernels import KernelSum, Term, centred, gram, kernels_within
from .._utils.inputs import Inputs
from .._utils.modes import independent_copy
from .._utils.random import seeded
from .._utils.scales import are_close, extremes, moments
from ..learners import FourierFeatures, RowTraced
from ..models import KernelFeatures

# On this many rows a kernel is checked and measured.
_CHECKED_ROWS = 100


def check_kernel(kernel: Any) -> None:
    """Refuse what is not one GPyTorch kernel of one output."""
    if not isinstance(kernel, Kernel):
        raise TypeError(f"kernel must be a GPyTorch kernel, such as PeriodicKernel(); got {kernel!r}.")
    if kernel.batch_shape or kernel.num_outputs_per_input(None, None) != 1:
        raise ValueError("All outputs share the kernel, so pass one with no batch_shape and no tasks.")


def check_columns(kernel: Kernel, x: Inputs) -> None:
    """Refuse inputs that the kernel cannot read."""
    if not isinstance(x, Tensor):
        raise TypeError("kernel= reads x as one tensor (N, D). Pass x in that shape, and let the network reshape it.")
    fault = f"x has {x.size(-1)} column(s), which does not suit the kernel's active_dims or ard_num_dims."
    if any(
        part.active_dims.max() >= x.size(-1)
        for part in kernel.modules()
        if getattr(part, "active_dims", None) is not None
    ):
        raise ValueError(fault)
    for part, columns in kernels_within(AdditiveKernel(kernel), x):
        if part.ard_num_dims not in (None, columns.size(-1)):
            raise ValueError(fault)


def block_kernel(given: Kernel | None, width: int, terms: Sequence[Term], free: Collection[nn.Parameter]) -> KernelSum:
    """Return copies of the kernels as one. k₀ reads ``width`` columns, and of the terms only the ``free`` may move."""
    first = ScaleKernel(MaternKernel(2.5, ard_num_dims=width)) if given is None else independent_copy(given)
    kernels = [AdditiveKernel(first)]  # A sum selects its terms' active columns.
    for term in terms:
        kernels.append(independent_copy(original := term.covariance.kernel))
        for own, copied in zip(original.parameters(), kernels[-1].parameters(), strict=True):
            copied.requires_grad_(own in free)
    kernel = KernelSum(kernels, [width, *(term.columns.size(-1) for term in terms)]).double().eval()
    for index, term in enumerate(terms, 1):
        kernel.scales[index] = float(torch.as_tensor(term.scale).mean())
    return kernel


@torch.no_grad()
def start_kernel(kernel: KernelSum, x: Tensor, y: Tensor) -> list[Tensor]:
    """Give a first value from the rows to each parameter that has none, and scale the kernel to a variance of 1.

    A raw value of zero is GPyTorch's start, which is in no units. Return the length scales among those.
    """
    lengthscales, columns = [], x.split(kernel.widths, -1)
    for part, own in (pair for each in zip(kernel.kernels, columns, strict=True) for pair in kernels_within(*each)):
        # The length scale of a periodic kernel is a part of its period.
        if _is_unset(part, "lengthscale") and not isinstance(part, PeriodicKernel):
            spread = moments(own)[1].masked_fill(are_close(*extremes(own)), 0)
            by_column = own.size(-1) ** 0.5 * spread if part.lengthscale.numel() > 1 else spread.norm()
            _set(part, "lengthscale", by_column.masked_fill(by_column == 0, 1))
            lengthscales.append(part.raw_lengthscale)
        if isinstance(part, SpectralMixtureKernel) and _is_unset(part, "mixture_means"):
            with seeded(0, x.device):
                part.initialize_from_data(own, y[:, 0])
        for name in ("variance", "outputscale"):
            if _is_unset(part, name):
                _set(part, name, getattr(part, name) / _variation(partial(gram, part), own))
    terms = zip(kernel.kernels, columns, strict=True)
    variances = torch.stack([_variation(partial(gram, term), own) for term, own in terms])
    # The model's own terms keep their proportions, and together start level with k₀.
    variances = variances * kernel.scales
    kernel.scales[0] /= variances[0]
    kernel.scales[1:] /= variances[1:].sum()
    normalize(kernel, x)
    return lengthscales


def normalize(kernel: KernelSum, x: Tensor) -> Tensor:
    """Divide the kernel by the variance of its functions over some rows, and return that."""
    variance = _variation(kernel, x)
    kernel.scales /= variance
    return variance


def check_covariance(kernel: KernelSum, x: Tensor) -> None:
    """Refuse a kernel that does not give a covariance at these rows, before the passes that would use it."""
    covariance = kernel(x[:_CHECKED_ROWS], x[:_CHECKED_ROWS])
    if not covariance.isfinite().all():
        raise ValueError("The kernel gives NaN or infinity at these rows. Impute the columns that it reads.")
    if torch.linalg.eigvalsh(covariance)[0] < -1e-6 * covariance.trace():
        raise ValueError("The kernel is not positive semidefinite at these rows, so it is no covariance.")


def _variation(kernel: Callable[[Tensor, Tensor], Tensor], x: Tensor) -> Tensor:
    """Return the variance of the kernel's functions over some rows, or 1 if they are constant."""
    covariance = kernel(x[:_CHECKED_ROWS], x[:_CHECKED_ROWS])
    variance = centred(covariance).diagonal(dim1=-2, dim2=-1).mean()
    return variance.where(variance > _CHECKED_ROWS * torch.finfo(x.dtype).eps * covariance.amax(), 1)


def _is_unset(kernel: Kernel, name: str) -> bool:
    """Whether a parameter is free, is at GPyTorch's start, and has no prior or upper bound that chose its place."""
    raw = getattr(kernel, f"raw_{name}", None)
    if raw is None or not raw.requires_grad or raw.any():
        return False
    return isinstance(getattr(kernel, f"raw_{name}_constraint"), GreaterThan) and f"{name}_prior" not in kernel._priors


def _set(kernel: Kernel, name: str, value: Tensor) -> None:
    constraint = getattr(kernel, f"raw_{name}_constraint")
    getattr(kernel, f"raw_{name}").copy_(constraint.inverse_transform(constraint.lower_bound + value))


class GivenBlock(RowTraced):
    """The features of such a kernel. GPyTorch's read values in Python, so an export replays a record of them."""

    may_compare = True

    def __init__(self, features: KernelFeatures) -> None:
        super().__init__(features, features.landmarks)
        self.features = features

    def forward(self, x: Inputs) -> Tensor:
        """Map ``(..., N, D)`` to ``(..., N, F)``."""
        assert isinstance(x, Tensor)
        if self._is_exporting():
            return self._replay(x.double()).to(x.dtype)
        return self.features(x.flatten(0, -2)).unflatten(0, x.shape[:-1])

    @property
    def given(self) -> Kernel:
        """k₀."""
        kernel: Any = self.features.kernel
        return kernel.kernels[0].kernels[0]

    def describe(self) -> dict[str, Any]:
        """Return plain JSON. Its ``kernel`` is ``None`` if k₀ is of the user's own class."""
        kernel: Any = self.features.kernel
        return {
            "kernel": describe_kernel(self.given),
            "width": kernel.widths[0],
            "num_landmarks": self.features.num_landmarks,
            "num_spread": self.features.spread.out_features,
        }

    @classmethod
    def described(cls, description: dict[str, Any], given: Any, terms: Sequence[Term]) -> "GivenBlock":
        """Return a block that can load the state of the one that gave this description."""
        if description["kernel"] is not None:
            given = build_kernel(description["kernel"])
        elif not isinstance(given, Kernel):
            raise ValueError(
                "The state is that of a refinement with a kernel of your own class. Pass one like it to load_refined, "
                "as kernel=."
            )
        kernel = block_kernel(given, description["width"], terms, set()).cpu()
        spread = FourierFeatures(sum(kernel.widths), description["num_spread"], generator=torch.Generator())
        features = KernelFeatures(kernel, torch.ones(description["num_landmarks"], spread.in_features), spread)
        features.center = features.landmarks.new_zeros(features.num_landmarks)
        return cls(features)

    def _of_row(self, row: Any) -> Tensor:
        return self.features(row[None])[0]
