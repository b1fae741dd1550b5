"""Finds the known prompt that a new one nearly repeats, and says how they differ."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
from numpy.typing import NDArray

from kvlens.app.conversation import Message, Tool
from kvlens.app.insight.layout import Layout
from kvlens.app.vocabulary import Vocabulary
from kvlens.cache.alignment import Run, TokenArray, matching_runs, shared_length
from kvlens.cache.hashing import Namespace
from kvlens.cache.misses import Cause, Miss
from kvlens.cache.trail import Trail

REMATCH = 32  # tokens, other than the template's, that must match again
# A known prompt may part from this one this far before the hit ends, since another prompt can
# share the first few tokens of the difference by chance.
SLACK = 48
VALUE_TOKENS = 48  # the most that a changing value has
QUOTED_TOKENS, CONTEXT_TOKENS = 64, 12
WORD = re.compile(rb"[\w:./\x80-\xff-]{0,23}[\w\x80-\xff]")


@dataclass(frozen=True)
class Comparison:
    known: TokenArray
    known_prompt_length: int  # the rest of `known` was generated
    position: int  # of the first difference
    runs: list[Run]  # where they match again
    recoverable: int
    cause: Cause | None = None  # if it is plain already


class Diagnosis:
    def __init__(
        self,
        vocabulary: Vocabulary,
        prompt: TokenArray,
        messages: Sequence[Message],
        tools: Sequence[Tool],
        miss: Miss,
    ) -> None:
        self._vocabulary, self._prompt, self._miss = vocabulary, prompt, miss
        self._messages, self._tools = messages, tools
        self.in_tools = False  # whether that is where it diverged

    def refined(self, trail: Trail, namespace: Namespace) -> Miss:
        """The miss as `diverged`, if it is `new` and there is such a prompt."""
        miss = self._miss
        if miss.reason != "new" or len(self._prompt) - miss.position < REMATCH:
            return miss
        visits = trail.similar(namespace, self._prompt, miss.position)
        found = (self._compare(visit.leaf.read(), visit.prompt_length) for visit in visits)
        best = max(filter(None, found), key=lambda comparison: comparison.recoverable, default=None)
        return self._describe(best) if best else miss

    @cached_property
    def _layout(self) -> Layout:
        return Layout(self._vocabulary, self._prompt, self._messages, self._tools)

    def _compare(self, known: TokenArray, prompt_length: int) -> Comparison | None:
        hit, position = self._miss.position, shared_length(self._prompt, known)
        # A known prompt's last block, or a reply's last token, may be missing from the cache.
        if not hit - SLACK <= position <= hit + 16 or len(known) - position < REMATCH // 2:
            return None
        if respelled := self._respelled(known, position):
            recoverable = respelled.end - max(hit, position)
            if self._layout.own_tokens(max(hit, position), respelled.end) >= REMATCH:
                return Comparison(
                    known, prompt_length, position, [respelled], recoverable, "retokenized"
                )
        runs = [
            run
            for run in matching_runs(self._prompt, known, position)
            if run.length >= REMATCH
            and self._layout.own_tokens(max(hit, run.start), run.end) >= REMATCH
        ]
        if not runs:
            return None
        moved = _is_reordered(self._prompt, known, position, runs)
        # Undoing an edit recovers what lies before the next one. Undoing a reordering recovers all.
        recoverable = sum(run.end - max(hit, run.start) for run in (runs if moved else runs[:1]))
        cause: Cause | None = "reordered" if moved else None
        return Comparison(known, prompt_length, position, runs, recoverable, cause)

    def _respelled(self, known: TokenArray, position: int) -> Run | None:
        """If both go on with the same text in other tokens: from where their tokens next end
        together, to where the text differs."""
        data = self._vocabulary.data
        ours, theirs = (
            data(side[position : position + 8].tolist()) for side in (self._prompt, known)
        )
        if not (ours.startswith(theirs) or theirs.startswith(ours)):
            return None
        sides = [side[position:].tolist() for side in (self._prompt, known)]
        same = shared_length(*(np.frombuffer(data(side), np.int8) for side in sides))
        our_ends, their_ends = (self._vocabulary.offsets(side)[1:] for side in sides)
        count = int(np.searchsorted(our_ends, same, "right"))
        _, here, there = np.intersect1d(our_ends[:count], their_ends, return_indices=True)
        if not len(here):
            return None
        return Run(
            position + here.item(0) + 1, position + there.item(0) + 1, count - here.item(0) - 1
        )

    def _cause(self, found: Comparison, message: int | None) -> Cause:
        position, run, layout = found.position, found.runs[0], self._layout
        ours, theirs = run.start - position, run.known_start - position
        if found.cause:
            return found.cause
        if message is not None:
            reply = self._messages[message].role == "assistant"
            lost = found.known[position : run.known_start].tolist()
            lost_a_turn = not self._vocabulary.special.keys().isdisjoint(lost)
            if (
                layout.altered[message]
                or (ours and not layout.own_tokens(position, run.start) and not lost_a_turn)
                # What the template put before the reply, it does not put before it as history.
                or (
                    reply
                    and position < found.known_prompt_length <= min(run.known_start, position + 16)
                )
            ):
                return "template"
            if reply and position >= found.known_prompt_length:
                return "edited_reply"
        if min(ours, theirs) <= 2 and max(ours, theirs) >= 12:
            return "inserted" if ours > theirs else "removed"
        return "changed_value" if max(ours, theirs) <= VALUE_TOKENS else "replaced"

    def _describe(self, found: Comparison) -> Miss:
        position, run, data = found.position, found.runs[0], self._vocabulary.data
        message, self.in_tools = self._layout.message_at(position), position in self._layout.tools
        # After a reordering, one side may have nothing before the first run.
        least = position + CONTEXT_TOKENS * (found.cause == "reordered")
        theirs = found.known[position : max(run.known_start, least)].tolist()
        ours = self._prompt[position : max(run.start, least)].tolist()
        before = data(self._prompt[max(position - 2 * CONTEXT_TOKENS, 0) : position].tolist())
        after = data(self._prompt[run.start : run.start + CONTEXT_TOKENS].tolist())
        quotes = [self._quote(side, found.cause) for side in (theirs, ours)]
        if found.cause == "reordered":
            after = b""
        if found.cause != "retokenized":
            before, quotes, after = _whole_words(before, quotes, after)
        return replace(
            self._miss,
            reason="diverged",
            recoverable_tokens=found.recoverable,
            cause=self._cause(found, message),
            cached_text=_text(quotes[0]),
            prompt_text=_text(quotes[1]),
            text_before=_text(before),
            text_after=_text(after),
            message_index=message,
        )

    def _quote(self, tokens: list[int], cause: Cause | None) -> bytes:
        data, half = self._vocabulary.data, QUOTED_TOKENS // 2
        if cause == "retokenized":  # the text is the same, so show where it is cut
            return "|".join(self._vocabulary.piece(t)[0] for t in tokens[:QUOTED_TOKENS]).encode()
        if len(tokens) > QUOTED_TOKENS:
            return data(tokens[:half]) + " … ".encode() + data(tokens[-half:])
        return data(tokens)


def _whole_words(
    before: bytes, quotes: list[bytes], after: bytes
) -> tuple[bytes, list[bytes], bytes]:
    """Widen the quotes: the tokens that differ may be one digit of a date."""
    lead = max(_word_length(before[::-1], quote + after) for quote in quotes)
    trail = max(_word_length(after, (before + quote)[::-1]) for quote in quotes)
    cut = len(before) - lead
    return before[:cut], [before[cut:] + q + after[:trail] for q in quotes], after[trail:]


def _word_length(text: bytes, neighbour: bytes) -> int:
    """How many bytes at the start of `text` are one word with the start of `neighbour`."""
    word = WORD.match(text)
    return word.end() if word and WORD.match(neighbour) else 0


def _is_reordered(prompt: TokenArray, known: TokenArray, position: int, runs: list[Run]) -> bool:
    """Whether what each has before they match again is further on in the other."""
    first = runs[0]
    if any(run.known_start + run.length // 2 < first.known_start for run in runs[1:]):
        return True
    gaps = prompt[position : first.start], known[position : first.known_start]
    rests = (  # but for the run itself
        np.delete(known, slice(first.known_start, first.known_start + first.length))[position:],
        np.delete(prompt, slice(first.start, first.end))[position:],
    )
    # An edit leaves the rest of the gap in place; a move puts it at another offset.
    moved = [
        _moved_share(gap, rest) for gap, rest in zip(gaps, rests, strict=True) if len(gap) >= 12
    ]
    return bool(moved) and min(moved) >= 0.7


def _moved_share(gap: TokenArray, other: TokenArray) -> float:
    """The share of the gap's trigrams that `other` has, but not in the same order."""
    ours, theirs = _trigrams(gap), _trigrams(other)
    places = dict(zip(theirs.tolist()[::-1], range(len(theirs) - 1, -1, -1), strict=True))
    found = [places[gram] for gram in ours.tolist() if gram in places]
    in_place = (
        bool(found) and found[0] < 8 and found[-1] > len(gap) - 12 and found[-1] < len(gap) + 8
    )
    return 0.0 if in_place else len(found) / len(ours)


def _trigrams(tokens: TokenArray) -> NDArray[np.int64]:
    wide = tokens.astype(np.int64)
    return wide[:-2] << 42 | wide[1:-1] << 21 | wide[2:]


def _text(data: bytes) -> str:
    return data.decode(errors="replace")
