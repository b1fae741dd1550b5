"""Reads a trace in Mooncake's format: a JSON object on each line, for each request."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Annotated, NamedTuple

import msgspec

from kvlens.errors import ConfigError

Count = Annotated[int, msgspec.Meta(ge=0)]


class Line(msgspec.Struct):
    input_length: Count
    hash_ids: list[int | str]
    output_length: Count | None = None


class Request(NamedTuple):
    blocks: list[int]  # each number stands for a block and all before it
    tokens: int
    generated: int


@dataclass
class Trace:
    block_size: int
    requests: list[Request]
    distinct_blocks: int

    @property
    def tokens(self) -> int:
        return sum(request.tokens for request in self.requests)

    def hit_tokens(self, hits: Iterable[int]) -> int:
        """`hits` are in blocks, for each request. A request's last block may be partial."""
        pairs = zip(hits, self.requests, strict=True)
        return sum(min(hit * self.block_size, request.tokens) for hit, request in pairs)


def read_trace(lines: Iterable[str], block_size: int) -> Trace:
    requests, decoder = [], msgspec.json.Decoder(Line)
    numbers: dict[tuple[int, int | str], int] = {}  # an id under another parent is another block
    for at, text in enumerate(lines, 1):
        if not text.strip():
            continue
        try:
            line = decoder.decode(text)
        except msgspec.DecodeError as error:
            example = '{"input_length": 600, "hash_ids": [0, 1]}'
            raise ConfigError(f"Line {at}: {error}. A line should be like {example}") from None
        if abs(len(line.hash_ids) * block_size - line.input_length) >= block_size:
            raise ConfigError(
                f"Line {at}: {len(line.hash_ids):,} hash_ids do not fit an input_length of "
                f"{line.input_length:,} in blocks of {block_size:,} tokens. See --block-size."
            )
        number = -1
        blocks = [number := numbers.setdefault((number, id), len(numbers)) for id in line.hash_ids]
        requests.append(Request(blocks, line.input_length, line.output_length or 0))
    if not numbers:
        raise ConfigError("It has no requests with hash_ids.")
    return Trace(block_size, requests, len(numbers))
