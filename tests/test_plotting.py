import subprocess
import sys

import pytest
import torch
from helpers import elbo, regression_data
from matplotlib.figure import Figure
from torch.distributions import Bernoulli, Categorical, Normal, Poisson

from gpytorch_dekl import fit
from gpytorch_dekl.plotting import plot_calibration, plot_correlation, plot_history, plot_prediction


@pytest.fixture
def ax():
    return Figure().subplots()


def test_bands_separate_the_model_from_the_noise(ax):
    x = torch.tensor([[2.0], [0.0], [1.0]], requires_grad=True)
    assert plot_prediction(x, Normal(10 * x[:, 0], 2.0), model_variance=torch.ones(3), ax=ax) is ax
    assert ax.lines[0].get_xydata().tolist() == [[0, 0], [1, 10], [2, 20]]
    tops = [band.get_paths()[0].vertices[:, 1].max() for band in ax.collections]
    assert tops == pytest.approx([20 + 2 * 1.96, 20 + 1.96], abs=1e-3)


@pytest.mark.parametrize("kind", ["normal", "bernoulli", "categorical"])
def test_true_distribution_is_calibrated_and_a_sharpened_one_is_not(ax, kind):
    logits = torch.randn(20_000, 3)
    make = {
        "normal": lambda sharpness: Normal(logits[:, 0], 1 / sharpness),
        "bernoulli": lambda sharpness: Bernoulli(logits=sharpness * logits[:, 0]),
        "categorical": lambda sharpness: Categorical(logits=sharpness * logits.expand(2, -1, -1)),
    }[kind]
    y = make(1).sample().flatten()[:20_000]
    gaps = []
    for sharpness in (1, 3):
        claimed, observed = plot_calibration(make(sharpness), y, ax=ax).lines[-1].get_xydata().T
        gaps.append(claimed - observed)
    assert abs(gaps[0]).max() < 0.03
    assert gaps[1].mean() > 0.1


def test_correlation_has_a_fixed_scale_and_its_entries(ax):
    plot_correlation(torch.tensor([[1, -0.25], [-0.25, 1]]), ax=ax)
    assert ax.images[0].get_clim() == (-1, 1)
    assert [text.get_text() for text in ax.texts] == ["1.00", "-0.25", "-0.25", "1.00"]


@pytest.mark.parametrize("batch_shape", [(), (3,)])
def test_history_marks_each_best_epoch(ax, batch_shape):
    history = fit(elbo(batch_shape=batch_shape), regression_data(10), validation=regression_data(), epochs=20, lr=0.1)
    epochs, losses = plot_history(history, ax=ax).collections[0].get_offsets().T
    assert epochs.tolist() == history.best_epoch.flatten().tolist()
    assert losses.tolist() == pytest.approx(history.validation_loss.amin(0).flatten().tolist())


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: plot_prediction(torch.ones(3, 2), Normal(torch.ones(3), 1)), "one input and one output"),
        (lambda: plot_prediction(torch.ones(3), Normal(torch.ones(3), 1), level=95), "between 0 and 1"),
        (lambda: plot_calibration(Normal(torch.ones(3), 1), torch.ones(4)), r"shape \(3,\), got \(4,\)"),
        (lambda: plot_calibration(Normal(torch.ones(2), 1), torch.tensor([0, torch.nan])), "row 1"),
        (lambda: plot_calibration(Poisson(torch.ones(3)), torch.ones(3)), "got Poisson"),
        (lambda: plot_correlation(torch.ones(2, 3, 3)), "Index the batch"),
    ],
)
def test_bad_input(call, message):
    with pytest.raises((ValueError, TypeError), match=message):
        call()


def test_package_imports_without_matplotlib_and_plotting_says_what_to_install():
    code = (
        "import sys; sys.modules['matplotlib'] = None; import gpytorch_dekl; print('ok'); import gpytorch_dekl.plotting"
    )
    result = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    assert result.stdout.strip() == "ok"
    assert "pip install matplotlib" in result.stderr


def test_a_batch_of_binary_models_is_not_averaged(ax):
    plot_calibration(Bernoulli(torch.tensor([[0.9], [0.2]])), torch.ones(2, 1), ax=ax)
    assert ax.lines[-1].get_xydata().flatten().tolist() == pytest.approx([0.8, 0, 0.9, 1])
