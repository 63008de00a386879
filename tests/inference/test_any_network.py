"""refine on plain networks, whose inputs come as they take them."""

import copy
import io
import pickle

import gpytorch
import pytest
import torch
from gpytorch.likelihoods import GaussianLikelihood, MultitaskGaussianLikelihood
from helpers import LargestTensor
from torch import nn
from torch.nn.functional import cross_entropy, mse_loss
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint
from torch.utils.data import DataLoader, TensorDataset
from transformers import BertConfig, BertForSequenceClassification

from gpytorch_dekl import DEKL, CategoricalLikelihood, DEKLKernel, MLPEnsemble, load_refined, merge, refine
from gpytorch_dekl.inference import _features, _layers
from gpytorch_dekl.models import _chunked

pytestmark = pytest.mark.usefixtures("few_features")


def trained(network, x, y, steps=60):
    optimizer = torch.optim.Adam(network.parameters(), lr=0.02)
    for _ in range(steps):
        optimizer.zero_grad()
        outputs = network(x)
        (mse_loss(outputs.float().view(-1), y) if y.is_floating_point() else cross_entropy(outputs, y)).backward()
        optimizer.step()
    return network.eval()


class Sequences(nn.Module):
    def __init__(self, kind):
        super().__init__()
        self.first, self.last = nn.Linear(2, 8), nn.Linear(8, 1)
        attention = nn.TransformerEncoderLayer(8, 2, 8, dropout=0.1)
        self.body = nn.LSTM(8, 8, 2, dropout=0.1) if kind == "LSTM" else attention

    def forward(self, x):
        outputs = self.body(self.first(x.transpose(0, 1)))  # Time comes first.
        return self.last((outputs[0] if isinstance(outputs, tuple) else outputs).mean(0))


class Checkpointed(nn.Sequential):
    is_reentrant = False

    def forward(self, x):
        hidden = self[0](x)
        return self[3](checkpoint(lambda part: self[2](self[1](part)), hidden, use_reentrant=self.is_reentrant))


class Reentrant(Checkpointed):
    is_reentrant = True


class Shared(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.again, self.last = nn.Linear(3, 4), nn.Linear(4, 4), nn.Linear(4, 2)

    def forward(self, x):
        hidden = self.first(x).tanh()
        return self.last(self.again(self.again(hidden).relu_()) + hidden)


def layers(wrap=lambda layer: layer):
    return wrap(nn.Linear(3, 8)), nn.ReLU(), wrap(nn.Linear(8, 8)), nn.Linear(8, 1)


def convolutions():
    first, second = nn.Conv2d(2, 3, 3, padding="same"), nn.Conv2d(3, 2, 2, stride=2)
    return nn.Sequential(first, nn.BatchNorm2d(3), nn.ReLU(inplace=True), second, nn.Flatten(), nn.Linear(8, 1))


NETWORKS = {
    "MLP": (lambda: nn.Sequential(*layers(), nn.Flatten(0)), (3,)),
    "CNN": (convolutions, (2, 4, 4)),
    "LSTM": (lambda: Sequences("LSTM"), (5, 2)),
    "attention": (lambda: Sequences("attention"), (4, 2)),
    "spectral norm": (lambda: nn.Sequential(*layers(nn.utils.spectral_norm)), (3,)),
    "weight norm": (lambda: nn.Sequential(*layers(nn.utils.weight_norm)), (3,)),
    "checkpoint": (lambda: Checkpointed(*layers()), (3,)),
    "reentrant checkpoint": (lambda: Reentrant(*layers()), (3,)),
    "bfloat16": (lambda: nn.Sequential(*layers()).bfloat16(), (3,)),
}


@pytest.mark.filterwarnings("ignore:.*weight_norm", "ignore:None of the inputs", "ignore:.*use_reentrant")
@pytest.mark.filterwarnings("error:RNN module weights")
@pytest.mark.parametrize("kind", NETWORKS)
def test_stock_layers_get_calibrated_error_bars_that_save_and_load(kind, accelerator):
    build, shape = NETWORKS[kind]
    network = build().to(accelerator)
    x = torch.randn(1000, *shape).to(next(network.parameters()))
    y = x.float().flatten(1).mean(1) * x[0].numel() ** 0.5 + 0.3 * torch.randn(1000).to(accelerator)
    before = copy.deepcopy(trained(network, x[:200], y[:200]).state_dict())
    loader = DataLoader(TensorDataset(x[:200], y[:200]), batch_size=64, shuffle=True)
    model, likelihood = refine(network, GaussianLikelihood(), loader, validation=(x[200:400], y[200:400]))
    assert_close(network.state_dict(), before, rtol=0, atol=0)
    with torch.inference_mode():
        prediction = likelihood(model(x[400:].clone()))
    assert (prediction.mean - y[400:]).std() < 0.45
    assert ((prediction.mean - y[400:]) / prediction.stddev).std().item() == pytest.approx(0.95, abs=0.15)
    assert model(x[:0]).mean.shape == (0,)
    assert_close(model(x[:2]).variance, model(x[:9]).variance[:2], rtol=0.02, atol=0)
    model(rows := x[:50].clone().requires_grad_()).mean.sum().backward()
    assert rows.grad.float().mean().item() == pytest.approx(x[0].numel() ** -0.5, rel=0.3)

    torch.save(model.state_dict(), file := io.BytesIO())
    loaded = load_refined(build().to(accelerator), torch.load(io.BytesIO(file.getvalue())))
    assert_close(loaded(x[:9]).covariance_matrix, model(x[:9]).covariance_matrix)
    assert_close(loaded(x[:9]).mean, model(x[:9]).mean)


@pytest.mark.parametrize(
    ("build", "shape"),
    [(Shared, (3,)), (convolutions, (2, 4, 4)), (lambda: MLPEnsemble(3, (4, 3), num_learners=2), (3,))],
)
@pytest.mark.usefixtures("rough_fits")
def test_the_tangent_of_a_small_network_has_the_jacobians_inner_products(build, shape):
    network, x = build().double().eval(), torch.randn(40, *shape).double()
    outputs = network(x)
    weights = [
        each for layer in network.modules() if not isinstance(layer, nn.BatchNorm2d) for each in layer.parameters(False)
    ]
    slopes = [torch.autograd.grad(value, weights, retain_graph=True) for value in outputs[:6].flatten()]
    jacobian = torch.stack([torch.cat([part.flatten() for part in parts]) for parts in slopes]).view(6, -1)
    likelihood = MultitaskGaussianLikelihood(2) if outputs.size(-1) == 2 else GaussianLikelihood()
    model, _ = refine(network, likelihood, (x, outputs.detach() + torch.randn_like(outputs)))

    def tangent(x):
        return model.feature_network.tangent_or_head(x if x.dim() == 2 else _features.RowsFirst(x))[0]

    assert_close(tangent(x[:6]) @ tangent(x[:6]).mT, jacobian @ jacobian.mT, rtol=1e-4, atol=1e-6)
    assert torch.autograd.gradcheck(lambda x: model(x).variance, x[:2].clone().requires_grad_())


@pytest.mark.parametrize("validated", [False, True])
@pytest.mark.parametrize("kind", ["means", "logits"])
def test_a_kept_mean_is_the_networks_own_and_its_error_is_covered(kind, validated):
    x = torch.randn(1300, 6)
    noisy = x[:, 0] + 0.7 * torch.randn(1300)
    y, likelihood = (noisy, GaussianLikelihood()) if kind == "means" else ((noisy > 0).long(), CategoricalLikelihood(2))
    network = nn.Sequential(nn.Linear(6, 64), nn.ReLU(), nn.Linear(64, 1 + (kind == "logits")))
    trained(network, x[:100], y[:100], steps=300)
    validation = (x[100:300], y[100:300]) if validated else None
    model, likelihood = refine(network, likelihood, (x[:100], y[:100]), validation=validation, keep_mean=True)
    assert torch.equal(model(x[300:]).mean, network(x[300:]).squeeze(-1))
    prediction = likelihood(model(x[300:]))
    if kind == "means":
        assert 0.92 < ((prediction.mean - y[300:]).abs() < 1.96 * prediction.stddev).float().mean() < 0.995
    else:
        assert -prediction.log_prob(y[300:]).mean() < 0.66 < 0.5 * cross_entropy(network(x[300:]), y[300:])


class Graphs(nn.Module):
    def __init__(self):
        super().__init__()
        self.nodes, self.readout = nn.Linear(2, 8), nn.Sequential(nn.Linear(8, 8), nn.Tanh(), nn.Linear(8, 1))

    def forward(self, nodes, edges, graph):
        hidden = self.nodes(nodes).tanh()
        hidden = hidden.index_add(0, edges[1], 0.1 * hidden[edges[0]])
        return self.readout(hidden.new_zeros(int(graph.max()) + 1, 8).index_add(0, graph, hidden) / 4)


def graphs(count):
    graph = torch.arange(count).repeat_interleave(torch.randint(2, 7, (count,)))
    nodes, first = torch.randn(len(graph), 2), (graph.diff() == 0).nonzero()[:, 0]
    y = torch.zeros(count).index_add(0, graph, nodes[:, 0]) / 2 + 0.2 * torch.randn(count)
    return {"nodes": nodes, "edges": torch.stack([first, first + 1]), "graph": graph}, y


def test_graphs_whose_nodes_outnumber_their_targets():
    network, batches, (x, y) = Graphs(), [graphs(50) for _ in range(4)], graphs(500)
    optimizer = torch.optim.Adam(network.parameters(), lr=0.02)
    for inputs, targets in batches * 25:
        optimizer.zero_grad()
        mse_loss(network(**inputs)[:, 0], targets).backward()
        optimizer.step()
    loader = DataLoader(batches, batch_size=None)
    with pytest.warns(UserWarning, match="'nodes' does not act on each row"):
        model, likelihood = refine(network, GaussianLikelihood(), loader, validation=graphs(150))
    prediction = likelihood(model(x))
    assert model.bayesian_layers == ["readout.0", "readout.2"]
    assert (prediction.mean - y).std() < 0.3
    assert ((prediction.mean - y) / prediction.stddev).std().item() == pytest.approx(0.95, abs=0.2)
    assert (model.condition(x, y, noise=likelihood.noise)(x).variance < model(x).variance).all()
    assert_close(load_refined(Graphs(), model.state_dict())(x).mean, prediction.mean)


def test_a_refined_image_network_conditions_samples_merges_and_exports():
    x, y = torch.randn(60, 2, 4, 4), torch.randn(60)
    model, likelihood = refine(convolutions(), GaussianLikelihood(), (x.numpy(), y.numpy()))
    new = torch.randn(7, 2, 4, 4)
    assert (model.condition(new, y[:7], noise=likelihood.noise)(new).variance < model(new).variance).all()
    assert_close(model.sample_functions(4000)(new).std(0), model(new).stddev, rtol=0.1, atol=0)
    assert_close(merge([model, model])(new).variance.float(), model(new).variance, rtol=1e-3, atol=0)
    assert x[0].numpy().tobytes() not in pickle.dumps(model)
    if torch.__version__ >= "2.13":
        module = load_refined(convolutions(), model.state_dict()).to_module()
        exported = torch.export.export(module, (x,), dynamic_shapes=[{0: torch.export.Dim("rows")}]).module()
        assert_close(exported(new), (model(new).mean, model(new).variance), rtol=1e-3, atol=1e-4)


@pytest.mark.skipif(torch.__version__ < "2.13", reason="older exporters cannot follow the tangent")
@pytest.mark.usefixtures("rough_fits")
def test_an_export_keeps_an_attention_mask():
    sizes = {"hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 8}
    network = BertForSequenceClassification(BertConfig(vocab_size=12, initializer_range=0.5, **sizes))
    mask = (torch.arange(6) < torch.randint(2, 6, (50, 1))).long()
    x = {"input_ids": torch.randint(12, (50, 6)), "attention_mask": mask}
    model, _ = refine(network, CategoricalLikelihood(2), (x, x["input_ids"][:, 1] % 2), keep_mean=True)
    exported = torch.export.export(model.to_module(), (x | {"attention_mask": torch.ones_like(mask)},)).module()
    assert_close(exported(x), (network.eval()(**x).logits, model(x).variance), rtol=1e-3, atol=1e-4)


class Branching(nn.Linear):
    def forward(self, x):
        return super().forward(x.abs() if x.min() < -2 else x)


@pytest.mark.skipif(torch.__version__ < "2.13", reason="older exporters hide the error in their own")
@pytest.mark.usefixtures("rough_fits")
def test_an_export_that_would_lose_a_branch_is_refused():
    x = torch.randn(40, 3)
    module = refine(Branching(3, 1), GaussianLikelihood(), (x, x[:, 0]))[0].to_module()
    assert module(x)[0].shape == (40,)
    with pytest.raises(ValueError, match="branches on the values"):
        torch.export.export(module, (x,))


@pytest.mark.usefixtures("rough_fits")
def test_the_last_layers_fit_a_budget_unless_others_are_named(monkeypatch):
    def chosen(**options):
        model, _ = refine(nn.Sequential(*layers()), GaussianLikelihood(), (x, x[:, 0]), **options)
        return model.bayesian_layers

    x = torch.randn(40, 3)
    monkeypatch.setattr(_layers, "_MAX_WEIGHTS", 50)
    assert chosen() == ["2", "3"]
    assert chosen(layers=["0", "3"]) == ["0", "3"]
    for names, message in {"7": "named_modules", "1": "no linear"}.items():
        with pytest.raises(ValueError, match=message):
            chosen(layers=[names])


def test_progress_is_shown(capsys):
    refine(nn.Linear(3, 1), GaussianLikelihood(), (torch.randn(40, 3), torch.randn(40)), progress=True)
    assert "40/40" in capsys.readouterr().err


@torch.no_grad()
@pytest.mark.parametrize("num_outputs", [1, 20])
def test_many_rows_form_the_root_of_their_covariance_only_if_it_is_needed(num_outputs, monkeypatch):
    x, y = torch.randn(300, 3), torch.randn(300, num_outputs)
    likelihood = GaussianLikelihood() if num_outputs == 1 else MultitaskGaussianLikelihood(num_outputs)
    model, likelihood = refine(nn.Linear(3, num_outputs), likelihood, (x[:50], y[:50]))
    whole = likelihood(model(x))
    monkeypatch.setattr(_chunked, "CHUNK_NUMEL", 100)
    monkeypatch.setattr(_chunked, "CHUNK_ROWS", 50)
    with LargestTensor() as largest:
        chunked = likelihood(model(x))
        variance = chunked.variance
    assert_close((chunked.mean, variance), (whole.mean, whole.variance))
    assert largest.numel < 300 * num_outputs * model.num_features / 3
    assert_close(chunked.log_prob(y.squeeze(-1)), whole.log_prob(y.squeeze(-1)))
    assert_close(likelihood(model(x)).sample(torch.Size([2000])).std(0), whole.stddev, rtol=0.15, atol=0)
    assert_close(model(x)[:5].variance, model(x[:5]).variance)
    assert_close(model(x).expand(torch.Size([2])).variance[1], model(x).variance)


def test_a_head_of_very_many_classes_starts_diagonal():
    head = DEKL(nn.Identity(), num_features=2048, num_outputs=100)
    assert sum(each.numel() for each in head.parameters()) == 2 * 2048 * 100


def test_the_dkl_tutorial_on_regression():
    """An exact GP on a network, trained by a loop of one's own, with only its kernel swapped."""

    class Regression(gpytorch.models.ExactGP):
        def __init__(self, x, y, likelihood):
            super().__init__(x, y, likelihood)
            self.extractor = nn.Sequential(nn.Linear(3, 16), nn.ReLU(), nn.Linear(16, 2))
            self.bounds = gpytorch.utils.grid.ScaleToBounds(-1.0, 1.0)
            self.mean_module, self.covar_module = gpytorch.means.ConstantMean(), DEKLKernel(MLPEnsemble(2, (8,)))

        def forward(self, x):
            hidden = self.bounds(self.extractor(x))
            return gpytorch.distributions.MultivariateNormal(self.mean_module(hidden), self.covar_module(hidden))

    x = torch.randn(800, 3)
    y = x[:, 0].sin() + 0.2 * torch.randn(800)
    model = Regression(x[:200], y[:200], likelihood := GaussianLikelihood())
    mll, optimizer = (
        gpytorch.mlls.ExactMarginalLogLikelihood(likelihood, model),
        torch.optim.Adam(model.parameters(), 0.02),
    )
    for _ in range(60):
        optimizer.zero_grad()
        mll(model(x[:200]), y[:200]).neg().backward()
        optimizer.step()
    model, likelihood = refine(model, likelihood, (x[:200], y[:200]))
    prediction = likelihood(model(x[200:]))
    assert (prediction.mean - y[200:]).std() < 0.25
    assert 0.9 < ((prediction.mean - y[200:]).abs() < 1.96 * prediction.stddev).float().mean() < 0.99


def test_the_dkl_tutorial_on_images():
    """A module that holds an extractor and a variational layer, under GPyTorch's softmax with mixing weights."""

    class Classifier(gpytorch.Module):
        def __init__(self):
            super().__init__()
            self.extractor = nn.Sequential(nn.Conv2d(3, 6, 3), nn.ReLU(), nn.AdaptiveAvgPool2d(1), nn.Flatten())
            self.bounds = gpytorch.utils.grid.ScaleToBounds(-10.0, 10.0)
            self.gp_layer = DEKL(nn.Identity(), num_features=6, num_outputs=4)

        def forward(self, images):
            return self.gp_layer(self.bounds(self.extractor(images)))

    labels = torch.randint(3, (700,))
    images = torch.randn(700, 3, 5, 5) + 0.7 * nn.functional.one_hot(labels)[..., None, None]
    model, likelihood = Classifier(), gpytorch.likelihoods.SoftmaxLikelihood(num_features=4, num_classes=3)
    mll = gpytorch.mlls.VariationalELBO(likelihood, model.gp_layer, num_data=200)
    optimizer = torch.optim.Adam([*model.parameters(), *likelihood.parameters()], 0.02)
    for _ in range(60):
        optimizer.zero_grad()
        mll(model(images[:200]), labels[:200]).neg().backward()
        optimizer.step()
    rows, validation = (images[:200], labels[:200]), (images[200:300], labels[200:300])
    refined, likelihood = refine(model, likelihood, rows, validation=validation)
    assert -likelihood(refined(images[300:])).log_prob(labels[300:]).mean() < 0.25
    assert_close(load_refined(Classifier(), refined.state_dict())(images[:5]).mean, refined(images[:5]).mean)


class Words(nn.Sequential):
    def forward(self, ids, mask=None):
        return super().forward(ids).squeeze()


@pytest.mark.parametrize("form", [lambda ids: ids, lambda ids: (ids, ids > 0), lambda ids: {"ids": ids, "row": ids}])
def test_tokens_that_were_learned_by_heart_are_no_surer_without_validation_rows(form):
    ids = torch.randint(1, 30, (1150, 6))
    y = torch.randn(30)[ids].mean(1) + 0.5 * torch.randn(1150)
    network = Words(nn.Embedding(30, 8), nn.Flatten(), nn.Linear(48, 32), nn.ReLU(), nn.Linear(32, 1))
    model, likelihood = refine(
        trained(network, ids[:150], y[:150], 150), GaussianLikelihood(), (form(ids[:150]), y[:150])
    )
    prediction = likelihood(model(form(ids[150:])))
    assert ((prediction.mean - y[150:]).abs() < 1.96 * prediction.stddev).float().mean() > 0.87


def test_a_classifier_may_squeeze_its_logits_or_have_only_one():
    x = torch.randn(200, 3)
    labels = (x[:, 0] > 0).long()
    for network in (Words(nn.Linear(3, 2)), nn.Linear(3, 1)):
        model, _ = refine(network, CategoricalLikelihood(2), (x, labels), keep_mean=True)
        assert_close(load_refined(network, model.state_dict())(x[:1]).mean[0, 1], network(x)[0, -1])
