"""A few numbers for each row, from which copies are found without holding the rows."""

from collections.abc import Iterable
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

from .._utils.inputs import Inputs, leaves
from .rows import Rows

# Enough columns to tell a copy of a row from a chance repeat.
_WIDTH = 16
# Knuth's 64-bit multiplier. Products wrap round, so their sums are exact in any order.
_MULTIPLIER = 6364136223846793005
# Summarising takes several times the memory of its rows.
_NUMBERS_AT_ONCE = 2**20


class Summary(NamedTuple):
    """N rows, on the CPU. No value depends on a row's batch, or on its padding with zeros.

    Attributes:
        x: Up to 16 columns as they are, and any further ones added to those with fixed weights: ``(N, 16)``.
        y: The target, or a weighted sum of the targets, ``(N,)``.
        keys: An integer that only a row's copies share, ``(N,)``.
    """

    x: Tensor
    y: Tensor
    keys: Tensor

    @classmethod
    def of(cls, chunks: Iterable[Rows], num_rows: int) -> "Summary":
        """Make one pass over this many rows. Pieces that were kept and joined would take three times the memory."""
        y, start = torch.empty(num_rows, dtype=torch.float64, device="cpu"), 0
        whole = cls(y.new_empty(num_rows, _WIDTH, dtype=torch.float32), y, torch.empty_like(y, dtype=torch.long))
        for rows in chunks:
            numel = sum(part.numel() for part in leaves(rows.x))
            for few in rows.chunks(max(1, _NUMBERS_AT_ONCE * rows.num_rows // numel)):
                for values, part in zip(whole, _summarise(few), strict=True):
                    values[start : start + few.num_rows] = part
                start += few.num_rows
        if start != num_rows:
            raise ValueError(
                f"The DataLoader gave {start} rows of {num_rows}, so none can be held out. Pass validation=."
            )
        return whole

    @classmethod
    def of_rows(cls, rows: Rows) -> "Summary":
        """Take rows that are at hand."""
        return cls.of([rows], rows.num_rows)

    @classmethod
    def joined(cls, parts: Iterable["Summary"]) -> "Summary":
        """Put one after the other."""
        return cls(*map(torch.cat, zip(*parts, strict=True)))


def rows_first(x: Inputs) -> list[Tensor]:
    """Return the parts of the inputs, with the rows along the first dimension."""
    return [x.movedim(-2, 0)] if isinstance(x, Tensor) else leaves(x)


def _summarise(rows: Rows) -> Summary:
    x = _folded(torch.cat([_folded(part, _WIDTH) for part in rows_first(rows.x)], dim=-1), _WIDTH)
    y = _folded(rows.y.movedim(rows.row_dim, 0), 1)
    bits = torch.cat([x, y], dim=-1).view(torch.int64)
    powers = bits.new_full((_WIDTH + 1,), _MULTIPLIER).cumprod(0)
    return Summary(x.float(), y[:, 0], ((bits ^ (bits >> 32)) * powers).sum(-1))


def _folded(values: Tensor, width: int) -> Tensor:
    """Cut each row into blocks of this width, and add them up with weights that follow no pattern."""
    values = values.detach().cpu().reshape(len(values), -1).double().nan_to_num()
    blocks = pad(values, (0, -values.size(-1) % width)).unflatten(-1, (-1, width))
    weights = torch.arange(blocks.size(1), dtype=torch.float64, device="cpu").square().cos()
    # Unlike sum, cumsum adds in one order whatever the shape.
    return (blocks * weights[:, None]).cumsum(1)[:, -1]
