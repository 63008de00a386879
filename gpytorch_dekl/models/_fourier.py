"""A finite stand-in for an RBF GP, to merge with other models by hand."""

import torch
from gpytorch.kernels import RBFKernel
from torch import Tensor

from .._data.rows import check_inputs, check_rows, check_same_dtype
from .._utils.checks import check_positive
from .._weights import FullRank
from ._dekl import DEKL, from_weights
from ._evidence import fit_kernel
from ._kernel_features import fourier_features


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
    targets = y.reshape(len(x), -1)

    kernel = rbf_kernel(x)
    signal, noise = fit_kernel(kernel, x, targets, precision[:, None].expand_as(targets), generator)
    network = fourier_features(kernel, num_features, generator).to(x.dtype)
    network.amplitude *= signal.sqrt()

    prior = FullRank.standard(num_features, like=x, batch_shape=y.shape[1:])
    model = from_weights(network, prior, num_outputs=num_outputs).eval()
    return model.condition(x, y, noise=(noise / precision[:, None]).view(y.shape)), noise.squeeze(0).to(x.dtype)


def rbf_kernel(x: Tensor) -> RBFKernel:
    """Return a float64 kernel for D standardised columns. Its length scales start at √D, as distances do."""
    kernel = RBFKernel(ard_num_dims=x.size(-1)).to(x.device, torch.float64)
    kernel.lengthscale = x.size(-1) ** 0.5
    return kernel
