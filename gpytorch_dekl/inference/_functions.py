"""Each kind of model as a frozen function from x to latent means ``(..., T, N)``."""

import copy
import inspect
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import torch
from gpytorch.distributions import MultitaskMultivariateNormal, MultivariateNormal
from gpytorch.kernels import Kernel
from gpytorch.likelihoods import Likelihood
from gpytorch.models import ApproximateGP
from torch import Tensor, nn

from .._gpytorch.kernels import Term, additive_terms
from .._utils.inputs import Inputs, Placement, at_least_float32, leaves
from .._utils.layouts import RowsFirst, whole_batch
from ..kernels import DEKLKernel
from ..likelihoods import CategoricalLikelihood
from ..models import DEKL, basis_of, prior_mean, weights_by_output


class _AlwaysEvaluating(nn.Module):
    def train(self, mode: bool = True) -> Any:
        """Stay in eval mode, in which the features were chosen, and keep every layer differentiable in it."""
        super().train(False)
        for layer in self.modules():
            # cuDNN refuses in eval mode. Without dropout, the two modes are alike for torch's own layers.
            if getattr(type(layer), "forward", None) in (nn.LSTM.forward, nn.GRU.forward, nn.RNN.forward):
                vars(layer).update(training=True, dropout=0.0)
            elif isinstance(layer, nn.TransformerEncoder):
                layer.use_nested_tensor = False
            elif "_orig_mod" in layer._modules:  # Under torch.compile, each hook and shape would be compiled afresh.
                vars(layer)["forward"] = layer.get_submodule("_orig_mod").__call__
        return self


class HeadFeatures(_AlwaysEvaluating):
    """The features of a model whose network has nothing to train."""

    def __init__(self, kernel: DEKLKernel) -> None:
        super().__init__()
        self.model: Any = nn.ModuleDict({"covar_module": kernel})

    def forward(self, x: Inputs) -> Tensor:
        return self.model.covar_module._root(x)


class PriorMean(_AlwaysEvaluating):
    """The mean function of such a model."""

    kernel: DEKLKernel

    def __init__(self, model: Any) -> None:
        super().__init__()
        self.mean_module, self.num_outputs = model.mean_module, model.num_outputs
        object.__setattr__(self, "kernel", model.covar_module)  # For its units. The features own it.

    def forward(self, x: Inputs) -> Tensor:
        return prior_mean(self.kernel, self.mean_module, self.num_outputs, x)


class TrainedFunction(_AlwaysEvaluating):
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
    terms = function.prior_terms(x) if isinstance(function, TrainedFunction) and isinstance(x, Tensor) else []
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


class KnownMean(nn.Module):
    """The mean function of a trained model."""

    def __init__(self, function: TrainedFunction) -> None:
        super().__init__()
        self.function = function

    def forward(self, x: Inputs) -> Tensor:
        return self.function(x, prior=True)


class StockMean(TrainedFunction):
    """The mean of a :class:`DEKL` that computes nothing of its own."""

    def __init__(self, model: Any, mixing: Tensor | None) -> None:
        without_q = nn.ModuleDict({"covar_module": model.covar_module, "mean_module": model.mean_module})
        super().__init__(without_q, mixing)
        self.num_outputs, self.last_weights = model.num_outputs, nn.Parameter(weights_by_output(model).mean.clone())

    def _outputs(self, x: Inputs, prior: bool) -> Tensor:
        parts = self.model.covar_module, self.model.mean_module, self.num_outputs, x
        values = prior_mean(*parts) if prior else basis_of(*parts).values(self.last_weights)
        return values.squeeze(-2) if self.last_weights.dim() > 2 else values  # A Dirichlet's classes are a batch.


class NetworkMean(TrainedFunction):
    """A module that returns ``(N,)`` or ``(N, T)``, GPyTorch's distribution of those, or something with ``logits``."""

    def _outputs(self, x: Any, prior: bool) -> Tensor:
        if isinstance(x, Tensor) and x.dim() > 2:  # GPyTorch's batch dimensions.
            return self._outputs(x.flatten(0, -2), prior).unflatten(-1, x.shape[:-1]).movedim(0, -2)
        batch, wanted = whole_batch(x)
        outputs = self._call(batch.inputs if isinstance(batch, RowsFirst) else batch)
        if isinstance(outputs, MultivariateNormal):
            return by_output(outputs)[:, wanted]
        outputs = (
            outputs.get("logits", outputs) if isinstance(outputs, Mapping) else getattr(outputs, "logits", outputs)
        )
        if not isinstance(outputs, Tensor) or outputs.dim() > 2:
            found = tuple(outputs.shape) if isinstance(outputs, Tensor) else type(outputs).__name__
            raise TypeError(
                f"The network must return a tensor of shape (N,) or (N, T), but returned {found}. Wrap it in a module "
                "that does. For a mean and a log variance, return torch.stack([mean, log_variance], dim=-1)."
            )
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
        inner: Any = self.model.module if isinstance(self.model, nn.DataParallel) else self.model
        parameters = inspect.signature(getattr(inner, "_orig_mod", inner).forward).parameters  # Under torch.compile.
        if isinstance(x, Mapping) and len(parameters) > 1 and next(iter(parameters)) in x:
            takes_any = any(each.kind is each.VAR_KEYWORD for each in parameters.values())
            return self.model(**{key: part for key, part in x.items() if takes_any or key in parameters})
        positional = [each for each in parameters.values() if each.kind is each.POSITIONAL_OR_KEYWORD]
        is_plain = type(x) in (tuple, list)  # A named tuple, such as a packed sequence, is one argument.
        return self.model(*x) if is_plain and 1 < len(x) <= len(positional) else self.model(x)


class CalledMean(TrainedFunction):
    """A user's own model, whose ``__call__`` and wrappers all take effect."""

    def _outputs(self, x: Inputs, prior: bool) -> Tensor:
        if isinstance(x, Tensor) and x.dim() > 2:  # A multitask wrapper would claim the last batch dimension.
            return self._outputs(x.flatten(0, -2), prior).unflatten(-1, x.shape[:-1]).movedim(0, -2)
        if not prior:
            return by_output(self.model(x))
        # A user's own __call__ need not take prior=, but it reaches the strategy.
        at_prior = copy.copy(self.model)
        vars(at_prior)["variational_strategy"] = partial(_call_at_prior, self.model.variational_strategy)
        return by_output(at_prior(x))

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


def by_output(distribution: Any) -> Tensor:
    """Return a distribution's mean as ``(T, N)``."""
    is_multitask = isinstance(distribution, MultitaskMultivariateNormal)
    return distribution.mean.mT if is_multitask else torch.atleast_2d(distribution.mean)
