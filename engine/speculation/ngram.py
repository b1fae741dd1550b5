"""Drafts that repeat what followed the same tokens before, in the request or in a recent reply.

Tokens are kept as the characters of a string, so that a search is `str.rfind`, with no index.
"""

from collections.abc import Iterable
from weakref import WeakKeyDictionary

from kvlens.cache.hashing import Namespace
from kvlens.engine.sequence import Sequence
from kvlens.engine.speculation.proposer import Offer, Proposer

MATCH_LENGTHS = (2, 4, 8, 16)
REPLY_TOKENS, NAMESPACES = 16_384, 64  # remembered in a namespace; namespaces remembered
END = chr(0x10FFFF)  # of a reply; no vocabulary is that large


class Ngrams(Proposer):
    def __init__(self, shortest: int = MATCH_LENGTHS[0]) -> None:
        self._too_short = shortest - 1
        self._texts: WeakKeyDictionary[Sequence, str] = WeakKeyDictionary()
        self._replies: dict[Namespace, str] = {}  # least recent first

    def offer(self, sequence: Sequence, limit: int) -> Offer | None:
        text = self._texts.get(sequence, "")
        text = self._texts[sequence] = text + _as_text(sequence.tokens[len(text) :])
        matched, end = _longest_match(text, text, len(text) - 1, self._too_short)
        following = (text[end : end + limit] * limit)[:limit]  # too near the end, it is a loop
        if replies := self._replies.get(sequence.request.namespace):
            longer, end = _longest_match(text, replies, len(replies), matched)
            if longer > matched:
                matched, following = longer, replies[end : end + limit].partition(END)[0]
        if matched == self._too_short or not following:
            return None
        return Offer(self, len(text), len(following), matched, list(map(ord, following)))

    def note_reply(self, sequence: Sequence) -> None:
        request = sequence.request
        reply = _as_text(sequence.tokens[max(len(request.prompt) - MATCH_LENGTHS[-1], 0) :])
        replies = self._replies.pop(request.namespace, "") + reply + END
        self._replies[request.namespace] = replies[-REPLY_TOKENS:]
        if len(self._replies) > NAMESPACES:
            del self._replies[next(iter(self._replies))]

    def forget(self, namespace: Namespace | None) -> None:
        for space in [space for space in self._replies if namespace in (None, space)]:
            del self._replies[space]


def _as_text(tokens: Iterable[int]) -> str:
    return "".join(map(chr, tokens))


def _longest_match(text: str, source: str, end: int, matched: int) -> tuple[int, int]:
    """The longest end of `text` in `source[:end]`, if that beats `matched` characters: its length,
    and where it last ends."""
    for length in MATCH_LENGTHS:
        if matched < length <= len(text):
            if (start := source.rfind(text[-length:], 0, end)) < 0:
                break
            matched, end = length, start + length
    return matched, end
