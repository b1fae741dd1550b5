"""MXFP4: blocks of 32 four-bit floats (E2M1) that share one power of two (E8M0)."""

import torch
from torch import Tensor

BLOCK = 32
_MAGNITUDES = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6], dtype=torch.float64)
_VALUES = torch.cat([_MAGNITUDES, -_MAGNITUDES])
_BYTES = torch.arange(256)
_HALVES = torch.stack([_BYTES % 16, _BYTES // 16], 1).flatten()  # the low half comes first
_POWERS = 2.0 ** (_BYTES.double() - 127)
# [scale * 256 + byte]: the byte's two values, as the bits of a pair of bfloat16.
_PAIRS = torch.outer(_POWERS, _VALUES[_HALVES]).bfloat16().view(torch.int32).flatten()


def expand(blocks: Tensor, scales: Tensor, place: torch.device) -> Tensor:
    """Bytes [row, block, 16] and [row, block] as [row, column] in bfloat16, which loses nothing."""
    entries = scales.to(place).int().unsqueeze(-1) * 256 + blocks.to(place)
    pairs = _PAIRS.to(place).index_select(0, entries.flatten())
    return pairs.view(torch.bfloat16).view(len(blocks), -1)
