"""Exact hashes of rows, which do not depend on their batch, their padding with zeros, or their precision."""

import torch
from torch import Tensor
from torch.nn.functional import pad

from .._utils.inputs import leaves
from .copies import label_copies
from .rows import Rows

# Enough columns to tell a copy of a row from a chance repeat.
_WIDTH = 16
# Knuth's 64-bit multiplier. Products wrap round, so their sums are exact in any order.
_MULTIPLIER = 6364136223846793005
# Hashing takes several times the memory of its rows.
_NUMBERS_AT_ONCE = 2**20


def sketch(rows: Rows) -> Tensor:
    """Return ``(N, 17)`` integers on the CPU: 16 that stand for the columns of x, and one for y."""
    size = max(1, _NUMBERS_AT_ONCE * rows.num_rows // sum(part.numel() for part in leaves(rows.x)))
    return torch.cat([_sketch(chunk) for chunk in rows.chunks(size)])


def row_keys(sketches: Tensor) -> Tensor:
    """Return one integer for each row, which only its copies share."""
    return _hash(sketches, 1).squeeze(-1)


def units_of(sketches: Tensor) -> Tensor:
    """Number the rows, so that those which must be held out together share a number."""
    return label_copies(sketches[:, :-1], sketches[:, -1:])


def _sketch(rows: Rows) -> Tensor:
    parts = [rows.x.movedim(-2, 0)] if isinstance(rows.x, Tensor) else leaves(rows.x)
    of_x = torch.stack([(2 * place + 1) * _hash(_bits(part), _WIDTH) for place, part in enumerate(parts)]).sum(0)
    of_y = _hash(_bits(rows.y.movedim(rows.row_dim, 0)), 1)
    return torch.cat([of_x, of_y], dim=-1).cpu() % 2**53  # Float64 holds these exactly.


def _bits(values: Tensor) -> Tensor:
    values = values.detach().reshape(len(values), -1)
    return (values.float().contiguous().view(torch.int32) if values.is_floating_point() else values).long()


def _hash(bits: Tensor, width: int) -> Tensor:
    blocks = pad(bits, (0, -bits.size(-1) % width)).unflatten(-1, (-1, width))
    powers = blocks.new_full((blocks.size(1), 1), _MULTIPLIER).cumprod(0)
    return ((blocks ^ (blocks >> 16)) * powers).sum(1)
