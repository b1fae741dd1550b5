"""What rank 0 has the others do, as MessagePack. Tensors that go with a call follow it."""

from typing import Any

import msgspec
import numpy as np
from numpy.typing import NDArray

from kvlens.engine.config import EngineConfig
from kvlens.engine.messages import Message
from kvlens.model.batch import Chunk


class Load(Message):
    config: EngineConfig


class MeasureRoom(Message):
    pass


class NewFrames(Message):
    count: int


class Attach(Message):
    """To the newest frames."""

    taps: frozenset[int]


class Forward(Message):
    chunks: list[Chunk]
    taps: frozenset[int]
    drawn: int  # how many tokens of the step in flight follow


class Logits(Message):
    rows: int  # of the hidden states that follow


class Copy(Message):
    source: NDArray[np.int32]
    target: NDArray[np.int32]


class Fill(Message):
    start: int | None
    stop: int | None
    value: float


class Take(Message):
    frames: NDArray[np.int32]


class Put(Message):
    frames: NDArray[np.int32]


Mirrored = MeasureRoom | NewFrames | Attach | Forward | Logits | Copy | Fill | Take | Put
Call = Load | Mirrored


def _from_numpy(value: NDArray[np.integer] | np.integer) -> Any:
    if isinstance(value, np.integer):
        return int(value)
    return value.shape, value.astype(np.int32, copy=False).tobytes()


def _to_numpy(kind: Any, value: tuple[list[int], bytes]) -> NDArray[np.int32]:
    shape, data = value
    return np.frombuffer(data, np.int32).reshape(shape)


encode = msgspec.msgpack.Encoder(enc_hook=_from_numpy).encode
decode = msgspec.msgpack.Decoder(list[Call], dec_hook=_to_numpy).decode
