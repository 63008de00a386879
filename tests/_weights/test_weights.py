"""The algebra of the weights, against dense float64 formulas."""

import gpytorch
import pytest
import torch
from helpers import LargestTensor, regression_data
from torch.distributions import MultivariateNormal, kl_divergence
from torch.testing import assert_close

from gpytorch_dekl import DEKL, ExactLogEvidence, MLPEnsemble, fit, fit_fourier, merge
from gpytorch_dekl._weights import FullRank, LowRankPlusDiagonal, mix
from gpytorch_dekl.learners import FourierFeatures
from gpytorch_dekl.sklearn import TableNetwork


def normal(*shape):
    return torch.randn(shape, dtype=torch.float64)


def dense(size, outputs=2):
    root = normal(outputs, size, size).tril(-1) / size + torch.eye(size)
    return FullRank(normal(outputs, size), root), root @ root.mT


def low_rank(size, rank, outputs=2):
    stddev, factor = normal(outputs, size).exp(), normal(outputs, size, rank)
    return LowRankPlusDiagonal(normal(outputs, size), stddev, factor), stddev.square().diag_embed() + factor @ factor.mT


def mixture(members):
    """Return mix's result, and the mixture's covariance from its second moment."""
    shares = normal(len(members), 2).softmax(0)
    mean = torch.cat([share[:, None] * q.mean for share, (q, _) in zip(shares, members, strict=True)], dim=-1)
    seconds = [
        share[:, None, None] * (covariance + q.mean[:, :, None] * q.mean[:, None])
        for share, (q, covariance) in zip(shares, members, strict=True)
    ]
    second = torch.stack([torch.block_diag(*(each[output] for each in seconds)) for output in range(2)])
    mixed = mix([q for q, _ in members], shares)
    assert_close(mixed.mean, mean)
    return mixed, second - mean[:, :, None] * mean[:, None]


def every_kind_of_block(large=5):
    return mixture([dense(3), dense(3), low_rank(4, 0), low_rank(2, 1), dense(large), mixture([dense(2), dense(1)])])


@pytest.mark.parametrize("rows", [(1,), (7,), (3, 4)])
def test_a_mixture_predicts_with_the_dense_covariance(rows):
    q, covariance = every_kind_of_block(large=200)
    q = q.extended(3).extended(0)
    covariance = torch.stack([torch.block_diag(each, torch.eye(3)) for each in covariance])
    features = normal(*rows, 1, q.mean.size(-1)).movedim(-2, -3)
    wanted = features @ covariance @ features.mT
    mean, root = q.predict(features)
    assert_close(root @ root.mT, wanted)
    assert_close(q.marginals(features.squeeze(-3)), (mean, wanted.diagonal(dim1=-2, dim2=-1)))


def test_a_mixture_has_the_dense_kl_and_samples():
    q, covariance = every_kind_of_block()
    prior = MultivariateNormal(torch.zeros_like(q.mean), torch.eye(q.mean.size(-1)).double())
    assert_close(q.kl_identity(), kl_divergence(MultivariateNormal(q.mean, covariance), prior))
    centred = (q.sample(40_000) - q.mean).movedim(0, -1)
    white = torch.linalg.solve_triangular(torch.linalg.cholesky(covariance), centred, upper=False)
    assert (white @ white.mT / 40_000 - prior.covariance_matrix).abs().max() < 0.03


def test_a_mixture_of_diagonals_holds_no_square():
    members, features = [low_rank(50, 0, outputs=100)[0] for _ in range(6)], normal(20, 300)
    with LargestTensor() as largest:
        q = mix(members, torch.full((6,), 1 / 6).double())
        q.marginals(features), q.sample(2)
    assert largest.numel <= 100 * 300 * 6


def test_files_and_state_dicts_keep_the_blocks():
    q, x = every_kind_of_block()[0], normal(4, 3)
    model = TableNetwork.model_of(FourierFeatures(3, 20, dtype=torch.float64), 3, q)
    other = TableNetwork.model_of(FourierFeatures(3, 6, dtype=torch.float64), 3, dense(6)[0])
    other.load_state_dict(model.state_dict())
    for loaded in (TableNetwork.unpack_model(TableNetwork.pack_model(model)), other):
        assert_close(loaded.state_dict(), model.state_dict(), rtol=0, atol=0)
        assert_close(loaded(x).variance, model(x).variance)


@pytest.mark.parametrize("conditioned", ["none", "a member", "the whole"])
def test_any_merged_state_loads_into_a_merge_of_fresh_members(conditioned):
    def members():
        family = gpytorch.variational.MeanFieldVariationalDistribution
        return [DEKL(MLPEnsemble(3, (4,)), variational_family=family).double() for _ in range(2)]

    (x, y), (first, second), fresh = regression_data(9), members(), merge(members())
    model = merge([first.condition(x, y, noise=0.1) if conditioned == "a member" else first, second])
    model = model.condition(x, y, noise=0.1) if conditioned == "the whole" else model
    fresh.load_state_dict(model.state_dict())
    assert_close(fresh(x).covariance_matrix, model(x).covariance_matrix)


@pytest.mark.parametrize("exact", [False, True])
def test_a_merged_model_trains_further(exact):
    model, likelihood = (
        merge(DEKL(MLPEnsemble(3, (4,), batch_shape=[2]))).double(),
        gpytorch.likelihoods.GaussianLikelihood().double(),
    )
    mll = ExactLogEvidence(likelihood, model) if exact else gpytorch.mlls.VariationalELBO(likelihood, model, 30)
    history = fit(mll, regression_data(30), epochs=10, lr=0.01)
    assert history.train_loss[-1] < history.train_loss[0]


def test_each_of_many_targets_gets_its_own_noise():
    x, stddev = 4 * torch.rand(200, 1) - 2, torch.logspace(-1.5, -0.3, 10)
    _, noise = fit_fourier(x, (2 * x + torch.arange(10)).sin() + stddev * torch.randn(200, 10), num_features=16)
    assert_close(noise.sqrt(), stddev, rtol=0.2, atol=0)
