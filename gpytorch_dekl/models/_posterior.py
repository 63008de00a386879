"""The posterior of a Bayesian generalised linear model, under any likelihood.

For each of L latent functions, the model is

    f(x) = offset(x) + unit·(Φ(x)ᵀa + e(x)),    a ~ N(0, diag(v)),    y ~ p(y | f, θ).

The features come in blocks, and v has one value for each. The last block is the kernel's, and e, which is independent
from row to row, has the variance that this block misses, to a power ρ ≥ 1. The posterior is Laplace's, with the Fisher
information H as its curvature: N(mode, (diag(v)⁻¹ + ΦᵀHΦ)⁻¹). That is exact for Gaussian noise.

Each latent function has its own covariance, unless they are classes or many. Then they share v and ΦᵀHΦ, up to a factor
for each. So there are B covariances of M functions each, and either B or M is 1.
"""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

from .._utils.minimize import minimize
from .._weights import BlocksPlusLowRank, FullRank, Gaussian, LowRankPlusDiagonal
from ..likelihoods import LikelihoodParameters
from ._design import Design

# A covariance of its own costs a latent function the cube of the features, and their square in every prediction.
# So more than a few share one, which is exact if they are seen on the same rows. Otherwise only very many do.
MAX_OWN_COVARIANCES, _MAX_OWN_WITH_GAPS = 8, 128


class Prior(NamedTuple):
    """All that is chosen before the weights.

    Attributes:
        likelihood: Its parameters, with its response and the latent functions' units.
        blocks: Which block each feature is in, as indicators ``(blocks, F)``.
        variances: v, ``(B, 1, blocks)``.
        exponent: ρ.
        parameters: θ.
    """

    likelihood: LikelihoodParameters
    blocks: Tensor
    variances: Tensor
    exponent: Tensor
    parameters: Tensor

    @classmethod
    def of(
        cls, likelihood: LikelihoodParameters, y: Tensor, sizes: Sequence[int], variances: Tensor, parameters: Tensor
    ) -> "Prior":
        """Take the packed targets, the number of features in each block, and a v that broadcasts."""
        unit = likelihood.unit
        most = _MAX_OWN_WITH_GAPS if y.isnan().any() else MAX_OWN_COVARIANCES
        is_shared = likelihood.response.is_categorical or len(unit) > most
        blocks = torch.block_diag(*(unit.new_ones(1, size) for size in sizes))
        return cls(
            likelihood,
            blocks,
            variances.expand(1 if is_shared else len(unit), 1, len(sizes)),
            unit.new_ones(()),
            parameters,
        )

    def missed(self, rows: Design) -> Tensor:
        """Return the variance of unit·e, ``(N, L)``."""
        return self.likelihood.unit.square() * self.variances[:, 0, -1] * rows.missed**self.exponent


class Posterior:
    """a = mode + basis·u, for independent u. It leaves the prior's θ in the likelihood.

    Args:
        design: The rows.
        prior: See :class:`Prior`.
        start: The weights at which the curvature is measured, and from which the mode is sought.
        is_rough: Give all classes the same covariance, which is much quicker to find.
        max_steps: The most passes over the rows in the search. A few do from a good start.

    Attributes:
        mode: ``(B, M, F)``.
        basis: ``(B, F, F)``.
        precision: That of u, ``(B, M, F)``.
    """

    def __init__(
        self, design: Design, prior: Prior, start: Tensor | None = None, *, is_rough: bool = False, max_steps: int = 15
    ) -> None:
        self.design, self.prior, self.response, self.unit = (
            design,
            prior,
            prior.likelihood.response,
            prior.likelihood.unit,
        )
        prior.likelihood.write(prior.parameters)
        self.stddev = (prior.variances @ prior.blocks).sqrt()  # (B, 1, F)
        self.shape = len(self.stddev), len(self.unit) // len(self.stddev)
        start = torch.zeros_like(self.stddev).expand(*self.shape, -1) if start is None else start

        gram, self._powers, self._curvature = self._expand(start)
        # In units of the prior's deviations, the precision is the identity plus this.
        gram = self.stddev.mT * gram * self.stddev
        if self.shape[1] == 1 or (is_rough and self.response.is_categorical):
            basis, self.precision = _inverse_root(gram), torch.ones_like(start)
        else:
            eigenvalues, basis = torch.linalg.eigh(gram)
            totals = self._curvature.sum(0).view(1, -1, 1)
            self.precision = 1 + eigenvalues.clamp_min(0) * (totals / totals.mean()).nan_to_num()
        self.basis = self.stddev.mT * basis

        def weights_at(step: Tensor) -> Tensor:
            """In these coordinates the loss is nearly round, and a search's first step is Newton's."""
            return start + (step * self.precision.rsqrt()) @ self.basis.mT

        step = minimize(
            lambda step: self._loss(weights_at(step)), torch.zeros_like(start), max_steps=max_steps, reach=torch.inf
        )
        self.mode = weights_at(step)

    @property
    def is_exact(self) -> bool:
        """Whether no latent function has another's curvature in place of its own. Two classes have the same."""
        return self.shape[1] <= 2

    def predict(self, rows: Design) -> tuple[Tensor, Tensor]:
        """Return the mean of f less the offset, and its variance, ``(n, L)``."""
        return self._mean(rows, self.mode), self._variance(rows) + self.prior.missed(rows)

    def leave_one_out(self, numbers: Tensor | slice) -> tuple[Tensor, Tensor]:
        """Predict some of the design's rows, each as if it alone had been left out.

        It is exact for Gaussian noise, and else one Newton step from the mode (Rad and Maleki, 2020).
        """
        self.prior.likelihood.write(self.prior.parameters)
        rows = self.design.take(numbers)
        mean, variance = self._mean(rows, self.mode), self._variance(rows)
        leverage = self._curvature[numbers] * variance / self.unit.square()
        variance = variance / (1 - leverage).clamp_min(torch.finfo(torch.float32).eps)
        slope = torch.cat(self._powers)[numbers] * self.response.slope(rows.y, rows.offset + mean)
        return mean - variance * slope, variance + self.prior.missed(rows)

    def leave_out(self, numbers: Tensor, wanted: Tensor | None = None) -> tuple[Tensor, Tensor]:
        """Predict some of the design's rows, or the wanted ones among them, from the posterior that lacks them all."""
        rows = self.design.take(numbers if wanted is None else wanted)
        return Posterior(self.design.without(numbers), self.prior, self.mode).predict(rows)

    def as_gaussian(self, mode: Tensor, num_spread: int, *, is_scaled: bool) -> tuple[Tensor, Gaussian]:
        """Return a rotation of the features, and the weights ``(L, F)`` of the result, in standard units.

        The rotation is a matrix if the latent functions share a basis, and else a factor for each feature.

        Args:
            mode: What takes the place of this one's.
            num_spread: How many further features carry e.
            is_scaled: Whether those factors make the widest prior N(0, I), as a matrix does. Otherwise they are 1.
        """
        of_spread = self.stddev[:, 0, -1:].expand(-1, num_spread)
        if self.shape[1] > 1:
            mean = pad((mode / self.stddev.square())[0] @ self.basis[0], (0, num_spread))
            stddev = pad(self.precision[0].rsqrt(), (0, num_spread), value=1)
            return torch.block_diag(self.basis[0], of_spread[0].diag()), LowRankPlusDiagonal.diagonal(mean, stddev)
        scales = [part.amax(0) if is_scaled else torch.ones_like(part[0]) for part in (self.stddev[:, 0], of_spread)]
        weights = BlocksPlusLowRank.of(FullRank(mode[:, 0] / scales[0], self.basis / scales[0][:, None]))
        return torch.cat(scales), weights.followed_by(torch.zeros_like(of_spread), of_spread / scales[1])

    def _expand(self, weights: Tensor) -> tuple[Tensor, list[Tensor], Tensor]:
        """Return ΦᵀHΦ ``(B, F, F)`` at these weights, the powers of each chunk's densities, and H ``(N, L)``."""
        gram, powers, curvatures = weights.new_zeros(()), [], []
        for rows in self.design.chunks():
            information = self.response.curvature(rows.y, rows.offset + self._mean(rows, weights))
            # To a row, e is further noise. For a Gaussian, that is the same as taking its density to a power below 1.
            blur = information * self.prior.missed(rows)
            blur = blur if self.response.is_elementwise else blur.mean(-1, keepdim=True)
            powers.append(rows.weight / (1 + rows.weight * blur))
            curvatures.append(powers[-1] * information * self.unit.square())
            by_basis = curvatures[-1].mT.unflatten(0, self.shape).mean(-2)  # (B, n)
            features = rows.features.movedim(0, -2).expand(len(by_basis), -1, -1)
            gram = gram + torch.stack([(own.mT * each) @ own for own, each in zip(features, by_basis, strict=True)])
        return gram, powers, torch.cat(curvatures)

    def _mean(self, rows: Design, weights: Tensor) -> Tensor:
        if rows.features.dim() == 3:
            return self.unit * (weights @ rows.features.permute(1, 2, 0)).squeeze(1).mT
        return self.unit * (rows.features @ weights.flatten(0, 1).mT)

    def _variance(self, rows: Design) -> Tensor:
        variance = self.precision.reciprocal() @ (rows.features.movedim(0, -2) @ self.basis).square().mT
        return self.unit.square() * variance.flatten(0, 1).mT

    def _loss(self, weights: Tensor) -> Tensor:
        """Return the negative log posterior, with its gradient. One chunk's graph is in memory at a time."""
        total, leaf = 0.5 * (weights / self.stddev).square().sum(), weights.detach().requires_grad_()
        for rows, power in zip(self.design.chunks(), self._powers, strict=True):
            term = -(power * self.response.log_density(rows.y, rows.offset + self._mean(rows, leaf))).sum()
            term.backward(inputs=[leaf])
            total = total + term.detach()
        assert leaf.grad is not None
        return total + ((weights - leaf.detach()) * leaf.grad).sum()  # The last term is 0, with the rows' gradient.


def _inverse_root(gram: Tensor) -> Tensor:
    """Return the lower triangular W with WWᵀ = (I + gram)⁻¹, by a Cholesky factor in reverse order."""
    identity = torch.eye(gram.size(-1)).to(gram)
    rounding = gram.size(-1) * torch.finfo(gram.dtype).eps * gram * identity  # It must not make the sum indefinite.
    root = torch.linalg.cholesky_ex((identity + gram + rounding).flip(-2, -1)).L
    return torch.linalg.solve_triangular(root.flip(-2, -1).mT, identity, upper=False)
