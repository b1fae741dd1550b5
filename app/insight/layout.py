"""Which of a prompt's tokens are the caller's own, and which message each belongs to."""

from collections.abc import Sequence

import numpy as np

from kvlens.app.conversation import Message
from kvlens.app.vocabulary import Vocabulary
from kvlens.cache.alignment import TokenArray, shared_length

ANCHOR_BYTES = 48


class Layout:
    """Found by searching the prompt for each message, so it needs no help from the template."""

    def __init__(
        self, vocabulary: Vocabulary, prompt: TokenArray, messages: Sequence[Message]
    ) -> None:
        tokens = prompt.tolist()
        self._own = np.zeros(len(tokens), bool)
        self._ends: list[int] = []  # of each message, in tokens
        self.altered: list[bool] = []  # for each message, whether the template left some of it out
        if not messages:
            self._own = ~np.isin(prompt, list(vocabulary.special))
        data, offsets, end = vocabulary.data(tokens), vocabulary.offsets(tokens), 0
        for message in messages:
            content = message.text.strip().encode()
            start, end = _find(data, content, end)
            first = int(np.searchsorted(offsets, start, "right")) - 1
            self._ends.append(int(np.searchsorted(offsets, end)))
            self._own[first : self._ends[-1]] |= end > start
            self.altered.append(0 < end - start < len(content))

    def own_tokens(self, start: int, end: int) -> int:
        return int(np.count_nonzero(self._own[start:end]))

    def message_at(self, position: int) -> int | None:
        """The template's tokens go with the message after them, but for the one that ends one."""
        if not self._ends:
            return None
        return min(int(np.searchsorted(self._ends, position)), len(self._ends) - 1)


def _find(data: bytes, content: bytes, after: int) -> tuple[int, int]:
    """Where the content is; or else its end, since templates drop the reasoning before a reply."""
    if (start := data.find(content, after)) >= 0:
        return start, start + len(content)
    tail = content[-ANCHOR_BYTES:]
    if (start := data.find(tail, after)) < 0:
        return after, after
    end = start + len(tail)
    backwards = (np.frombuffer(text, np.int8)[::-1] for text in (data[after:end], content))
    return end - shared_length(*backwards), end
