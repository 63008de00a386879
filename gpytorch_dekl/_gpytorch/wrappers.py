"""Five methods of GPyTorch that are wrapped for want of a hook. Without a DEKL kernel, the originals run.

GPyTorch asks only the outermost kernel how to predict, and a sum never consults its terms. It also adds two stock roots
into a dense matrix. Either gives a low-rank model wrong variances, in float32 and above 800 points.

With its fast computations off, as importing BoTorch leaves them, a density comes from a dense Cholesky factor in the
working precision. That is cubic in the rows, and fails on collinear float32 features. No subclass of ours can
stand in there: a user's ``ExactGP`` builds the stock distribution itself, and its likelihood keeps that class.

Above 800 points a stock sum is sampled from a Lanczos root, which drops the noise. GPyTorch's multitask wrappers and an
``ExactGP``'s prior give such sums.
"""

from collections.abc import Callable
from functools import partial, reduce, wraps
from typing import Any

import torch
from gpytorch.distributions import MultivariateNormal
from gpytorch.kernels import AdditiveKernel, Kernel
from gpytorch.lazy import LazyEvaluatedKernelTensor
from linear_operator import settings
from linear_operator.operators import (
    AddedDiagLinearOperator,
    BlockLinearOperator,
    DiagLinearOperator,
    KroneckerProductLinearOperator,
    LinearOperator,
    RootLinearOperator,
    SumLinearOperator,
)
from torch import Tensor

from .distributions import low_rank_log_prob
from .operators import FeatureCovariance, add_covariances, evaluate
from .strategy import prediction_strategy


def keep_low_rank(kernel_class: type[Kernel]) -> None:
    """Apply the wrappers wherever a kernel of this class takes part. A second call replaces the first."""

    def applies(kernel: Kernel) -> bool:
        return any(isinstance(module, kernel_class) for module in kernel.modules())

    @partial(_wrap, AdditiveKernel, "forward")
    def forward(stock: Callable[..., Any], self: Any, x1: Tensor, x2: Tensor, diag: bool = False, **params: Any) -> Any:
        if diag or not applies(self):
            return stock(self, x1, x2, diag=diag, **params)
        # A term that selects its columns from both inputs could no longer tell that they are the same.
        inputs = (x1,) if x1 is x2 else (x1, x2)
        return add_covariances(*(evaluate(term(*inputs, **params)) for term in self.kernels))

    @partial(_wrap, AdditiveKernel, "prediction_strategy")
    def strategy(stock: Callable[..., Any], self: Any, *args: Any, **kwargs: Any) -> Any:
        return prediction_strategy(*args, **kwargs) if applies(self) else stock(self, *args, **kwargs)

    @partial(_wrap, MultivariateNormal, "log_prob")
    def log_prob(stock: Callable[..., Any], self: Any, value: Tensor) -> Tensor:
        covariance = self.lazy_covariance_matrix
        if isinstance(covariance, AddedDiagLinearOperator):
            latent = covariance._linear_op
            if isinstance(latent, LazyEvaluatedKernelTensor) and applies(latent.kernel):
                covariance = latent.evaluate_kernel() + covariance._diag_tensor
        result = low_rank_log_prob(value, self.loc, covariance)
        return stock(self, value) if result is None else result

    def holds_ours(part: Any) -> bool:
        if isinstance(part, LazyEvaluatedKernelTensor):
            return applies(part.kernel)
        return isinstance(part, FeatureCovariance) or any(map(holds_ours, getattr(part, "_args", ())))

    @partial(_wrap, SumLinearOperator, "zero_mean_mvn_samples")
    def samples(stock: Callable[..., Any], self: Any, num_samples: int) -> Tensor:
        if self.size(-1) > settings.max_cholesky_size.value() and holds_ours(self):
            terms = [evaluate(term) for term in self.linear_ops]
            if all(map(_is_covariance, terms)):
                return reduce(torch.add, (term.zero_mean_mvn_samples(num_samples) for term in terms))
        return stock(self, num_samples)

    @partial(_wrap, SumLinearOperator, "_choose_root_method")
    def root_method(stock: Callable[..., Any], self: Any) -> str:
        return "cholesky" if holds_ours(self) else stock(self)


def _is_covariance(term: LinearOperator) -> bool:
    """Whether a term can be sampled on its own. One of a generic posterior's is negative."""
    if isinstance(term, SumLinearOperator):
        return all(map(_is_covariance, term.linear_ops))
    return isinstance(
        term, RootLinearOperator | DiagLinearOperator | KroneckerProductLinearOperator | BlockLinearOperator
    )


def _wrap(owner: type, name: str, replacement: Callable[..., Any]) -> None:
    present = getattr(owner, name)
    stock = getattr(present, "_without_dekl", present)

    @wraps(stock)
    def wrapper(*args: Any, **kwargs: Any) -> Any:
        return replacement(stock, *args, **kwargs)

    wrapper._without_dekl = stock  # type: ignore[attr-defined]
    setattr(owner, name, wrapper)
