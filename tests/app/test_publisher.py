"""The publisher of KV events, with no engine behind it."""

import asyncio
import json
import re
import socket
from types import SimpleNamespace

import pytest
import zmq
import zmq.asyncio

from kvlens.app.kv_events import KvEventsConfig, open_publisher
from kvlens.errors import ConfigError
from support.server import PATIENCE

ANY_PORT = "tcp://127.0.0.1:0"


def config(**fields):
    return json.dumps({"enable_kv_cache_events": True, "endpoint": ANY_PORT, **fields})


def publishing(test, **fields):
    """Runs `test(the config in use, a function that sends a batch, a context for peers)`."""

    async def run():
        publisher, engine = open_publisher(config(**fields)), SimpleNamespace()

        def send(size=0):
            engine.on_report(SimpleNamespace(kv_events=[bytes(size)]))

        async with publisher.following(engine), asyncio.timeout(PATIENCE):
            await test(publisher.config, send, peers)

    peers = zmq.asyncio.Context()
    try:
        asyncio.run(run())
    finally:
        peers.destroy(linger=0)


async def replayed(dealer, first):
    await dealer.send_multipart([b"", first.to_bytes(8, "big")])
    numbers = []
    while (number := int.from_bytes((await dealer.recv_multipart())[2], "big", signed=True)) >= 0:
        numbers.append(number)
    return numbers


async def first_batch(subscriber, send):
    subscriber.subscribe("")
    while not await subscriber.poll(10):
        send()
    return await subscriber.recv_multipart()


def test_it_is_off_and_on_loopback_by_default(caplog):
    for text in (None, "", "{}", config(publisher="null")):
        assert open_publisher(text) is None
    assert "enable_kv_cache_events" in caplog.text
    assert KvEventsConfig().endpoint.startswith("tcp://127.0.0.1:")


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("{enable_kv_cache_events: true}", "malformed"),
        ("[]", "Expected `object`"),
        (config(endpont=ANY_PORT), "endpont"),
        (config(publisher="kafka"), "publisher"),
        (config(hwm=0), "hwm"),
        (config(topic="\ud800"), "JSON"),
        (config(endpoint="127.0.0.1:5557"), "endpoint must be tcp://HOST:PORT"),
        (config(replay_endpoint="tcp://127.0.0.1:70000"), "replay_endpoint must be"),
    ],
)
def test_a_bad_config(text, cause):
    with pytest.raises(ConfigError, match=f"^--kv-events-config: .*{cause}.*$"):
        open_publisher(text)


@pytest.mark.parametrize("field", ["endpoint", "replay_endpoint"])
def test_an_address_that_is_taken(field, tmp_path):
    (file := tmp_path / "notes").write_text("kept")
    with socket.create_server(("127.0.0.1", 0)) as taken:
        for endpoint in (f"tcp://127.0.0.1:{taken.getsockname()[1]}", f"ipc://{file}"):
            with pytest.raises(ConfigError, match=f"{field} {re.escape(endpoint)}: .* in use"):
                open_publisher(config(**{field: endpoint}))
    assert file.read_text() == "kept"


def test_a_replay_is_whole_and_bounded_whatever_others_ask():
    async def test(used, send, peers):
        for _ in range(3000):
            send()
        deaf, dealer = peers.socket(zmq.DEALER), peers.socket(zmq.DEALER)
        for peer in (deaf, dealer):
            peer.connect(used.replay_endpoint)
        for request in ([b"what"], [b"", b"short"], [b"", bytes(8)], [b"", bytes(8)]):
            await deaf.send_multipart(request)
        assert await replayed(dealer, 0) == [*range(500, 3000)]
        assert await replayed(dealer, 2998) == [2998, 2999]
        assert await replayed(dealer, 3000) == []

    publishing(test, replay_endpoint=ANY_PORT, buffer_steps=2500)


def test_a_subscriber_that_does_not_read_loses_batches_and_holds_up_nothing(tmp_path):
    async def test(used, send, peers):
        subscriber = peers.socket(zmq.SUB)
        subscriber.rcvhwm = 1
        subscriber.connect(used.endpoint)
        await first_batch(subscriber, send)
        for _ in range(300):
            send(1 << 18)
        sizes = [0]
        while not 100 < sizes[-1] < 200:  # the mark, which is sent once the rest is read
            sizes.append(len((await first_batch(subscriber, lambda: send(100)))[2]))
        assert 0 < sum(size > 1 << 18 for size in sizes) < 100

    publishing(test, endpoint=f"ipc://{tmp_path}/events", hwm=10)


def test_it_connects_to_a_host_name():
    context = zmq.asyncio.Context()
    with context, context.socket(zmq.SUB) as subscriber:
        port = subscriber.bind_to_random_port("tcp://127.0.0.1")

        async def test(used, send, peers):
            assert (await first_batch(subscriber, send))[0] == b"kv@pod@model"

        publishing(test, endpoint=f"tcp://localhost:{port}", topic="kv@pod@model")
