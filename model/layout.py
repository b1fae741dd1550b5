"""How a model's keys, values and recurrent states are cut into equal frames.

A frame holds one block's keys and values for `frame_layers` layers. Every group's pages, and every
saved state, are made of whole frames, so one store serves them all and never fragments.
"""

from typing import TYPE_CHECKING, NamedTuple

from kvlens.model.spec import AttentionSpec, MambaSpec, ModelSpec

if TYPE_CHECKING:
    from kvlens.model.ops.interface import Ops

MAX_PADDING = 0.1  # unused layers in a page, as a share of the used ones


class AttentionGroup(NamedTuple):
    """The attention layers that have one window."""

    name: str
    window: int | None  # position p sees p - window + 1 .. p
    frames: int  # in a page


class Place(NamedTuple):
    """Where an attention layer's keys and values are."""

    table: int  # which of a batch's tables: they go by group, then by frame of its page
    depth: int  # which of a frame's layers


class Layout:
    def __init__(self, spec: ModelSpec, ops: "Ops", block_size: int, max_tokens: int) -> None:
        self.ops, self.block_size, self.max_tokens = ops, block_size, max_tokens
        members: dict[int | None, list[int]] = {}
        self.state_offsets: dict[int, int] = {}  # by layer: where its part of a state starts
        state_floats = 0
        for index, mixer in enumerate(layer.mixer for layer in spec.layers):
            if isinstance(mixer, MambaSpec):
                self.state_offsets[index] = state_floats
                state_floats += ops.state_floats(mixer)
            else:
                self.heads: AttentionSpec = mixer  # all have the same shape
                window = mixer.window if mixer.window and mixer.window < max_tokens else None
                members.setdefault(window, []).append(index)

        self.frame_layers = depth = _frame_layers([len(layers) for layers in members.values()])
        self.page_tokens = block_size // self.heads.shard.ranks  # of a block, in this shard
        self.frame_bytes = depth * self.page_tokens * ops.kv_token_bytes(self.heads)
        self.state_frames = -(-4 * state_floats // self.frame_bytes)
        self.attention: tuple[AttentionGroup, ...] = ()
        self.places: dict[int, Place] = {}  # by layer
        self.tables = 0
        for window in sorted(members, key=lambda window: window or 0):
            for rank, index in enumerate(members[window]):
                self.places[index] = Place(self.tables + rank // depth, rank % depth)
            frames = -(-len(members[window]) // depth)
            name = f"window_{window}" if window else "kv"
            self.attention += (AttentionGroup(name, window, frames),)
            self.tables += frames


def _frame_layers(counts: list[int]) -> int:
    """As many as waste little, since each frame of a page needs a table of its own."""
    return max(
        depth
        for depth in range(1, max(counts) + 1)
        if all(-count % depth <= MAX_PADDING * count for count in counts)
    )
