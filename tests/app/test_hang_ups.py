"""A client that hangs up, at any stage, frees all that it held and spoils nothing."""

import signal

import pytest

from support.server import byte_model, serving, wait_for

COMPLETE = "/v1/completions"
PROMPT = [token % 200 for token in range(500)]
CHECK = {"prompt": PROMPT, "max_tokens": 30, "seed": 1, "ignore_eos": True, "logprobs": 2}
LONG = CHECK | {"max_tokens": 500}
COMPUTED, GENERATED = "kvlens_computed_tokens_total", "vllm:generation_tokens_total"
FEW_STEPS = 3


@pytest.fixture(scope="module")
def slow_server():
    """It computes one token a step, for one sequence at a time, and reports each step."""
    flags = "--max-num-batched-tokens", "1", "--speculator", "off", "--stream-interval-ms", "0"
    with serving(byte_model("granite"), *flags) as server:
        yield server, server.post(COMPLETE, **CHECK, cache_write=False)["choices"]
        assert "Traceback" not in server.log


def pause_when(server, reached):
    """Lets the engine run in short bursts, and leaves it paused."""
    while not reached(server.metrics()):
        server.engine.send_signal(signal.SIGCONT)
        server.engine.send_signal(signal.SIGSTOP)
    for _ in range(2):  # later requests, so that its last report has been read by now
        metrics = server.metrics()
    return metrics


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("stage", ["queued", "prefill", "reply"])
def test_hanging_up(slow_server, stage, stream):
    server, expected = slow_server
    server.post("/reset_prefix_cache")
    if stage == "reply":  # or its prompt would take 500 bursts
        server.post(COMPLETE, prompt=PROMPT[:-3], max_tokens=1)
    start = server.metrics()
    reached = {
        "queued": lambda now: now["vllm:num_requests_waiting"] == 1,
        "prefill": lambda now: now[COMPUTED] > start[COMPUTED],
        "reply": lambda now: now[GENERATED] > start[GENERATED],
    }[stage]
    with server.queueing() as begin:
        ahead = [begin(COMPLETE, LONG | {"prompt": [7] * 500})] if stage == "queued" else []
        connection = begin(COMPLETE, LONG | {"stream": stream})
        before = pause_when(server, reached)
        assert (before[GENERATED] > start[GENERATED]) == (stage == "reply")
        for call in (connection, *ahead):
            call.close()
        for _ in range(3):
            server.get("/health")
    wait_for(lambda: server.sequences() == 0)
    after = server.metrics()
    assert after[COMPUTED] - before[COMPUTED] <= FEW_STEPS
    assert after["vllm:request_success_total"] == start["vllm:request_success_total"]
    assert server.get("/v1/cache")["bytes"]["in_use"] == 0
    assert server.post(COMPLETE, **CHECK)["choices"] == expected
    assert server.get("/v1/cache/audit")["ok"]
