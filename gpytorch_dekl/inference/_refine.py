"""From a trained model to its refinement."""

import copy
from collections.abc import Iterator

import torch
from gpytorch.likelihoods import Likelihood, SoftmaxLikelihood
from gpytorch.mlls import MarginalLogLikelihood
from gpytorch.models import GP
from torch import Tensor, nn

from .._utils.checks import check_computed
from .._utils.inputs import Inputs, Placement
from .._utils.modes import without_autocast
from .._utils.rows import Rows
from .._utils.sources import CHUNK_SIZE, Data, Source, open_source, open_validation
from .._weights import Gaussian, LowRankPlusDiagonal
from ..likelihoods import CategoricalLikelihood, gaussian_likelihood, response_of
from ..models import DEKL, FunctionMean, from_weights, is_stock
from ..training import TargetRules
from ._design import CHUNK_ROWS, Chunk, Design, Posterior, sample_rows
from ._features import choose_features
from ._functions import Trained, check_model, freeze
from ._gaussian import gaussian_posterior
from ._laplace import laplace_posterior
from ._network import RefinedFeatures, TrainedMean

# The part of its rows that a head holds out while it chooses a prior scale, if it has no validation rows.
_HELD_OUT_SHARE = 0.2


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
        data: The rows that it trained on, as for :func:`fit`. They are read twice. Their features are kept in a
            temporary file.
        validation: Rows that it did not train on. They set the width of the error bars, and then join the posterior.
            Without them, a network that has overfitted still looks too sure. A head does not need them.
        generator: The source of the random features. The default is a fixed seed, so that a call can be repeated.

    Returns:
        A :class:`DEKL` with frozen features, and its likelihood, both in eval mode. A ``SoftmaxLikelihood`` becomes a
        :class:`CategoricalLikelihood`.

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
    placement = Placement.of(model)
    generator = torch.Generator().manual_seed(0) if generator is None else generator
    source, validation_source, num_outputs = _open(model, likelihood, data, validation, placement)

    with without_autocast(placement.device):
        trained = freeze(model, likelihood)
        if isinstance(likelihood, CategoricalLikelihood | SoftmaxLikelihood):  # The trained function gives logits.
            likelihood, num_outputs = CategoricalLikelihood(likelihood.num_classes), likelihood.num_classes
        response = response_of(likelihood)
        sample = sample_rows(source.chunks(CHUNK_ROWS), CHUNK_ROWS, generator)
        targets = response.as_numbers(torch.cat([rows.y for rows in sample]))
        features, layout = choose_features(trained, [rows.x for rows in sample], targets, generator)

        design = Design(_chunks(each, trained, features) for each in (source, validation_source) if each is not None)
        training, held_out = design[: design.sizes[0]], design[design.sizes[0] :]
        if not trained.has_learned and response.is_gaussian:  # Any row can be left out exactly.
            held_out = design
        elif not trained.has_learned and validation is None:
            shuffled, count = design.shuffled(generator), int(_HELD_OUT_SHARE * len(design))
            training, held_out = shuffled[count:], shuffled[:count]
        # One chunk of them chooses the last few numbers. More would add cost and no precision that matters.
        checks = held_out.shuffled(generator)[:CHUNK_SIZE].whole() if held_out else None

        if response.is_gaussian:
            posterior, noise = gaussian_posterior(design, checks, layout, has_learned=trained.has_learned)
            likelihood = gaussian_likelihood(noise, num_outputs)
        else:
            posterior = laplace_posterior(design, training, checks, layout, response)
    function = TrainedMean(trained.function, sample[0].x) if trained.has_learned else trained.function
    refined = _assemble(features, function, posterior, num_outputs)
    likelihood.zero_grad()
    return refined, likelihood.to(placement.device, refined.covar_module.dtype).eval()


def _check_likelihood(likelihood: Likelihood) -> None:
    response = response_of(likelihood)
    if not (response.has_constant_noise or response.is_discrete):
        raise TypeError(
            "refine takes a Gaussian, multitask Gaussian, Bernoulli, categorical or count likelihood; got "
            f"{type(likelihood).__name__}. For real targets, pass GaussianLikelihood(): refine chooses its noise."
        )


def _open(
    model: GP, likelihood: Likelihood, data: Data, validation: Data | None, placement: Placement
) -> tuple[Source, Source | None, int | None]:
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
    held_out = None if validation is None else open_validation(validation, placement, check)
    return source, held_out, rules.num_targets


def _chunks(source: Source, trained: Trained, features: RefinedFeatures) -> Iterator[Chunk]:
    for rows in source.chunks(CHUNK_ROWS):
        values = check_computed(features(rows.x))
        offset = check_computed(trained.function(rows.x)).mT.to(values.dtype)
        yield Chunk(values, offset, rows.y.reshape(rows.num_rows, -1))


def _assemble(features: RefinedFeatures, function: nn.Module, posterior: Posterior, num_outputs: int | None) -> DEKL:
    like = features.fourier.frequency
    posterior = Posterior(*(part.to(like) for part in posterior))
    features.rotation = posterior.rotation
    weights: Gaussian = LowRankPlusDiagonal.diagonal(posterior.mean, posterior.stddev)
    weights = weights.unbind(0)[0] if num_outputs is None else weights
    mean = FunctionMean(function, posterior.factor, posterior.constant)
    return from_weights(features, weights, num_outputs=num_outputs, mean_module=mean).eval()
