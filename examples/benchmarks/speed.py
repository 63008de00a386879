"""Time a training step and a prediction of DEKL and its peers on Kin8nm. The CPU runs on one thread."""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import pandas as pd
import torch
from gpytorch.likelihoods import GaussianLikelihood
from gpytorch.mlls import VariationalELBO
from torch import Tensor, nn

from examples.benchmarks.measure import interleaved_medians, seconds, tensor_megabytes
from examples.benchmarks.peers import vbll_network
from examples.datasets import uci_split
from examples.results_file import make_parser, save_table
from examples.stock_dkl import SparseGP
from gpytorch_dekl import DEKL, MLPEnsemble, fit

BATCH_SIZE, PREDICTION_CHUNK = 128, 1024


class Contestant(NamedTuple):
    """``train(epochs=)`` trains ``num_models`` models, and ``predict`` gives their means and variances."""

    train: Callable[..., object]
    predict: Callable[[Tensor], object]
    num_models: int = 1


def mlp(width: int, outputs: int) -> nn.Module:
    return nn.Sequential(nn.Linear(8, width), nn.ReLU(), nn.Linear(width, outputs))


def usual_loop(
    module: nn.Module, loss: Callable[[Tensor, Tensor], Tensor], x: Tensor, y: Tensor
) -> Callable[..., None]:
    """Return a function that trains as the tutorials do, with default Adam."""
    optimizer = torch.optim.Adam(module.to(x.device).parameters())

    def train(epochs: int) -> None:
        module.train()
        for _ in range(epochs):
            for rows in torch.randperm(len(y), device=x.device).split(BATCH_SIZE):
                optimizer.zero_grad()
                loss(x[rows], y[rows]).backward()
                optimizer.step()
        module.eval()

    return train


def gp(model: nn.Module, x: Tensor, y: Tensor, *, use_fit: bool = False, num_models: int = 1) -> Contestant:
    likelihood = GaussianLikelihood(batch_shape=(num_models,) if num_models > 1 else ())
    mll = VariationalELBO(likelihood, model, num_data=len(y)).to(x.device)
    if use_fit:
        train = partial(fit, mll, (x, y), batch_size=BATCH_SIZE, progress=False)
    else:
        train = usual_loop(mll, lambda x, y: -mll(model(x), y), x, y)
    return Contestant(train, lambda x: likelihood(model(x)).confidence_region(), num_models)


def svgp_dkl(num_inducing: int, x: Tensor, y: Tensor) -> Contestant:
    extractor = mlp(250, 5).to(x.device)
    return gp(SparseGP(extractor, extractor(x[:num_inducing])), x, y)


def vbll(x: Tensor, y: Tensor) -> Contestant:
    network = vbll_network(8, len(y), (250, 5))
    train = usual_loop(network, lambda x, y: network(x).train_loss_fn(y[:, None]), x, y)
    return Contestant(train, lambda x: network(x).predictive.variance)


def looped_ensemble(x: Tensor, y: Tensor) -> Contestant:
    learners = nn.ModuleList(mlp(50, 2) for _ in range(5))

    def moments(x: Tensor) -> tuple[Tensor, Tensor]:
        mean, raw = torch.stack([learner(x) for learner in learners]).unbind(-1)
        return mean, nn.functional.softplus(raw)

    def loss(x: Tensor, y: Tensor) -> Tensor:
        mean, variance = moments(x)
        return (variance.log() + (mean - y).square() / variance).mean()

    def predict(x: Tensor) -> tuple[Tensor, Tensor]:
        mean, variance = moments(x)
        return mean.mean(0), variance.mean(0) + (mean - mean.mean(0)).square().mean(0)

    return Contestant(usual_loop(learners, loss, x, y), predict)


def plain_mlp(x: Tensor, y: Tensor) -> Contestant:
    network = mlp(250, 1)
    return Contestant(usual_loop(network, lambda x, y: nn.functional.mse_loss(network(x)[:, 0], y), x, y), network)


CONTESTANTS = {
    "SVGP-DKL, 100 inducing points": partial(svgp_dkl, 100),
    "SVGP-DKL, 500 inducing points": partial(svgp_dkl, 500),
    "`vbll`": vbll,
    "Deep ensemble, looped": looped_ensemble,
    "Plain MLP, no error bars": plain_mlp,
    "DEKL, hand-written loop": lambda x, y: gp(DEKL(MLPEnsemble(8)), x, y),
    "DEKL, `fit`": lambda x, y: gp(DEKL(MLPEnsemble(8)), x, y, use_fit=True),
    "DEKL, `fit`, batch of 20": lambda x, y: gp(
        DEKL(MLPEnsemble(8, batch_shape=[20])), x, y, use_fit=True, num_models=20
    ),
}


@torch.no_grad()
def predict_all(contestant: Contestant, x: Tensor) -> None:
    for rows in x.split(PREDICTION_CHUNK):
        contestant.predict(rows)


def main(argv: list[str] | None = None) -> None:
    parser = make_parser(__doc__, "build/benchmarks")
    parser.set_defaults(device="cpu")
    parser.add_argument("--epochs", type=int, default=2, help="epochs per timing")
    parser.add_argument("--rounds", type=int, default=5, help="timings of each contestant")
    parser.add_argument("--rows", type=int, help="use only this many rows")
    args = parser.parse_args(argv)
    torch.set_num_threads(1)
    torch.manual_seed(0)
    x, y = (part[: args.rows].to(args.device) for part in uci_split("kin8nm")[:2])
    contestants = {name: build(x, y) for name, build in CONTESTANTS.items()}
    calls = [
        call
        for each in contestants.values()
        for call in (partial(each.train, epochs=args.epochs), partial(predict_all, each, x))
    ]
    for call in calls:  # Warms up.
        call()
    medians = interleaved_medians(seconds, calls, args.rounds)
    steps, rows = args.epochs * -(-len(y) // BATCH_SIZE), []
    for (name, each), training, prediction in zip(contestants.items(), medians[::2], medians[1::2], strict=True):
        fresh = CONTESTANTS[name](x[: 4 * BATCH_SIZE], y[: 4 * BATCH_SIZE])
        rows.append(
            {
                "Model": name,
                "Step per model, ms": f"{1000 * training / steps / each.num_models:.2f}",
                "Speed-up": f"{medians[0] * each.num_models / training:.1f}×",
                "Thousand predictions a second": f"{len(y) * each.num_models / prediction / 1000:,.0f}",
                "Peak MB in training": f"{tensor_megabytes(partial(fresh.train, epochs=1)):.1f}",
            }
        )
    print(torch.cuda.get_device_name(x.device) if x.is_cuda else "CPU, one thread")
    save_table(pd.DataFrame(rows), args.output / "speed.md")


if __name__ == "__main__":
    main()
