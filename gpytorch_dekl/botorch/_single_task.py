"""The surrogate behind the constructor that BoTorch's tools and Ax call."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from botorch.models.transforms.input import InputTransform
from botorch.models.transforms.outcome import OutcomeTransform
from botorch.utils.datasets import SupervisedDataset
from gpytorch.mlls import MarginalLogLikelihood
from gpytorch.models import GP
from torch import Tensor

from .._utils.checks import broadcast_batch_shapes
from .._utils.checksums import fingerprint
from ._batches import as_batch
from ._failures import failure_signs
from ._fit import fit_checked
from ._likelihoods import likelihood_of
from ._observations import check_observations, check_transformed, check_valid_range, check_variances
from ._surrogate import DEKLSurrogate


class SingleTaskDEKL(DEKLSurrogate, GP):
    """:func:`fit_surrogate` with the constructor of ``SingleTaskGP``, for Ax and ``batch_cross_validation``.

    It is fitted once it is built, and ``fit_gpytorch_mll`` leaves it as it is. It loads the state dict of a model of
    the same observations and ``train_Yvar``. Any other is a warm start, which is not needed here and is skipped.

    Args:
        train_X: The points, ``(n, d)``, or ``(b, n, d)`` for b data sets that are fitted one after another.
        train_Y: Their outcomes, ``(n, m)`` or ``(b, n, m)``.
        train_Yvar: The variances of their noise.
        input_transform: None is needed. It must leave the columns in ``cat_dims`` as they are.
        outcome_transform: None is needed, but ``Log`` helps with outcomes that span orders of magnitude.
        bounds: The untransformed ends of the search space, ``(2, d)``. The default is those of a ``Normalize``, or
            else as for :func:`fit_surrogate`. Ax passes those of its search space.
        cat_dims: As for :func:`fit_surrogate`.
        valid_range: As for :func:`fit_surrogate`, in the untransformed outcomes.
        hidden_sizes: As for :func:`fit_surrogate`.
        num_steps: As for :func:`fit_surrogate`.

    Example:
        >>> train_X = torch.rand(10, 2, dtype=torch.float64)
        >>> SingleTaskDEKL(train_X, train_X[:, :1]).posterior(train_X).mean.shape
        torch.Size([10, 1])
    """

    def __init__(
        self,
        train_X: Tensor,
        train_Y: Tensor,
        train_Yvar: Tensor | None = None,
        input_transform: InputTransform | None = None,  # Ax looks for the transforms among the positional arguments.
        outcome_transform: OutcomeTransform | None = None,
        *,
        bounds: Tensor | None = None,
        cat_dims: Sequence[int] | None = None,
        valid_range: Tensor | tuple[float, float] | None = None,
        hidden_sizes: Sequence[int] | None = None,
        num_steps: int | None = None,
    ) -> None:
        X, Y = check_observations(train_X, train_Y)
        ends = check_valid_range(valid_range, Y)
        # Failures are found first: a transform would make a penalty a measurement.
        signs = torch.stack([failure_signs(each, ends) for each in Y.reshape(-1, *Y.shape[-2:])]).view_as(Y)
        ordinary = Y.masked_fill(signs != 0, torch.nan)
        x, y, variances = X, ordinary, train_Yvar
        if input_transform is not None:
            x = input_transform.to(X).train()(X)
            bounds = _transformed_bounds(bounds, input_transform.eval(), X)
        if outcome_transform is not None:
            if ((signs != 0).any(-2) & ordinary.isnan().all(-2)).any():
                raise ValueError(
                    "Every run of an outcome has failed, so there is nothing to fit outcome_transform to. Leave it out."
                )
            y, variances = outcome_transform.train()(ordinary, variances, X=x)
        x, y = check_transformed(x, y, ordinary)

        data = x, y, signs, variances, bounds
        fit = partial(
            fit_checked,
            valid_range=ends,
            cat_dims=cat_dims,
            campaigns=(),
            hidden_sizes=hidden_sizes,
            num_steps=num_steps,
        )
        batch_shape = broadcast_batch_shapes(train_X=x.shape[:-2], train_Y=y.shape[:-2])
        if len(batch_shape) > 1:
            raise ValueError(f"The data may have one batch dimension, but has {tuple(batch_shape)}.")
        if batch_shape:
            parts = [_unbind(each, batch_shape.numel()) for each in data]
            fits = [fit(*each) for each in zip(*parts, strict=True)]
            model, record = as_batch([each.model for each in fits]), None
            likelihood = likelihood_of(torch.cat([each._likelihood_noise() for each in fits]))
        else:
            fitted = fit(*data)
            model, likelihood, record = fitted.model, fitted.likelihood, fitted._record
        super().__init__(model, likelihood, input_transform=input_transform, outcome_transform=outcome_transform)
        self._record = record
        self.register_buffer("_observations", _checksum(X, Y))
        self.register_buffer("_known_noise", _checksum(check_variances(train_Yvar, Y, allow_zero=True)))

    @classmethod
    def construct_inputs(
        cls, training_data: SupervisedDataset, categorical_features: Sequence[int] | None = None, **options: Any
    ) -> dict[str, Any]:
        """Return the constructor's arguments, from Ax's data and ``model_options``."""
        return {"cat_dims": categorical_features, **super().construct_inputs(training_data), **options}

    def custom_fit(self, mll: MarginalLogLikelihood, **_: Any) -> MarginalLogLikelihood:
        """Tell ``fit_gpytorch_mll`` that nothing is left to fit."""
        return mll.eval()

    def _set_transformed_inputs(self) -> None:
        """A model list asks for this, but there are no training inputs to transform."""

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *args: Any, **kwargs: Any) -> None:
        own = {prefix + name: checksum for name, checksum in self.named_buffers(recurse=False)}
        saved = {name: state_dict.setdefault(name, own[name]) for name in own}  # Format 2 has none of the noise.
        # A fit to other data is of no use. In Ax's cross-validation, it has even seen the held-out rows.
        if any(saved[name].tolist() != own[name].tolist() for name in own):
            for name in [name for name in state_dict if name.startswith(prefix)]:
                del state_dict[name]
            state_dict.update(self.state_dict(prefix=prefix))
        super()._load_from_state_dict(state_dict, prefix, *args, **kwargs)


def _checksum(*tensors: Tensor) -> Tensor:
    return torch.tensor(list(fingerprint(*tensors).encode()), device=tensors[0].device)


def _transformed_bounds(bounds: Tensor | None, transform: InputTransform, X: Tensor) -> Tensor | None:
    ends = getattr(transform, "bounds", None) if bounds is None else torch.as_tensor(bounds).to(X)
    if ends is None or (bounds is None and ends.size(-1) != X.size(-1)):
        return None
    return transform.preprocess_transform(ends)


def _unbind(values: Tensor | None, size: int) -> Sequence[Any]:
    return [None] * size if values is None else values.expand(size, -1, -1).unbind()
