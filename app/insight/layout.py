"""Which of a prompt's tokens are the caller's own, and which message each belongs to."""

import json
import re
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from kvlens.app.conversation import Message, Tool
from kvlens.app.structured.transcript import arguments_text
from kvlens.app.vocabulary import Vocabulary
from kvlens.cache.alignment import TokenArray, shared_length

ANCHOR_BYTES = 48
TOOL_GAP = 256  # the most bytes that a template puts between two strings of a tool
# A tool's name where it is described: in JSON that is no call, or in harmony's TypeScript.
TOOL_NAME = re.compile(rb'"name": "([^"]+)"(?!, "arguments")|\ntype (\S+) = \(')


class Layout:
    """Found by searching the prompt for each message, so it needs no help from the template."""

    def __init__(
        self,
        vocabulary: Vocabulary,
        prompt: TokenArray,
        messages: Sequence[Message],
        tools: Sequence[Tool],
    ) -> None:
        tokens = prompt.tolist()
        self._own = np.zeros(len(tokens), bool)
        self._ends: list[int] = []  # of each message, in tokens
        self.altered: list[bool] = []  # for each message, whether the template left some of it out
        if not messages:
            self._own = ~np.isin(prompt, list(vocabulary.special))
        data, self._offsets = vocabulary.data(tokens), vocabulary.offsets(tokens)
        start, end = _find_tools(data, tools)
        self.tools = self._claim(start, end)
        data = data[:start] + bytes(end - start) + data[end:]  # so that no message is found there
        after = end = 0
        for message in messages:
            # Results are put in the order of their calls, and may come between them.
            after = after if message.role == "tool" else end
            spans, altered = _find_message(data, message, after)
            for span in spans:
                self._claim(*span)
            end = max([end, *(stop for _, stop in spans)])
            self._ends.append(int(np.searchsorted(self._offsets, end)))
            self.altered.append(altered)

    def _claim(self, start: int, end: int) -> range:
        """Marks the tokens of these bytes as the caller's."""
        if end == start:
            return range(0)
        first = int(np.searchsorted(self._offsets, start, "right")) - 1
        last = int(np.searchsorted(self._offsets, end))
        self._own[first:last] = True
        return range(first, last)

    def own_tokens(self, start: int, end: int) -> int:
        return int(np.count_nonzero(self._own[start:end]))

    def message_at(self, position: int) -> int | None:
        """The template's tokens go with the message after them, but for the one that ends one."""
        if not self._ends or position in self.tools:
            return None
        return min(int(np.searchsorted(self._ends, position)), len(self._ends) - 1)


def _find_tools(data: bytes, tools: Sequence[Tool]) -> tuple[int, int]:
    """From the first one's name to the last one's end."""
    places: dict[bytes, int] = {}
    for found in TOOL_NAME.finditer(data) if tools else ():
        places.setdefault(found[1] or found[2], found.start())
    starts = [places.get(tool.function.name.encode(), -1) for tool in tools]
    if min(starts, default=-1) < 0:
        return 0, 0
    start, end = min(starts), max(starts)
    if data[start : start + 1] == b"\n":  # harmony has the description first
        start = max(start - len((tools[0].function.description or "").encode()), 0)
    for text in _strings(tools[-1].function.model_dump(exclude_unset=True)):
        for form in _forms(text):
            if (at := data.find(form, end, end + len(form) + TOOL_GAP)) >= 0:
                end = at + len(form)
                break
    return start, end


def _strings(value: Any) -> Iterator[str]:
    if isinstance(value, str):
        yield value
    elif isinstance(value, list | dict):
        for item in value.values() if isinstance(value, dict) else value:
            yield from _strings(item)


def _forms(text: str) -> tuple[bytes, bytes]:
    """As it is, and inside a JSON string."""
    return text.encode(), json.dumps(text, ensure_ascii=False)[1:-1].encode()


def _find_message(data: bytes, message: Message, after: int) -> tuple[list[tuple[int, int]], bool]:
    """Where its parts are, and whether the template left some of it out."""
    content, quoted = _forms(message.text.strip())
    if message.role == "tool" and data.find(quoted, after) >= 0:
        content = quoted
    start, end = _find(data, content, after)
    spans, altered = [(start, end)], 0 < end - start < len(content)
    for call in message.tool_calls:
        arguments = arguments_text(call.function.arguments).encode()
        spans.append(_find(data, arguments, spans[-1][1]))
    if thought := message.thought.strip().encode():
        at = data.find(thought, after, spans[-1][1])
        spans += [(at, at + len(thought))] * (at >= 0)
        altered |= at < 0
    return spans, altered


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
