"""What the server and the engine process say to each other: length-prefixed MessagePack.

The server sends `Start` and gets `Ready` or `Refused`. From then on it sends commands, and gets a
`Report` after each step, or after several quick ones.
"""

import struct
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import msgspec

from kvlens.cache.events import Event
from kvlens.cache.hashing import Namespace
from kvlens.cache.journal import KvEvent
from kvlens.cache.listing import Selection
from kvlens.engine.config import EngineInfo
from kvlens.engine.request import Counters, HiddenQuery, Request, Update

HEADER = struct.Struct("!Q")  # the length of the message that follows


class Message(msgspec.Struct, tag=True):
    pass


class Start(Message):
    tokenizer: str  # as JSON, so that both processes decode alike


class Ready(Message):
    info: EngineInfo


class Refused(Message):
    reason: str


class Submit(Message):
    requests: list[Request]

    @classmethod
    def packed(cls, requests: list[Request]) -> "Submit":
        """A prompt's later choices follow its first, so they need not repeat its tokens."""
        return cls([replace(each, prompt=[]) if each.choice else each for each in requests])

    def unpacked(self) -> Iterator[Request]:
        prompt: list[int] = []
        for request in self.requests:
            prompt = request.prompt or prompt
            yield replace(request, prompt=prompt) if request.choice else request


class Abort(Message):
    ids: list[int]


class Unpin(Message):
    name: str


class Watch(Message):
    namespaces: list[Namespace]  # report events in these, and no others


class GetUsage(Message):
    namespace: Namespace


class ListBlocks(Message):
    namespace: Namespace
    selection: Selection


class FindBlock(Message):
    namespace: Namespace
    hash: bytes
    children: int


class FoldTree(Message):
    namespace: Namespace
    root: bytes | None
    limit: int
    breadth: int
    skip: int


class MapPool(Message):
    namespace: Namespace
    cells: int
    whole: bool


class LookUp(Message):
    namespace: Namespace
    tokens: list[int]
    hidden: HiddenQuery
    goes_on: bool  # as a request's


class ListPins(Message):
    pass


class Ping(Message):
    pass


class Audit(Message):
    pass


class Clear(Message):
    namespace: Namespace | None = None  # None for all
    hash: bytes | None = None


class Cleared(Message):
    blocks: int
    prefix: list[int]  # the shortest that went
    pending_tiers: list[str]


class Collect(Message):
    ticket: int  # what `LookUp` or `Clear` gave, if it had to wait for a tier


class Flush(Message):
    pass


# These are answered between steps, in order.
Query = (
    GetUsage
    | ListBlocks
    | FindBlock
    | FoldTree
    | MapPool
    | LookUp
    | ListPins
    | Ping
    | Audit
    | Clear
    | Collect
    | Flush
)
Command = Submit | Abort | Unpin | Watch | Query


class Report(Message):
    counters: Counters
    updates: list[Update] = []
    answers: list[msgspec.Raw] = []
    events: list[tuple[Namespace, Event]] = []
    kv_events: list[KvEvent] = []


def frame(message: Any) -> bytes:
    body = msgspec.msgpack.encode(message)
    return HEADER.pack(len(body)) + body
