"""What a trained model gives to its refinement."""

from collections.abc import Collection, Sequence
from typing import Any, NamedTuple

import torch
from gpytorch.kernels import Kernel
from gpytorch.likelihoods import Likelihood
from gpytorch.means import ConstantMean, Mean, MultitaskMean, ZeroMean
from gpytorch.mlls import MarginalLogLikelihood
from gpytorch.models import GP, ExactGP
from gpytorch.models.deep_gps import DeepGP
from torch import Tensor, nn

from ..kernels import DEKLKernel
from ..learners import weight_of
from ..models import FunctionMean, is_stock, parameter_groups
from ..training import FitRecord
from ..variational import DEKLVariationalStrategy
from ._exact_function import ExactMean
from ._functions import CalledMean, HeadFeatures, KnownMean, NetworkMean, PriorMean, StockMean, TrainedFunction

# The weights of the features: in a frozen function, and in GPyTorch's families.
_LAST_WEIGHTS = ("last_weights", "variational_mean", "natural_vec")


class Trained(NamedTuple):
    """What a model gives to its refinement.

    Attributes:
        function: The offset: the trained mean, or for a head the prior mean.
        layers: Those of its layers that may become Bayesian.
        named: If the user has chosen them, and not the budget, the layers under each of the user's names.
        old_names: The parameters in which format 2 would have differentiated it.
        features: A head's fixed features, which stand in for the gradient in those.
        has_learned: Whether the offset was trained on the rows, whose errors then understate its own.
        known: The mean function, if it is neither a constant nor a network that has learned. It is kept whole.
        free: The parameters that the user had not frozen.
        has_extractor: Whether its kernel reads the outputs of a network that has learned.
    """

    function: nn.Module
    layers: list[nn.Module]
    named: dict[str, list[nn.Module]] | None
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
        prior, features = PriorMean(model).requires_grad_(False), HeadFeatures(model.covar_module).requires_grad_(False)
        return Trained(prior, [], None, [], features, has_learned=False, known=prior if has_known else None)

    free = {parameter for parameter in model.parameters() if parameter.requires_grad}
    parts = [part for part in model.modules() if isinstance(part, Kernel | Mean)]
    has_extractor = bool(learned.difference(*(part.parameters() for part in parts)))
    function: TrainedFunction
    if isinstance(model, ExactGP):
        function = ExactMean(model, mixing, likelihood, keep_mean)
    else:
        kind = NetworkMean if is_network(model) else StockMean if is_stock(model) else CalledMean
        function = kind(model, mixing)
    if named is None:
        candidates = [each for each in _layers_in(function) if learned.intersection(each.parameters())]
        candidates += _feature_networks(function)
    else:
        candidates = [layer for part in named.values() for layer in part]
    folded = learned or {each for name, each in function.named_parameters() if name.endswith(_LAST_WEIGHTS)}
    old_names = [name for name, parameter in function.named_parameters() if parameter in folded]
    known = KnownMean(function) if has_known else None
    function.requires_grad_(False).eval()
    return Trained(function, candidates, named, old_names, None, True, known, free, has_extractor)


def _named_layers(model: nn.Module, names: Sequence[str]) -> dict[str, list[nn.Module]]:
    if not names:
        raise ValueError("layers= needs at least one name from model.named_modules().")
    try:
        parts = {name: model.get_submodule(name) for name in ([names] if isinstance(names, str) else names)}
    except AttributeError as error:
        raise ValueError(f"layers= takes names from model.named_modules(), but {error}.") from None
    last = _feature_networks(model)
    return {name: _layers_in(part) + [each for each in part.modules() if each in last] for name, part in parts.items()}


def _feature_networks(model: nn.Module) -> list[nn.Module]:
    """Each stands for the weights on its features, whose gradient is those features, whatever layers make them."""
    return [part.feature_network for part in model.modules() if isinstance(part, DEKLKernel)]


def _layers_in(module: nn.Module) -> list[nn.Module]:
    return [layer for layer in module.modules() if weight_of(layer) is not None]
