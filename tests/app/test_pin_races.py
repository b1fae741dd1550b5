"""Orders of events that a real server cannot be made to follow on demand."""

import asyncio
from types import SimpleNamespace

import numpy as np
import pytest

from kvlens.app import limits
from kvlens.app.errors import ApiError
from kvlens.app.pins import Pins
from kvlens.cache.hashing import Namespace


class Engine:
    info = SimpleNamespace(total_blocks=4096, checkpoint_blocks=0)

    def __init__(self):
        self.held = {}

    def tell(self, unpin):
        self.held.pop(unpin.name, None)

    async def ask(self, *_):
        return dict(self.held)


def reserve(pins, token=0):
    return pins.reserve(Namespace(), np.array([token], np.int32), "")


async def pin(engine, pins, token=0):
    with reserve(pins, token) as entry:
        engine.held[entry.pin.id] = 1
        await pins.keep(entry, 1000)
    return entry.pin.id


def test_a_dropped_renewal_leaves_the_pin():
    async def scenario():
        name = await pin(engine, pins)
        with reserve(pins):
            pass
        assert [pin.id for pin in (await pins.listed(Namespace())).data] == [name]

    pins = Pins(engine := Engine(), 16, 0.25)
    asyncio.run(scenario())


def test_a_dropped_renewal_of_a_deleted_pin_holds_nothing():
    async def scenario():
        name = await pin(engine, pins)
        with reserve(pins):
            pins.delete(Namespace(), name)
            engine.held[name] = 1  # the engine finishes just as the caller hangs up
        assert (engine.held, (await pins.listed(Namespace())).used_blocks) == ({}, 0)

    pins = Pins(engine := Engine(), 16, 0.25)
    asyncio.run(scenario())


def test_a_tenant_has_only_so_many_pins():
    async def scenario():
        for token in range(limits.PINS):
            await pin(engine, pins, token)
        await pin(engine, pins, 0)
        with pytest.raises(ApiError, match=f"at most {limits.PINS} pins"):
            await pin(engine, pins, -1)

    pins = Pins(engine := Engine(), 16, 0.25)
    asyncio.run(scenario())
