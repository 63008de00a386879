"""From a trained model to its refinement."""

import copy
from collections.abc import Iterator

import torch
from gpytorch.likelihoods import Likelihood, SoftmaxLikelihood
from gpytorch.mlls import MarginalLogLikelihood
from gpytorch.models import GP
from gpytorch.variational import CholeskyVariationalDistribution
from torch import Tensor
from torch.nn.functional import pad

from .._utils.checks import check_computed
from .._utils.inputs import Inputs, Placement
from .._utils.modes import independent_copy, without_autocast
from .._utils.rows import Rows
from .._utils.sketches import row_keys, sketch
from .._utils.sources import Data, open_source, open_validation, sample_rows
from .._weights import Gaussian, LowRankPlusDiagonal
from ..likelihoods import CategoricalLikelihood, Response, gaussian_likelihood, response_of
from ..models import DEKL, FunctionMean, from_weights, is_stock, parameter_groups
from ..training import FitRecord, TargetRules, hold_out
from ..variational import family_of
from ._design import CHUNK_ROWS, Chunk, Design, Posterior
from ._distinct import DistinctRows
from ._features import Layout, choose_features, remote_weight
from ._functions import Trained, check_model, freeze
from ._gaussian import gaussian_posterior
from ._laplace import blind_checks, laplace_posterior
from ._network import RefinedFeatures, TrainedMean

# Fewer rows than this cannot improve on the error bars of a network that has learned from other rows.
_HANDFUL = 30


@torch.inference_mode(False)
@torch.no_grad()
def refine(
    model: GP,
    likelihood: Likelihood,
    data: Data,
    *,
    validation: Data | None = None,
    generator: torch.Generator | None = None,
) -> tuple[DEKL, Likelihood]:
    """Return a model whose error bars cover the learners' own weights, and grow away from the data.

    Its features are the gradient of the trained mean in those weights, and random Fourier features. The mean is fitted
    again on them, and the prior scales and the noise are chosen. Gaussian noise is exact, and labels and counts get a
    Laplace approximation. The arguments stay as they are.

    A :class:`DEKL` whose network has nothing to train is a head on fixed features, and needs no :func:`fit` first.

    Args:
        model: A :class:`DEKL`, an ``ApproximateGP`` with a :class:`DEKLVariationalStrategy`, or an ``ExactGP`` with a
            :class:`DEKLKernel`. Batch mode is refused.
        likelihood: A Gaussian, multitask Gaussian, Bernoulli, categorical or count likelihood.
        data: The rows that it trained on, as for :func:`fit`. They are read three times, and copies count once. Their
            features are kept in a temporary file.
        validation: Rows that it did not train on. They set the width of the error bars, and then join the posterior.
            Rows of ``data`` that :func:`fit` held out do the same. With neither, the error bars are as wide as those
            of a model that has no network.
        generator: The source of the random features. The default is a fixed seed, so that a call can be repeated.

    Returns:
        A :class:`DEKL` with frozen features, and its likelihood, both in eval mode. A ``SoftmaxLikelihood`` becomes a
        :class:`CategoricalLikelihood`. A model that has learned from other rows, and is given fewer than 30, is copied.

    Example:
        >>> x = torch.randn(200, 3)
        >>> labels = (x[:, 0] * x[:, 1] > 0).long()
        >>> head = DEKL(nn.Identity(), num_features=3, num_outputs=2)
        >>> head, likelihood = refine(head, CategoricalLikelihood(2), (x, labels))
        >>> likelihood(head(torch.tensor([[1.0, 1, 0], [1, -1, 0]]))).probs.argmax(-1).tolist()
        [1, 0]
    """
    check_model(model)
    _check_likelihood(likelihood)
    # A stock model's q is only read, and for many classes it is most of the memory.
    uncopied = {id(parameter): parameter for parameter in model.variational_parameters() if is_stock(model)}
    model, likelihood = (part.eval() for part in copy.deepcopy((model, likelihood), uncopied))
    placement, record = Placement.of(model), FitRecord.of(model)
    generator = torch.Generator().manual_seed(0) if generator is None else generator
    rows, num_outputs = _open(model, likelihood, data, validation, placement)
    if validation is None and rows.count < _HANDFUL and _has_learned_elsewhere(model, record, rows.count):
        return independent_copy(model), likelihood

    with without_autocast(placement.device):
        trained = freeze(model, likelihood)
        if isinstance(likelihood, CategoricalLikelihood | SoftmaxLikelihood):  # The trained function gives logits.
            likelihood, num_outputs = CategoricalLikelihood(likelihood.num_classes), likelihood.num_classes
        response = response_of(likelihood)
        sample = sample_rows(rows.passes()[0], CHUNK_ROWS, generator)
        inputs, targets = [piece.x for piece in sample], response.as_numbers(torch.cat([piece.y for piece in sample]))
        if response.is_real and trained.known is not None:
            targets = targets - torch.cat([trained.known(x).mT for x in inputs])
        features, layout = choose_features(trained, inputs, targets, generator, for_labels=response.has_temperature)

        pieces: list[Tensor] = []
        design = Design(_chunks(each, trained, features, pieces) for each in rows.passes())
        sketches = torch.cat(pieces)
        is_unseen = torch.arange(len(design), device="cpu") >= design.sizes[0]
        if record.unseen is not None:
            is_unseen |= torch.isin(row_keys(sketches), record.unseen)

        if response.is_gaussian:
            # Where no network has seen the rows, any of them can be left out exactly.
            held_out = design[is_unseen] if layout.is_flattered or is_unseen.any() else design
            posterior, noise = gaussian_posterior(design, held_out, layout, generator, has_learned=trained.has_learned)
            likelihood = gaussian_likelihood(noise, num_outputs)
        else:
            y = torch.cat([chunk.y[:, 0] for chunk in design])
            if isinstance(likelihood, CategoricalLikelihood):
                likelihood = CategoricalLikelihood.of_labels(y, likelihood.num_classes)
            posterior = _of_labels_or_counts(design, is_unseen, sketches, layout, response_of(likelihood), generator)
            if features.remoteness is not None:
                mean = torch.cat([posterior.mean, remote_weight(y, num_outputs)], dim=-1)
                posterior = posterior._replace(mean=mean, stddev=pad(posterior.stddev, (0, 1), value=1))
    refined = _assemble(features, trained, inputs[0], posterior, num_outputs)
    likelihood.zero_grad()
    return refined, likelihood.to(placement.device, refined.covar_module.dtype).eval()


def _has_learned_elsewhere(model: GP, record: FitRecord, num_rows: int) -> bool:
    """Whether this is a :class:`DEKL` that was trained on other rows and then conditioned, as in meta-learning."""
    if not is_stock(model) or not parameter_groups(model)["learners"]:
        return False
    is_conditioned = hasattr(family_of(model), "is_given") and type(family_of(model)) is CholeskyVariationalDistribution
    return is_conditioned and not 0 < record.num_rows <= num_rows


def _of_labels_or_counts(
    design: Design, is_unseen: Tensor, sketches: Tensor, layout: Layout, response: Response, generator: torch.Generator
) -> Posterior:
    if is_unseen.any():
        return laplace_posterior(
            design, design[~is_unseen] or design, design[is_unseen].sample(generator), layout, response
        )
    is_held_out = hold_out(sketches, response, generator)
    training, held_out = design[~is_held_out], design[is_held_out] or design  # One row can only check itself.
    if layout.is_flattered:
        return laplace_posterior(
            design, design, blind_checks(training, held_out, layout, response, generator), layout, response
        )
    return laplace_posterior(design, training, held_out.sample(generator), layout, response)


def _check_likelihood(likelihood: Likelihood) -> None:
    response = response_of(likelihood)
    if not (response.has_constant_noise or response.is_discrete):
        raise TypeError(
            "refine takes a Gaussian, multitask Gaussian, Bernoulli, categorical or count likelihood; got "
            f"{type(likelihood).__name__}. For real targets, pass GaussianLikelihood(): refine chooses its noise."
        )


def _open(
    model: GP, likelihood: Likelihood, data: Data, validation: Data | None, placement: Placement
) -> tuple[DistinctRows, int | None]:
    """Return the checked data and validation data, and the number of targets in a row if they have a dimension."""
    source = open_source(data, placement)
    rules = TargetRules(MarginalLogLikelihood(likelihood, model), source.example())
    if rules.batch_shape:
        raise ValueError(
            f"refine takes one model and one data set, but the output has batch shape {tuple(rules.batch_shape)}. "
            "Join a batch of models with merge first."
        )

    def check(x: Inputs, y: Tensor, *noise: Tensor) -> Rows:
        rows = rules.check(x, y, *noise, collated=False)
        if rows.y.isnan().any():
            raise ValueError("y holds NaN, which refine does not take. Drop such rows, and add them with condition.")
        return rows

    source.check_with(check)
    held_out = [] if validation is None else [open_validation(validation, placement, check)]
    return DistinctRows([source, *held_out]), rules.num_targets


def _chunks(
    pieces: Iterator[Rows], trained: Trained, features: RefinedFeatures, sketches: list[Tensor]
) -> Iterator[Chunk]:
    """Compute the rows' features, and append their sketches to a list."""
    for rows in pieces:
        sketches.append(sketch(rows))
        values = check_computed(features(rows.x))
        offset = check_computed(trained.function(rows.x)).mT.to(values.dtype)
        known = torch.zeros_like(offset) if trained.known is None else trained.known(rows.x).mT.to(offset)
        yield Chunk(values, offset, known, rows.y.reshape(rows.num_rows, -1))


def _assemble(
    features: RefinedFeatures, trained: Trained, example: Inputs, posterior: Posterior, num_outputs: int | None
) -> DEKL:
    like = features.fourier.frequency
    posterior = Posterior(*(part.to(like) for part in posterior))
    features.rotation = posterior.rotation
    weights: Gaussian = LowRankPlusDiagonal.diagonal(posterior.mean, posterior.stddev)
    weights = weights.unbind(0)[0] if num_outputs is None else weights
    function = TrainedMean(trained.function, example) if trained.has_learned else trained.function
    known = trained.known and TrainedMean(trained.known, example)
    mean = FunctionMean(function, posterior.factor.clone(), posterior.constant, known)
    return from_weights(features, weights, num_outputs=num_outputs, mean_module=mean).eval()
