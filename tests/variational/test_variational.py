import copy
import math
import pickle

import gpytorch
import pytest
import torch
from gpytorch import variational
from gpytorch.kernels import LinearKernel, RBFKernel, RFFKernel, ScaleKernel
from gpytorch.mlls import VariationalELBO
from helpers import (
    LargestTensor,
    Variational,
    calls,
    dense_gp,
    elbo,
    gaussian,
    gram,
    network,
    regression_data,
    scramble,
)
from posteriors import FAMILIES, PRIORS, dense_kl
from torch import nn
from torch.testing import assert_close

from gpytorch_dekl import DEKL, DEKLKernel, log_evidence, parameter_groups

pytestmark = pytest.mark.usefixtures("device")


@pytest.mark.parametrize("prior", PRIORS)
@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.parametrize(("batch_shape", "x_batch", "num_rows"), [((), (), 801), ((2,), (), 1), ((2,), (3, 1), 4)])
def test_elbo_and_its_gradients_equal_dense_algebra(family, prior, batch_shape, x_batch, num_rows):
    net = network(batch_shape=batch_shape)
    model = DEKL(net, weight_prior=prior, variational_family=FAMILIES[family])
    model = model if family == "natural" else scramble(model)  # Scrambling makes some Cholesky diagonals negative.
    x, y = regression_data(num_rows, batch_shape=x_batch)
    latent, q = model(x), model.variational_strategy.variational_distribution
    mean, covariance = (net(x) @ q.mean[..., None])[..., 0], net(x) @ q.covariance_matrix @ net(x).mT
    assert_close((latent.mean, latent.covariance_matrix), (mean, covariance))

    actual = VariationalELBO(gaussian(0.25), model, num_data=1000)(latent, y)
    fit_term = torch.distributions.Normal(mean, 0.5).log_prob(y) - 2 * covariance.diagonal(dim1=-2, dim2=-1)
    expected = fit_term.mean(-1) - dense_kl(q, prior) / 1000
    assert_close(actual, expected)
    parameters = list(model.parameters())
    assert_close(torch.autograd.grad(actual.sum(), parameters), torch.autograd.grad(expected.sum(), parameters))


def test_one_natural_gradient_step_makes_the_elbo_the_evidence():
    (x, y), model = regression_data(801), DEKL(network(), variational_family=variational.NaturalVariationalDistribution)
    mll = VariationalELBO(gaussian(0.1), model, num_data=801)
    (-mll(model(x), y)).backward()
    gpytorch.optim.NGD(model.variational_parameters(), num_data=801, lr=1).step()
    assert_close(801 * mll(model(x), y), dense_gp(gram(model.feature_network(x)), y, 0.1)[0])
    assert_close(801 * mll(model(x), y), log_evidence(model, (x, y), noise=0.1))


def test_delta_weights_use_gpytorchs_map_penalty():
    model = scramble(DEKL(network(), variational_family=variational.DeltaVariationalDistribution))
    strategy, x = model.variational_strategy, torch.randn(4, 3).double()
    assert_close(
        strategy.kl_divergence(), -strategy.prior_distribution.log_prob(strategy.variational_distribution.mean)
    )
    assert_close(model(x).covariance_matrix, torch.zeros(4, 4).double())


@pytest.mark.parametrize("prior", PRIORS)
@pytest.mark.parametrize("family", ["diagonal", "low rank"])
def test_structured_families_build_no_square_matrix(family, prior):
    model = DEKL(nn.Identity(), num_features=900, weight_prior=prior, variational_family=FAMILIES[family]).double()
    mll, (x, y) = elbo(scramble(model)), regression_data(10, 900)
    with LargestTensor() as largest:
        mll(model(x), y).backward()
    assert largest.numel < 900 * 20
    q = model.variational_strategy.variational_distribution
    assert_close(model.variational_strategy.kl_divergence(), dense_kl(q, prior))
    assert_close(model(x).covariance_matrix, x @ q.covariance_matrix @ x.T)


def test_low_rank_optimal_kl_survives_a_mean_in_the_span_of_the_factor():
    model = DEKL(nn.Identity(), num_features=100, weight_prior="optimal", variational_family=FAMILIES["low rank"])
    mean, log_stddev, factor = model.variational_parameters()
    factor.data.normal_()
    mean.data = factor.data @ torch.tensor([3.0, 1.0])
    log_stddev.data.fill_(-9.0)
    assert model.variational_strategy.kl_divergence().item() == pytest.approx(0.5 * math.log(11), abs=1e-4)


@pytest.mark.parametrize("num_outputs", [None, 3])
def test_a_step_is_one_network_pass(num_outputs):
    model = DEKL(network(), num_outputs=num_outputs)
    rows, latent = calls(model.feature_network), model(torch.randn(9, 3).double())
    (latent.mean.sum() + latent.variance.sum() + model.variational_strategy.kl_divergence()).backward()
    assert rows == [9]


@pytest.mark.parametrize("needs_gradient", [False, True])
def test_strategy_honours_the_mean_scales_and_sums(needs_gradient):
    kernel = RFFKernel(2, num_dims=3) + LinearKernel() + ScaleKernel(DEKLKernel(network(2), active_dims=[0, 2]))
    model, x = Variational(kernel, 12).double(), torch.randn(20, 3).double().requires_grad_(needs_gradient)
    model.mean_module.constant = 2.0
    model(x)
    mean, factor = model.variational_parameters()
    mean.data.zero_(), factor.data.copy_(torch.eye(12))
    for latent in (model(x), model(x, prior=True)):
        assert_close(latent.mean, torch.full((20,), 2.0).double())
        assert_close(latent.covariance_matrix, kernel(x.detach()).to_dense())


@pytest.mark.parametrize("combine", [lambda k: k + RBFKernel(), lambda k: k * RBFKernel(), lambda k: RBFKernel()])
def test_kernel_without_a_finite_root_is_refused_by_name(combine):
    with pytest.raises(TypeError, match="RBFKernel"):
        Variational(combine(DEKLKernel(network())), 5).double()(torch.randn(5, 3).double())


def test_weights_set_by_hand_survive_the_first_call():
    model, x = DEKL(nn.Identity(), num_features=2), torch.eye(2)
    next(model.variational_parameters()).data = torch.tensor([3.0, 4.0])
    random_state = torch.get_rng_state()
    assert model(x).mean.tolist() == [3, 4]
    assert torch.equal(random_state, torch.get_rng_state())


@pytest.mark.parametrize("prior", PRIORS)
def test_copies_in_mid_training_are_whole_and_separate(prior):
    model, (x, y) = scramble(DEKL(network(), weight_prior=prior)), regression_data()
    (-elbo(model)(model(x), y)).backward()
    loaded = DEKL(network(), weight_prior=prior)
    loaded.load_state_dict(model.state_dict())
    copies, expected = [copy.deepcopy(model), pickle.loads(pickle.dumps(model)), loaded], elbo(model)(model(x), y)
    for parameter in model.parameters():
        parameter.data.add_(1)
    for other in copies:
        assert_close(elbo(other)(other(x), y), expected, rtol=0, atol=0)
    assert not any("inducing" in key for key in model.state_dict())


def test_eval_mode_caches_nothing():
    model, x = scramble(DEKL(network(dtype=torch.float32))).eval(), torch.randn(4, 3, requires_grad=True)
    first, second = (torch.autograd.grad(model(x).variance.sum(), x) for _ in range(2))
    assert_close(first, second)
    variance = model(x).variance
    list(model.variational_parameters())[1].data.mul_(2)
    assert_close(model(x).variance, 4 * variance)
    x = x.detach().double().requires_grad_()
    assert_close(model.double()(x).variance, 4 * variance.double(), rtol=1e-5, atol=1e-6)
    assert torch.autograd.gradcheck(lambda x: (model(x).mean, model(x).variance), x)


def test_parameter_groups_are_a_partition():
    net = network()
    model = Variational(ScaleKernel(DEKLKernel(net, learn_weight_covariance=True)), 5)
    model.trunk = nn.Linear(3, 3)
    mll = elbo(model)
    groups, names = parameter_groups(mll), {value: name.split(".")[-1] for name, value in mll.named_parameters()}
    assert set(groups["learners"]) == {*net.parameters(), *model.trunk.parameters()}
    assert {names[p] for p in groups["prior"]} == {"raw_noise", "raw_constant", "raw_outputscale", "weight_root"}
    assert {names[p] for p in groups["variational"]} == {"variational_mean", "chol_variational_covar"}
    assert sum(map(len, groups.values())) == len(names)
