import copy

import gpytorch
import pytest
import torch
from gpytorch.likelihoods import GaussianLikelihood
from gpytorch.mlls import ExactMarginalLogLikelihood, VariationalELBO
from helpers import Exact, dense_gp, elbo, gaussian, gram, needs_data, network, regression_data, scramble, state
from posteriors import FAMILIES, PRIORS
from torch.testing import assert_close
from torch.utils.data import DataLoader, TensorDataset

from examples.datasets import uci_split
from gpytorch_dekl import DEKL, DEKLKernel, MLPEnsemble, fit

on_each_device = pytest.mark.usefixtures("device")


def seeded():
    return torch.Generator().manual_seed(0)


@on_each_device
@pytest.mark.parametrize("prior", PRIORS)
@pytest.mark.parametrize("family", ["full", "diagonal", "low rank"])
@pytest.mark.parametrize("extra", [None, "mean", "noise prior", "batch"])
def test_fit_equals_a_hand_written_loop_on_the_stock_elbo(prior, family, extra):
    batch_shape = (2,) if extra == "batch" else ()
    mean_module = gpytorch.means.LinearMean(3).double() if extra == "mean" else None
    net = network(batch_shape=batch_shape)
    model = scramble(DEKL(net, weight_prior=prior, variational_family=FAMILIES[family], mean_module=mean_module))
    mll, (x, y) = elbo(model, num_data=90, batch_shape=batch_shape, beta=0.7), regression_data()
    if extra == "noise prior":
        mll.likelihood.noise_covar.register_prior("noise_prior", gpytorch.priors.GammaPrior(2.0, 3.0), "noise")
    by_hand, losses = copy.deepcopy(mll), []
    optimizer = torch.optim.SGD(by_hand.parameters(), lr=0.01)  # Adam would hide a wrong scale of the gradient.
    for _ in range(3):
        optimizer.zero_grad()
        losses.append(-by_hand(by_hand.model(x), y))
        losses[-1].sum().backward()
        optimizer.step()
    history = fit(mll, (x, y), epochs=3, optimizer=torch.optim.SGD(mll.parameters(), lr=0.01))
    assert_close(history.train_loss, torch.stack(losses).cpu())
    assert_close(state(mll), state(by_hand))
    assert not any(module.training for module in mll.modules())


@on_each_device
@pytest.mark.parametrize("own_rows", [False, True])
@pytest.mark.parametrize("patience", [None, 3])
def test_a_batch_of_models_equals_the_models_one_by_one(own_rows, patience):
    rows_shape = (5,) if own_rows else ()
    data, validation = regression_data(20, batch_shape=rows_shape), regression_data(15, batch_shape=rows_shape)
    batch = elbo(num_data=20, batch_shape=(5,))
    start = state(batch)
    options = {"epochs": 30, "batch_size": 8, "lr": 0.1, "patience": patience}
    history = fit(batch, data, validation=validation, generator=seeded(), **options)
    assert len(history.best_epoch.unique()) > 1

    for member in range(5):

        def pick(value, member=member):
            return value[member] if value.dim() else value

        single = elbo(num_data=20)
        single.load_state_dict({name: pick(value) for name, value in start.items()})
        own_data, own_validation = (tuple(map(pick, part)) if own_rows else part for part in (data, validation))
        own = fit(single, own_data, validation=own_validation, generator=seeded(), **options)
        assert own.best_epoch == history.best_epoch[member]
        assert_close(state(single), {name: pick(value) for name, value in state(batch).items()})


@on_each_device
@pytest.mark.parametrize("shared", ["network", "likelihood"])
def test_models_that_share_parameters_share_a_best_epoch(shared, recwarn):
    # Five learners under five posteriors: the shared weights have the shape of a batch.
    model = DEKL(network(batch_shape=() if shared == "network" else (5,)), batch_shape=(5,))
    mll, states = elbo(model, batch_shape=(5,) if shared == "network" else ()), []
    history = fit(
        mll,
        regression_data(10),
        validation=regression_data(),
        epochs=40,
        lr=0.2,
        callback=lambda _: states.append(state(mll)),
    )
    assert history.best_epoch == history.validation_loss.mean(-1).argmin()
    assert_close(state(mll), states[history.best_epoch], rtol=0, atol=0)
    assert any("share one best epoch" in str(warning.message) for warning in recwarn) == (shared == "likelihood")


@on_each_device
def test_early_stopping_restores_the_best_predictive_density():
    mll, (x, y) = elbo(num_data=10), regression_data(1500)
    history = fit(mll, regression_data(10), validation=(x, y), epochs=1000, lr=0.05, patience=5)
    assert len(history) == history.best_epoch + 6 < 1000
    prediction = mll.likelihood(mll.model(x))
    nll = -torch.distributions.Normal(prediction.mean, prediction.stddev).log_prob(y).mean()
    assert_close(nll.cpu(), history.validation_loss.min())


@on_each_device
def test_training_is_kept_when_no_validation_loss_is_finite():
    mll, (x, y), states = elbo(), regression_data(), []
    with pytest.warns(UserWarning, match="never had a finite validation loss"):
        history = fit(mll, (x, y), validation=(x, 1e200 * y), epochs=2, callback=lambda _: states.append(state(mll)))
    assert history.best_epoch == -1
    assert_close(state(mll), states[-1], rtol=0, atol=0)


@on_each_device
def test_loaders_give_the_same_fit_as_tensors():
    first, data, validation = elbo(), regression_data(), regression_data(25)
    second = copy.deepcopy(first)
    expected = fit(first, data, validation=validation, epochs=3)
    loaders = [
        DataLoader(TensorDataset(*(t.cpu() for t in part)), size) for part, size in [(data, 60), (validation, 7)]
    ]
    assert_close(fit(second, loaders[0], validation=loaders[1], epochs=3).validation_loss, expected.validation_loss)
    assert_close(state(second), state(first))


@pytest.mark.parametrize(("num_rows", "sizes"), [(10, [4, 4, 2]), (9, [4, 5]), (8, [4, 4]), (1, [1])])
def test_an_epoch_sees_each_row_once(num_rows, sizes):
    mll, seen, x = elbo(DEKL(network(1))), [], torch.arange(num_rows).double()
    mll.model.feature_network.register_forward_hook(lambda net, rows, _: seen.append(rows[0]) if net.training else None)
    fit(mll, (x, x), epochs=1, batch_size=4)
    assert [len(rows) for rows in seen] == sizes
    assert_close(torch.cat(seen).flatten().sort().values, x)


def test_callback_stops_and_the_bar_shows_on_request(capsys):
    history = fit(elbo(), regression_data(), epochs=9, callback=lambda history: len(history) == 4)
    assert (len(history), history.validation_loss, history.best_epoch) == (4, None, None)
    assert capsys.readouterr().err == ""
    fit(elbo(), regression_data(), epochs=2, progress=True)
    assert "2/2" in capsys.readouterr().err


@on_each_device
def test_exact_gp_trains_on_all_rows_and_predicts_from_its_best_state():
    (x, y), (test_x, test_y), net = regression_data(200), regression_data(), network()
    model = Exact(x, y, gaussian(0.1), DEKLKernel(net))
    history = fit(
        ExactMarginalLogLikelihood(model.likelihood, model), (x, y), validation=(test_x, test_y), epochs=60, lr=0.05
    )
    assert history.validation_loss.min() < -0.4
    assert_close(model(test_x).mean, dense_gp(gram(net(torch.cat([x, test_x]))), y, model.likelihood.noise)[1])


@on_each_device
@pytest.mark.parametrize("failing_step", [0, 6, 7, 8])
@pytest.mark.parametrize("fault", ["loss", "gradient"])
def test_divergence_keeps_the_last_good_state(failing_step, fault):
    mll, steps = elbo(), iter(range(100))
    states = [state(mll)]

    def spoil(net, _, features):
        if net.training and next(steps) == failing_step:
            if fault == "loss":
                return features * torch.inf
            features.register_hook(lambda gradient: gradient * torch.nan)

    mll.model.feature_network.register_forward_hook(spoil)
    with pytest.raises(FloatingPointError, match="last good state"):
        fit(mll, regression_data(), batch_size=20, epochs=3, callback=lambda _: states.append(state(mll)))
    # A bad loss at an epoch's first step puts that epoch's starting state in doubt.
    assert_close(state(mll), states[-2 if (fault, failing_step) == ("loss", 6) else -1], rtol=0, atol=0)
    assert not mll.model.training


@pytest.mark.parametrize("validate", [False, True])
def test_interrupt_reaches_the_caller_and_keeps_the_progress(validate):
    mll, states, (x, y) = elbo(), [], regression_data()

    def interrupt(net, *_):
        if net.training and len(states) == 5:
            raise KeyboardInterrupt

    mll.model.feature_network.register_forward_hook(interrupt)
    with pytest.raises(KeyboardInterrupt):  # Training makes the mirrored targets ever less likely.
        fit(
            mll,
            (x, y),
            validation=(x, -9 * y) if validate else None,
            epochs=1000,
            lr=0.02,
            callback=lambda _: states.append(state(mll)),
        )
    assert_close(state(mll), states[0 if validate else -1], rtol=0, atol=0)
    assert not mll.model.training


@needs_data("uci_concrete.txt")
def test_four_lines_fit_concrete():
    x, y, test_x, test_y, _, y_scale = uci_split("concrete")
    model, likelihood = DEKL(MLPEnsemble(x.size(-1))), GaussianLikelihood()
    fit(VariationalELBO(likelihood, model, num_data=len(y)), (x, y), epochs=300, lr=3e-3)
    assert (likelihood(model(test_x)).mean - test_y).square().mean().sqrt() * y_scale < 5.8
