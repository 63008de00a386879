"""The DKL supplement's convolutional network as the learner: face orientation and digit magnitude."""

import pandas as pd
import torch
from torch import Tensor, nn

from examples.datasets import load_mnist, load_olivetti
from examples.metrics import in_own_units
from examples.paper.supplement import train
from examples.results_file import ResultsFile, make_parser, save_table
from examples.stock_dkl import SparseGP
from gpytorch_dekl import DEKL, DeepEnsemble, Ensemble, evaluate

METHODS = ("CNN", "DKL-RBF", "DEKL")
IMAGE_SHAPE = (1, 28, 28)


def faces() -> tuple[Tensor, Tensor, Tensor]:
    """Return ten rotations of each face, their angles in degrees, and each one's part (train, validation or test)."""
    images, subjects = (part.repeat_interleave(10, dim=0) for part in load_olivetti())
    degrees = 90 * torch.rand(len(images)) - 45
    cos, sin, zero = degrees.deg2rad().cos(), degrees.deg2rad().sin(), torch.zeros_like(degrees)
    # A crop to 70% stays inside the picture at every angle, so no corner gives the angle away.
    transform = 0.7 * torch.stack([cos, -sin, zero, sin, cos, zero], dim=-1).view(-1, 2, 3)
    grid = nn.functional.affine_grid(transform, [len(images), *IMAGE_SHAPE], align_corners=False)
    parts = torch.bucketize(subjects, torch.tensor([25, 30]), right=True)
    return nn.functional.grid_sample(images, grid, align_corners=False), degrees, parts


def digits() -> tuple[Tensor, Tensor, Tensor]:
    """Return the digits, their values, and each one's part."""
    images, labels = load_mnist()
    return images, labels.float(), torch.bucketize(torch.arange(len(labels)), torch.tensor([3500, 4000]), right=True)


# The supplement leaves out the layer of 1,000 units for the digits.
TASKS = {"Face orientation": (faces, (1000, 500)), "Digit magnitude": (digits, (500,))}


def convnet(widths: tuple[int, ...]) -> nn.Sequential:
    """Return the network of the supplement's Table 1."""
    layers = [nn.Conv2d(1, 20, 5), nn.MaxPool2d(2), nn.Conv2d(20, 50, 5), nn.MaxPool2d(2), nn.Flatten()]
    for fan_in, width in zip((800, *widths), widths, strict=False):
        layers += [nn.Linear(fan_in, width), nn.ReLU()]
    return nn.Sequential(*layers, nn.Linear(widths[-1], 50), nn.Linear(50, 2))


def build(method: str, widths: tuple[int, ...]) -> nn.Module:
    if method == "CNN":
        return DeepEnsemble(Ensemble([convnet(widths).append(nn.Linear(2, 1))], input_shape=IMAGE_SHAPE))
    learners = [convnet(widths) for _ in range(5 if method == "DEKL" else 1)]
    network = Ensemble(learners, features_per_learner=2, input_shape=IMAGE_SHAPE)
    return DEKL(network) if method == "DEKL" else SparseGP(network, torch.randn(64, 2))


def main(argv: list[str] | None = None) -> None:
    parser = make_parser(__doc__)
    parser.add_argument("--epochs", type=int, default=12, help="epochs of every model")
    parser.add_argument("--stride", type=int, default=1, help="use every n-th image")
    args = parser.parse_args(argv)
    results, settings = ResultsFile(args.output / "convnets.csv"), {"epochs": args.epochs, "stride": args.stride}
    for task, (load, widths) in TASKS.items():
        torch.manual_seed(0)
        x, y, parts = (values[:: args.stride].to(args.device) for values in load())
        y_scale = y[parts == 0].std()
        x, y = ((values - values[parts == 0].mean()) / values[parts == 0].std() for values in (x.flatten(1), y))
        data, validation, test = ((x[parts == part], y[parts == part]) for part in range(3))
        for method in METHODS:
            if not results.find(settings, task=task, method=method):
                torch.manual_seed(0)
                mll, seconds = train(build(method, widths), data, validation, epochs=args.epochs, batch_size=64)
                scores = in_own_units(evaluate(mll.model, mll.likelihood, test), y_scale)
                results.append([{"task": task, "method": method, **settings, **scores, "seconds": round(seconds)}])
    save_table(pd.DataFrame(results.find()).drop(columns=list(settings)).round(2), args.output / "convnets.md")


if __name__ == "__main__":
    main()
