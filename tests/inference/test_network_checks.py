"""refine verifies a stranger's network: it is right, or it says why not and what to do."""

import random
import sys
import threading
import warnings
from importlib.util import find_spec
from unittest.mock import MagicMock

import pytest
import torch
import transformers
from gpytorch.likelihoods import BernoulliLikelihood, GaussianLikelihood, PoissonLikelihood
from torch import nn
from torch.nn import functional
from torch.testing import assert_close

from gpytorch_dekl import (
    DEKL,
    CategoricalLikelihood,
    CountLikelihood,
    HeteroscedasticGaussianLikelihood,
    LogisticLikelihood,
    load_refined,
    refine,
)
from gpytorch_dekl._utils.layouts import as_called

pytestmark = pytest.mark.usefixtures("few_features")
WIDTH = 4


class Apply(nn.Module):
    """A layer, called in some way of the user's."""

    def __init__(self, call, layer=None):
        super().__init__()
        self.call, self.layer = call, layer

    def forward(self, x):
        return self.call(x) if self.layer is None else self.call(self.layer, x)


class PaddingConvolution(nn.Conv1d):
    def forward(self, x):
        return functional.conv1d(functional.pad(x, (2, 0)), self.weight, self.bias)


class TransposedLinear(nn.Module):
    def __init__(self):
        super().__init__()
        self.weight, self.bias = nn.Parameter(torch.randn(WIDTH, WIDTH) / 2), nn.Parameter(torch.zeros(WIDTH))

    def forward(self, x):
        return x @ self.weight + self.bias


class SquashedLinear(nn.Linear):
    def forward(self, x):
        return super().forward(x).sin()


def linear():
    return nn.Linear(WIDTH, WIDTH)


def along_time(layer):
    return Apply(lambda layer, x: layer(x.mT).mT, layer)


def beside_a_constant(layer, x):
    outputs = layer(x)
    with torch.no_grad():
        constant = layer(torch.ones_like(x))
    return outputs + constant


# Each maps (N, steps, WIDTH) to the same shape. The tangent of these is the Jacobian in all their weights.
LINEAR_BLOCKS = {
    "linear": linear,
    "time first": lambda: Apply(lambda layer, x: layer(x.transpose(0, 1)).transpose(0, 1), linear()),
    "flattened": lambda: Apply(lambda layer, x: layer(x.flatten(0, 1)).view_as(x), linear()),
    "twice": lambda: Apply(lambda layer, x: layer(layer(x).tanh()), linear()),
    "step by step": lambda: Apply(lambda layer, x: torch.stack([layer(step) for step in x.unbind(1)], 1), linear()),
    "in place": lambda: Apply(lambda layer, x: layer(x).mul_(2).add_(x), linear()),
    "before no_grad": lambda: Apply(beside_a_constant, linear()),
    "convolution": lambda: along_time(nn.Conv1d(WIDTH, WIDTH, 3, padding=1)),
    "transposed weight": TransposedLinear,
}
OTHER_BLOCKS = {
    "own padding": lambda: along_time(PaddingConvolution(WIDTH, WIDTH, 3)),
    "depthwise": lambda: along_time(nn.Conv1d(WIDTH, WIDTH, 3, padding=1, groups=WIDTH)),
    "deconvolution": lambda: along_time(nn.ConvTranspose1d(WIDTH, WIDTH, 3, padding=1)),
    "own activation": lambda: SquashedLinear(WIDTH, WIDTH),
    "by keyword": lambda: Apply(lambda layer, x: layer(input=x), linear()),
    "bilinear": lambda: Apply(lambda layer, x: layer(x, x), nn.Bilinear(WIDTH, WIDTH, WIDTH)),
    "attention": lambda: Apply(lambda layer, x: layer(x, x, x)[0], nn.MultiheadAttention(WIDTH, 2, batch_first=True)),
    "transformer, time first": lambda: Apply(
        lambda layer, x: layer(x.transpose(0, 1)).transpose(0, 1), nn.TransformerEncoderLayer(WIDTH, 2, 6)
    ),
    "flattened, time first": lambda: Apply(
        lambda layer, x: layer(x.transpose(0, 1).flatten(0, 1)).view(x.size(1), len(x), -1).transpose(0, 1), linear()
    ),
}


def generated(seed, blocks):
    """Three blocks at random, on sequences whose length may equal the width or the number of rows in a check."""
    chance = random.Random(seed)
    names = [list(blocks)[seed % len(blocks)], *chance.sample(list(blocks), 2)]
    body = [part for name in names for part in (blocks[name](), nn.Tanh())]
    network = nn.Sequential(*body, Apply(lambda x: x[:, 0] + x.mean(1)), nn.Linear(WIDTH, 1)).double().eval()
    x = torch.randn(60, chance.choice([2, WIDTH, 7, 14]), WIDTH).double()
    return network, x, network(x).detach()[:, 0] + 0.1 * torch.randn(60).double()


def tangent_of(model, x):
    features = model.feature_network
    return features.tangent_or_head(as_called(x, features.input_layout))[0]


def jacobian_of(network, x, weights):
    gradients = [torch.autograd.grad(network(row[None]).sum(), weights) for row in x]
    return torch.stack([torch.cat([part.flatten() for part in parts]) for parts in gradients])


def assert_rows_stand_alone(model, x, tolerance=1e-6):
    with torch.no_grad():
        together, alone = model(x), [model(row[None]) for row in x[:3]]
    assert_close(torch.cat([each.mean for each in alone]), together.mean[:3], rtol=tolerance, atol=tolerance)
    assert_close(torch.cat([each.variance for each in alone]), together.variance[:3], rtol=tolerance, atol=0)


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("seed", range(len(LINEAR_BLOCKS)))
@pytest.mark.usefixtures("rough_fits")
def test_the_tangent_of_generated_networks_is_autograds_jacobian(seed):
    network, x, y = generated(seed, LINEAR_BLOCKS)
    model, _ = refine(network, GaussianLikelihood(), (x, y))
    ours, jacobian = tangent_of(model, x[:6]), jacobian_of(network, x[:6], list(network.parameters()))
    assert_close(ours @ ours.mT, jacobian @ jacobian.mT)
    assert_rows_stand_alone(model, x)


@pytest.mark.parametrize("seed", range(len(OTHER_BLOCKS)))
@pytest.mark.usefixtures("rough_fits")
def test_no_layer_of_other_generated_networks_is_left_out_in_silence(seed):
    network, x, y = generated(seed, OTHER_BLOCKS | LINEAR_BLOCKS)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        model, _ = refine(network, GaussianLikelihood(), (x, y), keep_mean=True)
    said = " ".join([*model.bayesian_layers, *(str(each.message) for each in caught)])
    assert all(f"{block}" in [name.strip("'").partition(".")[0] for name in said.split()] for block in (0, 2, 4, 7))
    assert_close(model(x).mean, network(x)[:, 0])
    assert_rows_stand_alone(model, x)
    assert_close(load_refined(network, model.state_dict())(x).variance, model(x).variance)


@pytest.mark.parametrize("block", ["own padding", "deconvolution", "by keyword", "attention"])
@pytest.mark.usefixtures("rough_fits")
def test_the_general_tangent_lies_in_the_span_of_the_layers_jacobian(block):
    network = nn.Sequential(OTHER_BLOCKS[block](), nn.Tanh(), nn.Flatten(), nn.Linear(3 * WIDTH, 1)).double()
    x = torch.randn(150, 3, WIDTH).double()
    model, _ = refine(network, GaussianLikelihood(), (x, network(x).detach()[:, 0]), layers=["0"])
    ours, jacobian = tangent_of(model, x), jacobian_of(network, x, list(network[0].parameters()))
    assert torch.linalg.matrix_rank(ours) >= WIDTH * WIDTH
    assert_close(jacobian @ torch.linalg.pinv(jacobian) @ ours, ours)


class Hooked(nn.Module):
    def __init__(self):
        super().__init__()
        self.body, self.head, self.seen = nn.Sequential(nn.Linear(3, 8), nn.Tanh()), nn.Linear(8, 1), {}
        self.body.register_forward_hook(lambda module, inputs, output: self.seen.update(hidden=output))

    def forward(self, x):
        self.body(x)
        return self.head(self.seen["hidden"])


class LockedDropout(nn.LSTM):
    def forward(self, x):
        return functional.dropout(super().forward(x[:, None])[0][:, 0], 0.5, self.training)


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(
    "build", [Hooked, lambda: nn.Sequential(LockedDropout(3, 8, batch_first=True), nn.Linear(8, 1))]
)
def test_the_copy_is_the_network_and_stands_alone(build):
    network, x = build().eval(), torch.randn(80, 3)
    expected = network(x).detach()[:, 0]
    model, _ = refine(network.train(), GaussianLikelihood(), (x[:50], expected[:50]), keep_mean=True)
    assert all(layer.training for layer in network.modules())
    nn.init.zeros_(next(network.parameters()))
    assert_close(model(x[50:]).mean, expected[50:])


SEEN = {}


def remember(module, inputs, output):
    SEEN[id(module)] = output


class ReadsAGlobal(nn.Module):
    def __init__(self):
        super().__init__()
        self.body, self.head = nn.Linear(3, 8), nn.Linear(8, 1)
        self.key = id(self.body)
        self.body.register_forward_hook(remember)

    def forward(self, x):
        self.body(x)
        return self.head(SEEN[self.key])


def with_middle(middle):
    return nn.Sequential(nn.Linear(3, WIDTH), middle, nn.Linear(WIDTH, 1))


def over_steps(layer):
    return Apply(lambda layer, x: layer(x[:, None].expand(-1, 2, -1))[0][:, -1], layer)


FAULTS = {
    "dropout in eval mode": (lambda: with_middle(Apply(functional.dropout)), "each time.*'1'.*self.training"),
    "batch statistics": (lambda: with_middle(nn.BatchNorm1d(WIDTH, track_running_stats=False)), "other rows.*'1'"),
    "centred in forward": (lambda: with_middle(Apply(lambda x: x - x.mean(0))), "other rows.*'1'"),
    "scaled by its batch's size": (lambda: with_middle(Apply(lambda x: x / len(x) ** 0.5)), "other rows"),
    "rows read as time": (lambda: with_middle(over_steps(nn.GRU(WIDTH, WIDTH))), "'1.layer'.*batch_first=True"),
    "a global hook": (ReadsAGlobal, "A copy of the network.*attributes of self"),
}


@pytest.mark.parametrize("fault", FAULTS)
def test_a_network_that_is_no_function_of_a_row_is_refused_by_name(fault):
    (build, message), x = FAULTS[fault], torch.randn(60, 3)
    with pytest.raises(ValueError, match=message):
        refine(build(), GaussianLikelihood(), (x, x[:, 0]))


@pytest.mark.parametrize(
    "middle", [nn.Dropout(), nn.BatchNorm1d(WIDTH), over_steps(nn.GRU(WIDTH, WIDTH, batch_first=True))]
)
def test_the_remedies_work(middle):
    x = torch.randn(60, 3)
    assert_rows_stand_alone(refine(with_middle(middle), GaussianLikelihood(), (x, x[:, 0]))[0], x, 1e-3)


def test_a_network_may_round_by_the_size_of_its_batch_as_on_a_gpu():
    network, x = with_middle(Apply(lambda x: x * (1.05 if len(x) < 4 else 1))), torch.randn(60, 3)
    assert refine(network, GaussianLikelihood(), (x, x[:, 0]))[0].bayesian_layers == ["0", "2"]


def test_a_layout_that_is_right_only_for_the_rows_of_a_check_is_refused():
    def rows_first_if_seven(layer, x):
        return (
            layer(x) if len(x) == 7 else layer(x.transpose(0, 1).reshape(x.shape)).view(2, len(x), -1).transpose(0, 1)
        )

    network, x = with_middle(Apply(rows_first_if_seven, linear())), torch.randn(60, 2, 3)
    with pytest.raises(ValueError, match=r"gradient of a row in the layer '1\.layer'"):
        refine(network.append(Apply(lambda x: x.sum(1))), GaussianLikelihood(), (x, x[:, 0, 0]))


@pytest.mark.parametrize("is_frozen", [False, True])
def test_the_network_of_a_dekl_is_checked_too(is_frozen):
    trunk = nn.Sequential(nn.Linear(3, WIDTH), Apply(functional.dropout)).requires_grad_(not is_frozen)
    model, x = DEKL(trunk, num_features=WIDTH), torch.randn(60, 3)
    model = model.condition(x, x[:, 0], noise=0.1)
    with pytest.raises(ValueError, match=r"each time.*feature_network\.1"):
        refine(model, GaussianLikelihood(), (x, x[:, 0]))


def test_a_layer_that_fails_is_named_and_the_others_can_be_asked_for():
    network, x = with_middle(OTHER_BLOCKS["flattened, time first"]()), torch.randn(60, 2, 3)
    network.append(Apply(lambda x: x.sum(1)))
    with pytest.warns(UserWarning, match="'1.layer' does not act on each row") as caught:
        model, _ = refine(network, GaussianLikelihood(), (x, x[:, 0, 0]))
    assert model.bayesian_layers == ["0", "2"]
    assert caught[0].filename == __file__
    with pytest.raises(ValueError, match="layers= names '1'"):
        refine(network, GaussianLikelihood(), (x, x[:, 0, 0]), layers=["1", "2"])
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        refine(network, GaussianLikelihood(), (x, x[:, 0, 0]), layers=model.bayesian_layers)


def noisy(latent):
    return latent[:, 0] + (latent[:, 1] / 2).exp() * torch.randn(len(latent))


def labels(latent):
    return torch.distributions.Categorical(logits=latent).sample()


def flips(latent):
    return latent.sigmoid().bernoulli().squeeze(-1)


def counts(link):
    return lambda latent: torch.poisson(link(latent[:, 0]))


def last_as(function):
    return lambda latent: torch.stack([latent[:, 0], function(latent[:, 1])], dim=-1)


# The likelihood, the number of outputs, a draw of the targets, a faulty last layer, and the advice.
LINKS = {
    "softmax": (lambda: CategoricalLikelihood(3), 3, labels, nn.Softmax(-1), "logits"),
    "one sigmoid": (lambda: CategoricalLikelihood(2), 1, lambda f: flips(f).long(), torch.sigmoid, "logits"),
    "sigmoids": (LogisticLikelihood, 3, flips, torch.sigmoid, "logits"),
    "large rates": (
        lambda: CountLikelihood(dispersion=None),
        1,
        counts(torch.exp),
        torch.exp,
        "exp",
    ),
    "probit": (BernoulliLikelihood, 1, lambda f: flips(1.7 * f), torch.sigmoid, "logits"),
    "rate": (CountLikelihood, 1, counts(torch.exp), torch.exp, "log rates"),
    "softplus": (
        PoissonLikelihood,
        1,
        counts(functional.softplus),
        nn.Softplus(),
        "softplus",
    ),
    "variance": (HeteroscedasticGaussianLikelihood, 2, noisy, last_as(torch.exp), "log variance"),
    "deviation": (HeteroscedasticGaussianLikelihood, 2, noisy, last_as(lambda f: (f / 2).exp()), "log variance"),
    "standardised": (
        GaussianLikelihood,
        1,
        lambda f: f[:, 0] + 0.1 * torch.randn(len(f)),
        lambda f: f / 9,
        "units",
    ),
}


@pytest.mark.parametrize("link", LINKS)
def test_outputs_on_another_scale_are_refused_and_the_advice_works(link):
    likelihood, num_outputs, draw, last_layer, advice = LINKS[link]
    network, x = nn.Linear(3, num_outputs), torch.randn(200, 3).clamp(-2, 2)
    with torch.no_grad():
        nn.init.orthogonal_(network.weight, 2)
        network.bias.fill_(-1)
        y = draw(network(x))
    with pytest.raises(ValueError, match=advice):
        refine(nn.Sequential(network, Apply(last_layer)), likelihood(), (x, y), keep_mean=True)
    assert refine(network, likelihood(), (x, y), keep_mean=True)[0].bayesian_layers == [""]


@pytest.mark.parametrize("last_layer", [nn.LogSoftmax(-1), nn.ReLU(), lambda f: f + 9, lambda f: f / 30])
def test_logits_that_are_positive_or_timid_are_taken(last_layer):
    x = torch.randn(200, 3)
    network, y = nn.Sequential(nn.Linear(3, 3), Apply(last_layer)), labels(2 * x)
    nn.init.eye_(network[0].weight).data.mul_(2)
    model, _ = refine(network, CategoricalLikelihood(3), (x, y))
    assert (model(x).mean.argmax(-1) == x.argmax(-1)).float().mean() > 0.8


def test_a_sigmoid_is_noticed_on_rare_and_noisy_labels():
    network, x = nn.Sequential(nn.Linear(1, 1), nn.Sigmoid()), torch.randn(200, 1)
    nn.init.constant_(network[0].weight, 1)
    nn.init.constant_(network[0].bias, -3)
    with pytest.raises(ValueError, match="logits"):
        refine(network, LogisticLikelihood(), (x, network(x).detach()[:, 0].bernoulli()))


def test_a_kept_mean_that_is_merely_poor_gets_a_warning():
    x = torch.randn(200, 1)
    y = 30 * x[:, 0] + 9 * torch.randn(200)
    with pytest.warns(UserWarning, match="scaled and shifted"):
        refine(nn.Linear(1, 1), GaussianLikelihood(), (x, y), keep_mean=True)


def decorated(network):
    network.forward = torch.autocast("cpu", enabled=False)(network.forward)
    return network


def patched(network):
    forward = network[0].forward
    network[0].forward = lambda x, inner=forward: 2 * inner(x)
    return network


def with_a_list_of_lambdas(network):
    network[1].steps = [lambda x: x * network[2].bias]
    network[1].call = lambda x: network[1].steps[0](x)
    return network


@pytest.mark.parametrize("change", [decorated, patched, with_a_list_of_lambdas])
def test_functions_that_refer_to_the_network_refer_to_its_copy(change):
    network, x = change(with_middle(Apply(torch.tanh))), torch.randn(60, 3)
    expected = network(x).detach()[:, 0]
    model, _ = refine(network, GaussianLikelihood(), (x, expected), keep_mean=True)
    for parameter in network.parameters():
        nn.init.zeros_(parameter)
    assert model.bayesian_layers == ["0", "2"]
    assert_close(model(x).mean, expected)


def test_a_copy_that_still_uses_the_original_is_refused():
    network, x = with_middle(Apply(lambda _, x: SEEN["layer"](x), linear())), torch.randn(60, 3)
    SEEN["layer"] = network[1].layer
    with pytest.raises(ValueError, match="A copy of the network"):
        refine(network, GaussianLikelihood(), (x, x[:, 0]))


class Counting(nn.Linear):
    """It notes its modes, as LoRA's layers do, and its calls."""

    def __init__(self):
        super().__init__(3, 1)
        self.register_buffer("calls", torch.zeros(()))

    def train(self, mode=True):
        self.is_merged = not mode
        return super().train(mode)

    def forward(self, x):
        self.calls += 1
        return super().forward(x)


def test_the_users_network_and_random_state_stay_as_they_were():
    network, x = Counting(), torch.randn(60, 3)
    state = torch.get_rng_state()
    refine(network, GaussianLikelihood(), (x, x[:, 0]))
    assert (network.training, network.is_merged, network.calls) == (True, False, 0)
    assert torch.equal(torch.get_rng_state(), state)


def by_expert(layer, x):
    outputs, is_usual = x.clone(), x[:, 0, 0] < 50
    outputs[is_usual] = layer(x[is_usual])
    return outputs


def test_a_layer_that_some_new_rows_pass_by_keeps_the_rows_apart():
    network, x = nn.Sequential(Apply(by_expert, linear()), nn.Flatten(), nn.Linear(24, 1)), torch.randn(60, 6, WIDTH)
    model, _ = refine(network, GaussianLikelihood(), (x, x[:, 0, 0]))
    x[0, 0, 0] = 60
    assert model.bayesian_layers == ["0.layer", "2"]
    assert_rows_stand_alone(model, x[:3], 1e-3)


@pytest.mark.parametrize("call", [lambda layer, x: functional.linear(x, layer.weight), nn.Linear.forward])
def test_a_layer_that_is_used_without_a_call_is_named(call):
    x = torch.randn(60, 3)
    with pytest.warns(UserWarning, match="'1.layer' is used without being called"):
        refine(with_middle(Apply(call, linear())), GaussianLikelihood(), (x, x[:, 0]))


def test_a_dekls_bayesian_layers_can_be_passed_back():
    x = torch.randn(60, 3)
    model = DEKL(nn.Sequential(nn.Linear(3, WIDTH), nn.Tanh()), num_features=WIDTH).condition(x, x[:, 0], noise=0.1)
    names = refine(model, GaussianLikelihood(), (x, x[:, 0]))[0].bayesian_layers
    assert names == ["covar_module.feature_network.0", "covar_module.feature_network"]
    assert refine(model, GaussianLikelihood(), (x, x[:, 0]), layers=names)[0].bayesian_layers == names


def test_threads_leave_the_choice_of_attention_as_it_was():
    network, x = nn.Sequential(OTHER_BLOCKS["attention"](), nn.Flatten(), nn.Linear(8, 1)), torch.randn(40, 2, WIDTH)
    model, _ = refine(network, GaussianLikelihood(), (x, x[:, 0, 0]))
    inside, may_leave, waits = threading.Event(), threading.Event(), []

    def hold(module, inputs):  # The first thread stays until the second has had time to come in, and leaves first.
        is_first = not inside.is_set()
        inside.set()
        waits.append(may_leave.wait(0.2) if is_first else (may_leave.set(), first.join(5)))

    model.feature_network.trained.model[2].register_forward_pre_hook(hold)
    first, second = (threading.Thread(target=tangent_of, args=(model, x.clone().requires_grad_())) for _ in range(2))
    first.start()
    inside.wait()
    second.start()
    first.join()
    second.join()
    assert len(waits) == 2
    assert torch.backends.cuda.flash_sdp_enabled()


def assert_refines(network, x, logits_of, **options):
    with torch.no_grad():
        logits = logits_of(network.eval(), x)
    model, _ = refine(network, CategoricalLikelihood(2), (x, labels(logits)), keep_mean=True, **options)
    assert_close(model(x).mean, logits, rtol=1e-3, atol=1e-5)
    assert_rows_stand_alone(model, x, 1e-3)
    return model.bayesian_layers


SMALL = {"vocab_size": 12, "hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 8}


@pytest.mark.filterwarnings("error::UserWarning")
@pytest.mark.parametrize(
    ("family", "layer"), [("gpt2", "attn.c_attn"), ("llama", "q_proj"), ("roberta", "query"), ("albert", "ffn")]
)
@pytest.mark.usefixtures("rough_fits")
def test_small_language_models(family, layer):
    config = transformers.AutoConfig.for_model(family, pad_token_id=0, **SMALL)
    network = transformers.AutoModelForSequenceClassification.from_config(config)
    chosen = assert_refines(network, torch.randint(1, 12, (40, 7)), lambda network, x: network(x).logits)
    assert any(name.endswith(layer) for name in chosen)


@pytest.fixture
def timm(monkeypatch):
    """Its models need no torchvision, whose builds must match torch's, so a stand-in serves for its imports."""
    if find_spec("timm") is None:
        pytest.skip("timm is not installed")
    with monkeypatch.context() as patch:
        for name in ["", ".ops", ".ops.misc", ".transforms", ".transforms.functional", ".datasets", ".models"]:
            patch.setitem(sys.modules, "torchvision" + name, MagicMock(FrozenBatchNorm2d=type("Frozen", (), {})))
        import timm
    return timm


TIMM_MODELS = {
    "tf_mobilenetv3_small_minimal_100": {},
    "test_resnet": {},
    "test_nfnet": {},
    "test_convnext": {},
    "test_vit": {"img_size": 32, "depth": 1},
    "swin_tiny_patch4_window7_224": {
        "img_size": 32,
        "embed_dim": 6,
        "depths": (2,),
        "num_heads": (2,),
        "window_size": 4,
    },
}


@pytest.mark.filterwarnings("error::UserWarning")
@pytest.mark.parametrize("name", TIMM_MODELS)
@pytest.mark.usefixtures("rough_fits")
def test_small_image_models(timm, name):
    network, x = timm.create_model(name, num_classes=2, **TIMM_MODELS[name]), torch.randn(24, 3, 32, 32)
    stem, *_, head = (name for name, layer in network.named_modules() if isinstance(layer, nn.Conv2d | nn.Linear))
    layers = [stem, head] if name.startswith("tf_") else None  # Its stem pads in its own forward.
    assert {stem, head} <= set(assert_refines(network, x, lambda network, x: network(x), layers=layers))
