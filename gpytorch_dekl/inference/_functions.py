"""Each kind of model as a frozen function from x to latent means ``(..., T, N)``."""

import copy
import inspect
from collections.abc import Callable, Collection, Mapping, Sequence
from functools import partial
from itertools import compress
from typing import Any, NamedTuple, cast

import torch
from gpytorch.distributions import MultitaskMultivariateNormal, MultivariateNormal
from gpytorch.kernels import Kernel
from gpytorch.likelihoods import FixedNoiseGaussianLikelihood, Likelihood
from gpytorch.means import ConstantMean, Mean, MultitaskMean, ZeroMean
from gpytorch.mlls import MarginalLogLikelihood
from gpytorch.models import GP, ApproximateGP, ExactGP
from gpytorch.models.deep_gps import DeepGP
from torch import Tensor, nn

from .._gpytorch.kernels import Term, additive_terms, gram
from .._gpytorch.operators import finite_root, join_roots
from .._utils.inputs import Inputs, Placement, at_least_float32, leaves
from .._utils.layouts import RowsFirst, whole_batch
from .._utils.privacy import MIN_CELL
from .._utils.random import permutation
from .._weights import FullRank, Ridge, WhitenedRows
from ..kernels import DEKLKernel
from ..learners import is_linear
from ..likelihoods import CategoricalLikelihood, constant_noise, without_gaps
from ..models import DEKL, FunctionMean, basis_of, is_stock, parameter_groups, prior_mean, weights_by_output
from ..training import FitRecord
from ..variational import DEKLVariationalStrategy

# The weights of the features: in a frozen function, and in GPyTorch's families.
_LAST_WEIGHTS = ("last_weights", "variational_mean", "natural_vec")
# Of an ExactGP's trained function. Their sizes follow its rows.
ROW_BUFFERS = ["rows", "coefficients"]
# Of a kernel's largest value. It keeps coefficients small enough not to cancel in float32.
_PENALTY = 1e-3


class Trained(NamedTuple):
    """What a model gives to its refinement.

    Attributes:
        function: The offset: the trained mean, or for a head the prior mean.
        layers: Those of its layers that may become Bayesian.
        are_named: Whether the user has chosen them, and not the budget.
        old_names: The parameters in which format 2 would have differentiated it.
        features: A head's fixed features, which stand in for the gradient in those.
        has_learned: Whether the offset was trained on the rows, whose errors then understate its own.
        known: The mean function, if it is neither a constant nor a network that has learned. It is kept whole.
        free: The parameters that the user had not frozen.
        has_extractor: Whether its kernel reads the outputs of a network that has learned.
    """

    function: nn.Module
    layers: list[nn.Module]
    are_named: bool
    old_names: list[str]
    features: nn.Module | None
    has_learned: bool
    known: nn.Module | None
    free: Collection[nn.Parameter] = frozenset()
    has_extractor: bool = False


def is_network(model: nn.Module) -> bool:
    """Whether this is no GP of its own, but a module whose outputs are latent values or their distribution."""
    return not isinstance(model, GP)


def check_model(model: Any) -> None:
    """Refuse what is neither a network nor one under a linear kernel, and a model that is refined already."""
    part = DEKLKernel if isinstance(model, ExactGP) else DEKLVariationalStrategy
    is_module = isinstance(model, nn.Module) and not isinstance(
        model, DeepGP | MarginalLogLikelihood | torch.jit.ScriptModule
    )
    if not is_module or not (is_network(model) or any(isinstance(module, part) for module in model.modules())):
        raise TypeError(
            "refine takes a network, a DEKL, an ApproximateGP with a DEKLVariationalStrategy or an ExactGP with a "
            f"DEKLKernel; got {type(model).__name__}."
        )
    if any(isinstance(module, FunctionMean) for module in model.modules()):
        raise ValueError(
            "This model is refined already, and refining it again would forget its rows. Add rows with its condition, "
            "or refine the original model on the old and the new rows together."
        )


def freeze(
    model: Any,
    likelihood: Likelihood | None,
    *,
    mixing: Tensor | None,
    layers: Sequence[str] | None = None,
    is_head: bool | None = None,
    has_known: bool | None = None,
    keep_mean: bool = False,
) -> Trained:
    """Take over a copy of the user's model. A saved state says what it was, and otherwise the model shows it."""
    named = None if layers is None else _named_layers(model, layers)
    if is_network(model):
        learned, has_known = set(model.parameters()), False
    else:
        # What was frozen after a fit has learned all the same.
        fitted = FitRecord.of(model).trained
        learning = {each for name, each in model.named_parameters() if each.requires_grad or name in fitted}
        learned = learning.intersection(parameter_groups(model)["learners"])
    for module in model.modules():
        vars(module).pop("_fit_record", None)  # The result keeps nothing of a row.
    if has_known is None:
        mean, stock = getattr(model, "mean_module", ZeroMean()), (ZeroMean, ConstantMean, MultitaskMean, nn.ModuleList)
        has_known = any(type(part) not in stock for part in mean.modules()) and learned.isdisjoint(mean.parameters())
    if is_head is None:
        is_head = is_stock(model) and not learned and mixing is None and named is None
    if is_head:
        prior, features = _PriorMean(model).requires_grad_(False), _Features(model.covar_module).requires_grad_(False)
        return Trained(prior, [], False, [], features, has_learned=False, known=prior if has_known else None)

    free = {parameter for parameter in model.parameters() if parameter.requires_grad}
    parts = [part for part in model.modules() if isinstance(part, Kernel | Mean)]
    has_extractor = bool(learned.difference(*(part.parameters() for part in parts)))
    function: _TrainedMean
    if isinstance(model, ExactGP):
        function = _ExactMean(model, mixing, likelihood, keep_mean)
    else:
        kind = NetworkMean if is_network(model) else _StockMean if is_stock(model) else _CalledMean
        function = kind(model, mixing)
    if named is None:  # The gradient in a kernel's last weights is its features, whatever layers make them.
        named = [each for each in function.modules() if is_linear(each) and learned.intersection(each.parameters())]
        named += [each.feature_network for each in function.modules() if isinstance(each, DEKLKernel)]
    folded = learned or {each for name, each in function.named_parameters() if name.endswith(_LAST_WEIGHTS)}
    old_names = [name for name, parameter in function.named_parameters() if parameter in folded]
    known = _KnownMean(function) if has_known else None
    function.requires_grad_(False).eval()
    return Trained(function, named, layers is not None, old_names, None, True, known, free, has_extractor)


def _named_layers(model: nn.Module, names: Sequence[str]) -> list[nn.Module]:
    try:
        parts = [model.get_submodule(name) for name in ([names] if isinstance(names, str) else names)]
    except AttributeError as error:
        raise ValueError(f"layers= takes names from model.named_modules(), but {error}.") from None
    return [layer for part in parts for layer in part.modules() if is_linear(layer)]


class _AlwaysEvaluating(nn.Module):
    def train(self, mode: bool = True) -> Any:
        """Stay in eval mode, in which the features were chosen, and keep every layer differentiable in it."""
        super().train(False)
        for layer in self.modules():
            if isinstance(layer, nn.RNNBase):  # cuDNN refuses in eval mode. Without dropout the two modes are alike.
                layer.training, layer.dropout = True, 0.0
            elif isinstance(layer, nn.TransformerEncoder):
                layer.use_nested_tensor = False
        return self


class _Features(_AlwaysEvaluating):
    def __init__(self, kernel: DEKLKernel) -> None:
        super().__init__()
        self.model: Any = nn.ModuleDict({"covar_module": kernel})

    def forward(self, x: Inputs) -> Tensor:
        return self.model.covar_module._root(x)


class _PriorMean(_AlwaysEvaluating):
    kernel: DEKLKernel

    def __init__(self, model: Any) -> None:
        super().__init__()
        self.mean_module, self.num_outputs = model.mean_module, model.num_outputs
        object.__setattr__(self, "kernel", model.covar_module)  # For its units. The features own it.

    def forward(self, x: Inputs) -> Tensor:
        return prior_mean(self.kernel, self.mean_module, self.num_outputs, x)


class _TrainedMean(_AlwaysEvaluating):
    """A ``model`` whose tensors keep their names, and the weights that turn its outputs into logits, if any."""

    mixing: Tensor | None

    def __init__(self, model: Any, mixing: Tensor | None) -> None:
        super().__init__()
        self.model = model
        self.register_buffer("mixing", None if mixing is None else mixing.detach())

    def forward(self, x: Inputs, *, prior: bool = False) -> Tensor:
        return self._outputs(x, prior) if self.mixing is None else self.mixing @ self._outputs(x, prior)

    def _outputs(self, x: Any, prior: bool) -> Tensor:
        raise NotImplementedError

    def prior_terms(self, x: Any) -> list[Term]:
        """Return the terms of the model's prior covariance at some rows, if it shows them."""
        return []


def own_terms(function: nn.Module, x: Inputs) -> list[Term]:
    """Return the terms of a model's kernel that hold no weights of a network, such as a trend or a season."""
    terms = function.prior_terms(x) if isinstance(function, _TrainedMean) and isinstance(x, Tensor) else []
    return [term for term in terms if term.kernel is not None and not _has_network(term.kernel)]


def _has_network(kernel: Kernel) -> bool:
    return any(list(part.feature_network.parameters()) for part in kernel.modules() if isinstance(part, DEKLKernel))


class OwnColumns(nn.Module):
    """Maps x to what its model's :func:`own_terms` read, side by side and as ``(..., W, N)``."""

    def __init__(self, function: nn.Module) -> None:
        super().__init__()
        self.function = function

    def forward(self, x: Tensor) -> Tensor:
        columns = torch.cat([term.columns for term in own_terms(self.function, x.flatten(0, -2))], dim=-1)
        return columns.unflatten(0, x.shape[:-1]).mT


class _KnownMean(nn.Module):
    def __init__(self, function: _TrainedMean) -> None:
        super().__init__()
        self.function = function

    def forward(self, x: Inputs) -> Tensor:
        return self.function(x, prior=True)


class _StockMean(_TrainedMean):
    def __init__(self, model: Any, mixing: Tensor | None) -> None:
        without_q = nn.ModuleDict({"covar_module": model.covar_module, "mean_module": model.mean_module})
        super().__init__(without_q, mixing)
        self.num_outputs, self.last_weights = model.num_outputs, nn.Parameter(weights_by_output(model).mean.clone())

    def _outputs(self, x: Inputs, prior: bool) -> Tensor:
        parts = self.model.covar_module, self.model.mean_module, self.num_outputs, x
        values = prior_mean(*parts) if prior else basis_of(*parts).values(self.last_weights)
        return values.squeeze(-2) if self.last_weights.dim() > 2 else values  # A Dirichlet's classes are a batch.


class NetworkMean(_TrainedMean):
    """A module whose outputs are ``(N,)`` or ``(N, T)``, a distribution of those, or something that has ``logits``."""

    def _outputs(self, x: Any, prior: bool) -> Tensor:
        if isinstance(x, Tensor) and x.dim() > 2:  # GPyTorch's batch dimensions.
            return self._outputs(x.flatten(0, -2), prior).unflatten(-1, x.shape[:-1]).movedim(0, -2)
        batch, wanted = whole_batch(x)
        outputs = self._call(batch.inputs if isinstance(batch, RowsFirst) else batch)
        if isinstance(outputs, MultivariateNormal):
            return _by_output(outputs)[:, wanted]
        outputs = (
            outputs.get("logits", outputs) if isinstance(outputs, Mapping) else getattr(outputs, "logits", outputs)
        )
        if not isinstance(outputs, Tensor) or outputs.dim() > 2:
            found = tuple(outputs.shape) if isinstance(outputs, Tensor) else type(outputs).__name__
            raise TypeError(f"The network must return a tensor of shape (N,) or (N, T), but returned {found}.")
        if outputs.dim() < 2:  # Of one row, a network that squeezes gives all its outputs like this.
            is_one_row = getattr(leaves(batch)[0], "shape", ())[:1] == (1,)
            outputs = outputs.reshape((1, -1) if is_one_row else (-1, 1))
        outputs = outputs.mT
        return outputs[:, wanted].to(at_least_float32(outputs.dtype))

    def for_likelihood(self, likelihood: Likelihood, x: Inputs) -> Callable[[Any], Tensor]:
        """Return the function whose values the likelihood takes. One logit is that of the second of two classes."""
        if not isinstance(likelihood, CategoricalLikelihood):
            return partial(self._outputs, prior=False)
        if len(outputs := self(x)) == 1 and likelihood.num_classes == 2:
            self.mixing = outputs.new_tensor([[0], [1]])
        return self

    def _call(self, x: Any) -> Any:
        """Give the parts of x to the arguments that they name, or in turn, if the network has that many."""
        if (dtype := Placement.of(self.model).dtype) != at_least_float32(dtype):
            x = Placement.of(self.model).inputs(x)
        parameters = inspect.signature(self.model.forward).parameters
        if isinstance(x, Mapping) and len(parameters) > 1 and next(iter(parameters)) in x:
            takes_any = any(each.kind is each.VAR_KEYWORD for each in parameters.values())
            return self.model(**{key: part for key, part in x.items() if takes_any or key in parameters})
        positional = [each for each in parameters.values() if each.kind is each.POSITIONAL_OR_KEYWORD]
        is_plain = type(x) in (tuple, list)  # A named tuple, such as a packed sequence, is one argument.
        return self.model(*x) if is_plain and 1 < len(x) <= len(positional) else self.model(x)


class _CalledMean(_TrainedMean):
    """A user's own model, whose ``__call__`` and wrappers all take effect."""

    def _outputs(self, x: Inputs, prior: bool) -> Tensor:
        if isinstance(x, Tensor) and x.dim() > 2:  # A multitask wrapper would claim the last batch dimension.
            return self._outputs(x.flatten(0, -2), prior).unflatten(-1, x.shape[:-1]).movedim(0, -2)
        if not prior:
            return _by_output(self.model(x))
        # A user's own __call__ need not take prior=, but it reaches the strategy.
        at_prior = copy.copy(self.model)
        vars(at_prior)["variational_strategy"] = partial(_call_at_prior, self.model.variational_strategy)
        return _by_output(at_prior(x))

    def prior_terms(self, x: Any) -> list[Term]:
        if type(self.model).__call__ not in (ApproximateGP.__call__, DEKL.__call__):
            x = self._reaching_the_strategy(x)
        return additive_terms(self.model.forward(x).lazy_covariance_matrix)

    def _reaching_the_strategy(self, x: Tensor) -> Any:
        """Return what the user's own ``__call__`` makes of x."""
        given, watched = [], copy.copy(self.model)

        def strategy(x: Any, **options: Any) -> Any:
            given.append(x)
            return self.model.variational_strategy(x, **options)

        vars(watched)["variational_strategy"] = strategy
        watched(x)
        return given[0]


def _call_at_prior(strategy: Any, x: Inputs, **options: Any) -> Any:
    return strategy(x, **options | {"prior": True})


class _ExactMean(_TrainedMean):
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
        return _by_output(prior), additive_terms(prior.lazy_covariance_matrix)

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


def _by_output(distribution: Any) -> Tensor:
    is_multitask = isinstance(distribution, MultitaskMultivariateNormal)
    return distribution.mean.mT if is_multitask else torch.atleast_2d(distribution.mean)
