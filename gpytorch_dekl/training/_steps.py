"""One step of training."""

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler, ReduceLROnPlateau

from ..variational import DEKLVariationalStrategy
from ._ranks import Ranks

_ROOT = "chol_variational_covar"
# Up to this many features, all of Σ's factor trains well at the rate of its mean.
_UNDAMPED_WIDTH = 8


class Stepper:
    """The optimisers of a fit, with their schedulers and the limit on the gradient.

    Attributes:
        models: The batch shape of independent models, each of which has its gradient clipped on its own.
        weight: How many times a minibatch's gradient counts.
    """

    def __init__(
        self,
        module: nn.Module,
        optimizers: list[Optimizer],
        scheduler: LRScheduler | Sequence[LRScheduler] | None,
        max_grad_norm: float | None = None,
        ranks: Ranks | None = None,
    ) -> None:
        given = [] if scheduler is None else scheduler
        schedulers: list[Any] = list(given) if isinstance(given, Sequence) else [given]
        for each in schedulers:
            if getattr(each, "optimizer", None) not in optimizers:
                raise ValueError(
                    f"scheduler must be a torch scheduler of an optimiser that is passed as optimizer=; got {each!r}."
                )
        if max_grad_norm is not None and not 0 < max_grad_norm <= math.inf:
            raise ValueError(f"max_grad_norm must be positive, got {max_grad_norm}.")
        self.optimizers, self.schedulers, self.max_grad_norm = optimizers, schedulers, max_grad_norm
        self.models, self.weight, self.ranks = torch.Size(), 1.0, ranks or Ranks(module)
        families = [each for each in module.modules() if isinstance(each, DEKLVariationalStrategy)]
        roots = [each for own in families for name, each in own.named_parameters() if name.endswith(_ROOT)]
        self._wide_roots = [root for root in roots if root.size(-1) > _UNDAMPED_WIDTH]

    def step(self, loss_function: Callable[[Any], Tensor], batch: Any) -> Tensor:
        """Update the parameters from one minibatch, and return its loss."""
        loss = self.differentiate(loss_function, batch)
        with self.damping():
            for optimizer in self.optimizers:
                optimizer.step()
        self.end_step()
        return loss

    def differentiate(self, loss_function: Callable[[Any], Tensor], batch: Any) -> Tensor:
        """Leave a minibatch's clipped gradients on the parameters, and return its loss."""
        for parameter in self.parameters():
            parameter.grad = None
        loss = loss_function(batch)
        # The same for each model in a batch, so that its gradient does not depend on how many there are.
        loss.backward(torch.full_like(loss, self.weight))
        if self.max_grad_norm is not None:
            self._clip(self.max_grad_norm)
        return loss.detach()

    @contextmanager
    def damping(self) -> Iterator[None]:
        """Shorten the step of a wide Cholesky factor of Σ off its diagonal.

        Adam moves each of its F² entries by about the learning rate. On features that share a sign those moves add up,
        and the variance of f explodes.
        """
        before = [root.detach().clone() for root in self._wide_roots]
        yield
        for root, old in zip(self._wide_roots, before, strict=True):
            root.detach().sub_((root.detach() - old).tril(-1), alpha=1 - _UNDAMPED_WIDTH / root.size(-1))

    def end_step(self) -> None:
        """Step the schedulers, once the parameters are updated."""
        for scheduler in self.schedulers:
            if not isinstance(scheduler, ReduceLROnPlateau):
                scheduler.step()
        torch.clear_autocast_cache()  # It would keep the weights from before the step.

    def parameters(self) -> list[Tensor]:
        """Return what the optimisers hold."""
        return [parameter for each in self.optimizers for group in each.param_groups for parameter in group["params"]]

    def end_epoch(self, loss: float) -> None:
        """Show the epoch's loss to the schedulers that watch one."""
        for scheduler in self.schedulers:
            if isinstance(scheduler, ReduceLROnPlateau):
                scheduler.step(loss)

    def _clip(self, max_norm: float) -> None:
        gradients = {parameter: parameter.grad for parameter in self.parameters() if parameter.grad is not None}
        squares = {
            parameter: gradient.reshape(*self.models, -1).float().square().sum(-1)
            for parameter, gradient in gradients.items()
        }
        factor = (max_norm / self.ranks.total(squares).sqrt()).clamp_max(1)
        for gradient in gradients.values():
            gradient.mul_(factor.view(factor.shape + (1,) * (gradient.dim() - factor.dim())))
