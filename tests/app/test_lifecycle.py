"""Slow clients, an engine that stalls or dies, and signals."""

import asyncio
import contextlib
import json
import signal

import httpx

from kvlens.app.middleware import Connection
from support.server import PATIENCE, answer, byte_model, events, refusal, serving, wait_for

SHORT = {"prompt": "Hi", "max_tokens": 20, "ignore_eos": True, "return_token_ids": True}


def unread_stream(server):
    """A stream that has been generated, and is far more than the sockets between can hold."""
    body = {"prompt": [1] * 500, "n": 64, "max_tokens": 4, "prompt_logprobs": 20, "stream": True}
    finished = server.metrics()["vllm:request_success_total"]
    connection = server.begin("/v1/completions", body | {"ignore_eos": True})
    wait_for(lambda: server.metrics()["vllm:request_success_total"] == finished + 64)
    return connection


def test_a_slow_reader_stalls_nobody_and_loses_nothing(server):
    with contextlib.closing(unread_stream(server)) as connection:
        assert server.post("/v1/completions", **SHORT)["usage"]["completion_tokens"] == 20
        text = connection.getresponse().read()
    assert len(text) > 20 << 20 and text.count(b'"finish_reason":"length"') == 64


def test_a_route_that_listens_for_a_hang_up_gets_the_body_only_once():
    async def route(scope, receive, send):
        for _ in range(2):
            received.append((await receive())["body"])

    async def receive():
        await asyncio.sleep(0)
        return next(sent)

    received, sent = [], iter([{"type": "http.request", "body": b"a"}, {"type": "http.disconnect"}])
    asyncio.run(Connection(route)({"type": "http", "headers": []}, receive, None))
    assert received == [b"a"]


def test_a_dead_engine_fails_requests_and_ends_the_server():
    with serving(byte_model(), "--no-auth") as server:
        assert server.get("/health", headers={"Host": "llm.example"}) == {"status": "ok"}
        refusal(server.http.get("/health", headers={"Origin": "http://app.example"}), 403)
        server.engine.suspend()
        with server.http.stream("POST", "/v1/completions", json=SHORT | {"stream": True}) as reply:
            server.engine.kill()
            reply.read()
        (event,) = events(reply)
        assert event["error"]["type"] == "server_error"
        assert server.process.wait(PATIENCE) == 1
        assert "The engine died" in server.log
        assert "Traceback" not in server.log


def test_health_follows_the_engines_progress():
    def status():
        return server.http.get("/health").status_code

    with serving(byte_model(), "--stall-timeout", "0.5") as server:
        for requests in ([], [SHORT]):  # idle, and with work
            wait_for(lambda: status() == 200)
            with server.paused():
                calls = [server.begin("/v1/completions", body) for body in requests]
                wait_for(lambda: status() == 503)
                assert "no progress" in refusal(server.http.get("/health"), 503)["message"]
            assert [answer(call)[0] for call in calls] == [200] * len(calls)
        wait_for(lambda: status() == 200)


def test_sigterm_lets_requests_finish_and_ends_event_streams():
    def refuses_connections():
        try:
            server.http.get("/health")
        except httpx.TransportError:
            return True

    with serving(byte_model()) as server, server.watching() as watched:
        server.engine.suspend()
        with server.http.stream("POST", "/v1/completions", json=SHORT | {"stream": True}) as reply:
            server.process.terminate()
            server.engine.terminate()  # as a supervisor signals the whole group
            wait_for(refuses_connections)
            assert list(watched) == []
            server.engine.resume()
            reply.read()
        assert sum(len(event["choices"][0]["token_ids"]) for event in events(reply)) == 20
        assert server.process.wait(PATIENCE) == 0
        assert not server.engine.is_running()
        assert "Traceback" not in server.log


def test_a_request_that_outlasts_the_shutdown_gets_an_error():
    with serving(byte_model()) as server, contextlib.ExitStack() as stack:
        stack.callback(unread_stream(server).close)
        stack.enter_context(server.paused())
        stream = stack.enter_context(
            server.http.stream("POST", "/v1/completions", json=SHORT | {"stream": True})
        )
        with contextlib.closing(server.begin("/v1/completions", SHORT)) as connection:
            server.get("/health")  # a later connection, so the first has been read by now
            server.process.send_signal(signal.SIGINT)  # the test above sends SIGTERM
            reply = connection.getresponse()
            assert (reply.status, json.load(reply)["error"]["type"]) == (503, "server_error")
        stream.read()
        assert [event["error"]["type"] for event in events(stream)] == ["server_error"]
        assert server.process.wait(PATIENCE) == 0
        assert "Traceback" not in server.log
