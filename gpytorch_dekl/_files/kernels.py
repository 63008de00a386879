"""GPyTorch's stock kernels as plain data, from a closed list, so that a state dict can say which one it holds."""

from typing import Any

import torch
from gpytorch import kernels
from gpytorch.constraints import Positive

_KINDS = {
    kind.__name__: kind
    for kind in (
        *(kernels.AdditiveKernel, kernels.ProductKernel, kernels.ScaleKernel, kernels.ConstantKernel),
        *(kernels.RBFKernel, kernels.MaternKernel, kernels.RQKernel, kernels.PiecewisePolynomialKernel),
        *(kernels.PeriodicKernel, kernels.CosineKernel, kernels.SpectralMixtureKernel),
        *(kernels.LinearKernel, kernels.PolynomialKernel),
    )
}
_OPTIONS = ["ard_num_dims", "nu", "num_mixtures", "power", "q"]


def describe_kernel(kernel: kernels.Kernel) -> dict[str, Any] | None:
    """Return plain JSON, or ``None`` unless the kernel is made of stock ones alone."""
    parts = [describe_kernel(part) for part in _parts(kernel)]
    if _KINDS.get(type(kernel).__name__) is not type(kernel) or None in parts:
        return None
    return {
        "name": type(kernel).__name__,
        "options": {name: value for name in _OPTIONS if (value := getattr(kernel, name, None)) is not None},
        "active_dims": None if kernel.active_dims is None else kernel.active_dims.tolist(),
        "parts": parts,
    }


def build_kernel(description: dict[str, Any]) -> kernels.Kernel:
    """Return that float64 kernel with no priors and no constraints, so that its raw parameters are their values."""
    kernel = _KINDS[description["name"]](*map(build_kernel, description["parts"]), **description["options"])
    kernel.active_dims = None if description["active_dims"] is None else torch.tensor(description["active_dims"])
    for name, _ in kernel.named_parameters(recurse=False):
        kernel.register_constraint(name, Positive(transform=None))
    return kernel.double()


def as_described(kernel: kernels.Kernel) -> kernels.Kernel:
    """Return the same function in the form that :func:`build_kernel` gives, if it has a description."""
    description = describe_kernel(kernel)
    if description is None:
        return kernel
    plain = build_kernel(description)
    _copy_values(kernel, plain)
    return plain


def _parts(kernel: kernels.Kernel) -> list[kernels.Kernel]:
    return [kernel.base_kernel] if isinstance(kernel, kernels.ScaleKernel) else list(getattr(kernel, "kernels", ()))


def _copy_values(source: kernels.Kernel, target: kernels.Kernel) -> None:
    for name, parameter in target.named_parameters(recurse=False):
        parameter.data = getattr(source, name.removeprefix("raw_")).detach().to("cpu", copy=True)
    for pair in zip(_parts(source), _parts(target), strict=True):
        _copy_values(*pair)
