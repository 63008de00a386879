"""The weight-space variational strategy."""

from collections.abc import Iterator
from typing import Any, Literal, NoReturn, get_args

import gpytorch
import torch
from gpytorch.distributions import Distribution, MultitaskMultivariateNormal, MultivariateNormal
from gpytorch.kernels import Kernel
from gpytorch.variational import DeltaVariationalDistribution, VariationalStrategy, _VariationalDistribution
from linear_operator.operators import DiagLinearOperator
from torch import Tensor, nn

from .._gpytorch.distributions import join_outputs, normal_from_root
from .._gpytorch.operators import finite_root
from .._utils.checks import broadcast_batch_shapes, check_mean, check_placement
from .._utils.inputs import Inputs
from .._weights import FullRank, Gaussian
from ._families import as_distribution, read_weights

WeightPrior = Literal["identity", "optimal"]

# From Σ = I, Adam at its usual rate is still far from a posterior after 1,000 epochs.
_INITIAL_STDDEV = 0.1


class DEKLVariationalStrategy(VariationalStrategy):
    r"""Variational inference over the weights of a finite kernel, with no inducing points (section 2.2).

    The strategy calls ``model.forward(x)`` once, and reads the mean :math:`m` and the root :math:`R` of its covariance.
    It predicts :math:`f = m + Ru` for :math:`u \sim q`. So q is over whitened weights, and the model's own mean,
    preprocessing and ``ScaleKernel`` all take effect. The kernel may be a :class:`DEKLKernel`, alone or summed with
    other DEKL, linear and random Fourier kernels.

    Args:
        model: The ``ApproximateGP`` that owns this strategy.
        variational_distribution: q, with one entry per feature.
        weight_prior: ``"identity"`` for N(0, I) (Eq. 11), or ``"optimal"`` for N(0, Σ + μμᵀ) (Eqs. 9 and 10). The
            optimal prior drives Σ towards rank one, which makes the model overconfident.

    Example:
        >>> class Model(gpytorch.models.ApproximateGP):
        ...     def __init__(self, network):
        ...         q = gpytorch.variational.CholeskyVariationalDistribution(network.out_features)
        ...         super().__init__(DEKLVariationalStrategy(self, q))
        ...         self.mean_module = gpytorch.means.ConstantMean()
        ...         self.covar_module = DEKLKernel(network)
        ...
        ...     def forward(self, x):
        ...         return gpytorch.distributions.MultivariateNormal(self.mean_module(x), self.covar_module(x))
        >>> Model(MLPEnsemble(8))(torch.randn(100, 8)).variance.shape
        torch.Size([100])
    """

    def __init__(
        self,
        model: gpytorch.models.ApproximateGP,
        variational_distribution: _VariationalDistribution,
        *,
        weight_prior: WeightPrior = "identity",
    ) -> None:
        if weight_prior not in get_args(WeightPrior):
            raise ValueError(f"weight_prior must be one of {get_args(WeightPrior)}, got {weight_prior!r}.")
        if not isinstance(variational_distribution, _VariationalDistribution):
            raise TypeError(
                "variational_distribution must be an instance such as CholeskyVariationalDistribution(num_features), "
                f"got {type(variational_distribution).__name__}. This strategy takes no inducing points."
            )
        if weight_prior == "optimal" and isinstance(variational_distribution, DeltaVariationalDistribution):
            raise ValueError("weight_prior='optimal' has an infinite KL for a Delta distribution. Use 'identity'.")
        # The inherited constructor would put inducing points into every checkpoint.
        gpytorch.Module.__init__(self)
        object.__setattr__(self, "model", model)  # Not a submodule: the model owns the strategy.
        self.weight_prior = weight_prior
        self._variational_distribution = variational_distribution
        is_given = torch.tensor(int(hasattr(variational_distribution, "is_given")))
        self.register_buffer("variational_params_initialized", is_given.to(variational_distribution.device))

    @property
    def variational_distribution(self) -> Distribution:
        """The present q over the whitened weights."""
        self._initialize()
        return self._variational_distribution()

    @property
    def prior_distribution(self) -> MultivariateNormal:
        """The prior over the whitened weights. GPyTorch's multitask wrappers compute their KL from this."""
        if self.weight_prior == "optimal":
            return as_distribution(self._prior_weights())
        return self._isotropic(mean=0.0, variance=1.0)

    @property
    def inducing_points(self) -> Tensor:
        """An empty tensor, from which ``LMCVariationalStrategy`` reads a dtype."""
        return next(self._variational_distribution.parameters()).new_empty(0, 0)

    @property
    def pseudo_points(self) -> NoReturn:
        """Not available: there are no inducing points."""
        raise NotImplementedError("DEKLVariationalStrategy has no inducing points. Add data with DEKL.condition.")

    def __dir__(self) -> list[str]:
        """Hide ``pseudo_points`` from tools such as ``torch.jit.trace``, which read every attribute."""
        return [name for name in super().__dir__() if name != "pseudo_points"]

    def get_fantasy_model(self, *args: Any, **kwargs: Any) -> NoReturn:
        """Not available: :meth:`DEKL.condition` adds data exactly."""
        raise NotImplementedError("Add data to a DEKL model with model.condition(x, y, noise=likelihood.noise).")

    def kl_divergence(self) -> Tensor:
        """Return the KL term of Eq. 11 or Eq. 10, with the batch shape of q."""
        return self._kl(self._posterior_weights())

    def forward(self, x: Inputs, *, prior: bool = False, **kwargs: Any) -> MultivariateNormal:
        """Return q(f(x)), or with ``prior=True`` the distribution of f(x) under :attr:`prior_distribution`."""
        offset, root = self._linear_model(x, **kwargs)
        if not prior:
            mean, root = self._posterior_weights().predict(root)
            return normal_from_root(offset + mean, root)
        if self.weight_prior == "optimal":
            _, root = self._prior_weights().predict(root)
        batch_shape = broadcast_batch_shapes(x=root.shape[:-2], model=self._variational_distribution.batch_shape)
        return normal_from_root(offset, root.expand(*batch_shape, -1, -1))

    def __call__(self, x: Inputs, prior: bool = False, diag: bool = True, **kwargs: Any) -> MultivariateNormal:
        """Call :meth:`forward`. ``diag`` has no effect, as a root costs no more than its diagonal."""
        return self.forward(x, prior=prior, **kwargs)

    def _linear_model(self, x: Inputs, **kwargs: Any) -> tuple[Tensor, Tensor]:
        """Return the mean ``(..., N)`` and covariance root ``(..., N, F)`` of ``model.forward(x)``."""
        family = self._variational_distribution
        output = self.model.forward(x, **kwargs)
        root = finite_root(output.lazy_covariance_matrix)
        if root is None:
            names = ", ".join(dict.fromkeys(_kernel_names(self.model)))
            raise TypeError(
                f"DEKLVariationalStrategy needs a kernel with finite features, but the model's kernels ({names}) gave "
                f"{type(output.lazy_covariance_matrix).__name__}. Use DEKLKernel, alone, scaled, or summed with "
                "LinearKernel or RFFKernel. For any other kernel, train the model without it, and then call "
                "refine(model, likelihood, data, kernel=that_kernel)."
            )
        if root.size(-1) != family.num_inducing_points:
            raise ValueError(
                f"The kernel has {root.size(-1)} features but the variational distribution has "
                f"{family.num_inducing_points} entries. Check the width of x, or build the model with {root.size(-1)}."
            )
        if family.batch_shape and root.shape[:-2] not in (family.batch_shape, ()):
            broadcast_batch_shapes(x=root.shape[:-2], model=family.batch_shape)
        parameter = next(family.parameters())
        # A conditioned model holds q in float64 whatever its network's dtype, and a halved one has float32 features.
        if root.device != parameter.device or parameter.dtype == torch.float32 or not root.is_floating_point():
            check_placement(root, parameter)
        return check_mean(output.loc, root.size(-2)), root

    def _kl(self, weights: Gaussian) -> Tensor:
        return weights.kl_optimal() if self.weight_prior == "optimal" else weights.kl_identity()

    def _posterior_weights(self) -> Gaussian:
        self._initialize()
        return read_weights(self._variational_distribution)

    def _prior_weights(self) -> FullRank:
        weights = self._posterior_weights()
        if self.weight_prior == "optimal":
            return weights.optimal_prior()
        standard = FullRank.standard(weights.mean.size(-1), like=weights.mean)
        return FullRank(standard.mean.expand_as(weights.mean), standard.scale_tril)

    def _initialize(self) -> None:
        if not self.variational_params_initialized:
            family = self._variational_distribution
            family.initialize_variational_distribution(self._isotropic(self._initial_mean(family), _INITIAL_STDDEV**2))
            self.variational_params_initialized.fill_(1)

    def _is_at_start(self) -> bool:
        weights = self._posterior_weights()
        first_weight = torch.eye(1, weights.mean.size(-1)).to(weights.mean)
        stddev = weights.predict(first_weight)[1].norm(dim=-1)
        # A low-rank family starts with a little more.
        return not stddev.any() or bool(torch.allclose(stddev, torch.full_like(stddev, _INITIAL_STDDEV), rtol=2e-3))

    def _initial_mean(self, family: _VariationalDistribution) -> Tensor | float:
        """Start as the plain average of the learners."""
        return 1 / family.num_inducing_points

    def _isotropic(self, mean: Tensor | float, variance: float) -> MultivariateNormal:
        family = self._variational_distribution
        ones = torch.ones(family.shape(), dtype=family.dtype, device=family.device)
        return MultivariateNormal(mean * ones, DiagLinearOperator(variance * ones))


class MultiOutputStrategy(DEKLVariationalStrategy):
    """Reads the last batch dimension of q as independent outputs.

    The stock wrapper does too, but it gives up the closed-form KL.
    """

    def kl_divergence(self) -> Tensor:
        """Sum the outputs' KL terms."""
        return super().kl_divergence().sum(-1)

    def forward(self, x: Inputs, *, prior: bool = False, **kwargs: Any) -> MultitaskMultivariateNormal:
        """Return the joint distribution of all outputs."""
        return join_outputs(super().forward(x, prior=prior, **kwargs))

    def _initial_mean(self, family: _VariationalDistribution) -> Tensor:
        """Start at random. Equal outputs are slow to part, which makes a hidden layer a bottleneck of width one."""
        return torch.randn(family.shape(), dtype=family.dtype, device=family.device) / family.num_inducing_points**0.5


def _kernel_names(model: nn.Module) -> Iterator[str]:
    for module in model.modules():
        if isinstance(module, Kernel) and not type(module).__name__.startswith("_"):
            yield type(module).__name__
