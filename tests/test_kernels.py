import pytest
import torch
from gpytorch.kernels import LinearKernel, RBFKernel, RFFKernel, ScaleKernel
from helpers import LargestTensor, calls, gram, network
from torch import nn
from torch.testing import assert_close

from gpytorch_dekl import DEKLKernel, Ensemble

pytestmark = pytest.mark.usefixtures("device")


@pytest.mark.parametrize("rank", [2, 5])
@pytest.mark.parametrize("learned", [False, True])
def test_equation_4(rank, learned):
    net, v = network(), gram(torch.randn(5, rank))
    kernel = DEKLKernel(net, weight_covariance=v, learn_weight_covariance=learned)
    x1, x2 = torch.randn(2, 6, 3).double()
    assert_close(kernel(x1, x2).to_dense(), net(x1) @ v @ net(x2).T)
    assert_close(kernel(x1, x2, diag=True), (net(x1) @ v @ net(x2).T).diagonal())
    assert_close(kernel(x1).to_dense(), net(x1) @ v @ net(x1).T)
    assert_close(kernel.weight_covariance, v)
    assert ("weight_root" in dict(kernel.named_parameters())) == learned


def test_each_member_of_a_batch_learns_its_own_v():
    kernel = DEKLKernel(network(), learn_weight_covariance=True, batch_shape=[2])
    assert_close(kernel.weight_covariance, torch.eye(5).double().expand(2, 5, 5))
    kernel(torch.randn(4, 3).double()).to_dense()[0].sum().backward()
    assert kernel.weight_root.grad[0].any()
    assert not kernel.weight_root.grad[1].any()


def test_a_sliced_block_takes_one_pass_and_is_symmetric_under_dropout():
    net = Ensemble([nn.Sequential(nn.Dropout(), nn.Linear(3, 1)) for _ in range(4)])
    rows = calls(net)
    block = DEKLKernel(net)(torch.randn(10, 3))[2:8, 2:8].to_dense()
    assert rows == [6]
    assert_close(block, block.T)


def test_equal_inputs_each_get_their_own_gradient():
    net, x = network(), torch.randn(4, 3).double()
    inputs, weight = (x.clone().requires_grad_(), x.clone().requires_grad_()), torch.randn(4, 4)
    actual = torch.autograd.grad((DEKLKernel(net)(*inputs).to_dense() * weight).sum(), inputs)
    assert_close(actual, torch.autograd.grad((net(inputs[0]) @ net(inputs[1]).T * weight).sum(), inputs))


def test_features_apply_active_dims_once():
    net, x = network(2), torch.randn(6, 5).double()
    kernel = DEKLKernel(net, active_dims=[4, 1])
    assert_close(kernel.features(x), net(x[:, [4, 1]]))
    assert_close(kernel(x).to_dense(), gram(net(x[:, [4, 1]])))


@pytest.mark.parametrize("index", [0, (2, 1), (slice(None), 1), slice(1, 3), (torch.tensor([2, 0]),)])
@pytest.mark.parametrize("x_batch", [(), (3, 2)])
@pytest.mark.parametrize("net_batch", [(), (2,), (3, 2)])
def test_indexing_a_batch_keeps_values_and_gradients(index, x_batch, net_batch):
    net, x = network(batch_shape=net_batch), torch.randn(*x_batch, 4, 3).double()
    kernel = DEKLKernel(net, batch_shape=(3, 2))
    expected = gram(net(x)).expand(3, 2, 4, 4)[index]
    actual = kernel[index](x[index] if x_batch else x).to_dense()
    assert kernel[index].feature_network is net
    assert_close(actual, expected)
    weight = net.layers[0].weight
    assert_close(torch.autograd.grad(actual.sum(), weight), torch.autograd.grad(expected.sum(), weight))
    if x_batch:
        assert_close(kernel(x)[index].to_dense(), expected)


def test_diagonal_when_the_batch_size_equals_the_rows():
    net, x = network(batch_shape=[4]), torch.randn(4, 3).double()
    assert_close(DEKLKernel(net)(x, diag=True), net(x).square().sum(-1))


@pytest.mark.parametrize(
    "combine",
    [
        lambda a, b: a + b,
        lambda a, b: ScaleKernel(a) + ScaleKernel(b),
        lambda a, b: ScaleKernel(a, batch_shape=torch.Size([2])),
        lambda a, b: LinearKernel() + a,
        lambda a, b: a + RFFKernel(4, num_dims=3),
    ],
)
def test_sums_and_scales_stay_low_rank(combine):
    kernel, x = combine(DEKLKernel(network()), DEKLKernel(network())).double(), torch.randn(900, 3).double()
    with LargestTensor() as largest:
        logdet = kernel(x).add_jitter(0.1).evaluate_kernel().logdet()
    assert largest.numel < 900 * 50
    assert_close(logdet, (kernel(x, x.clone().requires_grad_()).to_dense() + 0.1 * torch.eye(900).double()).logdet())


def test_sum_and_product_with_a_full_rank_kernel():
    a, b, x = DEKLKernel(network()), RBFKernel().double(), torch.randn(8, 3).double()
    assert_close((a + b)(x).to_dense(), a(x).to_dense() + b(x).to_dense())
    assert_close((a * b)(x).to_dense(), a(x).to_dense() * b(x).to_dense())


@pytest.mark.parametrize("num_rows", [4, 6])
def test_plain_extractor_with_batch_norm_takes_batched_inputs(num_rows):
    extractor, x = nn.Sequential(nn.Linear(3, 4), nn.BatchNorm1d(4)), torch.randn(2, num_rows, 3)
    extractor(torch.randn(50, 3))
    assert_close(DEKLKernel(extractor).eval()(x).to_dense()[1], gram(extractor(x[1])).float())
