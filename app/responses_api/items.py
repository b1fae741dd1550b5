"""The kinds of item in a response's output, each with the events that stream it."""

import secrets
from abc import ABC, abstractmethod

from kvlens.app.answers import Json


class OutputItem(ABC):
    """What it returns is a snapshot: an event is serialised later than it is made."""

    type: str
    id_prefix: str

    def __init__(self, index: int) -> None:
        self._index, self._id = index, f"{self.id_prefix}_{secrets.token_hex(16)}"
        self._pieces: list[str] = []
        self.status = "in_progress"

    @property
    def text(self) -> str:
        return "".join(self._pieces)

    def json(self) -> Json:
        return {"type": self.type, "id": self._id, "status": self.status, **self._fields()}

    def open(self) -> list[Json]:
        return [self._item_event("added")]

    def add(self, delta: str) -> Json:
        self._pieces.append(delta)
        return self._delta_event(delta)

    def close(self, status: str) -> list[Json]:
        self.status = status
        return [*self._last_events(), self._item_event("done")]

    @abstractmethod
    def _fields(self) -> Json: ...

    @abstractmethod
    def _delta_event(self, delta: str) -> Json: ...

    @abstractmethod
    def _last_events(self) -> list[Json]: ...

    def _item_event(self, name: str) -> Json:
        kind = f"response.output_item.{name}"
        return {"type": kind, "output_index": self._index, "item": self.json()}

    def _event(self, name: str, fields: Json) -> Json:
        place = {"item_id": self._id, "output_index": self._index}
        return {"type": f"response.{name}", **place, **fields}


class FunctionCall(OutputItem):
    type, id_prefix = "function_call", "fc"

    def __init__(self, index: int, call_id: str, name: str) -> None:
        super().__init__(index)
        self._call_id, self._name = call_id, name

    def _fields(self) -> Json:
        return {"call_id": self._call_id, "name": self._name, "arguments": self.text}

    def _delta_event(self, delta: str) -> Json:
        return self._event("function_call_arguments.delta", {"delta": delta})

    def _last_events(self) -> list[Json]:
        fields = {"name": self._name, "arguments": self.text}
        return [self._event("function_call_arguments.done", fields)]


class TextItem(OutputItem):
    """It has one part, which a stream adds after the item itself."""

    part_type: str

    def open(self) -> list[Json]:
        (added,) = super().open()
        added["item"]["content"] = []
        return [added, self._event("content_part.added", {"part": self._part()})]

    def _part(self) -> Json:
        return {"type": self.part_type, "text": self.text}

    def _delta_event(self, delta: str) -> Json:
        return self._event(f"{self.part_type}.delta", {"delta": delta})

    def _last_events(self) -> list[Json]:
        return [
            self._event(f"{self.part_type}.done", {"text": self.text}),
            self._event("content_part.done", {"part": self._part()}),
        ]

    def _event(self, name: str, fields: Json) -> Json:
        return super()._event(name, {"content_index": 0, **fields})


class Reasoning(TextItem):
    type, id_prefix, part_type = "reasoning", "rs", "reasoning_text"

    def _fields(self) -> Json:
        return {"summary": [], "content": [self._part()]}


class Message(TextItem):
    type, id_prefix, part_type = "message", "msg", "output_text"

    def __init__(self, index: int, logprobs: list[Json]) -> None:
        """`logprobs` is the reply's own list, which grows."""
        super().__init__(index)
        self._logprobs, self._sent = logprobs, 0

    def _fields(self) -> Json:
        return {"role": "assistant", "content": [self._part()]}

    def _part(self) -> Json:
        logprobs = list(self._logprobs) if self._pieces else []
        return super()._part() | {"annotations": [], "logprobs": logprobs}

    def _delta_event(self, delta: str) -> Json:
        new, self._sent = self._logprobs[self._sent :], len(self._logprobs)
        return super()._delta_event(delta) | {"logprobs": new}

    def _last_events(self) -> list[Json]:
        text, part = super()._last_events()
        return [text | {"logprobs": part["part"]["logprobs"]}, part]
