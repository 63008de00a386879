"""Each kind of model as a frozen function from x to latent means ``(..., T, N)``, which holds no data."""

from typing import Any, NamedTuple

from gpytorch.distributions import MultitaskMultivariateNormal
from gpytorch.likelihoods import Likelihood
from gpytorch.models import ExactGP
from gpytorch.models.deep_gps import DeepGP
from linear_operator.operators import BlockLinearOperator, KroneckerProductLinearOperator
from torch import Tensor, nn

from .._gpytorch.operators import evaluate, finite_root
from .._utils.inputs import Inputs
from .._weights import FullRank, WhitenedRows
from ..kernels import DEKLKernel
from ..likelihoods import constant_noise
from ..models import basis_of, is_stock, mean_by_output, parameter_groups, weights_by_output
from ..variational import DEKLVariationalStrategy

# The weights of the features: in a frozen function, and in GPyTorch's families.
_LAST_WEIGHTS = ("last_weights", "variational_mean", "natural_vec")


class Trained(NamedTuple):
    """What a model gives to its refinement.

    Attributes:
        function: The offset: the trained mean, or for a head the prior mean.
        names: Its parameters that become Bayesian.
        features: A head's fixed features, which stand in for the gradient in those.
        has_learned: Whether a network has seen the rows, which then flatter it.
    """

    function: nn.Module
    names: list[str]
    features: nn.Module | None
    has_learned: bool


def check_model(model: Any) -> None:
    """Refuse a model that is not one network under a linear kernel."""
    part = DEKLKernel if isinstance(model, ExactGP) else DEKLVariationalStrategy
    is_dekl = isinstance(model, nn.Module) and any(isinstance(module, part) for module in model.modules())
    if not is_dekl or isinstance(model, DeepGP) or (hasattr(model, "likelihood") and hasattr(model, "model")):
        raise TypeError(
            "refine takes a DEKL, an ApproximateGP with a DEKLVariationalStrategy or an ExactGP with a DEKLKernel; "
            f"got {type(model).__name__}."
        )


def freeze(model: Any, likelihood: Likelihood) -> Trained:
    """Take over a copy of the user's model."""
    learned = {parameter for parameter in parameter_groups(model)["learners"] if parameter.requires_grad}
    if is_stock(model) and not learned and getattr(likelihood, "mixing_weights", None) is None:
        prior_mean = _PriorMean(model).requires_grad_(False)
        return Trained(prior_mean, [], _Features(model.covar_module).requires_grad_(False), has_learned=False)
    kind = _ExactMean if isinstance(model, ExactGP) else _StockMean if is_stock(model) else _CalledMean
    function = kind(model, likelihood)
    # Without learners, the gradient in the last weights is the features themselves.
    chosen = learned or {each for name, each in function.named_parameters() if name.endswith(_LAST_WEIGHTS)}
    names = [name for name, parameter in function.named_parameters() if parameter in chosen]
    return Trained(function.requires_grad_(False), names, None, has_learned=True)


class _AlwaysEvaluating(nn.Module):
    def train(self, mode: bool = True) -> Any:
        """Stay in eval mode, in which the features were chosen."""
        return super().train(False)


class _Features(_AlwaysEvaluating):
    def __init__(self, kernel: DEKLKernel) -> None:
        super().__init__()
        self.model: Any = nn.ModuleDict({"covar_module": kernel})

    def forward(self, x: Inputs) -> Tensor:
        return self.model.covar_module._root(x)


class _PriorMean(_AlwaysEvaluating):
    def __init__(self, model: Any) -> None:
        super().__init__()
        self.mean_module, self.num_outputs = model.mean_module, model.num_outputs

    def forward(self, x: Inputs) -> Tensor:
        return mean_by_output(self.mean_module, self.num_outputs, x)


class _TrainedMean(_AlwaysEvaluating):
    """A ``model`` whose tensors keep their names, and the weights that turn its outputs into logits, if any."""

    mixing: Tensor | None

    def __init__(self, model: Any, likelihood: Likelihood) -> None:
        super().__init__()
        self.model, mixing = model, getattr(likelihood, "mixing_weights", None)
        self.register_buffer("mixing", None if mixing is None else mixing.detach())

    def forward(self, x: Inputs) -> Tensor:
        return self._outputs(x) if self.mixing is None else self.mixing @ self._outputs(x)

    def _outputs(self, x: Any) -> Tensor:
        raise NotImplementedError


class _StockMean(_TrainedMean):
    def __init__(self, model: Any, likelihood: Likelihood) -> None:
        without_q = nn.ModuleDict({"covar_module": model.covar_module, "mean_module": model.mean_module})
        super().__init__(without_q, likelihood)
        self.num_outputs, self.last_weights = model.num_outputs, nn.Parameter(weights_by_output(model).mean.clone())

    def _outputs(self, x: Inputs) -> Tensor:
        return basis_of(self.model.covar_module, self.model.mean_module, self.num_outputs, x).values(self.last_weights)


class _CalledMean(_TrainedMean):
    """A user's own model, whose ``__call__`` and wrappers all take effect."""

    def _outputs(self, x: Inputs) -> Tensor:
        if isinstance(x, Tensor) and x.dim() > 2:  # A multitask wrapper would claim the last batch dimension.
            return self._outputs(x.flatten(0, -2)).unflatten(-1, x.shape[:-1]).movedim(0, -2)
        return _by_output(self.model(x))


class _ExactMean(_TrainedMean):
    """An ``ExactGP``'s prior, with the weights that its rows give."""

    def __init__(self, model: ExactGP, likelihood: Likelihood) -> None:
        super().__init__(model, likelihood)
        offset, root = self._prior(*model.train_inputs)
        targets = model.train_targets.reshape(offset.size(-1), -1).mT
        noise = constant_noise(likelihood, len(offset)).mT
        prior = FullRank.standard(root.size(-1), like=root)
        posterior, _ = WhitenedRows.whiten(prior, root, targets, offset=offset, noise=noise).solve()
        self.last_weights = nn.Parameter(posterior.mean.to(root.dtype))
        model.train_inputs = model.train_targets = model.prediction_strategy = None

    def _outputs(self, x: Tensor) -> Tensor:
        offset, root = self._prior(x.flatten(0, -2))
        mean = offset + (root @ self.last_weights.unsqueeze(-1)).squeeze(-1)
        return mean.unflatten(-1, x.shape[:-1]).movedim(0, -2)

    def _prior(self, x: Tensor) -> tuple[Tensor, Tensor]:
        """Return the mean ``(T, N)``, and a root ``([T], N, F)`` of each output's covariance."""
        prior = self.model.forward(x)
        covariance = evaluate(prior.lazy_covariance_matrix)
        if isinstance(covariance, BlockLinearOperator):
            covariance = covariance.base_linear_op
        elif isinstance(covariance, KroneckerProductLinearOperator):
            covariance = covariance.linear_ops[0]
        if (root := finite_root(covariance)) is None:
            raise TypeError(
                f"refine needs a kernel with finite features, but this one gave {type(covariance).__name__}. Use "
                "DEKLKernel, alone, scaled, or summed with LinearKernel or RFFKernel."
            )
        return _by_output(prior), root


def _by_output(distribution: Any) -> Tensor:
    is_multitask = isinstance(distribution, MultitaskMultivariateNormal)
    return distribution.mean.mT if is_multitask else distribution.mean.unsqueeze(-2)
