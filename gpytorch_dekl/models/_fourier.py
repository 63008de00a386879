"""The distance-aware block: a finite stand-in for an RBF GP."""

import math
from itertools import product
from typing import NamedTuple

import torch
from torch import Tensor, nn

from .._utils.checks import check_positive
from .._utils.minimize import minimize
from .._utils.rows import check_inputs, check_rows, check_same_dtype
from .._weights import FullRank, Gram, Spectrum
from ..learners import FourierFeatures
from ._dekl import DEKL, from_weights
from ._rbf import LEAST_NOISE, gp_evidence, rbf, sample_for_kernel

# Each target that shapes the kernel costs a Cholesky factor in every step.
MAX_KERNEL_TARGETS = 8
# Weak log-normal priors, which decide only where there are few rows.
_PRIOR_STDDEV, _PRIOR_LOG_NOISE = 1.5, -4.0
# Length scales in prior deviations, and the noise's part of the variance. The fit goes on from the best pair: from a
# fixed one, wiggles would pass for noise or noise for wiggles.
_STARTS = tuple(product((0, -1, -2), (0.08, 0.6)))


@torch.inference_mode(False)
def fit_fourier(
    x: Tensor,
    y: Tensor,
    *,
    num_features: int = 512,
    precision: Tensor | None = None,
    generator: torch.Generator | None = None,
) -> tuple[DEKL, Tensor]:
    """Return the exact posterior over :class:`FourierFeatures` whose scales maximise the evidence.

    Its variance grows with the distance from the data. :func:`merge` it with a trained model to give that model the
    same property. The length scales, the output scale and the noise come from an RBF GP on at most 1,000 random rows.

    Args:
        x: Standardised inputs, ``(N, D)``.
        y: Standardised targets, ``(N,)`` or ``(N, T)``. Several targets share the kernel.
        num_features: The number of Fourier features.
        precision: Positive numbers ``(N,)``. They are scaled to average 1, and each divides its row's noise.
        generator: The source of the random rows and frequencies. The default is torch's own.

    Returns:
        The model, and its noise variance: a scalar, or ``(T,)``.

    Example:
        >>> x = torch.linspace(-1, 1, 50).unsqueeze(-1)
        >>> model, noise = fit_fourier(x, (3 * x[:, 0]).sin())
        >>> near, far = model(torch.tensor([[0.0], [10.0]])).stddev
        >>> bool(far > 100 * near)
        True
    """
    x = check_inputs(x)
    if not x.is_floating_point():
        raise TypeError(f"x is {x.dtype}. Standardise it, in a floating-point dtype.")
    if x.dim() != 2:
        raise ValueError(f"fit_fourier takes one data set, so x must be (N, D); got {tuple(x.shape)}.")
    num_outputs = y.size(-1) if isinstance(y, Tensor) and y.dim() > 1 and y.size(-1) > 1 else None
    check_same_dtype(x, y)
    y = check_rows(x, y, num_targets=num_outputs, allow_nan=False).y
    precision = x.new_ones(1) if precision is None else check_positive("precision", precision, len(x))
    precision = (precision / precision.mean()).to(x.device, torch.float64).expand(len(x))
    kernel = fit_kernel(x, y.reshape(len(x), -1), precision, generator)
    network, noise = kernel.features(num_features, like=x, generator=generator), kernel.noise
    return posterior_on(network, x, y, (noise / precision[:, None]).view(y.shape)), noise.squeeze(0).to(x.dtype)


def posterior_on(network: nn.Module, x: Tensor, y: Tensor, noise: Tensor) -> DEKL:
    """Return the exact posterior over fixed features, for targets and noise variances ``(N,)`` or ``(N, T)``."""
    prior = FullRank.standard(network(x[:1]).size(-1), like=x, batch_shape=y.shape[1:])
    model = from_weights(network, prior, num_outputs=y.size(-1) if y.dim() > 1 else None).eval()
    return model.condition(x, y, noise=noise)


class FittedKernel(NamedTuple):
    """The length scales ``(D,)`` and the output scale of an RBF kernel, and the noise variances ``(T,)``."""

    lengthscale: Tensor
    outputscale: Tensor
    noise: Tensor

    def features(self, num_features: int, *, like: Tensor, generator: torch.Generator | None) -> FourierFeatures:
        """Draw its features, on the device and in the dtype of ``like``."""
        return FourierFeatures(
            len(self.lengthscale),
            num_features,
            lengthscale=self.lengthscale,
            outputscale=self.outputscale.item(),
            device=like.device,
            dtype=like.dtype,
            generator=generator,
        )


def fit_kernel(
    x: Tensor, y: Tensor, precision: Tensor, generator: torch.Generator | None, *, tasks: Tensor | None = None
) -> FittedKernel:
    """Fit checked rows with targets ``(N, T)``. Rows of different ``tasks`` ``(N,)`` are of independent functions."""
    # The cubic cost of the subset stays a small part of the linear cost of training.
    size = min(250 + len(x) // 30, 1000)
    tasks = x.new_zeros(len(x)) if tasks is None else tasks
    x, y, precision, tasks = sample_for_kernel(x, y, precision[:, None], tasks[:, None], size=size, generator=generator)
    chosen = y[:, :: math.ceil(y.size(-1) / MAX_KERNEL_TARGETS)]
    kernel = FittedKernel(*_maximize_evidence(x, chosen, precision, tasks == tasks.mT))
    return kernel if y.size(-1) <= MAX_KERNEL_TARGETS else kernel._replace(noise=_best_noise(kernel, x, y, precision))


def _best_noise(kernel: FittedKernel, x: Tensor, y: Tensor, precision: Tensor) -> Tensor:
    """Return each target's most probable noise on a grid. One eigendecomposition serves them all."""
    # The columns of a root of the kernel's matrix are features with that kernel. The least noise keeps it definite.
    least = LEAST_NOISE * kernel.outputscale
    features = torch.linalg.cholesky(rbf(x / kernel.lengthscale, kernel.outputscale) + (least / precision[:, 0]).diag())
    grid = torch.logspace(math.log10(least), 1, 100).to(x)[:, None]
    evidence = Spectrum(Gram.of(features, y, precision[:, 0])).log_evidence(penalty=grid, noise=grid)
    return least + grid[evidence.argmax(0), 0]


def _maximize_evidence(x: Tensor, y: Tensor, precision: Tensor, are_related: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Return the most probable length scales ``(D,)``, output scale and noise ``(T,)`` of an RBF GP."""
    sizes = [x.size(-1), 1, y.size(-1)]

    def scales(raw: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        lengthscale, outputscale, noise = (_PRIOR_STDDEV * raw).exp().split(sizes)
        noise = noise * math.exp(_PRIOR_LOG_NOISE) + LEAST_NOISE * outputscale
        return lengthscale * math.sqrt(x.size(-1)), outputscale, noise  # Distances grow as √D.

    def loss(raw: Tensor) -> Tensor:
        lengthscale, outputscale, noise = scales(raw)
        evidence = gp_evidence(are_related * rbf(x / lengthscale, outputscale), y, noise / precision)
        return (0.5 * raw.square().sum() - evidence.sum()) / y.numel()

    def start(lengthscale: float, noise: float) -> Tensor:
        """Signal and noise share a variance of 1. Otherwise a start could lose for their sum alone."""
        raw = lengthscale, math.log(1 - noise) / _PRIOR_STDDEV, (math.log(noise) - _PRIOR_LOG_NOISE) / _PRIOR_STDDEV
        return torch.cat([x.new_full((size,), value) for size, value in zip(sizes, raw, strict=True)])

    starts = [start(*pair) for pair in _STARTS]
    return scales(minimize(loss, min(starts, key=lambda raw: loss(raw).item()), bound=5.0, max_steps=30))
