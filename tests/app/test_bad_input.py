"""Bad input gets a 4xx that names the field, before any stream, and disturbs nobody."""

import contextlib
import json

import pytest

from kvlens.app import limits
from support.checkpoints import MAX_TOKENS, VOCAB_SIZE
from support.server import events, refusal, wait_for

COMPLETE, CHAT, HIDDEN = "/v1/completions", "/v1/chat/completions", "/v1/hidden_states"
LOOKUP = "/v1/cache/lookup"
JSON = {"Content-Type": "application/json"}
SURROGATE = "\ud83d"


def said(content, role="user", **fields):
    return {"messages": [{"role": role, "content": content, **fields}]}


BAD_VALUES = {
    COMPLETE: {
        "prompt": [
            *(None, "", [], [[]], ["a", ""], 5, [1.5], [True], ["a", 1], SURROGATE, [SURROGATE]),
            *([-1], [VOCAB_SIZE], [[1], [2**70]], [1] * MAX_TOKENS, "a" * 100_000),
            ["a"] * (limits.SEQUENCES + 1),
        ],
        "model": [5],
        "n": [0, "2", 1.5, limits.CHOICES + 1],
        "max_tokens": [-1, 2**70, "9", True],
        "min_tokens": [-1, 17],
        "temperature": [-1, float("nan"), float("inf"), "hot", 10**400],
        "top_p": [-0.1, 1.1],
        "top_k": [-2, 2**40],
        "min_p": [2],
        "seed": [2**63, "x"],
        "presence_penalty": [3],
        "frequency_penalty": [-3],
        "repetition_penalty": [0, 1e-320],
        "logprobs": [-1, True, limits.TOP_LOGPROBS + 1],
        "prompt_logprobs": [-1, limits.TOP_LOGPROBS + 1],
        "logit_bias": [
            *([1], {"a": 1}, {"-1": 1}, {str(VOCAB_SIZE): 1}, {"1": 101}, {SURROGATE: 1}),
            dict.fromkeys(range(limits.TOKEN_LIST + 1), 1),
        ],
        "stop": [
            *(5, 0, False, {}, [""], [1], SURROGATE, "a" * (limits.STOP_CHARACTERS + 1)),
            ["a"] * (limits.STOP_STRINGS + 1),
        ],
        "stop_token_ids": [[VOCAB_SIZE], ["a"], [1] * (limits.TOKEN_LIST + 1)],
        "cache_salt": ["", 5, SURROGATE, "a" * (limits.SALT_CHARACTERS + 1)],
        "truncate_prompt_tokens": [0, -2],
        "stream": ["yes"],
        "stream_options": [5, {"include_usage": "yes"}],
        "return_hidden_states": ["last"],
        "best_of": [2],
        "suffix": ["end"],
    },
    CHAT: {
        "messages": [None, [], "Hi", ["Hi"], [None]],
        "logprobs": [1],
        "top_logprobs": [2],
        "max_completion_tokens": [-1],
        "chat_template": ["{{ 1 }}"],
        "chat_template_kwargs": [{"chat_template": "{{ 1 }}"}, {"tokenize": True}, []],
        "tools": [[{"type": "custom", "custom": {"name": "f"}}]],
        "tool_choice": ["required"],
        "response_format": [{"type": "yaml"}],
        "structured_outputs": [{"regex": "("}],
        "echo": [True],
    },
    HIDDEN: {
        "prompt": [None, "", [1] * (MAX_TOKENS + 1)],
        "layers": [[], [4], [-5], [2**70], "some", 1],
        "pooling": ["max"],
        "positions": [[], [2], [-3], [2**70]],
        "encoding_format": ["hex"],
    },
    LOOKUP: {"prompt": [None, ["a", "b"], [VOCAB_SIZE]], "layers": [[9]]},
    "/tokenize": {"prompt": [None, [1], SURROGATE]},
    "/detokenize": {"tokens": [None, "a", [-1], [2**70]]},
}
BIG = {"prompt": [[1] * 1000] * 400, "max_tokens": 0}
CASES = [
    *(
        (path, {name: value}, name)
        for path, fields in BAD_VALUES.items()
        for name, values in fields.items()
        for value in values
    ),
    (COMPLETE, said("Hi"), "prompt"),
    (COMPLETE, {"max_tokens": MAX_TOKENS - 1}, "prompt"),
    (COMPLETE, {"prompt": ["a"] * 17, "n": limits.CHOICES}, "n"),
    (COMPLETE, {"min_tokens": 1, "stop_token_ids": [*range(VOCAB_SIZE)]}, "stop_token_ids"),
    (COMPLETE, BIG | {"prompt_logprobs": 20}, "prompt_logprobs"),
    (COMPLETE, BIG | {"echo": True, "logprobs": 20}, "logprobs"),
    (COMPLETE, BIG | {"return_hidden_states": True}, "return_hidden_states"),
    (HIDDEN, BIG, "layers"),
    (
        HIDDEN,
        {"prompt": ["a"] * 2000, "positions": [0] * 2000, "encoding_format": "base64"},
        "layers",
    ),
    (HIDDEN, {"pooling": "mean", "positions": [0]}, "positions"),
    (CHAT, said("Hi", "robot"), "messages[0].role"),
    (CHAT, said(None), "messages[0].content"),
    (CHAT, said(SURROGATE), "messages[0].content"),
    (CHAT, said([{"type": "image_url", "image_url": {"url": "x"}}]), "messages[0].content"),
    (CHAT, said(None, "assistant", tool_calls=[{"id": "1"}]), "messages[0].tool_calls"),
    (CHAT, said("a" * MAX_TOKENS), "messages"),
    (CHAT, {"chat_template_kwargs": {"opening": SURROGATE}}, "messages"),
    (
        CHAT,
        {"continue_final_message": True, "add_generation_prompt": True},
        "continue_final_message",
    ),
]


def send(server, path, fields):
    body = (said("Hi") if path == CHAT else {"prompt": "Hi"}) | {"stream": True} | fields
    return server.http.post(path, content=json.dumps(body), headers=JSON)


@pytest.mark.parametrize(("path", "fields", "param"), CASES, ids=lambda case: ascii(case)[:50])
def test_a_bad_field_is_named(shared_server, path, fields, param):
    error = refusal(send(shared_server, path, fields))
    assert error["type"] == "invalid_request_error"
    assert error["param"] == param or error["param"].startswith((f"{param}[", f"{param}."))


def test_bad_requests_disturb_no_other(server):
    body = {"prompt": "Hi", "seed": 1, "max_tokens": 200, "ignore_eos": True}
    expected = server.post(COMPLETE, **body)["choices"][0]["text"]
    with contextlib.ExitStack() as stack:
        with server.paused():
            stream = server.http.stream("POST", COMPLETE, json=body | {"stream": True})
            good = stack.enter_context(stream)
            for path, fields, _ in CASES:
                refusal(send(server, path, fields))
        good.read()
    assert "".join(event["choices"][0]["text"] for event in events(good)) == expected


def test_values_at_the_limits_are_served(server):
    reply = server.complete(
        [VOCAB_SIZE - 1] * (MAX_TOKENS - 1),
        max_tokens=1,
        n=limits.CHOICES,
        logprobs=limits.TOP_LOGPROBS,
        repetition_penalty=0.01,
        stop=["a" * limits.STOP_CHARACTERS] * limits.STOP_STRINGS,
        cache_salt="a" * limits.SALT_CHARACTERS,
    )
    assert reply["usage"]["completion_tokens"] == limits.CHOICES


def test_too_long_has_openais_code(server):
    error = refusal(send(server, COMPLETE, {"max_tokens": MAX_TOKENS}))
    assert error["code"] == "context_length_exceeded"
    assert "1026 tokens (2 in the prompt, 1024 for the completion)" in error["message"]


@pytest.mark.parametrize(
    ("content", "headers", "cause"),
    [
        (b'{"prompt": "Hi",}', JSON, "not valid JSON"),
        (b'{"prompt": "caf\xe9"}', JSON, "not valid JSON"),
        (b"[" * 100_000, JSON, "nested deeper"),
        (b"[1]", JSON, "JSON object"),
        (b"", JSON, "JSON object"),
        (b'{"prompt": "Hi"}', {"Content-Type": "text/plain"}, "application/json"),
    ],
    ids=lambda value: ascii(value)[:30],
)
def test_a_bad_body(server, content, headers, cause):
    assert cause in refusal(server.http.post(COMPLETE, content=content, headers=headers))["message"]


@pytest.mark.parametrize("query", ["limit=0", "limit=1001", "after=xyz", "after=" + "0" * 64])
def test_a_bad_query(server, query):
    assert refusal(server.http.get(f"/v1/cache/blocks?{query}"))["param"] == query.split("=")[0]


@pytest.mark.parametrize("salt", [b"\xff", b"a" * (limits.SALT_CHARACTERS + 1)], ids=len)
def test_a_bad_salt_header(server, salt):
    response = server.http.get("/v1/cache/blocks", headers={"X-Cache-Salt": salt})
    assert refusal(response)["param"] == "X-Cache-Salt"


def test_unknown_routes_methods_and_models(server):
    assert "POST /v1/nothing" in refusal(server.http.post("/v1/nothing"), 404)["message"]
    assert "ends in /v1" in refusal(server.http.post("/chat/completions"), 404)["message"]
    refusal(server.http.get(COMPLETE), 405)
    for response in (send(server, CHAT, {"model": "other"}), server.http.get("/v1/models/other")):
        assert refusal(response, 404)["code"] == "model_not_found"


@pytest.mark.parametrize("chunked", [False, True])
def test_a_body_over_the_limit(server, chunked):
    def post(size):
        body = b'{"prompt": "Hi"}'.ljust(size)
        return server.http.post(COMPLETE, content=iter([body]) if chunked else body, headers=JSON)

    refusal(post(limits.BODY_BYTES + 1), 413)
    assert post(limits.BODY_BYTES).status_code == 200


def test_a_full_queue_asks_for_a_retry(server):
    body = {"prompt": [[1]] * limits.SEQUENCES, "stream": True}
    with server.paused(), contextlib.ExitStack() as streams:
        for _ in range(limits.SEQUENCES_IN_FLIGHT // limits.SEQUENCES):
            stream = streams.enter_context(server.http.stream("POST", COMPLETE, json=body))
            assert stream.status_code == 200
        response = send(server, COMPLETE, {})
        assert refusal(response, 429)["type"] == "rate_limit_error"
        assert response.headers["retry-after"] == "1"
    wait_for(lambda: send(server, COMPLETE, {}).status_code == 200)
    wait_for(lambda: server.sequences() == 0)
