"""From a trained model to its refinement."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any, cast

import torch
from gpytorch.kernels import Kernel
from gpytorch.likelihoods import GaussianLikelihood, Likelihood, SoftmaxLikelihood
from gpytorch.variational import CholeskyVariationalDistribution
from torch import Tensor, nn
from tqdm import tqdm

from .._data.distinct import DistinctRows
from .._data.groups import are_windows
from .._data.reading import Data, open_source, sample_rows
from .._data.source import Source
from .._data.summaries import Summary
from .._gpytorch.kernels import KernelSum
from .._utils import collectives
from .._utils.checks import check_computed
from .._utils.checksums import fingerprint
from .._utils.collectives import Group
from .._utils.inputs import Inputs, Placement
from .._utils.layouts import placement_for
from .._utils.memory import CHUNK_ROWS
from .._utils.modes import independent_copy, on_trial, without_autocast
from .._utils.progress import progress_bar
from .._utils.random import seeded
from .._weights import BlocksPlusLowRank
from ..learners import Remoteness
from ..likelihoods import CategoricalLikelihood, Response, adopt_base_rates, response_of
from ..models import DEKL, is_stock, parameter_groups, store
from ..training import FitRecord
from ..variational import family_of
from ._checks import check_function
from ._features import choose_features, may_have_learned, raw_columns
from ._functions import NetworkMean
from ._given_kernels import GivenBlock, check_kernel
from ._linearised import Refinement, Tables, infer
from ._link_check import check_link
from ._network import RefinedFeatures, assemble
from ._refined_rows import choose_held_out, distinct_rows
from ._rows import check_data, check_likelihood, check_precision, class_batch, response_to_fit
from ._trained import Trained, check_model, freeze, is_network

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
    kernel: Kernel | None = None,
    groups: Any = None,
    keep_mean: bool = False,
    layers: Sequence[str] | None = None,
    generator: torch.Generator | None = None,
    progress: bool | None = None,
    group: Group = None,
) -> tuple[DEKL, Likelihood]:
    """Return a model whose error bars cover the network's own weights, and grow away from the data.

    Its features are the gradient of the trained mean in those weights, and those of a fitted Matérn kernel. Their
    weights get a Laplace approximation, which is exact for Gaussian noise. Held-out rows then weigh the new mean
    against the network's, and set the width of the error bars. Your model and likelihood are not changed.

    The network is first checked on a few rows. An error names what fails, and a warning any layer that is left out.
    The result's :attr:`~DEKL.bayesian_layers` lists the others.

    A :class:`DEKL` whose network has nothing to train is a head on fixed features, and needs no :func:`fit` first.

    Args:
        model: A trained ``nn.Module`` whose outputs ``(N,)`` or ``(N, T)`` are the means, logits or log rates, or that
            ends in a :class:`DEKL`. Or a :class:`DEKL`, an ``ApproximateGP`` with a :class:`DEKLVariationalStrategy`,
            or an ``ExactGP`` with a :class:`DEKLKernel`. Terms that its kernel adds to the network's, such as a trend
            or a season, are kept. A periodic or an RBF term takes rows of x as landmarks, as ``kernel`` does.
            Batch mode is refused.
        likelihood: Any that needs no task indices. Its free parameters are fitted again, in a copy. A one-dimensional
            one applies to each of T outputs. For logits of yes/no labels, pass :class:`LogisticLikelihood`: GPyTorch's
            ``BernoulliLikelihood`` reads probits.
        data: The rows that it trained on, as for :func:`fit`. A network's x may be whatever it takes. NaN is a missing
            target. The rows are read up to four times, and copies count once. Their features pass through a temporary
            file.
        validation: Rows that it did not train on. They set the width of the error bars, and then join the posterior.
            Rows of ``data`` that :func:`fit` held out do the same. With neither, the error bars are as wide as those
            of a GP on the raw inputs.
        kernel: Any GPyTorch kernel, in place of the Matérn. It reads x ``(N, D)`` as you give it. Its free parameters
            are fitted, in a copy, and so is one factor on all of it. **Up to 1,024 rows of x become its landmarks, and
            are then in the model's state.**
        groups: The subject of each row of ``data``, ``(N,)``, as for :func:`fit`. The error bars are then those for new
            subjects. The default is the groups that ``fit`` had, or else runs of overlapping windows.
        keep_mean: Leave the latent mean exactly as the model gives it, and only add the error bars.
        layers: The names of the modules whose linear, convolutional and attention layers become Bayesian. By default
            they are taken from the last, until they hold half a million weights.
        generator: The source of all draws. The default is a fixed seed, so that a call can be repeated.
        progress: Whether to show a bar. By default there is one on a terminal and in a notebook.
        group: The ranks that each pass their own part of ``data`` and ``validation``, and the same model. Each reads
            all the parts, and gets the same result.

    Returns:
        A :class:`DEKL` with frozen features, which is called as the model was, and its likelihood. Both are in eval
        mode. A ``SoftmaxLikelihood`` becomes a :class:`CategoricalLikelihood`. If ``data`` has fewer than 30 rows,
        and the model is one that trained on other rows and was then conditioned, the result is just a copy of it.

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
    if kernel is not None:
        check_kernel(kernel)
        kernel = independent_copy(kernel)
    collectives.check_group(group)
    if group is not None:
        options = {"validation": validation is not None, "groups": groups is not None}
        collectives.require_same(group, **options, **{"the model's weights": fingerprint(*model.parameters())})
    # A stock model's q is only read, and for many classes it is most of the memory.
    unchanged = model.variational_parameters() if is_stock(model) else ()  # type: ignore[operator]
    original, model = model, independent_copy(model, unchanged).eval()
    likelihood = independent_copy(likelihood).eval()
    generator = torch.Generator().manual_seed(0) if generator is None else generator
    placement, record, mixing = Placement.of(model), FitRecord.of(model), None
    is_softmax = isinstance(likelihood, SoftmaxLikelihood) and response_of(likelihood).has_temperature
    if is_softmax:
        mixing = likelihood.mixing_weights
    may_be_head = not keep_mean and not class_batch(likelihood)

    with without_autocast(placement.device), progress_bar(None, progress, desc="refine", unit="row") as bar:
        source = open_source(data, placement)
        if is_network(model):
            users_network = NetworkMean(original, mixing)
            response, held_out = _check_with_network(source, validation, users_network, likelihood)
            mixing = users_network.mixing
        else:
            users_network = None
            response, held_out = check_data(source, validation, model, likelihood)
        rows, known_keys = distinct_rows(source, held_out, groups, record, group)
        has_no_more = validation is None and kernel is None and rows.count < _HANDFUL
        if has_no_more and _has_learned_elsewhere(model, record, rows.count):
            return cast(DEKL, independent_copy(model)), likelihood
        is_head = None if may_be_head else False  # With None, the model shows whether it is one.
        trained = freeze(model, likelihood, mixing=mixing, layers=layers, is_head=is_head, keep_mean=keep_mean)
        if not trained.has_learned:
            check_precision(source)
        if is_softmax:  # The trained function gives logits.
            likelihood = CategoricalLikelihood(likelihood.num_classes)
        elif hasattr(model, "outcome_transform") and type(likelihood) is GaussianLikelihood:
            likelihood = GaussianLikelihood()  # BoTorch's, with its prior, is of the transformed targets.
        response = response_to_fit(likelihood, response, placement.device)
        bar.reset(total=rows.count)

        # The sample must be well over the directions that are kept of it.
        pieces = sample_rows(rows, rows.count, source.example(), generator, CHUNK_ROWS)
        sample = [piece.x for piece in pieces]
        check_function(trained.features or trained.function, users_network, sample[0])
        features, given, outputs = choose_features(trained, sample, kernel, generator)
        if users_network is not None:
            check_link(response, pieces, outputs, keep_mean=keep_mean)
        has_learned, raw = may_have_learned(trained, sample[0]), None
        if has_learned and validation is None and _kernel_reads_network(features, trained):
            raw = raw_columns(sample, features.linear_units.scale, generator)

        notes: list[tuple[Summary, Tensor, Tensor]] = []
        tables = Tables(*store(_tables(rows, trained, features, raw, response, notes, bar)))
        if (is_absent := response.targets(tables.y).isnan().all(0)).any():
            raise ValueError(f"Every value of target {int(is_absent.nonzero()[0])} is NaN. Leave that output out.")
        has_windows = any(collectives.gather(are_windows(source.by_place()), group))
        is_held_out, dependent, is_unseen = choose_held_out(
            notes, known_keys, has_windows, response.is_categorical, generator
        )
        saw_held_out = has_learned and not is_unseen
        tables = tables if saw_held_out else tables._replace(raw=tables.raw[:, :0])

        bar.set_postfix_str("fitting the posterior")
        adopt_base_rates(response.likelihood, tables.y[:, 0].to(placement.device))
        how = {"has_network": trained.has_learned, "saw_held_out": saw_held_out, "keep_mean": keep_mean}
        dependent = None if dependent is None else dependent.to(placement.device)
        found = infer(tables, is_held_out.to(placement.device), dependent, response, generator, kernel=given, **how)
        refined = _model(features, trained, found, tables, response, bool(class_batch(likelihood)), keep_mean)
    return refined, likelihood.to(refined.covar_module.dtype).eval()


def _check_with_network(
    source: Source, validation: Data | None, network: NetworkMean, likelihood: Likelihood
) -> tuple[Response, Source | None]:
    """Find the layout in which a network takes its rows, and then check those. Its copy is not trusted yet."""
    with on_trial(network.model), seeded(0, source.placement.device):
        source.placement = placement_for(network, source.head()[0], source.placement)
        return check_data(source, validation, network.for_likelihood(likelihood, source.example()), likelihood)


def _kernel_reads_network(features: RefinedFeatures, trained: Trained) -> bool:
    reads_linear_block = features.input_units is None and not features.reads_x
    return reads_linear_block or (features.own_columns is not None and trained.has_extractor)


def _has_learned_elsewhere(model: Any, record: FitRecord, num_rows: int) -> bool:
    """Whether this is a :class:`DEKL` that was trained on other rows and then conditioned, as in meta-learning."""
    if not is_stock(model) or not parameter_groups(model)["learners"]:
        return False
    is_conditioned = hasattr(family_of(model), "is_given") and type(family_of(model)) is CholeskyVariationalDistribution
    return is_conditioned and not 0 < record.num_rows <= num_rows


def _tables(
    rows: DistinctRows,
    trained: Trained,
    features: RefinedFeatures,
    raw: Callable[[Inputs], Tensor] | None,
    response: Response,
    notes: list[tuple[Summary, Tensor, Tensor]],
    bar: tqdm,
) -> Iterator[Tables]:
    """Make one pass. Append to a list the summary of each chunk's rows, which are held out, and their groups."""
    for piece in rows:
        for chunk in piece.chunks(None if features.input_layout == "joined" else features.chunk_rows):
            linear, columns, outputs = features.blocks(chunk.x)
            outputs = trained.function(chunk.x) if outputs is None else outputs
            outputs = check_computed(outputs).flatten(0, -2).mT.to(linear)
            known = torch.zeros_like(outputs) if trained.known is None else trained.known(chunk.x).mT.to(linear)
            of_x = linear[:, :0] if raw is None else raw(chunk.x)
            yield Tables(check_computed(linear), columns, of_x, outputs, known, response.pack(chunk).to(linear))
            is_held_out = torch.full((chunk.num_rows,), chunk.is_held_out, device="cpu")
            subjects = torch.full((chunk.num_rows,), -1, device="cpu") if chunk.group is None else chunk.group.cpu()
            notes.append((Summary.of_rows(chunk), is_held_out, subjects))
            bar.update(chunk.num_rows)


def _model(
    features: RefinedFeatures,
    trained: Trained,
    found: Refinement,
    tables: Tables,
    response: Response,
    is_batch: bool,
    keep_mean: bool,
) -> DEKL:
    like, weights, num_outputs = features.linear_units.scale, found.weights, response.num_outputs
    features.kernel_block, features.rotation = found.kernel_block, found.rotation.to(like)
    if isinstance(found.kernel_block.kernel, KernelSum):  # What it says of far rows holds, for labels too.
        features.kernel_block = GivenBlock(found.kernel_block)
    elif response.has_temperature:
        features.remoteness = Remoteness.of(tables.columns, found.kernel_block.kernel.lengthscale[0]).to(like)
        mean = response.remote_weight(tables.y.to(weights.mean))
        weights = BlocksPlusLowRank.of(weights).followed_by(0 * mean if keep_mean else mean, torch.ones_like(mean))
    if num_outputs is None and not is_batch:
        if len(weights.mean) == 1:
            weights = weights.unbind(0)[0]
        else:  # Of a likelihood that the library does not know.
            num_outputs = len(weights.mean)
    features.describe(num_outputs=num_outputs, has_known=trained.known is not None)
    line = torch.stack([found.factor, found.constant]).to(like)
    return assemble(features, trained, weights.map(lambda part: part.to(like)), line, num_outputs)
