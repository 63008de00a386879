"""The surrogate model."""

import copy
from collections.abc import Callable
from itertools import takewhile
from typing import Any, cast

import torch
from botorch.acquisition.objective import PosteriorTransform
from botorch.models.gpytorch import GPyTorchModel
from botorch.models.model import FantasizeMixin, Model
from botorch.models.transforms.input import InputTransform
from botorch.models.transforms.outcome import OutcomeTransform
from botorch.posteriors import GPyTorchPosterior, Posterior
from gpytorch.likelihoods import Likelihood
from linear_operator.operators import DiagLinearOperator
from torch import Tensor

from .._files import archive
from .._gpytorch.distributions import FeatureNormal, join_outputs, outputs_in_turn
from .._gpytorch.operators import FeatureCovariance
from .._utils.checks import broadcast_batch_shapes
from .._utils.modes import evaluating
from .._weights import FullRank, Update
from ..likelihoods import constant_noise, without_gaps
from ..models import DEKL, Basis, FeaturesAndMean, weights_by_output
from ..variational import layout_of, with_weights
from ._failures import failure_signs, imputed
from ._fantasies import Fantasies
from ._likelihoods import likelihood_of
from ._networks import SearchNetwork
from ._observations import check_noise, check_observations, check_points, check_transformed, check_variances
from ._precision import KeepsPrecision, widen
from ._record import OutcomeRecord

# This part of each variance is independent between points, so that repeated points have a Cholesky factor.
_JITTER = 1e-10
# A likelihood holds the logarithm of its noise, which comes back this far off at most.
_ROUNDING = 1e-12


class DEKLSurrogate(KeepsPrecision, Model, FantasizeMixin):
    """A fitted :class:`~gpytorch_dekl.DEKL` as a BoTorch model. It keeps no table of its data.

    ``to(dtype)``, which BoTorch calls by itself, never lowers its precision. Results have the dtype of the points.

    Args:
        model: The posterior, in the transformed inputs and outcomes. Its outputs are the surrogate's.
        likelihood: A ``GaussianLikelihood``, a ``FixedNoiseGaussianLikelihood``, whose mean noise serves for new
            points, or a ``MultitaskGaussianLikelihood`` of rank 0.
        input_transform: The fitted transform that the model's inputs went through.
        outcome_transform: The fitted transform that its targets went through.

    Attributes:
        model: The posterior after all observations but fantasies.
        likelihood: The likelihood.

    Example:
        >>> surrogate = DEKLSurrogate(DEKL(MLPEnsemble(3)), gpytorch.likelihoods.GaussianLikelihood())
        >>> surrogate.posterior(torch.rand(20, 4, 3)).rsample(torch.Size([8])).shape
        torch.Size([8, 20, 4, 1])
    """

    transform_inputs: Callable[[Tensor], Tensor]  # Inherited from BoTorch, whose types mypy does not read.

    def __init__(
        self,
        model: DEKL,
        likelihood: Likelihood,
        *,
        input_transform: InputTransform | None = None,
        outcome_transform: OutcomeTransform | None = None,
    ) -> None:
        super().__init__()
        if not isinstance(model, DEKL):
            raise TypeError(f"DEKLSurrogate takes a DEKL model, got {type(model).__name__}.")
        FeaturesAndMean(model)  # Refuses a subclass that it could not follow.
        self.model, self.likelihood = model, likelihood
        constant_noise(likelihood, self.num_outputs)
        self._fantasies = Fantasies()
        self._record: OutcomeRecord | None = None
        self._shares_modules = False
        # BoTorch asks whether these attributes exist.
        if input_transform is not None:
            self.input_transform = input_transform
        if outcome_transform is not None:
            self.outcome_transform = outcome_transform
        self.eval()

    @property
    def num_outputs(self) -> int:
        """The number of outputs m."""
        return self.model.num_outputs or 1

    @property
    def batch_shape(self) -> torch.Size:
        """The batch shape of the model and of any fantasies."""
        shapes = (update.step.shape[:-3] for update in self._fantasies.updates)
        return torch.broadcast_shapes(layout_of(self.model)[0], *shapes)

    @property
    def _supports_cache_root(self) -> bool:
        """BoTorch's noisy acquisitions handle one-to-many input transforms only where they cache a Cholesky factor."""
        return getattr(getattr(self, "input_transform", None), "is_one_to_many", False)

    def train(self, mode: bool = True) -> "DEKLSurrogate":
        """Set the mode of the model and the likelihood. The transforms stay fitted."""
        self.training = mode
        for name, module in self.named_children():
            module.train(mode and not name.endswith("_transform"))
        return self

    def eval(self) -> "DEKLSurrogate":
        """Set eval mode."""
        return self.train(False)

    def posterior(
        self,
        X: Tensor,
        output_indices: list[int] | None = None,
        observation_noise: bool | Tensor = False,
        posterior_transform: PosteriorTransform | None = None,
    ) -> Posterior:
        """Return the joint posterior at ``X``, ``(..., q, d)``.

        Args:
            X: The points.
            output_indices: The outputs to keep. The default is all.
            observation_noise: ``True`` adds the likelihood's noise. A tensor ``(..., q, m)`` adds those variances,
                which are in the transformed outcomes, as everywhere in BoTorch.
            posterior_transform: Applied last.
        """
        X = check_points(X)
        x = self.transform_inputs(widen(X, self.model.covar_module))
        mean, root = self._predict(x)
        noise = _JITTER * root.square().sum(-1) + torch.finfo(X.dtype).tiny
        if isinstance(observation_noise, Tensor) or observation_noise:
            added = observation_noise if isinstance(observation_noise, Tensor) else self._likelihood_noise()
            noise = noise + check_noise(added, mean.mT.shape, allow_zero=True)

        transform = getattr(self, "outcome_transform", None)
        if transform is not None and transform._is_linear:  # Its own untransform_posterior would lose the root.
            mean, scale = (part.mT for part in transform.untransform(mean.mT, torch.ones_like(mean.mT), X=x))
            root, noise, transform = root * scale.sqrt().unsqueeze(-1), noise * scale, None
        if output_indices is not None:
            mean, noise = mean[..., output_indices, :], noise[..., output_indices, :]
            root = root[..., output_indices, :, :]
            transform = None if transform is None else transform.subset_output(output_indices)

        # BoTorch's cached factor, and some posterior transforms, take only a covariance that lists the outputs in turn.
        join = outputs_in_turn if posterior_transform is not None or self._supports_cache_root else join_outputs
        posterior = _as_posterior(mean.to(X.dtype), root.to(X.dtype), noise.to(X.dtype), join)
        if transform is not None:
            posterior = transform.untransform_posterior(posterior, X=x)
        if posterior_transform is None:
            return posterior
        return posterior_transform(posterior, X=X)

    def condition_on_observations(self, X: Tensor, Y: Tensor, noise: Tensor | None = None) -> "DEKLSurrogate":
        """Return a surrogate that has also seen these points, in closed form. It shares this one's learners.

        The cost does not depend on the points seen so far. Batches of observations, and those that carry gradients,
        are fantasies: they and all later ones are kept as differentiable corrections beside ``model``, each of which
        adds to the cost. So detach real observations.

        Args:
            X: ``(..., n, d)``, untransformed.
            Y: ``(..., n, m)``, untransformed. It may have more batch dimensions than X. NaN means not measured.
                A result of :func:`fit_surrogate` recognises failed runs in ``(n, m)`` as its fit did.
            noise: Their variances ``(..., n, m)``, in the transformed outcomes. By default, and where it is NaN, they
                are the likelihood's.
        """
        result = self._shallow_copy()
        if isinstance(X, Tensor) and X.dim() > 1 and X.size(-2) == 0 == Y.numel():
            return result
        X, Y = (widen(part, self.model.covar_module) for part in check_observations(X, Y, self.num_outputs))
        x = self.input_transform.preprocess_transform(X) if hasattr(self, "input_transform") else X
        broadcast_batch_shapes(X=x.shape[:-2], Y=Y.shape[:-2], model=self.batch_shape)
        given = check_variances(noise, Y, allow_zero=self._record is not None)
        if self._record is None or Y.dim() > 2:
            result._observe(x, self._transform_outcomes(x, Y), self._noise_of(given))
            return result

        signs = failure_signs(Y, self._record.valid_range, known=self._ordinary_outcomes(x))
        y = self._transform_outcomes(x, Y.masked_fill(signs != 0, torch.nan))
        if not self._fantasies.updates:  # They are in units of the model's present spread.
            result._adopt_record(self._record.after(y.detach()))
        result._observe(x, y, result._noise_of(given))
        result._observe_failures(x, signs)
        return result

    def state_dict(self, *args: Any, **kwargs: Any) -> Any:
        """Return the state, which reveals what :meth:`save` says a file does."""
        return Model.state_dict(self._with_updates_absorbed(), *args, **kwargs)

    def save(self, path: archive.FilePath) -> None:
        """Write the surrogate to one file, atomically.

        The file lists no points and no outcomes. It holds the bounds, or else each column's mean and deviation; each
        outcome's mean, deviation and noise; any ``valid_range``; and the posterior. A batch of fantasies adds a
        correction for each of its points and of any later ones, from which they can be worked out. Of one or two runs,
        or where all but one agree, the averages give the values away. A state dict of ``SingleTaskDEKL`` also holds
        checksums, which confirm a guess at the whole data, and its transforms: a ``Normalize`` without ``bounds``
        holds the points' extremes.

        **The posterior does not hide the runs.** Its mean passes through those that had little noise, so whoever knows
        a point can read its outcome. Its variance dips at the points, so they can be found too, above all when there
        are fewer than its 450 or so features. Share the file only with those who may see the runs.

        A surrogate with transforms, or with a network that is not made of this library's parts, is refused.
        """
        if hasattr(self, "input_transform") or hasattr(self, "outcome_transform"):
            raise TypeError("A file cannot hold BoTorch's transforms. Use state_dict instead.")
        settled = self._with_updates_absorbed()
        content = {
            "model": SearchNetwork.pack_model(settled.model),
            "noise": self._likelihood_noise().expand(1, self.num_outputs)[0].cpu(),
            "fantasies": dict(settled._fantasies.state_dict()),
            "record": {} if self._record is None else dict(self._record.state_dict()),
        }
        archive.save(path, "DEKLSurrogate", content)

    @staticmethod
    def load(path: archive.FilePath, *, device: str | torch.device = "cpu") -> "DEKLSurrogate":
        """Read a file that :meth:`save` wrote, in float64. No code in the file is run."""
        with archive.reading(path, "DEKLSurrogate") as content:
            surrogate = DEKLSurrogate(SearchNetwork.unpack_model(content["model"]), likelihood_of(content["noise"]))
            surrogate._fantasies = Fantasies.from_state(content["fantasies"], "")
            surrogate._record = OutcomeRecord.from_state(content["record"], "")
        return surrogate.requires_grad_(False).to(device)

    def subset_output(self, idcs: list[int]) -> Model:
        """Not available: the outputs share their learners."""
        raise NotImplementedError("Pass output_indices= to posterior, or fit a surrogate to those columns alone.")

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *args: Any, **kwargs: Any) -> None:
        if any(name.startswith(f"{prefix}model.") for name in state_dict):
            device = next(self.model.parameters()).device
            self._fantasies = Fantasies.from_state(state_dict, f"{prefix}_fantasies.").to(device)
            record = OutcomeRecord.from_state(state_dict, f"{prefix}_record.")
            self._record = None if record is None else record.to(device)
        if self._shares_modules:  # They share the learners, and their own q would no longer fit them.
            self._modules.update(copy.deepcopy(self._modules))
            self._shares_modules = False
        super()._load_from_state_dict(state_dict, prefix, *args, **kwargs)

    def _shallow_copy(self) -> "DEKLSurrogate":
        """Return a copy that shares this one's modules, until it is given others."""
        self._shares_modules = True
        result = copy.copy(self)
        result._modules = dict(self._modules)
        return result

    @torch.no_grad()
    def _with_updates_absorbed(self) -> "DEKLSurrogate":
        """Return this posterior with no correction for a single row, as far as it can be had without a batch."""
        updates = self._fantasies.updates
        plain = list(takewhile(lambda update: update.step.dim() == 3, updates))
        if not plain:
            return self
        weights = weights_by_output(self.model).map(Tensor.double).full_rank()
        mean, root = weights.mean, weights.scale_tril
        for update in plain:
            mean, root = update.apply(mean, root)
        rotation, triangle = torch.linalg.qr(root.mT)
        signs = triangle.diagonal(dim1=-2, dim2=-1).sign().unsqueeze(-2)  # A Cholesky factor's diagonal is positive.
        rotation, scale_tril = rotation * signs, triangle.mT * signs
        result = self._shallow_copy()
        result._set_weights(FullRank(mean, scale_tril))
        later = updates[len(plain) :]
        result._fantasies = Fantasies(
            Update(each.design @ rotation, each.shrink @ rotation, rotation.mT @ each.step) for each in later
        )
        return result

    def _transform_outcomes(self, x: Tensor, Y: Tensor) -> Tensor:
        y = self.outcome_transform(Y, X=x)[0] if hasattr(self, "outcome_transform") else Y
        return check_transformed(x, y, Y)[1]

    @torch.no_grad()
    def _ordinary_outcomes(self, x: Tensor) -> Tensor:
        """Return untransformed values ``(K, m)`` that are ordinary: the usual range, and the predictions at x."""
        predicted = self._predict(x)[0].mT
        values = torch.stack(torch.broadcast_tensors(predicted, *cast(OutcomeRecord, self._record).usual_range))
        if hasattr(self, "outcome_transform"):
            values = self.outcome_transform.untransform(values, X=x)[0]
        return values.flatten(0, -2)

    def _observe(self, x: Tensor, y: Tensor, noise: Tensor) -> None:
        """Condition in place on transformed observations: in the model if it can hold them, or else as a fantasy."""
        y, noise = without_gaps(y, noise)
        has_gradient = torch.is_grad_enabled() and (x.requires_grad or y.requires_grad or noise.requires_grad)
        if self._fantasies.updates or has_gradient or max(x.dim(), y.dim(), noise.dim()) > 2:
            update = Update.observe(*self._predict(x), y.mT.double(), noise.mT)
            self._fantasies = Fantasies([*self._fantasies.updates, update])
        else:
            self.model = self.model.condition(x, y, noise=noise)

    @torch.no_grad()
    def _observe_failures(self, x: Tensor, signs: Tensor) -> None:
        """Condition in place on a poor result wherever ``signs`` ``(n, m)`` is not 0."""
        has_failed = signs.any(-1)
        if has_failed.any():
            x, signs = x[..., has_failed, :], signs[has_failed]
            mean, root = self._predict(x)
            self._observe(x, *imputed(mean.mT, root.square().sum(-1).mT, signs, cast(OutcomeRecord, self._record)))

    def _set_weights(self, weights: FullRank) -> None:
        """Replace the model by one with these weights ``(m, F)``."""
        if self.model.num_outputs is None:
            weights = weights.map(lambda part: part.squeeze(0))
        self.model = with_weights(self.model, weights)

    def _noise_of(self, given: Tensor) -> Tensor:
        """Return the variances to condition with, from the user's, which may be NaN."""
        nugget = 0 if self._record is None else self._record.nugget
        return torch.where(given.isnan(), self._likelihood_noise(), given + nugget)

    def _adopt_record(self, record: OutcomeRecord) -> None:
        """Take a later record, and give the model any new scale that it has."""
        earlier, self._record = cast(OutcomeRecord, self._record), record
        if ((factor := record.scale / earlier.scale) != 1).any():
            weights = weights_by_output(self.model).full_rank()
            self._set_weights(weights.times(factor))
            known_noise = (self._likelihood_noise()[0] - earlier.nugget * (1 + _ROUNDING)).clamp_min(0)
            self.likelihood = likelihood_of(known_noise + record.nugget)

    def _predict(self, x: Tensor) -> tuple[Tensor, Tensor]:
        """Return the float64 mean ``(..., m, q)`` and covariance root ``(..., m, q, F)`` at transformed inputs."""
        broadcast_batch_shapes(X=x.shape[:-2], model=self.batch_shape)
        with evaluating(self.model):
            features, offset = FeaturesAndMean(self.model)(x)
        return self._project(Basis(features.double(), offset))

    def _project(self, basis: Basis) -> tuple[Tensor, Tensor]:
        """Return the moments of :meth:`_predict`, after the fantasies."""
        mean, root = basis.moments(weights_by_output(self.model).map(Tensor.double))
        for update in self._fantasies.updates:
            mean, root = update.apply(mean, root)
        return mean, root

    def _likelihood_noise(self) -> Tensor:
        return constant_noise(self.likelihood, self.num_outputs).detach().double()


# BoTorch caches that factor only for a GPyTorchModel. Nothing is inherited.
GPyTorchModel.register(DEKLSurrogate)


def _as_posterior(mean: Tensor, root: Tensor, noise: Tensor, join: Callable[[Any], Any]) -> Posterior:
    """Join a mean ``(..., m, q)``, a root ``(..., m, q, F)`` and independent variances."""
    mean, noise = torch.broadcast_tensors(mean, noise)
    root, single = root.expand(*mean.shape, -1), mean.size(-2) == 1
    if single:
        mean, root, noise = mean.squeeze(-2), root.squeeze(-3), noise.squeeze(-2)
    normal = FeatureNormal(mean, FeatureCovariance(root) + DiagLinearOperator(noise))
    return GPyTorchPosterior(normal if single else join(normal))
