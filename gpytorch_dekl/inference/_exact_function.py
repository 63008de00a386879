"""An ``ExactGP``'s posterior mean, as a frozen function."""

from itertools import compress
from typing import Any, cast

import torch
from gpytorch.kernels import Kernel
from gpytorch.likelihoods import FixedNoiseGaussianLikelihood, Likelihood
from gpytorch.models import ExactGP
from torch import Tensor, nn

from .._gpytorch.kernels import Term, additive_terms, gram
from .._gpytorch.operators import finite_root, join_roots
from .._utils.privacy import MIN_CELL
from .._utils.random import permutation
from .._weights import FullRank, Ridge, WhitenedRows
from ..kernels import DEKLKernel
from ..likelihoods import constant_noise, without_gaps
from ._functions import TrainedFunction, by_output

# Of an ExactGP's trained function. Their sizes follow its rows.
ROW_BUFFERS = ["rows", "coefficients"]
# Of a kernel's largest value. It keeps coefficients small enough not to cancel in float32.
_PENALTY = 1e-3


class ExactMean(TrainedFunction):
    """An ``ExactGP``'s prior, with the weights that its rows give, between any transforms of BoTorch's.

    A term of its kernel that has no finite features adds k(x, rows)·coefficients to the mean. That is exact with all
    the rows, whose coefficients would give their targets away. So unless the mean must be kept, a few stand for all.

    Attributes:
        rows: What those terms read of some training rows, side by side: ``(N, W)``.
        coefficients: ``(T, N)``.
    """

    rows: Tensor | None
    coefficients: Tensor | None

    def __init__(self, model: ExactGP, mixing: Tensor | None, likelihood: Likelihood, keep_mean: bool) -> None:
        super().__init__(model, mixing)
        self._is_finite = list(map(_is_finite, self._prior_and_terms(model.train_inputs[0][..., :2, :])[1]))
        offset, root, others = self._prior(*model.train_inputs)
        if isinstance(likelihood, FixedNoiseGaussianLikelihood):
            targets, noise = model.train_targets, likelihood.noise
        else:
            targets = model.train_targets.reshape(offset.size(-1), -1).mT
            noise = constant_noise(likelihood, len(offset)).mT
        targets, rows, coefficients = targets.expand_as(offset), None, None
        if others:
            rows = torch.cat([term.columns for term in others], dim=-1)
            covariance = root.double() @ root.double().mT + _cross_covariance(others, rows)
            residuals, noise = without_gaps((targets - offset).double(), noise.double().expand_as(offset))
            coefficients = torch.linalg.solve(covariance + noise.diag_embed(), residuals[..., None]).mT
            weights = (coefficients @ root.double()).squeeze(-2)
            if not keep_mean:
                rows, coefficients = _on_fewer_rows(others, rows, coefficients)
            coefficients = coefficients.squeeze(-2).to(root.dtype)
        else:
            prior = FullRank.standard(root.size(-1), like=root)
            weights = WhitenedRows.whiten(prior, root, targets, offset=offset, noise=noise).solve()[0].mean
        self.last_weights = nn.Parameter(weights.to(root.dtype))
        self.register_buffer("rows", rows)
        self.register_buffer("coefficients", coefficients)
        model.train_inputs = model.train_targets = model.prediction_strategy = model._original_train_inputs = None

    def prior_terms(self, x: Any) -> list[Term]:
        return self._prior_and_terms(self._transformed(x))[1]

    def _outputs(self, x: Tensor, prior: bool) -> Tensor:
        rows = self._transformed(x.flatten(0, -2))
        mean, root, others = self._prior(rows)
        if not prior:
            mean = mean + (root @ self.last_weights.unsqueeze(-1)).squeeze(-1)
            if self.rows is not None and self.coefficients is not None:
                mean = mean + (_cross_covariance(others, self.rows) @ self.coefficients.unsqueeze(-1)).squeeze(-1)
        if hasattr(self.model, "outcome_transform"):
            mean = self.model.outcome_transform.untransform(mean.mT, X=rows)[0].mT
        return mean.unflatten(-1, x.shape[:-1]).movedim(0, -2)

    def _transformed(self, x: Tensor) -> Tensor:
        return self.model.transform_inputs(x) if hasattr(self.model, "transform_inputs") else x

    def _prior_and_terms(self, x: Tensor) -> tuple[Tensor, list[Term]]:
        prior = self.model.forward(x)
        return by_output(prior), additive_terms(prior.lazy_covariance_matrix)

    def _prior(self, x: Tensor) -> tuple[Tensor, Tensor, list[Term]]:
        """Return the mean ``(T, N)``, a root ``([T], N, F)`` of each output's finite terms, and the other terms."""
        mean, terms = self._prior_and_terms(x)
        finite = compress(terms, self._is_finite)
        roots = [cast(Tensor, finite_root(term.covariance)) * term.scale**0.5 for term in finite]
        others = [term for term, is_finite in zip(terms, self._is_finite, strict=True) if not is_finite]
        return mean, join_roots(*roots), others

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *args: Any, **kwargs: Any) -> None:
        """The model that loads a state may have been built on other rows."""
        for name in ROW_BUFFERS:
            if getattr(self, name) is not None and prefix + name in state_dict:
                setattr(self, name, self.last_weights.new_empty(state_dict[prefix + name].shape))
        super()._load_from_state_dict(state_dict, prefix, *args, **kwargs)


def _is_finite(term: Term) -> bool:
    """Whether a term has finite features. Any other must be a kernel of one output that holds no network."""
    if finite_root(term.covariance) is not None:
        return True
    kernel = term.kernel
    is_plain = kernel is not None and term.covariance.size(-1) == len(term.columns)
    if not is_plain or any(isinstance(part, DEKLKernel) for part in cast(Kernel, kernel).modules()):
        raise TypeError(
            f"refine takes a DEKLKernel, alone or scaled, plus any other kernels, but this model has a "
            f"{type(kernel or term.covariance).__name__}. Give the model the DEKLKernel alone, and pass the other "
            "kernel to refine as kernel=."
        )
    return False


def _on_fewer_rows(terms: list[Term], rows: Tensor, coefficients: Tensor) -> tuple[Tensor, Tensor]:
    """Return one row in five, with the coefficients ``(T, 1, M)`` that come closest to the same function at all."""
    covariance = _cross_covariance(terms, rows).double()
    chosen = permutation(len(rows), rows.device, torch.Generator().manual_seed(0))[::MIN_CELL]
    unit = _PENALTY * covariance.abs().amax()
    fewer, _ = Ridge(covariance[..., chosen] / unit).solve(covariance @ coefficients.mT)
    return rows[chosen], fewer.mT / unit


def _cross_covariance(terms: list[Term], rows: Tensor) -> Tensor:
    """Return the terms' sum ``([T], N, M)`` between their own rows and these."""
    parts = rows.split([term.columns.size(-1) for term in terms], dim=-1)
    values = [term.scale * gram(term.kernel, term.columns, own) for term, own in zip(terms, parts, strict=True)]
    return sum(values[1:], values[0])
