"""The posterior, the kernel block and the calibration, against dense algebra and known truths."""

import pytest
import torch
from gpytorch import kernels, likelihoods
from helpers import dense_gp
from scipy import optimize
from torch.distributions import MultivariateNormal
from torch.testing import assert_close

from gpytorch_dekl import CategoricalLikelihood, CountLikelihood, FourierFeatures
from gpytorch_dekl._utils.minimize import minimize
from gpytorch_dekl.inference._hyperparameters import Sample, fit_posterior
from gpytorch_dekl.inference._kernel_block import fit_kernel_block
from gpytorch_dekl.likelihoods import LikelihoodParameters, response_of
from gpytorch_dekl.models import KernelFeatures, Matern, _design, gp_evidence
from gpytorch_dekl.models._design import Design
from gpytorch_dekl.models._posterior import Posterior, Prior
from gpytorch_dekl.training import HeldOut, calibrate


def normal(*shape):
    return torch.randn(shape, dtype=torch.float64)


def parameters_of(likelihood, unit=(1.0,)):
    return LikelihoodParameters(response_of(likelihood.double()), torch.tensor(unit, dtype=torch.float64))


def prior_of(likelihood, sizes, variances, unit=(1.0,)):
    parameters = parameters_of(likelihood, unit)
    return Prior.of(
        parameters, normal(1), sizes, torch.tensor(variances, dtype=torch.float64), parameters.read(like=normal())
    )


def design_of(features, y, num_latents=1):
    ones = torch.ones_like(features[:, :1])
    return Design(features, 0 * ones, 0 * ones.expand(-1, num_latents), y.double(), ones)


@pytest.mark.parametrize(("num_targets", "has_gaps"), [(1, False), (3, True), (10, False)])
def test_the_gaussian_posterior_is_the_dense_gp_with_and_without_some_rows(num_targets, has_gaps, monkeypatch):
    monkeypatch.setattr(_design, "CHUNK_SIZE", 7)
    features, y, offset, unit = (
        normal(20, 9),
        normal(20, num_targets),
        normal(20, num_targets),
        normal(num_targets).exp(),
    )
    # Where the targets share a covariance, they must weigh the rows alike.
    missed, weight = normal(20, 1).square() * (num_targets < 10), normal(20, 1).exp()
    y[5:9, 0] = torch.nan if has_gaps else y[5:9, 0]
    likelihood = likelihoods.MultitaskGaussianLikelihood(num_targets)
    torch.nn.init.normal_(likelihood.raw_task_noises)
    prior = prior_of(likelihood, [4, 5], [0.3, 2.0], unit.tolist())._replace(exponent=1 + normal().abs())
    posterior, fold = Posterior(Design(features, missed, offset, y, weight), prior), torch.tensor([1, 2, 12])

    def dense(left_out, target):
        seen = [row for row in range(20) if row not in left_out and not y[row, target].isnan()]
        own, variances = features[seen + left_out], unit[target] ** 2 * torch.tensor([0.3] * 4 + [2.0] * 5).double()
        of_missed = variances[-1] * missed[:, 0] ** prior.exponent
        noise = (likelihood.noise + likelihood.task_noises)[target] / weight[:, 0] + of_missed
        _, mean, covariance = dense_gp((own * variances) @ own.mT, (y - offset)[seen, target], noise[seen])
        return torch.stack([mean, covariance.diagonal() + of_missed[left_out]])

    for target in range(num_targets):
        assert_close(
            torch.stack(posterior.leave_out(fold))[..., target], dense(fold.tolist(), target), rtol=0, atol=0.02
        )
        one_by_one = torch.cat([dense([row], target) for row in fold.tolist()], dim=-1)
        assert_close(torch.stack(posterior.leave_one_out(fold))[..., target], one_by_one)


@pytest.mark.parametrize("num_classes", [None, 2, 5])
def test_the_laplace_posterior_is_at_the_mode_and_has_its_curvature(num_classes):
    features = normal(60, 6)
    if num_classes is None:
        likelihood, y = CountLikelihood(dispersion=None), torch.poisson((1 + features[:, 0]).exp())
    else:
        likelihood, y = (
            CategoricalLikelihood(num_classes),
            (features[:, :num_classes] + normal(60, num_classes)).argmax(-1),
        )
    size = num_classes or 1
    design, prior = design_of(features, y[:, None], size), prior_of(likelihood, [6], [2.0], [1.0] * size)
    posterior = Posterior(design, prior, Posterior(design, prior).mode)

    def loss(weights):
        return (
            weights.square().sum() / 4
            - likelihood.forward((features @ weights.view(size, 6).mT).squeeze(-1)).log_prob(y).sum()
        )

    mode = posterior.mode.flatten()
    gradient, hessian = torch.func.grad(loss)(mode), torch.autograd.functional.hessian(loss, mode)
    assert gradient @ hessian.inverse() @ gradient < 0.01
    # Of classes, only differences count. With more than two, the covariance is an approximation.
    contrast = torch.tensor([1.0, -1, 0, 0, 0]).double()[:size]
    directions = torch.kron(contrast, features)
    expected, tolerance = (directions @ hessian.inverse() @ directions.mT).diagonal(), 0.02 if size < 3 else 0.5
    assert_close(posterior.predict(design)[1] @ contrast.square(), expected, rtol=tolerance, atol=0)


@pytest.mark.parametrize("is_scaled", [False, True])
@pytest.mark.parametrize("num_targets", [2, 10])
def test_the_weights_of_a_model_predict_as_the_posterior_does(num_targets, is_scaled):
    design = design_of(normal(20, 9), normal(20, num_targets), num_targets)._replace(missed=normal(20, 1).square())
    posterior = Posterior(
        design, prior_of(likelihoods.MultitaskGaussianLikelihood(num_targets), [4, 5], [0.3, 2], [1.0] * num_targets)
    )
    rotation, weights = posterior.as_gaussian(posterior.mode, 1, is_scaled=is_scaled)
    features = torch.cat([design.features, design.missed.sqrt()], dim=-1)
    mean, variance = weights.marginals(features @ rotation if rotation.dim() == 2 else features * rotation)
    assert_close((mean.mT, variance.mT), posterior.predict(design))


def test_each_blocks_variance_and_the_noise_are_found():
    features, weights = normal(500, 200), torch.cat([0.05 * normal(100), 0.5 * normal(100)])
    design = design_of(features, (features @ weights + 0.3 * normal(500))[:, None])
    first = prior_of(likelihood := likelihoods.GaussianLikelihood(), [100, 100], [0.03, 0.03])
    found = fit_posterior(design, first, Sample(torch.arange(500), 0)).prior.variances.flatten()
    assert_close(found, weights.view(2, 100).square().mean(-1), rtol=0.25, atol=0)
    assert likelihood.noise.item() == pytest.approx(0.09, rel=0.25)


def test_the_matern_kernel_is_gpytorchs():
    own, reference = Matern(3).double(), kernels.MaternKernel(ard_num_dims=3).double()
    own.lengthscale = reference.lengthscale = normal(3).exp()
    x, others = normal(9, 3), normal(4, 3)
    assert_close(own(x, others).to_dense(), reference(x, others).to_dense())
    assert_close(own(x, diag=True), reference(x, diag=True))


@pytest.mark.parametrize("build", [lambda: Matern(2), lambda: kernels.RBFKernel() + kernels.LinearKernel()])
def test_a_kernels_features_have_its_covariance_near_the_landmarks_and_its_variance_anywhere(build):
    kernel, near, far = build().double(), 0.5 * normal(30, 2), 30 * normal(5, 2)
    expected = kernel(near).to_dense().detach(), kernel(far, diag=True).detach()
    features = KernelFeatures(kernel, normal(200, 2), FourierFeatures(2, 16, dtype=torch.float64)).float()
    assert_close(features(near) @ features(near).mT, expected[0], rtol=0, atol=2e-3)
    assert_close(features(far).square().sum(-1), expected[1], rtol=1e-4, atol=0)
    assert not list(features.parameters())


def test_no_landmark_is_a_row_or_a_persons_traits():
    x = torch.cat([normal(30, 3).repeat_interleave(10, 0), 0.01 * normal(300, 1)], dim=-1)
    landmarks = KernelFeatures.around(Matern(4).double(), x, x.new_tensor(0), torch.Generator()).landmarks
    assert torch.cdist(landmarks[:, :3], x[:, :3]).min() > 0.01


@pytest.mark.parametrize("seed", range(8))
@pytest.mark.parametrize("num_classes", [2, 3])
def test_the_kernel_of_noisy_labels_finds_the_column_that_matters(num_classes, seed):
    torch.manual_seed(seed)
    x = torch.rand(400, 2, dtype=torch.float64).sub(0.5).mul(12**0.5)
    logits = 2 * (5 * x[:, :1]).sin() * torch.linspace(-1, 1, num_classes)
    design = design_of(x, torch.distributions.Categorical(logits=logits).sample()[:, None], num_classes)
    likelihood, rows = parameters_of(CategoricalLikelihood(num_classes), [1.0] * num_classes), torch.arange(400)
    block, _ = fit_kernel_block(design, likelihood, Sample(rows, 0), rows, torch.default_generator)
    assert 0.1 < block.kernel.lengthscale[0, 0] < 0.7
    assert block.kernel.lengthscale[0, 1] > 2


@pytest.mark.parametrize("num_noises", [1, 3])
def test_the_evidence_and_its_gradient_are_the_dense_ones(num_noises):
    root, y, noise = (part.requires_grad_() for part in (normal(6, 6), normal(6, 3), normal(6, num_noises).exp()))
    found = gp_evidence(root @ root.mT, y, noise).sum()
    expected = MultivariateNormal(0 * y.mT, root @ root.mT + noise.mT.diag_embed()).log_prob(y.mT).sum()
    assert_close(found, expected)
    assert_close(*(torch.autograd.grad(each, [root, y, noise]) for each in (found, expected)))


@pytest.mark.parametrize("rate", [0.3, 0.01, 0.001])
def test_a_calibration_finds_the_true_odds_however_rare_the_class(rate):
    """The model's logits are right but for a shift, and their small loss must not pass for a solved problem."""
    chances = torch.tensor([1 - rate, rate]).double()
    logits = (chances.log() + torch.tensor([0, -0.5])).expand(1, 2, 2)
    held_out = HeldOut(
        logits, 0 * logits[0], 0 * logits[0], torch.tensor([[0.0], [1]]).double(), 1e7 * chances[:, None]
    )
    mean, _ = calibrate(held_out, parameters_of(CategoricalLikelihood(2), [1.0, 1.0]), normal(0)).moments(held_out)
    assert mean[0].softmax(0)[1].item() == pytest.approx(rate, rel=0.03)


@pytest.mark.parametrize("num_rows", [8, 30, 1000])
def test_calibrated_intervals_cover_as_they_say_on_average_however_few_the_rows(num_rows):
    covered = []
    for _ in range(30):
        likelihood, zeros = likelihoods.GaussianLikelihood(), torch.zeros(num_rows, 1).double()
        parameters = parameters_of(likelihood)
        held_out = HeldOut(zeros[None], zeros + 0.1, zeros, normal(num_rows, 1), zeros + 1)
        found = calibrate(held_out, parameters, 0.7 * normal(1))  # The noise before is off by a factor of about 2.
        covered.append(torch.erf(1.96 * ((likelihood.noise + 0.1 * found.factor) / 2).sqrt()))
    assert 0.93 < torch.cat(covered).mean() < 0.975


def test_the_shares_go_to_the_model_that_predicts():
    f = normal(200, 1)
    means, y = torch.stack([normal(200, 1), f + 0.1 * normal(200, 1), 0 * f]), f + 0.3 * normal(200, 1)
    held_out = HeldOut(means, 0 * f, 0 * f, y, torch.ones_like(f))
    assert calibrate(held_out, parameters_of(likelihoods.GaussianLikelihood()), normal(1) * 0).shares[1] > 0.9


def test_the_search_ends_where_scipys_does_and_steps_back_from_a_nan():
    def valley(point):
        return (100 * (point[1:] - point[:-1] ** 2) ** 2 + (1 - point[:-1]) ** 2).sum() * 100

    found = minimize(valley, torch.zeros(4).double(), max_steps=300)
    assert_close(found, torch.from_numpy(optimize.minimize(optimize.rosen, [0] * 4).x), rtol=0, atol=0.02)
    assert minimize(lambda x: 1e4 * (50 * x - x.log()).sum(), torch.ones(1).double()).item() == pytest.approx(
        0.02, rel=0.01
    )


def test_a_temperature_can_make_labels_as_sure_as_they_are_right_whatever_the_models_variance():
    logits = 4 * torch.randn(1000, 10).double()
    y, zeros = torch.distributions.Categorical(logits=logits).sample(), torch.zeros(10).double()
    response = response_of(CategoricalLikelihood(10).double())
    own_variances = torch.full_like(logits, 9)[None]
    rows = HeldOut(
        logits[None] / 2, 0 * logits, zeros, y[:, None].double(), torch.ones(1000, 1).double(), own_variances
    )
    calibration = calibrate(rows, LikelihoodParameters(response, zeros + 1), zeros[:0])
    loss = -response.log_marginal(rows.y, *calibration.moments(rows)).mean()
    assert loss < torch.nn.functional.cross_entropy(logits, y) + 0.02
