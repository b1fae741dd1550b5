"""What a device must provide for the decoder and the sampler.

Every op is exact: a row's result depends on that row and its context alone, never on the other
rows of the call, the block size or which pages hold the context.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from kvlens.model.batch import Batch, Table
from kvlens.model.device import Device
from kvlens.model.int8 import Quantized
from kvlens.model.spec import Activation, AttentionSpec, ExpertsSpec, MambaSpec

MAX_TOP_LOGPROBS = 20
# A token's log-probability and rank (from 1), and the likeliest tokens in its place.
SCORE = np.dtype(
    [
        ("rank", np.int32),
        ("logprob", np.float32),
        ("top_ids", np.int32, MAX_TOP_LOGPROBS),
        ("top_logprobs", np.float32, MAX_TOP_LOGPROBS),
    ]
)
SCORE_WORDS = SCORE.itemsize // 4
NO_TOKEN = -1
Weight = Tensor | Quantized  # [outputs, inputs]
Unpacked = tuple[Weight, Tensor | None]  # with its bias


@dataclass(frozen=True)
class Matrix:
    """A weight, in the layout that its `Ops` prefers."""

    data: Tensor
    bias: Tensor | None
    gated: bool
    scale: float = 1.0  # multiplies a result in float32, after any bias, activation and gate
    output_scales: Tensor | None = None  # these two are a `Quantized` weight's
    input_scales: Tensor | None = None


@dataclass(frozen=True)
class Norm:
    gain: Tensor
    bias: Tensor | None  # given for LayerNorm, None for RMSNorm
    eps: float


@dataclass(frozen=True)
class Heads:
    """What attention does to projected queries and keys before it compares them.

    With a latent, `key_norm` and `rotary` are each for their part of a head, and must be given.
    """

    spec: AttentionSpec
    query_norm: Norm | None
    key_norm: Norm | None
    rotary: Tensor | None  # [position, head_dim]: cosines, then sines
    # [head]: one more score in each softmax. It is not scaled, and has no value.
    sinks: Tensor | None = None


@dataclass(frozen=True)
class ExpertWeights:
    spec: ExpertsSpec
    up: Matrix  # both from `stack`
    down: Matrix


@dataclass(frozen=True)
class MambaWeights:
    spec: MambaSpec
    taps: Tensor  # [tap, channel]; the last is the row's own
    conv_bias: Tensor  # [channel]
    step_bias: Tensor  # [head], as are the others
    rates: Tensor  # A, which is negative
    skips: Tensor  # D


class StatePart(NamedTuple):
    """One layer's part of the batch's recurrent states: `state_floats` values from `offset` on.

    The ops choose the order of those values. Value i of state s is, with
    piece, entry = divmod(i, entries) and frame, plane = divmod(piece, planes), at
    store[plane, batch.states[s, frame], entry]. A chunk starts from state `batch.sources[chunk]`,
    and the state after a row goes to `batch.saves[row]`. No state is both read and written.
    """

    batch: Batch
    store: Tensor  # every frame, as [plane, frame, entry] in float32; entries are a multiple of 8
    offset: int


class Draw(NamedTuple):
    """How to pick a token from one row of logits. Ties go to the lowest id.

    In order: edits, temperature, min_p, top_k, top_p. The noise is a function of
    (seed, choice, position, token id) alone.
    """

    temperature: float  # 0 is greedy
    top_k: int  # 0 keeps all
    top_p: float
    min_p: float
    seed: int  # a signed 64-bit value
    choice: int
    position: int
    # [edit, (token, penalty, shift)], one at most for a token: a positive logit is divided by
    # the penalty and a negative one multiplied, then the shift is added.
    edits: NDArray[np.float64]


class Ops(Protocol):
    """Activations are [rows, width] views of tensors from `buffer`, and are written in place.

    `norm`, `convolve` and `recur` also take views of some of a buffer's columns. An op may write
    up to 15 columns past the last of such a view. A padding row may hold anything, NaNs too.
    """

    device: Device
    dtype: torch.dtype  # of weights that are not quantised, KV and hidden states
    operand_dtype: torch.dtype  # of the activations that `linear` reads
    identity: str  # differs between ops whose bits may differ
    step_rows: int  # a good number of rows for one step
    logit_rows: int  # logits are made in slices of this many rows, which bounds their memory

    def buffer(self, rows: int, width: int, dtype: torch.dtype) -> Tensor: ...

    def constant(self, values: Tensor) -> Tensor:
        """A gain, bias or table, on the device in float32."""

    def matrix(self, weight: Weight, bias: Tensor | None, gated: bool = False) -> Matrix:
        """Pack a weight. If gated, the first half of it is the gate.

        A quantised one is for `linear` and `mix_experts` alone, which do as `model.int8` says.
        """

    def stack(self, read: Callable[[int], Unpacked], count: int, gated: bool) -> Matrix:
        """Pack `count` experts' weights as one, holding only one of them unpacked at a time.

        None has `input_scales`.
        """

    def state_floats(self, spec: MambaSpec) -> int:
        """What one layer takes in a state, for its convolution and its recurrence together."""

    def kv_token_bytes(self, spec: AttentionSpec) -> int:
        """What one token takes in one layer's pages."""

    def kv_pages(self, specs: Sequence[AttentionSpec], pages: int, block_size: int) -> Tensor:
        """[layer, KV head, page, entry] for equal layers. Its content is undefined.

        A page has room for the tokens of a block that the layers' shard keeps.
        """

    def batch_sizes(self, max_rows: int) -> list[int]:
        """What a batch's rows are padded to, rising to `max_rows`; empty if any number will do."""

    def record(self, forward: Callable[[int], None], max_rows: int) -> Callable[[int], None]:
        """A faster `forward(rows)`, which must only call these ops, on tensors that persist."""

    def call(self, function: Callable[[int], None], rows: int) -> None:
        """`function(rows)`, in its place among the ops. A recording gives it the rows of each run.

        On a GPU it may only queue work on the device, and a recording replays that work alone.
        """

    def embed(self, ids: Tensor, table: Matrix, out: Tensor, accumulate: bool = False) -> None:
        """out (+)= table[ids] * table.scale"""

    def convert(self, x: Tensor, out: Tensor) -> None: ...

    def norm(self, x: Tensor, norm: Norm, out: Tensor, /, accumulate: bool = False) -> None:
        """out (+)= norm(x), where x is float32."""

    def linear(
        self,
        x: Tensor,
        matrix: Matrix,
        out: Tensor,
        activation: Activation = Activation.NONE,
        accumulate: bool = False,
    ) -> None:
        """out (+)= scale * activation(x · matrix + bias); if gated, activation(gate) * value."""

    def linear_by_head(self, x: Tensor, matrices: Matrix, out: Tensor) -> None:
        """out[:, h] = x[:, h] · matrices[h], where h is one of equal runs of columns.

        `matrices` is from `stack`, with no bias, gate or scale. No other column is written.
        """

    def mix_experts(
        self, x: Tensor, logits: Tensor, experts: ExpertWeights, batch: Batch, out: Tensor, /
    ) -> None:
        """out += the sum over each row's chosen experts of weight * down(gated(up(x))).

        A row chooses the experts with its highest `logits`, which are float32, and a tie goes to
        the lowest id; it first chooses groups in the same way, each by its best logit. Whatever
        the logits hold, no id is out of range. The weights are a softmax of the logits.
        `up` and `down` are as in `linear`, bias and scale included; what is between them has
        `operand_dtype`. The terms are summed in float32, from the highest logit down.
        Scratch belongs to the ops, and is kept for `batch.max_rows` rows.
        """

    def plan_attention(self, batch: Batch, rows: int, spec: AttentionSpec, table: Table) -> Any:
        """Work out what `attend` needs to know, once for all the layers that use `table`.

        A pass has a plan for each table, and uses them in any order.
        """

    def attend(self, qkv: Tensor, heads: Heads, pages: Tensor, plan: Any, out: Tensor, /) -> None:
        """Write each row's key and value to its slot, then attend over the keys that it sees.

        A slot that no row of the chunk sees may hold NaN. A row costs its window, not its length.
        One that sees no key gives zeros. With a latent, `qkv` has queries and a key, and no value.

        One of several shards attends over its own keys, and `out` is float32, with value_dim + 1
        columns for each head: its result, then the base-2 log of the sum of its softmax's terms,
        which is minus infinity if there are none. Sinks count in shard 0 alone.
        """

    def merge_attention(self, parts: Tensor, value_dim: int, out: Tensor) -> None:
        """Attention over all keys, from what `attend` gave each shard, summed in rank order.

        `parts` is [rank, row, column], and its columns may be those of any run of heads.
        """

    def convolve(self, x: Tensor, mamba: MambaWeights, state: StatePart, out: Tensor, /) -> None:
        """out[t] = silu(conv_bias + the sum over k of taps[k] * x[t - (len(taps) - 1) + k]).

        Both are [row, channel] in float32, and t counts a sequence's tokens. The state holds the
        last len(taps) - 1 rows of x, which a chunk may be shorter than.
        """

    def recur(
        self,
        x: Tensor,
        steps: Tensor,
        gate: Tensor,
        mamba: MambaWeights,
        state: StatePart,
        out: Tensor,
        /,
    ) -> None:
        """Mamba-2's recurrence, a token at a time in prefill too, and all in float32.

        `x` is what `convolve` gave, `steps` is [row, head], and `gate` and `out` are
        [row, head * head_dim]. For each head, with B and C from its group, and state S:

            step = clamp(softplus(steps + step_bias), *step_limits)
            S[p, n] = S[p, n] * exp(step * rate) + step * x[p] * B[n]
            out[p] = (the sum over n of S[p, n] * C[n], plus skip * x[p]) * silu(gate[p])
        """

    def sample(self, logits: Tensor, draws: Sequence[Draw]) -> Tensor:
        """A token for each row, or NO_TOKEN if it has no finite logit. Leaves `logits` as is."""

    def score(self, logits: Tensor, tokens: Tensor) -> Tensor:
        """[row, SCORE_WORDS] in int32: the SCORE of each row's token."""
