"""What a fit does so that several processes train one model."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from .._utils import collectives
from .._utils.collectives import Group
from .._utils.random import share_random_state
from ..learners import sharded_ensembles


class Ranks:
    """One process, or a group over which either the learners or the rows are split.

    Attributes:
        group: The ranks, or ``None``.
        row_group: The same if the rows are split, and else ``None``.
    """

    def __init__(self, module: nn.Module, row_group: Group = None) -> None:
        collectives.check_group(row_group)
        ensembles = list(sharded_ensembles(module).values())
        groups = {ensemble.group for ensemble in ensembles} | {row_group} - {None}
        if len(groups) > 1 or (ensembles and row_group is not None):
            raise ValueError("fit splits either the learners or the rows, over one group. Leave out group=.")
        self.group, self.row_group, self._module = next(iter(groups), None), row_group, module
        self._ensembles = ensembles
        self._own = {tensor for each in ensembles for tensor in (*each.parameters(), *each.buffers())}

    def share_randomness(self, device: torch.device, generator: torch.Generator | None) -> None:
        """With sharded learners, give every rank the first one's shuffles, likelihood samples and trunk dropout."""
        if self.group is not None and self.row_group is None:
            share_random_state(device, self.group)
            shuffles = collectives.gather(None if generator is None else generator.get_state(), self.group)[0]
            if generator is not None and shuffles is not None:
                generator.set_state(shuffles)

    @torch.no_grad()
    def share_state(self, *, must_agree: bool) -> None:
        """Give every rank the first one's values of all that is not sharded."""
        if self.group is None:
            return
        mll, differing = self._module, []
        shared = {
            name: value for name, value in (*mll.named_parameters(), *mll.named_buffers()) if value not in self._own
        }
        if not must_agree:
            collectives.require_same(self.group, model=[(name, value.shape) for name, value in shared.items()])
        for name, value in shared.items():
            first = collectives.from_first_rank(value, self.group)
            # Some GPU kernels round differently from run to run.
            if isinstance(value, nn.Parameter) and not torch.allclose(value, first, rtol=1e-3, atol=1e-5):
                differing.append(name)
            value.copy_(first)
        if must_agree and (names := [name for part in collectives.gather(differing, self.group) for name in part]):
            raise ValueError(
                f"The ranks disagree on {names[0]} after an epoch. Give them the same optimiser and targets."
            )

    @contextmanager
    def skipping_input_checks(self, same_rows: bool) -> Iterator[None]:
        """If the ranks are known to have the same rows, spare each step the checks that wait for the device."""
        checking = [each for each in self._ensembles if same_rows and each.check_inputs]
        for each in checking:
            each.check_inputs = False
        try:
            yield
        finally:
            for each in checking:
                each.check_inputs = True

    def synchronised(self, loss: Callable[[Any], Tensor]) -> Callable[[Any], Tensor]:
        """Return the same loss, but that its backward pass averages the gradients if the rows are split."""
        if self.row_group is None:
            return loss
        return DistributedDataParallel(_Loss(self._module, loss), process_group=self.row_group)

    def mean(self, values: Sequence[Tensor], sizes: Sequence[int]) -> Tensor:
        """Turn means over some of this rank's rows into the mean over all rows."""
        stacked = torch.stack(tuple(values), dim=-1)
        shares = stacked.new_tensor(sizes) / sum(collectives.gather(sum(sizes), self.row_group))
        return collectives.total([(stacked * shares).sum(-1)], self.row_group)[0]

    def total(self, values: dict[Tensor, Tensor]) -> Tensor:
        """Sum a value over the parameters of the whole model: the shared ones once, and every rank's own learners."""
        stacked = torch.stack(list(values.values()))
        if not self._ensembles:
            return stacked.sum(0)
        is_own = torch.tensor([parameter in self._own for parameter in values], device=stacked.device)
        return stacked[~is_own].sum(0) + collectives.total([stacked[is_own].sum(0)], self.group)[0]

    def any(self, flag: bool) -> bool:
        """Return whether the flag is set on any rank."""
        return any(collectives.gather(flag, self.group))


class _Loss(nn.Module):
    """DistributedDataParallel must see the likelihood and the KL term too, not only the model."""

    def __init__(self, module: nn.Module, loss: Callable[[Any], Tensor]) -> None:
        super().__init__()
        self.module, self.loss = module, loss

    def forward(self, batch: Any) -> Tensor:
        # It waits for every parameter's gradient, also for that of a layer which this step skips.
        touch = sum(parameter.sum() for parameter in self.parameters() if parameter.requires_grad)
        return self.loss(batch) + 0 * touch
