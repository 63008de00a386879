"""From a trained model to its refinement."""

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any, cast

import torch
from gpytorch.likelihoods import Likelihood, SoftmaxLikelihood
from gpytorch.variational import CholeskyVariationalDistribution
from torch import Tensor, nn
from torch.nn.functional import pad
from tqdm import tqdm

from .._utils.checks import check_computed
from .._utils.inputs import Placement
from .._utils.layouts import layout_for
from .._utils.memory import CHUNK_NUMEL, CHUNK_ROWS
from .._utils.modes import independent_copy, without_autocast
from .._utils.progress import progress_bar
from .._utils.rows import Rows
from .._utils.sketches import row_keys, sketch
from .._utils.sources import Data, first_inputs, open_source, sample_rows
from .._weights import Gaussian, LowRankPlusDiagonal
from ..likelihoods import CategoricalLikelihood, Response, gaussian_likelihood, likelihood_of_labels, response_of
from ..models import DEKL, is_stock, parameter_groups
from ..training import FitRecord
from ..variational import family_of
from ._blind import BlindFeatures
from ._design import Chunk, Design, Posterior
from ._distinct import DistinctRows
from ._features import Layout, choose_features, remote_weight
from ._functions import Trained, check_model, freeze, is_network
from ._gaussian import gaussian_posterior
from ._general import general_posterior
from ._network import RefinedFeatures, assemble
from ._rows import check_likelihood, class_batch, open_rows

# Fewer rows than this cannot improve on the error bars of a network that has learned from other rows.
_HANDFUL = 30


@torch.inference_mode(False)
@torch.no_grad()
def refine(
    model: nn.Module,
    likelihood: Likelihood,
    data: Data,
    *,
    validation: Data | None = None,
    keep_mean: bool = False,
    layers: Sequence[str] | None = None,
    generator: torch.Generator | None = None,
    progress: bool | None = None,
) -> tuple[DEKL, Likelihood]:
    """Return a model whose error bars cover the network's own weights, and grow away from the data.

    Its features are the gradient of the trained mean in those weights, and random Fourier features. The mean is fitted
    again on them, and the prior scales and the noise are chosen. Constant Gaussian noise is exact, and any other
    likelihood gets a Laplace approximation. The arguments stay as they are.

    A :class:`DEKL` whose network has nothing to train is a head on fixed features, and needs no :func:`fit` first.

    Args:
        model: A trained ``nn.Module`` whose outputs ``(N,)`` or ``(N, T)`` are the means, logits or log rates, or that
            ends in a :class:`DEKL`. Or a :class:`DEKL`, an ``ApproximateGP`` with a :class:`DEKLVariationalStrategy`,
            or an ``ExactGP`` with a :class:`DEKLKernel`. Batch mode is refused.
        likelihood: Any that needs no task indices. Its parameters are fitted again, in a copy. For a network with
            one logit, pass ``CategoricalLikelihood(2)``: GPyTorch's ``BernoulliLikelihood`` reads a probit.
        data: The rows that it trained on, as for :func:`fit`. A network's x may be whatever it takes. NaN is a missing
            target. The rows are read three times, and copies count once. Their features are kept in a temporary file.
        validation: Rows that it did not train on. They set the width of the error bars, and then join the posterior.
            Rows of ``data`` that :func:`fit` held out do the same. With neither, the error bars are as wide as those
            of a model that has no network.
        keep_mean: Leave the latent mean exactly as the model gives it, and only add the error bars.
        layers: The names of the modules whose linear and convolutional layers become Bayesian. By default they are the
            last ones, up to half a million weights.
        generator: The source of the random features. The default is a fixed seed, so that a call can be repeated.
        progress: Whether to show a bar. By default there is one on a terminal and in a notebook.

    Returns:
        A :class:`DEKL` with frozen features, which is called as the model was, and its likelihood. Both are in eval
        mode. A ``SoftmaxLikelihood`` becomes a :class:`CategoricalLikelihood`. A model that has learned from other
        rows, and is given fewer than 30, is copied.

    Example:
        >>> x = torch.randn(200, 3)
        >>> labels = (x[:, 0] * x[:, 1] > 0).long()
        >>> head = DEKL(nn.Identity(), num_features=3, num_outputs=2)
        >>> head, likelihood = refine(head, CategoricalLikelihood(2), (x, labels))
        >>> likelihood(head(torch.tensor([[1.0, 1, 0], [1, -1, 0]]))).probs.argmax(-1).tolist()
        [1, 0]
    """
    check_model(model)
    check_likelihood(likelihood)
    # A stock model's q is only read, and for many classes it is most of the memory.
    unchanged = model.variational_parameters() if is_stock(model) else ()  # type: ignore[operator]
    model, likelihood = independent_copy(nn.ModuleList([model, likelihood]), unchanged).eval()
    generator = torch.Generator().manual_seed(0) if generator is None else generator
    placement, record, mixing = Placement.of(model), FitRecord.of(model), getattr(likelihood, "mixing_weights", None)
    options: dict[str, Any] = {
        "mixing": mixing,
        "layers": layers,
        "is_head": False if keep_mean or class_batch(likelihood) else None,
    }

    with without_autocast(placement.device), progress_bar(None, progress, desc="refine", unit="row") as bar:
        if is_network(model):
            trained = freeze(model, likelihood, **options)
            placement = placement._replace(layout=layout_for(trained.function, first_inputs(data)))
            rows = DistinctRows(
                open_rows(_latents(trained, likelihood, data, placement), likelihood, data, validation, placement)
            )
        else:
            rows = DistinctRows(open_rows(model, likelihood, data, validation, placement))
            if validation is None and rows.count < _HANDFUL and _has_learned_elsewhere(model, record, rows.count):
                return cast(DEKL, independent_copy(model)), likelihood
            trained = freeze(model, likelihood, **options)
        if isinstance(likelihood, CategoricalLikelihood | SoftmaxLikelihood):  # The trained function gives logits.
            likelihood = CategoricalLikelihood(likelihood.num_classes)
        response, has_held_out = response_of(likelihood), validation is not None or record.unseen is not None
        bar.reset(total=rows.count)
        features, layout, blind = _choose_features(rows, trained, response, generator, has_held_out)

        pieces: list[Tensor] = []
        design = Design(_chunks(each, trained, features, blind, response, pieces, bar) for each in rows.passes())
        sketches = torch.cat(pieces)
        is_unseen = torch.arange(len(design), device="cpu") >= design.sizes[0]
        if record.unseen is not None:
            is_unseen |= torch.isin(row_keys(sketches), record.unseen)

        bar.set_postfix_str("fitting the posterior")
        how = {"has_learned": trained.has_learned, "keep_mean": keep_mean}
        if response.has_constant_noise and not rows.has_gaps:
            # Where no network has seen the rows, any of them can be left out exactly.
            held_out = design[is_unseen] if layout.is_flattered or is_unseen.any() else design
            posterior, noise = gaussian_posterior(design, held_out, layout, generator, **how)
            likelihood = gaussian_likelihood(noise, response.num_outputs)
        else:
            y = torch.cat([chunk.targets for chunk in design])
            if isinstance(likelihood, CategoricalLikelihood):
                likelihood = likelihood_of_labels(y, likelihood.num_classes)
            posterior = general_posterior(
                design, is_unseen, sketches, layout, response_of(likelihood), generator, **how
            )
            if features.remoteness is not None:
                mean = torch.cat([posterior.mean, (not keep_mean) * remote_weight(y, response.num_outputs)], dim=-1)
                posterior = posterior._replace(mean=mean, stddev=pad(posterior.stddev, (0, 1), value=1))
    refined = _model(features, trained, posterior, likelihood)
    likelihood.zero_grad()
    return refined, likelihood.to(placement.device, refined.covar_module.dtype).eval()


def _latents(trained: Trained, likelihood: Likelihood, data: Data, placement: Placement) -> Callable[[Any], Tensor]:
    """Return the function whose values the likelihood takes. One logit is that of the second of two classes."""
    function: Any = trained.function
    if not isinstance(likelihood, CategoricalLikelihood):
        return partial(function._outputs, prior=False)
    outputs = function(open_source(data, placement).example())
    if len(outputs) == 1 and likelihood.num_classes == 2:
        function.mixing = outputs.new_tensor([[0], [1]])
    return function


def _has_learned_elsewhere(model: Any, record: FitRecord, num_rows: int) -> bool:
    """Whether this is a :class:`DEKL` that was trained on other rows and then conditioned, as in meta-learning."""
    if not is_stock(model) or not parameter_groups(model)["learners"]:
        return False
    is_conditioned = hasattr(family_of(model), "is_given") and type(family_of(model)) is CholeskyVariationalDistribution
    return is_conditioned and not 0 < record.num_rows <= num_rows


def _choose_features(
    rows: DistinctRows, trained: Trained, response: Response, generator: torch.Generator, has_held_out: bool
) -> tuple[RefinedFeatures, Layout, BlindFeatures | None]:
    size = min(CHUNK_ROWS, 2 + CHUNK_NUMEL // rows.row_numel)
    sample = sample_rows(rows.passes()[0], size, generator)
    inputs, y = [piece.x for piece in sample], torch.cat([response.pack(piece) for piece in sample])
    targets = response.as_numbers(y.squeeze(-1))
    if response.is_real and trained.known is not None:
        targets = targets - torch.cat([trained.known(x).mT for x in inputs])[:, : targets.size(-1)]
    targets = targets.where(~targets.isnan(), targets.nanmean(0).nan_to_num())
    features, layout = choose_features(trained, inputs, targets, generator, for_labels=response.has_temperature)
    if has_held_out or not layout.is_flattered or features.input_units is not None:
        return features, layout, None
    return features, layout, BlindFeatures(inputs, targets.to(features.fourier.frequency), generator)


def _chunks(
    pieces: Iterator[Rows],
    trained: Trained,
    features: RefinedFeatures,
    blind: BlindFeatures | None,
    response: Response,
    sketches: list[Tensor],
    bar: tqdm,
) -> Iterator[Chunk]:
    """Compute the rows' features, and append their sketches to a list."""
    for piece in pieces:
        for rows in piece.chunks(None if features.input_layout == "joined" else features.chunk_rows):
            sketches.append(sketch(rows))
            values, offset = features.with_outputs(rows.x)
            offset = check_computed(trained.function(rows.x) if offset is None else offset).flatten(0, -2).mT.to(values)
            known = torch.zeros_like(offset) if trained.known is None else trained.known(rows.x).mT.to(offset)
            of_x = values[:, :0] if blind is None else blind(rows.x)
            yield Chunk(check_computed(values), offset, known, response.pack(rows).to(values), of_x)
            bar.update(rows.num_rows)


def _model(features: RefinedFeatures, trained: Trained, posterior: Posterior, likelihood: Likelihood) -> DEKL:
    posterior = Posterior(*(part.to(features.fourier.frequency) for part in posterior))
    num_outputs = response_of(likelihood).num_outputs
    if num_outputs is None and len(posterior.mean) > 1 and not class_batch(likelihood):
        num_outputs = len(posterior.mean)  # Of a likelihood that the library does not know.
    features.rotation = posterior.rotation
    features.describe(num_outputs=num_outputs, has_known=trained.known is not None)
    weights: Gaussian = LowRankPlusDiagonal.diagonal(posterior.mean, posterior.stddev)
    weights = weights if num_outputs or class_batch(likelihood) else weights.unbind(0)[0]
    return assemble(features, trained, weights, torch.stack([posterior.factor, posterior.constant]), num_outputs)
