"""Two processes on loopback, against one process. Each ``on_ranks`` function runs on both."""

import copy
import io
import os
import re
from concurrent.futures import ProcessPoolExecutor
from contextlib import ExitStack, contextmanager, redirect_stdout
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist
from gpytorch.likelihoods import SoftmaxLikelihood
from gpytorch.means import ConstantMean
from gpytorch.mlls import VariationalELBO
from helpers import LOOPBACK, Reads, elbo, gaussian, network, regression_data, scramble
from torch import nn
from torch.testing import assert_close
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset

from examples import sharded_training
from examples.benchmarks.measure import fresh_processes
from gpytorch_dekl import DEKL, Ensemble, ExactLogEvidence, fit, log_evidence, refine
from gpytorch_dekl.distributed import ShardedEnsemble
from gpytorch_dekl.learners import whole_state

TIMEOUT = 60


def join(store, rank):
    os.environ["GLOO_SOCKET_IFNAME"] = LOOPBACK
    torch.set_num_threads(1)
    dist.init_process_group("gloo", store.as_uri(), timedelta(seconds=TIMEOUT), world_size=2, rank=rank)


def seeded_call(function, *arguments):
    torch.manual_seed(0)
    return function(dist.get_rank(), *arguments)


@contextmanager
def two_ranks(store):
    with ExitStack() as stack:
        context = fresh_processes()
        pools = [stack.enter_context(ProcessPoolExecutor(1, context, join, (store, rank))) for rank in range(2)]
        yield lambda *call: [pool.submit(seeded_call, *call) for pool in pools]


@pytest.fixture(scope="module")
def on_ranks(tmp_path_factory):
    with two_ranks(tmp_path_factory.mktemp("group") / "store") as submit:
        yield lambda *call: [future.result() for future in submit(*call)]


def learners(kind, count):
    if kind == "stacked":
        return network(num_learners=count, features_per_learner=2)
    modules = [nn.Sequential(nn.Linear(3, 4), nn.BatchNorm1d(4), nn.Tanh(), nn.Linear(4, 2)) for _ in range(count)]
    return Ensemble(modules, features_per_learner=2).double()


def with_trunk(ensemble):
    return elbo(scramble(DEKL(nn.Sequential(nn.Linear(3, 3).double(), ensemble), num_features=10)))


def whole_and_sharded(rank, kind="stacked"):
    """Return five learners in one process, and the same split four to one."""
    whole = with_trunk(learners(kind, 5))
    data = regression_data()
    torch.manual_seed(100 + rank)
    sharded = with_trunk(ShardedEnsemble(learners(kind, [4, 1][rank])))
    sharded.load_state_dict(whole.state_dict())
    return whole, sharded, data


def gradients(module):
    named = {name: parameter.grad for name, parameter in module.named_parameters() if parameter.grad is not None}
    return whole_state(module, named)


def check_sharded_gradients(rank, kind):
    whole, sharded, (x, y) = whole_and_sharded(rank, kind)
    for mll in (whole, sharded):
        mll(mll.model(x), y).backward()
        log_evidence(mll.model.eval(), (x, y), noise=0.1, chunk_size=25).backward()
    assert_close(gradients(sharded), gradients(whole))
    assert_close(copy.deepcopy(sharded).model(x).variance, whole.model(x).variance)
    assert_close(dict(sharded.state_dict()), dict(whole.state_dict()))
    with pytest.raises(ValueError, match="has 6 learners, but the ranks hold 5"):
        sharded.load_state_dict(with_trunk(learners(kind, 6)).state_dict())


@pytest.mark.parametrize("kind", ["stacked", "modules"])
def test_sharded_learners_have_one_processs_gradients_and_state(on_ranks, kind):
    on_ranks(check_sharded_gradients, kind)


def train(mll, data, epochs, **options):
    optimizer = torch.optim.SGD(mll.parameters(), lr=0.01, momentum=0.9)
    generator = torch.Generator().manual_seed(options.pop("seed", 0))
    fit(mll, data, validation=data, epochs=epochs, batch_size=16, optimizer=optimizer, generator=generator, **options)
    return dict(mll.state_dict())


def check_checkpoints_cross(rank, kind, folder):
    whole, sharded, data = whole_and_sharded(rank, kind)
    expected, own_file = train(copy.deepcopy(whole), data, 6), folder / f"{rank}.pt"
    train(sharded, data, 2, seed=rank, checkpoint=folder / "two.pt")
    own_file.write_bytes((folder / "two.pt").read_bytes())
    train(whole, data, 4, checkpoint=own_file)
    dist.barrier()
    assert_close(train(sharded, data, 6, checkpoint=folder / "0.pt"), expected)


@pytest.mark.parametrize("kind", ["stacked", "modules"])
def test_a_run_moves_from_two_ranks_to_one_and_back(on_ranks, kind, tmp_path):
    on_ranks(check_checkpoints_cross, kind, tmp_path)


def fit_with_random_parts(rank):
    x, y = regression_data()
    torch.manual_seed(100 + rank)
    modules = [nn.Sequential(nn.Linear(3, 9), nn.Dropout(), nn.Linear(9, 1)) for _ in range(1 + rank)]
    model = DEKL(ShardedEnsemble(Ensemble(modules).double()), num_outputs=2)
    torch.manual_seed(rank)
    mll = VariationalELBO(SoftmaxLikelihood(num_classes=2, mixing_weights=False), model, num_data=60)
    loader = DataLoader(TensorDataset(x, y > 0), batch_size=16, shuffle=True)
    history = fit(mll, loader, epochs=99, lr=0.05, callback=lambda history: rank == 1 and len(history) == 10)
    assert (model(x).mean.argmax(-1) == (y > 0)).float().mean() > 0.85
    return history.train_loss.tolist()


def test_fit_keeps_differently_seeded_ranks_in_step(on_ranks):
    first, second = on_ranks(fit_with_random_parts)
    assert first == second
    assert len(first) == 10


def check_disagreements(rank):
    _, mll, (x, y) = whole_and_sharded(rank)
    torch.manual_seed(rank)
    before, order, own = copy.deepcopy(mll.state_dict()), torch.randperm(60), network()
    padded = DataLoader(odd := TensorDataset(x[:7], y[:7]), sampler=DistributedSampler(odd))
    calls = {
        "on x": lambda: mll.model(x[order]),
        "on the loss": lambda: (rank * mll.model(x).mean).sum().backward(),
        "on the model's weights": lambda: log_evidence(DEKL(own), (x, y), noise=1, group=dist.group.WORLD),
        "repeats or drops": lambda: log_evidence(DEKL(own), padded, noise=1, group=dist.group.WORLD),
        "share parameters": lambda: ShardedEnsemble(Ensemble([nn.Sequential(own), nn.Sequential(own)])),
        "on data": lambda: fit(mll, (x, y + rank), epochs=1),
        "on epochs": lambda: fit(mll, (x, y), epochs=1 + rank),
        "on x.*shuffle": lambda: fit(mll, DataLoader(TensorDataset(x, y), 20, sampler=order.tolist())),
        "after an epoch": lambda: fit(mll, (x, y), epochs=1, optimizer=torch.optim.SGD(mll.parameters(), 0.1 + rank)),
        "on features_per_learner": lambda: ShardedEnsemble(network(features_per_learner=1 + rank)),
        "either the learners or the rows": lambda: fit(mll, (x, y), group=dist.group.WORLD),
    }
    for message, call in calls.items():
        with pytest.raises(ValueError, match=message):
            call()
        assert_close(mll.state_dict(), before)
    torch.manual_seed(0)
    with pytest.warns(match="identical learners"):
        ShardedEnsemble(network())


def test_ranks_that_disagree_all_get_an_error_and_lose_nothing(on_ranks):
    on_ranks(check_disagreements)


def count_reads(rank):
    _, mll, data = whole_and_sharded(rank)
    counts = []
    for batch_size in (30, 3):
        with Reads() as reads:
            fit(mll, data, epochs=2, batch_size=batch_size, generator=torch.Generator())
        counts.append(reads.count)
    return counts


def test_sharded_steps_read_no_more_than_a_seed_from_the_cpu(on_ranks):
    few, many = on_ranks(count_reads)[0]
    assert many - few == 2 * (20 - 2)


def own_rows(rank, *tensors):
    return tuple(tensor.tensor_split([3])[rank] for tensor in tensors)


def check_rows_over_ranks(rank, exact):
    data, whole = regression_data(), elbo(scramble(DEKL(network(), mean_module=ConstantMean()).double()))
    if exact:
        whole = ExactLogEvidence(whole.likelihood, whole.model)
    split, histories = copy.deepcopy(whole), []
    if rank == 1:
        scramble(split.model)
    for mll, rows, group in ((whole, data, None), (split, own_rows(rank, *data), dist.group.WORLD)):
        optimizer = torch.optim.SGD(mll.parameters(), lr=0.05)
        histories.append(fit(mll, rows, validation=rows, epochs=3, optimizer=optimizer, group=group))
    assert_close(split.state_dict(), whole.state_dict())
    assert_close(*((history.train_loss, history.validation_loss) for history in histories))


@pytest.mark.parametrize("exact", [False, True])
def test_rows_over_ranks_take_one_processs_steps(on_ranks, exact):
    on_ranks(check_rows_over_ranks, exact)


def fit_minibatches_of_own_rows(rank):
    x, y = regression_data(200)
    mll, rows = elbo(num_data=200), tuple(part.tensor_split([70])[rank] for part in (x, y))
    with pytest.raises(ValueError, match="num_data=130 but the data has 200"):
        fit(elbo(num_data=130), rows, group=dist.group.WORLD)
    fit(mll, rows, epochs=10, batch_size=32, lr=0.02, group=dist.group.WORLD)
    sampler = DistributedSampler(dataset := TensorDataset(x, y))
    fit(mll, DataLoader(dataset, 32, sampler=sampler), epochs=10, lr=0.02, group=dist.group.WORLD)
    assert sampler.epoch == 9
    return (mll.model(x).mean - y).std().item()


def test_uneven_minibatches_and_distributed_samplers(on_ranks):
    first, second = on_ranks(fit_minibatches_of_own_rows)
    assert first == second < 0.2


def check_exact_inference_over_ranks(rank):
    (x, y), likelihood = regression_data(), gaussian(0.1)
    y, model = torch.stack([y, -2 * y], -1), DEKL(network(), num_outputs=2, mean_module=ConstantMean()).double()
    parameters = [*model.hyperparameters(), *likelihood.parameters()]
    whole = log_evidence(model, (x, y), noise=likelihood.noise)
    split = log_evidence(model, own_rows(rank, x, y), noise=likelihood.noise, chunk_size=20, group=dist.group.WORLD)
    assert_close(split, whole)
    assert_close(torch.autograd.grad(split, parameters), torch.autograd.grad(whole, parameters))
    noise = torch.rand_like(y) + 0.1
    *rows, own_noise = own_rows(rank, x, y, noise)
    posterior = model.condition(*rows, noise=own_noise, group=dist.group.WORLD)
    assert_close(posterior.state_dict(), model.condition(x, y, noise=noise).state_dict())


def test_evidence_and_posterior_over_ranks(on_ranks):
    on_ranks(check_exact_inference_over_ranks)


def run_example(rank):
    with redirect_stdout(io.StringIO()) as output:
        sharded_training.main(["--learners", "3", "--width", "64", "--epochs", "12"])
    return output.getvalue()


@pytest.mark.skipif(torch.cuda.is_available(), reason="the example would take the GPUs, and this group is gloo's")
def test_the_example_learns(on_ranks):
    first, second = on_ranks(run_example)
    assert float(re.search(r"RMSE (\S+)", first)[1]) < 0.4
    assert not second


def fit_until_a_rank_dies(rank):
    _, mll, data = whole_and_sharded(rank)
    with pytest.raises(RuntimeError):
        fit(mll, data, epochs=10**6, callback=lambda history: rank == 1 and len(history) == 2 and os._exit(1))
    return all(parameter.isfinite().all() for parameter in mll.parameters())


def test_the_survivor_of_a_dead_rank_stops_with_an_error(tmp_path):
    with two_ranks(tmp_path / "store") as submit:
        survivor, _ = submit(fit_until_a_rank_dies)
        assert survivor.result(timeout=2 * TIMEOUT)


def fit_with_no_epochs(rank):
    x, y = regression_data(200)
    mll = elbo(num_data=200)
    fit(mll, (100 * x[rank::2], 1e3 * y[rank::2]), group=dist.group.WORLD, callback=lambda history: len(history) == 80)
    prediction = mll.likelihood(mll.model(100 * x))
    return (prediction.mean / 1e3 - y).detach(), prediction.stddev.detach() / 1e3


def test_ranks_agree_on_the_units_and_the_noise_of_a_fit_with_no_epochs(on_ranks):
    first, second = on_ranks(fit_with_no_epochs)
    assert_close(first, second)
    assert first[0].std() < 0.3
    assert 0.7 < first[1].mean() / first[0].std() < 2


def refine_own_rows(rank):
    (x, y), group = regression_data(120), dist.group.WORLD
    y = y + 3 * (x[:, 1] > 0)
    own = (x[:, 1] > 0) == bool(rank)  # No rank could learn the other's half alone.
    mll = elbo(num_data=120)
    fit(mll, (x[own], y[own]), group=group, callback=lambda history: len(history) == 20)
    with pytest.raises(ValueError, match="Pass group="):
        refine(mll.model, mll.likelihood, (x[own], y[own]))
    with pytest.raises(TypeError, match="Pass that as group="):
        refine(mll.model, mll.likelihood, (x, y), groups=group)
    results = [mll.model(x).variance, mll.likelihood.noise]
    for data, options in (((x[own], y[own]), {"group": group}), ((x, y), {})):
        model, likelihood = refine(mll.model, mll.likelihood, data, **options)
        assert (model(x).mean - y).square().mean() < 0.25
        results += [model(x).mean, likelihood.noise]
    return [result.detach() for result in results]


def test_fit_and_refine_end_with_one_model_of_all_the_ranks_rows(on_ranks):
    assert_close(*on_ranks(refine_own_rows), rtol=0, atol=0)
