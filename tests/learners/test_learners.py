import random

import pytest
import torch
from helpers import elbo, regression_data, state
from torch import nn
from torch.testing import assert_close

from gpytorch_dekl import DEKL, Ensemble, MLPEnsemble, fit

pytestmark = pytest.mark.usefixtures("device")


def one_learner(network, index, x):
    for depth, layer in enumerate(network.layers):
        x = nn.functional.linear(x.relu() if depth else x, layer.weight[index], layer.bias[index])
    return x


@pytest.mark.parametrize("seed", range(30))
def test_stacked_learners_equal_plain_mlps(seed):
    draw = random.Random(seed)
    width, learners, features, rows = draw.randint(1, 4), draw.randint(1, 4), draw.randint(1, 3), draw.randint(0, 5)
    hidden = [draw.randint(1, 5) for _ in range(draw.randint(0, 2))]
    batch, x_batch = draw.choice([(), (2,), (3, 1), (3, 2)]), draw.choice([(), (1,), (2,), (3, 2), (4, 1, 1)])
    network = MLPEnsemble(width, hidden, num_learners=learners, features_per_learner=features, batch_shape=batch)
    x = torch.randn(*x_batch, rows, width)
    shape = torch.broadcast_shapes(batch, x_batch)

    actual = network(x)
    assert actual.shape == (*shape, rows, learners * features)
    for index in torch.ones(shape).nonzero().tolist():
        member = tuple(min(i, size - 1) for i, size in zip(index[len(shape) - len(batch) :], batch, strict=True))
        inputs = x.expand(*shape, -1, -1)[tuple(index)]
        expected = torch.cat([one_learner(network, (*member, h), inputs) for h in range(learners)], dim=-1)
        assert_close(actual[tuple(index)], expected)


def test_initial_weights_follow_one_learners_fan_in():
    network = MLPEnsemble(16, (100,), num_learners=50)
    before = state(network)
    network.reset_parameters()
    for name, bound in [("layers.0.weight", 0.25), ("layers.1.weight", 0.1)]:
        weight = network.get_parameter(name)
        assert weight.abs().max().item() == pytest.approx(bound, rel=0.01)
        assert not torch.equal(weight, before[name])


def test_ensemble_restores_images_and_orders_features_by_learner():
    cnns = [nn.Sequential(nn.Conv2d(2, 3, 4), nn.Flatten()) for _ in range(2)]
    images = torch.randn(6, 2, 4, 4)
    features = Ensemble(cnns, features_per_learner=3, input_shape=(2, 4, 4))(images.view(2, 3, 32))
    assert_close(features.view(6, 6), torch.cat([cnn(images) for cnn in cnns], dim=-1))


def test_batch_norm_sees_features_as_channels_when_rows_equal_the_width():
    learner, x = nn.Sequential(nn.BatchNorm1d(4), nn.Linear(4, 1)), torch.randn(3, 4, 4)
    assert_close(Ensemble([learner])(x), learner(x.view(12, 4)).view(3, 4, 1))


def test_frozen_learner_keeps_its_weights_and_statistics():
    frozen, free = (nn.Sequential(nn.Linear(3, 4), nn.BatchNorm1d(4), nn.Dropout(), nn.Linear(4, 1)) for _ in range(2))
    ensemble = Ensemble([frozen.requires_grad_(False), free]).double()
    before = state(frozen), state(free)
    fit(elbo(DEKL(ensemble), num_data=65), regression_data(65), epochs=2, batch_size=32)  # One row is left over.
    assert_close(state(frozen), before[0], rtol=0, atol=0)
    assert not any(torch.equal(value, before[1][name]) for name, value in state(free).items())
