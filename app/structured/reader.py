"""From the engine's updates for one choice to the fields of a chat message, or of its deltas."""

import numpy as np

from kvlens.app.answers import Json
from kvlens.app.structured.markers import MarkerReader
from kvlens.app.structured.parser import ReplyParser, ReplySyntax
from kvlens.engine.request import Update


class ReplyReader:
    def __init__(self, syntax: ReplySyntax, skip_special: bool) -> None:
        markers = syntax.markers
        self._parser, self._markers = ReplyParser(syntax), MarkerReader(markers, skip_special)
        self._vocabulary, self._format = markers.vocabulary, syntax.plan.reasoning
        self._tokens: list[int] = []
        self.reasoning_tokens = 0  # with its markers

    @property
    def called(self) -> bool:
        return self._parser.called

    def read(self, update: Update) -> Json:
        """Only the fields that have something new."""
        final, plain = update.finish_reason is not None, self._markers.plain
        delta = self._parser.add(self._markers.read(update.tokens, update.text, final), final)
        self._count_reasoning(update.tokens)
        for call in delta.calls:
            call["function"]["arguments"] = plain(call["function"]["arguments"])
        fields = {
            "reasoning": plain(delta.reasoning),
            "content": plain(delta.content),
            "tool_calls": delta.calls,
        }
        return {name: value for name, value in fields.items() if value}

    def _count_reasoning(self, tokens: list[int]) -> None:
        if self._format is None:
            return
        self._tokens += tokens
        if self._parser.reasoning:
            self.reasoning_tokens = len(self._tokens)
        elif self._parser.reasoned:
            closer = self._format.closer.encode()
            end = self._vocabulary.data(self._tokens).find(closer) + len(closer)
            offsets = self._vocabulary.offsets(self._tokens)
            self.reasoning_tokens, self._format = int(np.searchsorted(offsets, end)), None
