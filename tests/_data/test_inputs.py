"""What GPyTorch users bring to fit: arrays, dicts, missing values, streams, pretrained trunks and schedules."""

import copy
import warnings
from collections import UserDict

import numpy as np
import pytest
import torch
from gpytorch.likelihoods import GaussianLikelihood
from gpytorch.means import ConstantMean, LinearMean
from gpytorch.mlls import ExactMarginalLogLikelihood, VariationalELBO
from helpers import Exact, Variational, calls, elbo, gaussian, network, regression_data, state
from torch import nn
from torch.optim import lr_scheduler
from torch.testing import assert_close
from torch.utils import data as loading
from torch.utils.data import DataLoader, TensorDataset

from gpytorch_dekl import DEKL, CountLikelihood, DEKLKernel, Ensemble, MLPEnsemble, fit, log_evidence, merge


class Join(nn.Module):
    def forward(self, x):
        parts = x if isinstance(x, tuple) else (x["first"], x["rest"])
        return torch.cat([parts[0][:, None], parts[1]], -1)


FORMS = {
    "array": lambda x: x.numpy(),
    "dict": lambda x: {"first": x[:, 0], "rest": x[:, 1:]},
    "tokenizer": lambda x: UserDict(first=x[:, 0], rest=x[:, 1:]),
    "tuple": lambda x: (x[:, 0], x[:, 1:]),
    "dict of arrays": lambda x: {"first": x[:, 0].numpy(), "rest": x[:, 1:].numpy()},
}


@pytest.mark.parametrize("loader", [False, True])
@pytest.mark.parametrize("form", FORMS)
def test_every_form_of_input_gives_the_result_of_one_tensor(form, loader):
    x, y = regression_data()

    def results(convert, front):
        torch.manual_seed(1)
        model = DEKL(nn.Sequential(front, network()), num_features=5, mean_module=ConstantMean().double())
        data = convert(x), y.numpy() if "array" in form else y
        if loader:
            data = DataLoader(range(60), 20, collate_fn=lambda rows: (convert(x[rows]), y[rows]))
        history = fit(elbo(model), data, validation=data, epochs=2, batch_size=16)
        evidence = log_evidence(model, data, noise=0.1, chunk_size=25)
        posterior = model.condition(*([data] if loader else data), noise=0.1)
        gradient = torch.autograd.grad(evidence, model.mean_module.raw_constant)
        return history.validation_loss, evidence, gradient, merge([posterior, model])(convert(x)).variance

    assert_close(
        results(FORMS[form], nn.Identity() if form == "array" else Join()), results(lambda x: x, nn.Identity())
    )


def test_float64_arrays_serve_a_float32_model_also_from_a_loader():
    x, y = (part.numpy()[::-1] for part in regression_data())
    mll = elbo(dtype=torch.float32)
    for data in ((x, y), DataLoader(list(zip(x.copy(), y, strict=True)), 20)):
        assert fit(mll, data, epochs=1).train_loss.dtype == torch.float32
    assert_close(mll.model(x).mean, mll.model(torch.tensor(x.copy()).float()).mean)


@pytest.mark.parametrize(
    ("x", "options", "message"),
    [
        ({"first": torch.ones(60), "rest": torch.ones(59, 2)}, {}, r"x\['first'\] has 60, x\['rest'\] has 59"),
        ({"first": ["text"] * 60}, {}, "must be a tensor, got str"),
        ({"first": torch.ones(60), "rest": torch.full((60, 2), torch.nan)}, {}, r"x\['rest'\] holds nan at row 0"),
        ({"first": torch.ones(60), "rest": torch.ones(60, 2)}, {"mean_module": LinearMean(3)}, "Use ConstantMean"),
    ],
)
def test_bad_parts_are_named(x, options, message):
    model = DEKL(nn.Sequential(Join(), MLPEnsemble(3)), num_features=5, **options)
    with pytest.raises((TypeError, ValueError), match=message):
        fit(elbo(model, dtype=torch.float32), (x, torch.zeros(60)))


class ImputesFirstColumn(nn.Module):
    def forward(self, x):
        return torch.cat([x[..., :1].nan_to_num(), x[..., 1:]], -1)


@pytest.mark.parametrize("call", [fit, log_evidence])
def test_nan_passes_only_where_the_network_handles_it(call):
    def run(x):
        torch.manual_seed(1)
        model = DEKL(nn.Sequential(ImputesFirstColumn(), network()), num_features=5)
        return fit(elbo(model), (x, y), epochs=1).train_loss if call is fit else call(model, (x, y), noise=0.1)

    x, y = regression_data()
    x[::3, 0] = torch.nan
    assert_close(run(x), run(x.nan_to_num()))
    x[7, 2] = torch.nan
    with pytest.raises(ValueError, match="nan at row 7, column 2"):
        run(x)


class OneShot(loading.IterableDataset):
    def __init__(self, x, y):
        self.rows = zip(x, y, strict=True)

    def __iter__(self):
        return self.rows


def test_a_one_shot_stream_loses_no_batch():
    (x, y), results = regression_data(), []
    for make in (OneShot, TensorDataset):
        torch.manual_seed(1)
        history = fit(elbo(), DataLoader(make(x, y), 20), validation=DataLoader(make(x, y), 25), epochs=1)
        results.append((history.train_loss, history.validation_loss))
    assert_close(*results)
    with pytest.raises(ValueError, match="only one pass"):
        fit(elbo(), DataLoader(OneShot(x, y), 20), epochs=2)


def test_a_nested_sampler_hears_of_each_epoch():
    rows = TensorDataset(*regression_data())
    sampler = loading.DistributedSampler(rows, num_replicas=1, rank=0)
    fit(elbo(), DataLoader(rows, sampler=loading.BatchSampler(sampler, 25, False), batch_size=None), epochs=3)
    assert sampler.epoch == 2


@pytest.mark.parametrize(
    "options",
    [
        {"batch_size": 25, "drop_last": True},
        {"batch_size": None, "sampler": loading.BatchSampler(range(60), 25, True)},
        {"batch_size": 20, "sampler": loading.WeightedRandomSampler(np.ones(60), 60)},
    ],
)
def test_exact_inference_refuses_a_loader_that_drops_or_repeats_rows(options):
    model, rows = DEKL(network()), TensorDataset(*regression_data())
    with pytest.raises(ValueError, match="each row once"):
        model.condition(DataLoader(rows, **options), noise=0.1)
    whole = log_evidence(model, DataLoader(rows, 20, drop_last=True), noise=0.1)
    assert_close(whole, log_evidence(model, rows.tensors, noise=0.1))


def with_trunk(width=4):
    trunk = nn.Sequential(nn.Linear(3, width), nn.BatchNorm1d(width), nn.Dropout(), nn.Linear(width, 3))
    trunk = trunk.double().requires_grad_(False).eval()
    return trunk, elbo(DEKL(nn.Sequential(nn.Sequential(trunk), nn.Dropout(0.1), network()), num_features=5))


def test_a_frozen_part_in_eval_mode_stays_there():
    (trunk, mll), modes, data = with_trunk(), set(), regression_data()
    before, dropout = state(trunk), mll.model.feature_network[1]
    dropout.register_forward_hook(lambda *_: modes.add((dropout.training, trunk[2].training)))
    mll.eval().train().model(data[0])
    for _ in range(2):
        fit(mll, data, validation=data, epochs=2)
    assert_close(state(trunk), before, rtol=0, atol=0)
    assert modes == {(True, False), (False, False)}


def test_a_run_with_a_frozen_trunk_resumes_with_that_trunk(tmp_path):
    data, path = regression_data(), tmp_path / "run.pt"

    def run(seed, epochs, **options):
        torch.manual_seed(seed)
        _, mll = with_trunk(50)
        fit(mll, data, validation=data, epochs=epochs, **options)
        return state(mll)

    run(0, 3, checkpoint=path)
    assert_close(run(1, 4, checkpoint=path), run(0, 4), rtol=0, atol=0)


@pytest.mark.parametrize("head", [nn.Identity, lambda: MLPEnsemble(8, num_learners=8)])
def test_a_bfloat16_trunk_gets_a_float32_q(head):
    x, y = regression_data(dtype=torch.float32)
    model = DEKL(nn.Sequential(nn.Linear(3, 8).bfloat16(), head()), num_features=8)
    losses = fit(elbo(model, dtype=torch.float32), (x.bfloat16(), y), epochs=30, lr=0.03).train_loss
    assert {parameter.dtype for parameter in model.variational_parameters()} == {torch.float32}
    assert model(x.numpy()).variance.dtype == torch.float32
    assert losses[-1] < losses[0] - 0.3


class Recurrent(nn.GRU):
    """Like cuDNN's, it has a gradient only in training mode."""

    def forward(self, x):
        last = super().forward(x.unsqueeze(-1))[0][:, -1]
        if last.requires_grad and not self.training:
            last.register_hook(lambda _: pytest.fail("differentiated in eval mode"))
        return last


def test_a_recurrent_network_is_never_differentiated_in_eval_mode():
    model = DEKL(Recurrent(1, 4, batch_first=True).double(), num_features=4, batch_shape=[2])
    data = regression_data()
    assert fit(elbo(model, batch_shape=[2]), data, validation=data, epochs=2).best_epoch.shape == ()


class Centre(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("mean", torch.zeros(1))

    def forward(self, x):
        if self.training:
            self.mean = 0.9 * self.mean + 0.1 * x.detach().mean(0)
        return x - self.mean


def test_the_best_epoch_is_restored_for_a_buffer_that_is_assigned():
    mll, (x, y) = elbo(DEKL(nn.Sequential(network(), Centre()), num_features=5)), regression_data()
    history = fit(mll, (x, y), validation=(x, -y), epochs=20, lr=0.05)
    assert history.best_epoch < 15
    assert_close(-mll.likelihood.log_marginal(-y, mll.model(x)).mean(), history.validation_loss.min())


def test_lazy_layers_train():
    model = DEKL(nn.Sequential(nn.LazyLinear(8), nn.Tanh(), nn.LazyLinear(4)), num_features=4)
    losses = fit(elbo(model, dtype=torch.float32), regression_data(dtype=torch.float32), epochs=5, lr=0.03).train_loss
    assert losses[-1] < losses[0]


def test_schedulers_and_clipping_equal_a_hand_written_loop():
    (x, y), mll = regression_data(), elbo()
    twin, loader = copy.deepcopy(mll), DataLoader(TensorDataset(x, y), 20)
    ours, theirs = (torch.optim.SGD(each.parameters(), 0.1) for each in (mll, twin))
    fit(mll, loader, epochs=2, optimizer=ours, scheduler=lr_scheduler.ExponentialLR(ours, 0.7), max_grad_norm=0.1)
    scheduler = lr_scheduler.ExponentialLR(theirs, 0.7)
    for rows, targets in [*loader, *loader]:
        theirs.zero_grad()
        (-twin(twin.model(rows), targets)).backward()
        assert nn.utils.clip_grad_norm_(twin.parameters(), 0.1) > 0.1
        theirs.step()
        scheduler.step()
    assert_close(state(mll), state(twin), rtol=0, atol=1e-6)


def test_each_model_in_a_batch_is_clipped_on_its_own():
    mll, (x, y) = elbo(batch_shape=(2,)), regression_data()
    before = [parameter.detach().clone() for parameter in mll.parameters()]
    fit(
        mll, (x, torch.stack([y, 20 * y])), epochs=1, optimizer=torch.optim.SGD(mll.parameters(), 1), max_grad_norm=0.01
    )
    steps = torch.cat([(new - old).view(2, -1) for new, old in zip(mll.parameters(), before, strict=True)], -1)
    assert_close(steps.norm(dim=-1), x.new_full((2,), 0.01))


SCHEDULERS = {
    "one cycle": lambda optimizer: lr_scheduler.OneCycleLR(optimizer, 0.1, total_steps=24),
    "NumPy": lambda optimizer: lr_scheduler.LambdaLR(optimizer, lambda step: np.exp(-step / 5)),
    "milestones": lambda optimizer: lr_scheduler.MultiStepLR(optimizer, [5, 15]),
    "plateau": lambda optimizer: lr_scheduler.ReduceLROnPlateau(optimizer, patience=1, threshold=0.9),
}


@pytest.mark.parametrize("name", SCHEDULERS)
def test_a_scheduler_resumes_from_a_checkpoint(name, tmp_path):
    data = regression_data()

    def run(epochs, **options):
        torch.manual_seed(1)
        mll = elbo()
        optimizer = torch.optim.Adam(mll.parameters(), 0.05)
        fit(
            mll,
            data,
            epochs=epochs,
            batch_size=15,
            optimizer=optimizer,
            scheduler=SCHEDULERS[name](optimizer),
            **options,
        )
        assert epochs < 6 or optimizer.param_groups[0]["lr"] < 0.01
        return state(mll)

    run(2, checkpoint=tmp_path / "run.pt")
    assert_close(run(6, checkpoint=tmp_path / "run.pt"), run(6), rtol=0, atol=0)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"scheduler": lr_scheduler.StepLR(torch.optim.SGD(nn.Linear(1, 1).parameters()), 1)}, "passed as optimizer="),
        ({"max_grad_norm": 0}, "must be positive"),
    ],
)
def test_bad_schedules(options, message):
    with pytest.raises(ValueError, match=message):
        fit(elbo(), regression_data(), **options)


@pytest.mark.parametrize(
    ("x_scale", "y_scale", "message"),
    [
        (1, 5e5, "y has a"),
        (1, 1e-4, "y has a"),
        (torch.tensor([1, 500, 1]), 1, "column 1 of x"),
        (1e-4, 1e3, "x.*and y"),
    ],
)
def test_unscaled_data_brings_one_warning(x_scale, y_scale, message):
    x, y = regression_data()
    with pytest.warns(match=message) as caught:
        fit(elbo(), (x * x_scale, y * y_scale), validation=(x * x_scale, y * y_scale), epochs=2)
    assert [warning.filename for warning in caught] == [__file__]


def test_tokens_pixels_and_counts_bring_none():
    tokens, y = torch.randint(5000, (60, 4)), torch.randn(60)
    cases = [
        (GaussianLikelihood(), Ensemble([nn.EmbeddingBag(5000, 1)]), tokens, y),
        (GaussianLikelihood(), MLPEnsemble(64), torch.randint(256, (60, 64)).float(), y),
        (CountLikelihood(), MLPEnsemble(1), y[:, None], tokens[:, 0]),
    ]
    for likelihood, learners, x, targets in cases:
        with warnings.catch_warnings():
            warnings.filterwarnings("error", ".*standardised")
            assert len(fit(VariationalELBO(likelihood, DEKL(learners), 60), (x, targets), epochs=1)) == 1


@pytest.mark.parametrize("num_rows", [1, 6])
def test_a_mean_that_returns_a_column_is_squeezed(num_rows):
    (x, y), linear = regression_data(num_rows), nn.Linear(3, 1).double()
    model, own = DEKL(network(), mean_module=linear), Variational(DEKLKernel(network()), 5).double()
    own.mean_module = linear
    assert_close(model(x, prior=True).mean, linear(x)[:, 0])
    assert num_rows == 1 or own(x).mean.shape == (num_rows,)
    assert fit(elbo(model), (x, y), epochs=1).train_loss.shape == (1,)
    assert DEKL(network(), num_outputs=2, mean_module=linear)(x).mean.shape == (num_rows, 2)


def test_other_shapes_of_mean_are_refused():
    x, y = regression_data()
    with pytest.raises(ValueError, match="one value per row"):
        DEKL(network(), num_outputs=2, mean_module=nn.Linear(3, 2).double())(x)
    model = Exact(x, y, gaussian(0.1), DEKLKernel(network()), mean=nn.Linear(3, 1).double())
    rows = calls(model.covar_module.feature_network)
    with pytest.raises(ValueError, match="Squeeze a column"):
        fit(ExactMarginalLogLikelihood(model.likelihood, model), (x, y))
    assert rows == []
