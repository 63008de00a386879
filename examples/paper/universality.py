"""Theorem 1 and the counter-example of Appendix B: fit the kernel to a target kernel on [-1, 1]."""

from collections.abc import Callable

import pandas as pd
import torch
from matplotlib.figure import Figure
from torch import Tensor, nn
from tqdm.auto import tqdm

from examples.results_file import ResultsFile, make_parser, save_figure
from gpytorch_dekl import DEKLKernel

Target = Callable[[Tensor], Tensor]


def rbf(x: Tensor) -> Tensor:
    return (-0.5 * ((x - x.mT) / 0.25).square()).exp()


def gibbs(x: Tensor) -> Tensor:
    """A kernel whose length scale grows from 0.1 to 0.7 across the interval."""
    length = 0.4 + 0.3 * x
    total = length.square() + length.mT.square()
    return (2 * length * length.mT / total).sqrt() * (-(x - x.mT).square() / total).exp()


def dot_product(x: Tensor) -> Tensor:
    return x @ x.mT


def units(count: int, activation: nn.Module, slope: float) -> nn.Module:
    """Return the theorem's simplest learners, one activated affine function each, with kinks spread over the range."""
    affine = nn.Linear(1, count)
    with torch.no_grad():
        affine.weight.copy_(slope * (-1) ** torch.arange(count)[:, None])
        affine.bias.copy_(affine.weight[:, 0] * torch.linspace(-1, 1, count + 2)[1:-1])
    return nn.Sequential(affine, activation)


def best_v(features: Tensor, target: Tensor) -> Tensor:
    """Return the least-squares V for these features, which is positive semidefinite because the target is."""
    ridge = 1e-8 * torch.eye(features.size(-1)).to(features)
    inverse = torch.linalg.solve(features.mT @ features + ridge, features.mT)
    values, vectors = torch.linalg.eigh(target)
    root = inverse @ (vectors * values.clamp_min(0).sqrt())
    return root @ root.mT


def approximate(network: nn.Module, target: Target, *, full_v: bool, steps: int, device: str) -> dict[str, float]:
    """Fit on 64 points, and return the errors on 301."""
    network = network.to(device, torch.float64)
    x, test_x = (torch.linspace(-1, 1, count, dtype=torch.float64, device=device)[:, None] for count in (64, 301))

    def kernel() -> DEKLKernel:
        return DEKLKernel(network, weight_covariance=best_v(network(x).detach(), target(x)) if full_v else None)

    optimizer = torch.optim.Adam(network.parameters(), lr=0.02, fused=True)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, steps)
    for _ in range(steps):
        optimizer.zero_grad()
        (kernel()(x).to_dense() - target(x)).square().mean().backward()
        optimizer.step()
        schedule.step()
    error = (kernel()(test_x).to_dense() - target(test_x)).detach()
    return {"rms_error": error.square().mean().sqrt().item(), "max_error": error.abs().max().item()}


# A ReLU can absorb any positive scale, so for it V = I stands for every diagonal V.
LEARNERS = {
    "tanh units, full V": (lambda count: units(count, nn.Tanh(), slope=3), True),
    "ReLU units, full V": (lambda count: units(count, nn.ReLU(), slope=count**-0.5), True),
    "ReLU units, diagonal V": (lambda count: units(count, nn.ReLU(), slope=count**-0.5), False),
}
CASES = {
    "RBF (stationary)": (rbf, ["tanh units, full V"]),
    "Gibbs (non-stationary)": (gibbs, ["tanh units, full V"]),
    "Dot product (Appendix B)": (dot_product, ["ReLU units, full V", "ReLU units, diagonal V"]),
}


def main(argv: list[str] | None = None) -> None:
    parser = make_parser(__doc__)
    parser.add_argument("--learners", nargs="+", type=int, default=[1, 2, 4, 8, 16, 32], help="numbers of learners")
    parser.add_argument("--steps", type=int, default=600, help="Adam steps per fit")
    args = parser.parse_args(argv)
    results = ResultsFile(args.output / "universality.csv")
    jobs = [(case, kind, count) for case, (_, kinds) in CASES.items() for kind in kinds for count in args.learners]
    for case, kind, count in tqdm(jobs, unit="fit"):
        key, settings = {"target": case, "learners": kind, "num_learners": count}, {"steps": args.steps}
        if not results.find(settings, **key):
            torch.manual_seed(0)
            make, full_v = LEARNERS[kind]
            errors = approximate(make(count), CASES[case][0], full_v=full_v, steps=args.steps, device=args.device)
            results.append([key | settings | errors])

    figure, table = Figure(figsize=(12, 3.6), layout="constrained"), pd.DataFrame(results.find())
    for ax, (case, rows) in zip(figure.subplots(1, 3), table.groupby("target", sort=False), strict=True):
        for kind, curve in rows.sort_values("num_learners").groupby("learners"):
            ax.loglog(curve["num_learners"], curve["max_error"], marker="o", label=kind)
        ax.set(title=case, xlabel="Learners", ylabel="Largest error")
        ax.set_xticks(args.learners, args.learners)
        ax.tick_params(axis="x", which="minor", bottom=False, labelbottom=False)
        ax.legend()
    save_figure(figure, args.output / "universality.png")


if __name__ == "__main__":
    main()
