"""From a trained model to its refinement."""

import copy
from collections.abc import Iterator
from contextlib import closing

import torch
from gpytorch.constraints import Positive
from gpytorch.likelihoods import GaussianLikelihood, Likelihood, MultitaskGaussianLikelihood
from gpytorch.mlls import MarginalLogLikelihood
from gpytorch.models import GP
from torch import Tensor, nn

from .._utils.checks import check_computed
from .._utils.inputs import Inputs, Placement
from .._utils.modes import without_autocast
from .._utils.rows import Rows
from .._utils.sources import Data, Source, open_source, open_validation
from .._weights import Gaussian, LowRankPlusDiagonal
from ..learners import RowTraced
from ..models import DEKL, FunctionMean, from_weights, is_stock
from ..training import TargetRules
from ._blocks import Blocks, build_blocks
from ._design import Chunk, Design, Posterior, checks_from, random_keys, sample_rows
from ._functions import Trained, check_model, freeze
from ._gaussian import gaussian_posterior
from ._laplace import laplace_posterior
from ._links import Link, link_of

# The rows that choose the features: well over the number of directions that are kept.
_SAMPLE_SIZE = 1024
_CHUNK_SIZE = 1024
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
            temporary file if they are many.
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
    link_of(likelihood)  # Refuses a wrong argument before it is copied.
    # A stock model's q is only read, and for many classes it is most of the memory.
    uncopied = {id(parameter): parameter for parameter in model.variational_parameters() if is_stock(model)}
    model, likelihood = (part.eval() for part in copy.deepcopy((model, likelihood), uncopied))
    link, placement = link_of(likelihood), Placement.of(model)
    generator = torch.Generator().manual_seed(0) if generator is None else generator
    source, held_out_source, num_outputs = _open(model, likelihood, data, validation, placement)

    with without_autocast(placement.device):
        trained = freeze(model, likelihood)
        sample = sample_rows(source.chunks(_CHUNK_SIZE), _SAMPLE_SIZE, generator)
        y = torch.cat([rows.y for rows in sample])
        targets = y.view(len(y), -1) if link is None else link.as_numbers(y)
        blocks, layout = build_blocks(trained, [rows.x for rows in sample], targets, generator)

        with closing(Design(placement.device)) as training, closing(Design(placement.device)) as held_out:
            share = _HELD_OUT_SHARE if validation is None and not trained.has_learned else 0.0
            for chunk in _chunks(source, trained, blocks, link):
                is_held_out = _choose_held_out(chunk, share, generator, keep_one=not training.num_rows)
                training.append(chunk.select(~is_held_out))
                held_out.append(chunk.select(is_held_out))
            for chunk in () if held_out_source is None else _chunks(held_out_source, trained, blocks, link):
                held_out.append(chunk)

            if link is None:
                checks = checks_from([held_out] if trained.has_learned else [training, held_out], generator)
                posterior, noise = gaussian_posterior(
                    [training, held_out], checks, layout, has_learned=trained.has_learned
                )
                likelihood = _gaussian_likelihood(noise, num_outputs)
            else:
                posterior = laplace_posterior(training, held_out, checks_from([held_out], generator), layout, link)
                likelihood = link.likelihood
    num_outputs = getattr(likelihood, "num_classes", num_outputs)
    function = trained.function if is_stock(model) else RowTraced(trained.function, sample[0].x)
    refined = _assemble(blocks, function, posterior, num_outputs)
    likelihood.zero_grad()
    return refined, likelihood.to(placement.device, refined.covar_module.dtype).eval()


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


def _chunks(source: Source, trained: Trained, blocks: Blocks, link: Link | None) -> Iterator[Chunk]:
    for rows in source.chunks(_CHUNK_SIZE):
        features = check_computed(blocks(rows.x))
        offset = check_computed(trained.function(rows.x)).mT.to(features.dtype)
        yield Chunk(features, offset, rows.y.view(rows.num_rows, -1) if link is None else rows.y)


def _choose_held_out(chunk: Chunk, share: float, generator: torch.Generator, *, keep_one: bool) -> Tensor:
    is_held_out = random_keys(chunk.y, generator) < share
    is_held_out[0] &= not keep_one
    return is_held_out


def _gaussian_likelihood(noise: Tensor, num_outputs: int | None) -> Likelihood:
    """The stock floor of 1e-4 would be in the target's own units."""
    if num_outputs is None:
        likelihood = GaussianLikelihood(noise_constraint=Positive()).to(noise)
        likelihood.noise = noise
    else:
        likelihood = MultitaskGaussianLikelihood(num_outputs, noise_constraint=Positive()).to(noise)
        likelihood.noise, likelihood.task_noises = noise.min() / 2, noise - noise.min() / 2
    return likelihood


def _assemble(blocks: Blocks, function: nn.Module, posterior: Posterior, num_outputs: int | None) -> DEKL:
    like = next(blocks.fourier.buffers())
    posterior = Posterior(*(part.to(like) for part in posterior))
    blocks.rotation = posterior.rotation
    weights: Gaussian = LowRankPlusDiagonal.diagonal(posterior.mean, posterior.stddev)
    weights = weights.unbind(0)[0] if num_outputs is None else weights
    mean = FunctionMean(function, posterior.factor, posterior.constant)
    return from_weights(blocks, weights, num_outputs=num_outputs, mean_module=mean).eval()
