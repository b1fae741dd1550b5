"""What goes into the engine, and what comes out. The engine trusts a request to be valid."""

from dataclasses import dataclass, field
from typing import Literal, NamedTuple

from kvlens.cache.hashing import Namespace
from kvlens.cache.misses import Miss
from kvlens.engine.config import MAX_DRAFT_TOKENS
from kvlens.engine.tiers.status import TierStatus

FinishReason = Literal["stop", "length", "error"]
Pooling = Literal["none", "last", "mean"]


@dataclass(frozen=True)
class Sampling:
    temperature: float = 0.0
    top_k: int = 0
    top_p: float = 1.0
    min_p: float = 0.0
    seed: int = 0
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    repetition_penalty: float = 1.0
    logit_bias: dict[int, float] = field(default_factory=dict)


@dataclass(frozen=True)
class Stops:
    max_tokens: int
    min_tokens: int = 0
    tokens: frozenset[int] = frozenset()
    strings: tuple[str, ...] = ()
    keep: bool = False  # leave the stop token or string in the text


@dataclass(frozen=True)
class HiddenQuery:
    layers: tuple[int, ...]  # none negative
    pooling: Pooling = "none"
    positions: tuple[int, ...] | None = None  # none negative

    def picked(self, prompt_length: int) -> tuple[int, ...] | None:
        """The positions whose rows are needed, or None for all."""
        return (prompt_length - 1,) if self.pooling == "last" else self.positions

    def first_position(self, prompt_length: int) -> int:
        return min(self.picked(prompt_length) or (0,))


@dataclass(frozen=True)
class Request:
    """One choice of one prompt."""

    id: int
    prompt: list[int]
    stops: Stops
    sampling: Sampling = Sampling()
    choice: int = 0
    logprobs: int | None = None  # how many alternatives to list
    prompt_logprobs: int | None = None
    hidden: HiddenQuery | None = None
    skip_special_tokens: bool = True
    namespace: Namespace = field(default_factory=Namespace)
    cache_write: bool = True
    pin: str | None = None  # keep the prompt, once computed, under this name
    grammar: str | None = None  # llguidance's; `stops.tokens` are its end tokens
    messages_length: int = 0  # in a chat: the tokens before the generation prompt

    @property
    def goes_on(self) -> bool:
        """Whether anything may be computed after the prompt, by this request or for its pin."""
        return bool(self.stops.max_tokens or self.pin)


class Score(NamedTuple):
    logprob: float
    rank: int
    top_ids: list[int]
    top_logprobs: list[float]


@dataclass(frozen=True)
class Rows:
    """A row-major, little-endian array."""

    dtype: Literal["bfloat16", "float32"]
    shape: tuple[int, ...]
    data: bytes


@dataclass(frozen=True)
class Prefill:
    cached_tokens: int
    queued_seconds: float
    miss: Miss | None  # given for a prompt's first choice
    scores: list[Score]  # if asked for: of each prompt token but the first
    loaded: dict[str, int] = field(default_factory=dict)  # of the cached tokens, by lower tier

    @property
    def resident_tokens(self) -> int:
        return self.cached_tokens - sum(self.loaded.values())


@dataclass(slots=True)
class Update:
    """What is new for one request. The first has `prefill`; the last has `finish_reason`."""

    id: int
    prefill: Prefill | None = None
    tokens: list[int] = field(default_factory=list)
    text: str = ""
    scores: list[Score] = field(default_factory=list)
    finish_reason: FinishReason | None = None
    stop_reason: int | str | None = None  # the token or string that stopped it; or the error
    hidden: dict[int, Rows] = field(default_factory=dict)  # by layer
    refused: bool = False  # the error is its grammar's, and not the server's

    def merge_into(self, updates: dict[int, "Update"]) -> None:
        """Add this to its request's earlier update, if there is one among `updates`."""
        earlier = updates.setdefault(self.id, self)
        if earlier is not self:
            earlier.tokens += self.tokens
            earlier.text += self.text
            earlier.scores += self.scores
            earlier.finish_reason, earlier.stop_reason = self.finish_reason, self.stop_reason
            earlier.hidden, earlier.refused = self.hidden, self.refused


@dataclass(slots=True)
class Counters:
    running: int = 0
    waiting: int = 0
    held_fraction: float = 0.0  # of the pool: what cannot be evicted
    generated_tokens: int = 0
    computed_tokens: int = 0  # rows that went through the decoder's layers
    scored_tokens: int = 0  # prompt rows that went through the output layer
    hidden_rows: int = 0  # returned to callers
    followed_tokens: int = 0  # generated along a cached path, so with no decoder layer
    drafts: int = 0
    draft_tokens: int = 0
    accepted_by_position: list[int] = field(default_factory=lambda: [0] * MAX_DRAFT_TOKENS)
    preemptions: int = 0
    evicted_blocks: int = 0
    pins: int = 0
    token_seconds: float = 0.0  # the least that computing a token has taken, in any step
    tiers: tuple[TierStatus, ...] = ()

    @property
    def accepted_tokens(self) -> int:
        return sum(self.accepted_by_position)
