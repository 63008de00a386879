"""GPyTorch's kernels as sums of terms, and as plain tensors."""

import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import torch
from gpytorch.kernels import AdditiveKernel, Kernel, MultitaskKernel, ProductKernel, ScaleKernel
from gpytorch.lazy import LazyEvaluatedKernelTensor
from linear_operator import to_dense
from linear_operator.operators import (
    BlockLinearOperator,
    KroneckerProductLinearOperator,
    LinearOperator,
    SumLinearOperator,
)
from torch import Tensor, nn


def active_columns(kernel: Kernel, x: Tensor) -> Tensor:
    """Return the columns that a kernel's ``forward`` is given."""
    return x if kernel.active_dims is None else x.index_select(-1, kernel.active_dims)


def gram(kernel: Kernel, x1: Tensor, x2: Tensor, diag: bool = False) -> Tensor:
    """Return a kernel's values at its active columns.

    GPyTorch's own sums and products are lazy. Evaluating them switches a setting that all threads share.
    """
    if type(kernel) is ScaleKernel:
        scale = kernel.outputscale.unsqueeze(-1)
        return gram(kernel.base_kernel, x1, x2, diag) * (scale if diag else scale.unsqueeze(-1))
    if type(kernel) in (AdditiveKernel, ProductKernel):
        parts = [gram(each, active_columns(each, x1), active_columns(each, x2), diag) for each in kernel.kernels]
        return sum(parts[1:], parts[0]) if type(kernel) is AdditiveKernel else math.prod(parts[1:], start=parts[0])
    values = to_dense(kernel.forward(x1, x2, diag=diag))
    is_matrix = values.dim() == 2 + len(kernel.batch_shape)  # GPyTorch lets a kernel ignore diag.
    return values.diagonal(dim1=-2, dim2=-1) if diag and is_matrix else values


def centred(covariance: Tensor) -> Tensor:
    """Return the covariance ``(..., N, N)`` of a function's values less their mean."""
    covariance = covariance - covariance.mean(-1, keepdim=True)
    return covariance - covariance.mean(-2, keepdim=True)


def kernels_within(kernel: Kernel, x: Tensor) -> Iterator[tuple[Kernel, Tensor]]:
    """Take a kernel's active columns. Yield the kernels that it is made of and then itself, each with its own."""
    if type(kernel) is ScaleKernel:
        yield from kernels_within(kernel.base_kernel, x)
    elif type(kernel) in (AdditiveKernel, ProductKernel):
        for each in kernel.kernels:
            yield from kernels_within(each, active_columns(each, x))
    yield kernel, x


class Term(NamedTuple):
    """A scale times a covariance. If that is still lazy, it shows its ``kernel``, and in ``x1`` its active columns."""

    covariance: LinearOperator
    scale: Tensor | float = 1.0

    @property
    def kernel(self) -> Kernel | None:
        """The kernel, unless it has been evaluated."""
        return self.covariance.kernel if isinstance(self.covariance, LazyEvaluatedKernelTensor) else None

    @property
    def columns(self) -> Tensor:
        """What the kernel reads, ``(N, D)``. Outputs in a batch read the same."""
        return self.covariance.x1.reshape(-1, *self.covariance.x1.shape[-2:])[0]


def additive_terms(covariance: LinearOperator) -> list[Term]:
    """Return the terms of each output's covariance, without evaluating any."""
    if isinstance(covariance, BlockLinearOperator):
        return additive_terms(covariance.base_linear_op)
    if isinstance(covariance, KroneckerProductLinearOperator):
        return additive_terms(covariance.linear_ops[0])
    if isinstance(covariance, SumLinearOperator):
        return [term for part in covariance.linear_ops for term in additive_terms(part)]
    if (kernel := Term(covariance).kernel) is None:
        return [Term(covariance)]

    def terms_of(part: Kernel, x: Tensor) -> list[Term]:
        return additive_terms(LazyEvaluatedKernelTensor(x, x, kernel=part))

    if type(kernel) is AdditiveKernel:
        return [term for part in kernel.kernels for term in terms_of(part, active_columns(part, covariance.x1))]
    if type(kernel) is MultitaskKernel:
        return terms_of(kernel.data_covar_module, covariance.x1)
    if type(kernel) is ScaleKernel and len(terms := terms_of(kernel.base_kernel, covariance.x1)) > 1:
        return [Term(term.covariance, term.scale * kernel.outputscale[..., None, None]) for term in terms]
    return [Term(covariance)]


class KernelSum(nn.Module):
    """k(x, x') = Σ sᵢ·kᵢ(xᵢ, x'ᵢ), where each kernel has a run of columns to itself. One in batch mode is averaged.

    Attributes:
        scales: s. They are not trained.
    """

    scales: Tensor

    def __init__(self, kernels: Sequence[Kernel], widths: Sequence[int]) -> None:
        super().__init__()
        self.kernels, self.widths = nn.ModuleList(kernels), list(widths)
        self.register_buffer("scales", torch.ones(len(kernels)))

    def forward(self, x1: Tensor, x2: Tensor, diag: bool = False) -> Tensor:
        """Return ``(N, M)`` for rows ``(N, D)`` and ``(M, D)``, or the diagonal ``(N,)``."""
        total, shape = x1.new_zeros(()), (len(x1),) if diag else (len(x1), len(x2))
        parts = zip(self.kernels, self.scales, x1.split(self.widths, -1), x2.split(self.widths, -1), strict=True)
        for kernel, scale, first, second in parts:
            values = gram(kernel, first, second, diag)
            total = total + scale * (
                values if values.dim() == len(shape) else values.flatten(0, -len(shape) - 1).mean(0)
            )
        return total
