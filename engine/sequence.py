"""One request's progress: its tokens, its output so far, and why it stops."""

import time
from typing import TYPE_CHECKING, NamedTuple

from tokenizers import Tokenizer
from torch import Tensor

from kvlens.cache.lease import Lease
from kvlens.engine.hidden import HiddenCollector
from kvlens.engine.request import FinishReason, Prefill, Request, Score, Update
from kvlens.engine.sampling import Sampler
from kvlens.engine.text import Detokenizer, StopScanner

if TYPE_CHECKING:
    from kvlens.engine.grammar import Constraint


class Draft(NamedTuple):
    """Guesses at a sequence's next tokens."""

    tokens: list[int]
    states: Tensor | None = None  # [token, width] on the host: their final states, if cached


class Sequence:
    lease: Lease  # while it is running

    def __init__(
        self, request: Request, tokenizer: Tokenizer | None, cached_layers: frozenset[int]
    ) -> None:
        self.request, self.tokens = request, list(request.prompt)
        self.sampler, self.tokenizer = Sampler(request), tokenizer
        self.constraint: Constraint | None = None
        self.arrived_at = time.monotonic()
        self.prefill: Prefill | None = None  # set on first admission, and kept through preemption
        self.hidden = (
            HiddenCollector(request.hidden, len(request.prompt)) if request.hidden else None
        )
        # Layers that the cache does not keep are taken from the decoder, up to `tapped` so far.
        self.taps = frozenset(request.hidden.layers if request.hidden else ()) - cached_layers
        self.tapped = self.hidden.first_position if self.hidden else 0
        self.planned = 0  # tokens that are computed, or in a step that is in flight, or followed
        self.saved = 0  # tokens whose blocks the lower tiers need not be sent
        self.resumed = 0  # the same for windows and states: where it started from
        self.following = False  # it is on a cached path, ahead of its windows and states
        self.awaited: int | None = None  # the request whose prompt it last waited for
        self.draft: Draft | None = None  # in the step that is in flight
        self.drawing: int | None = None  # which of the draws in flight is its next token
        self.prompt_scores: list[Score] = []
        self.finish_reason: FinishReason | None = None if request.stops.max_tokens else "length"
        self._stop_reason: int | str | None = None
        self._update = Update(request.id)
        self._reported = False
        self._scanner = StopScanner(request.stops.strings, request.stops.keep)
        self._detokenizer = None
        if tokenizer is not None:
            self._detokenizer = Detokenizer(tokenizer, request.prompt, request.skip_special_tokens)

    @property
    def generated(self) -> int:
        return len(self.tokens) - len(self.request.prompt)

    @property
    def limit(self) -> int | None:
        """The most tokens that it may resume after, if it needs a layer that is not cached."""
        return self.tapped if self.taps else None

    @property
    def drafted(self) -> list[int]:
        return self.draft.tokens if self.draft else []

    @property
    def length(self) -> int:
        """The tokens to compute, with one that is being drawn.

        The last token sampled is computed only if its hidden state is wanted.
        """
        drawing = self.drawing is not None
        last = self.finish_reason or self.generated + drawing == self.request.stops.max_tokens
        spared = last and self.hidden is None and self.generated + drawing
        return len(self.tokens) + drawing - bool(spared)

    @property
    def unplanned(self) -> int:
        return max(self.length - self.planned, 0)

    @property
    def unscored(self) -> range:
        """Prompt positions still to be scored. The first token has no score."""
        wanted = self.request.prompt_logprobs is not None
        return range(1 + len(self.prompt_scores), len(self.request.prompt) if wanted else 0)

    @property
    def done(self) -> bool:
        """Windows and states catch up first, so that a next turn can resume from the reply."""
        if self.finish_reason is None or self.unscored:
            return False
        lease = self.lease
        return (lease.computed if lease.publishes or self.taps else lease.served) >= self.length

    def append(self, token: int, score: Score | None) -> None:
        stops, update = self.request.stops, self._update
        self.tokens.append(token)
        self.sampler.note(token)
        update.tokens.append(token)
        if score is not None:
            update.scores.append(score)
        if token in stops.tokens:
            self.finish_reason, self._stop_reason = "stop", token
        elif self.constraint and self.constraint.advance(token):
            self.finish_reason = "stop"
        elif self.generated == stops.max_tokens:
            self.finish_reason = "length"
        if self._detokenizer is None:
            return
        text = self._detokenizer.add(token) if stops.keep or token not in stops.tokens else ""
        if self.finish_reason:
            text += self._detokenizer.flush()
        text, stop = self._scanner.add(text, may_stop=self.generated >= stops.min_tokens)
        if stop is not None:
            self.finish_reason, self._stop_reason = "stop", stop
        update.text += text + self._scanner.held if self.finish_reason else text

    def take_update(self) -> Update:
        update, self._update = self._update, Update(self.request.id)
        if not self._reported:
            update.prefill, self._reported = self.prefill, True
        if self.done:
            update.finish_reason, update.stop_reason = self.finish_reason, self._stop_reason
        return update
