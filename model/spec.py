"""What a decoder is made of, and where each weight is in its checkpoint."""

from dataclasses import dataclass
from enum import Enum, IntEnum, auto

from torch import Tensor


class Activation(IntEnum):
    NONE = 0
    SILU = 1
    GELU = 2
    GELU_TANH = 3
    RELU = 4


@dataclass(frozen=True)
class LinearSpec:
    """One product, made of the checkpoint's `parts` (module name: outputs) side by side."""

    parts: dict[str, int]
    inputs: int
    bias: bool = False
    transposed: bool = False  # stored as [inputs, outputs]
    scale: float = 1.0  # multiplies the result

    @property
    def outputs(self) -> int:
        return sum(self.parts.values())


@dataclass(frozen=True)
class NormSpec:
    name: str
    width: int
    eps: float
    centered: bool = False  # LayerNorm with a bias, rather than RMSNorm
    gain_offset: float = 0.0  # added to the stored gain


@dataclass(frozen=True, eq=False)
class RotarySpec:
    frequencies: Tensor  # [rotated values of a head / 2], radians per position
    amplitude: float


@dataclass(frozen=True)
class Shard:
    """Of a sequence's keys and values, this rank keeps the positions p with p % ranks == rank."""

    rank: int = 0
    ranks: int = 1  # divides the block size


@dataclass(frozen=True)
class LatentSpec:
    """Attention to a compressed cache, in its absorbed form.

    A token's one key is its latent, which is normed, then a part that is rotated in adjacent pairs.
    Its value is that same latent. Each head's query is taken into the latent's space, and its
    result out of it.
    """

    width: int  # of the latent
    plain_dim: int  # of a head's query, before its rotated part
    value_dim: int  # of a head's result
    query: LinearSpec
    # Both are from a latent to each head's [plain_dim + value_dim], of which each uses its part.
    keys: LinearSpec
    values: LinearSpec
    query_down: LinearSpec | None = None  # this and its norm come before `query`
    query_down_norm: NormSpec | None = None


@dataclass(frozen=True)
class AttentionSpec:
    """Position p sees the keys from max(first_key, p - window + 1) to p."""

    heads: int
    kv_heads: int
    head_dim: int
    scale: float
    qkv: LinearSpec  # with a latent, only the key
    out: LinearSpec
    query_norm: NormSpec | None = None
    key_norm: NormSpec | None = None
    rotary: RotarySpec | None = None
    window: int | None = None
    sinks: str | None = None  # the name of the weight
    first_key: int = 0
    out_norm: NormSpec | None = None
    latent: LatentSpec | None = None
    shard: Shard = Shard()

    @property
    def value_dim(self) -> int:
        return self.latent.width if self.latent else self.head_dim

    @property
    def vectors(self) -> int:
        """Of `head_dim` values, that a token keeps for each KV head."""
        return 1 if self.latent else 2


@dataclass(frozen=True)
class MambaSpec:
    """Mamba-2. Each head's state is [head_dim, state_size]."""

    name: str
    heads: int
    head_dim: int
    state_size: int
    groups: int  # runs of heads that share B, C and a norm
    taps: int  # of the convolution
    conv_bias: bool
    step_limits: tuple[float, float]
    eps: float
    project: LinearSpec  # the gate, the channels, then a step for each head
    out: LinearSpec

    @property
    def inner(self) -> int:
        return self.heads * self.head_dim

    @property
    def channels(self) -> int:
        """Of the convolution: x as [head, head_dim], then B and C, each [group, state_size]."""
        return self.inner + 2 * self.groups * self.state_size


@dataclass(frozen=True)
class DenseSpec:
    up: LinearSpec  # when gated: the gate, then the value
    down: LinearSpec
    activation: Activation
    gated: bool
    out_norm: NormSpec | None = None


class Stored(Enum):
    """How a checkpoint holds the experts' weights."""

    APART = auto()  # a module for each, with "{expert}" in its name
    STACKED = auto()  # NAME.weight is [expert, outputs, inputs]
    # NAME is [expert, inputs, outputs], or NAME_blocks and NAME_scales are its transpose in MXFP4.
    # The bias is NAME_bias. Gates and values alternate.
    INTERLEAVED = auto()


@dataclass(frozen=True)
class ClampedGate:
    """gpt-oss's: g * sigmoid(alpha * g) * (v + 1), with g at most `limit` and v within ±`limit`."""

    alpha: float
    limit: float


@dataclass(frozen=True)
class ExpertsSpec:
    router: LinearSpec  # a logit for each expert
    chosen: int  # experts for each row
    renormalize: bool  # the softmax is over the chosen logits, rather than all
    up: LinearSpec  # of one expert: the gate, then the value
    down: LinearSpec
    activation: Activation | ClampedGate
    stored: Stored
    shared: DenseSpec | None = None  # takes every row
    groups: int = 1  # equal runs of experts
    chosen_groups: int = 1  # a row chooses only from those with the highest best logits

    @property
    def count(self) -> int:
        return self.router.outputs


@dataclass(frozen=True)
class LayerSpec:
    mixer_norm: NormSpec
    mixer: AttentionSpec | MambaSpec
    feed_forward_norm: NormSpec
    feed_forward: DenseSpec | ExpertsSpec


@dataclass(frozen=True)
class ModelSpec:
    embedding: LinearSpec
    layers: tuple[LayerSpec, ...]  # some have attention, and all that do have heads of one shape
    final_norm: NormSpec
    head: LinearSpec | None  # None when tied to the embedding
    max_tokens: int
    positions: LinearSpec | None = None  # a learned table, added to the embedding
    logit_scale: float = 1.0

    @property
    def width(self) -> int:
        return self.embedding.inputs

    @property
    def vocab_size(self) -> int:
        return self.embedding.outputs
