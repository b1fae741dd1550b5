"""Checks on this very device and model that a row's bits do not depend on its batch."""

from itertools import accumulate

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from kvlens.errors import ConfigError
from kvlens.model.batch import Chunk, Pages, States
from kvlens.model.decoder import Decoder
from kvlens.model.layout import Layout

LENGTH = 600  # tokens: three attention splits
PAST_WINDOW = 300  # tokens: more than a split
LONGEST = 4096 + PAST_WINDOW  # a wider window is not worth the time and memory at each start


def check_exactness(decoder: Decoder, max_tokens: int, taps: frozenset[int]) -> None:
    """Compare rows cold, resumed, and in each size of batch. It overwrites the first frames.

    There must be frames for two recurrent states, and a page of each attention group.
    """
    batch, layout = decoder.batch, decoder.batch.layout
    saved, spare = np.arange(2 * layout.state_frames, dtype=np.int32).reshape(2, -1)
    needed = max(group.window + PAST_WINDOW if group.window else 0 for group in layout.attention)
    blocks = (decoder.frames.shape[2] - 2 * layout.state_frames) // layout.tables
    length = min(max(needed, LENGTH), LONGEST, max_tokens, blocks * layout.block_size)
    generator = torch.Generator().manual_seed(0)
    tokens = torch.randint(decoder.spec.vocab_size, (length,), generator=generator).tolist()
    everything, frames = range(length), _frames_of_groups(layout, length)

    def states(*spans: range, write_from: int = 0, save: int = 0) -> Tensor:
        pages = [Pages(own, write_from) for own in frames]
        chunks = [Chunk(tokens[s.start : s.stop], s.start, pages) for s in spans]
        for chunk in chunks:
            chunk.states = States(saved if chunk.start else None, {save: spare} if save else {})
        return decoder.forward(chunks, taps)[max(taps)].clone()

    def require(case: str, rows: Tensor, wanted: Tensor) -> None:
        if not torch.equal(*(part.contiguous().view(torch.uint8) for part in (rows, wanted))):
            raise ConfigError(
                f"The self-check failed: {case} differ from a cold run ({decoder.ops.identity}). "
                "Output would not be exact, so the server will not start. "
                "Try --dtype float32 or --device cpu, and report this message."
            )

    parts = []
    for start in everything[:: batch.max_rows]:
        span = everything[start : start + batch.max_rows]
        # This leaves the state before the last token, from the middle of a chunk as a rule.
        save = min(span.stop, length - 1) if start < length - 1 else 0
        parts.append(states(span, save=save))
        if save:
            saved, spare = spare, saved
    cold = torch.cat(parts)
    for position in everything[-1 if layout.state_frames else -2 :]:
        require("resumed rows", states(range(position, position + 1)), cold[position, None])
    alone = decoder.logits(cold[-1:]).clone()
    for size in decoder.sizes or [batch.max_rows]:
        # One decoding row, then as many rows as fill the batch. They end the sequence, unless
        # that needs a state that was not saved.
        counts = [min(length, size - at) for at in range(1, size, length)][: batch.max_chunks - 1]
        others = (everything[:n] if layout.state_frames else everything[-n:] for n in counts)
        spans = [everything[-1:], *others]
        rows = states(*spans, write_from=length)
        same = torch.cat([cold[span.start : span.stop] for span in spans])
        require(f"rows in a batch of {size}", rows, same)
        if size <= decoder.ops.logit_rows:
            logits = decoder.logits(rows.roll(-1, 0))[-1:]
            require(f"logits in a batch of {size}", logits, alone)


def _frames_of_groups(layout: Layout, length: int) -> list[NDArray[np.int32]]:
    """Each group's [block, frames in a page], from after the two states."""
    count = -(-length // layout.block_size) * layout.tables
    frames = np.arange(count, dtype=np.int32).reshape(-1, layout.tables) + 2 * layout.state_frames
    *ends, _ = accumulate(group.frames for group in layout.attention)
    return np.split(frames, ends, axis=1)
