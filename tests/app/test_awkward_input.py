"""What breaks other servers gets its right answer, while a stream beside it finishes unchanged."""

import json
import math

import pytest

from kvlens.app import limits
from support.checkpoints import VOCAB_SIZE
from support.server import answer, events, refusal

COMPLETE, CHAT, HIDDEN = "/v1/completions", "/v1/chat/completions", "/v1/hidden_states"
EMBED, RESPOND = "/v1/embeddings", "/v1/responses"
PROMPT_ROUTES = COMPLETE, HIDDEN, "/v1/cache/lookup", "/v1/cache/pins"
STREAM = {"prompt": "Hi", "seed": 1, "max_tokens": 200, "ignore_eos": True, "cache_write": False}
JSON = {"Content-Type": "application/json"}
HELLO = [{"role": "user", "content": "Hi"}]
SCHEMA = {"type": "object", "description": "d", "properties": {"a": {"enum": ["x"]}}}
FUNCTION = {"name": "f", "description": "d", "parameters": SCHEMA, "strict": True}
CALL = {"id": "c", "type": "function", "function": {"name": "f", "arguments": '{"a": "x"}'}}
CACHE_FIELDS = {"cache_salt": "s", "prompt_cache_key": "k", "model": "org/tiny"}
# Between them, these have every field that takes a string.
BODIES = [
    (COMPLETE, {"prompt": ["a"], "stop": ["b"], "logit_bias": {"1": 1}, **CACHE_FIELDS}),
    (COMPLETE, {"prompt": "a", "structured_outputs": {"regex": "a"}}),
    (COMPLETE, {"prompt": "a", "structured_outputs": {"choice": ["a"]}}),
    (COMPLETE, {"prompt": "a", "structured_outputs": {"grammar": 'start: "a"'}}),
    (COMPLETE, {"prompt": "a", "structured_outputs": {"json": SCHEMA, "whitespace_pattern": " ?"}}),
    (
        CHAT,
        {
            "messages": [
                {"role": "user", "content": [{"type": "text", "text": "a"}]},
                {"role": "assistant", "content": "a", "tool_calls": [CALL]},
                {"role": "tool", "content": "a", "tool_call_id": "c"},
            ],
            "tools": [{"type": "function", "function": FUNCTION}],
            "tool_choice": {"type": "function", "function": {"name": "f"}},
            "chat_template_kwargs": {"opening": "a"},
            "max_tokens": 1,
        },
    ),
    (
        CHAT,
        {
            "messages": [{"role": "user", "content": "a", "name": "n"}],
            "response_format": {
                "type": "json_schema",
                "json_schema": {"name": "n", "schema": SCHEMA},
            },
            "max_tokens": 1,
        },
    ),
    (
        RESPOND,
        {
            "instructions": "a",
            "input": [{"role": "user", "content": "a"}],
            "tools": [{"type": "function", **FUNCTION}],
            "metadata": {"a": "b"},
            "max_output_tokens": 16,
        },
    ),
    (HIDDEN, {"prompt": "a", "pooling": "mean", "encoding_format": "base64", **CACHE_FIELDS}),
    (EMBED, {"input": ["a"], **CACHE_FIELDS}),
    ("/tokenize", {"prompt": "a"}),
]


@pytest.fixture(scope="module")
def expected(shared_server):
    return shared_server.post(COMPLETE, **STREAM)["choices"][0]["text"]


@pytest.fixture
def send(server, expected):
    """Sends JSON as Python writes it, with a stream under way each time."""

    def send(path, body):
        content = body if hasattr(body, "__next__") else json.dumps(body)
        with server.http.stream("POST", COMPLETE, json=STREAM | {"stream": True}) as stream:
            response = server.http.post(path, content=content, headers=JSON)
            stream.read()
        assert "".join(event["choices"][0]["text"] for event in events(stream)) == expected
        return response

    return send


def with_a_surrogate(value):
    """A copy for each string in it, keys of free-form objects included."""
    if isinstance(value, str):
        yield value + "\ud83d"
    for key in range(len(value)) if isinstance(value, list) else ():
        yield from ([*value[:key], new, *value[key + 1 :]] for new in with_a_surrogate(value[key]))
    for key in value if isinstance(value, dict) else ():
        yield from (value | {key: new} for new in with_a_surrogate(value[key]))
        if key in ("a", "1"):
            yield {key + "\ud83d": value[key]}


@pytest.mark.parametrize("token", [-1, VOCAB_SIZE])
def test_ids_outside_the_vocabulary(send, token):
    cases = [(path, {"prompt": [token]}, "prompt") for path in PROMPT_ROUTES]
    cases += [(EMBED, {"input": [token], "allow_token_ids": True}, "input")]
    cases += [("/detokenize", {"tokens": [token]}, "tokens")]
    for field, value in (("stop_token_ids", [token]), ("logit_bias", {token: 1})):
        cases += [(COMPLETE, {"prompt": "a", field: value}, field)]
        cases += [(CHAT, {"messages": HELLO, field: value}, field)]
    for path, body, param in cases:
        error = refusal(send(path, body))
        assert error["param"] == param and "outside the vocabulary" in error["message"]


@pytest.mark.parametrize("prompt", ["", [], [[]]], ids=repr)
def test_empty_prompts(send, prompt):
    for path in PROMPT_ROUTES:
        assert refusal(send(path, {"prompt": prompt}))["param"] == "prompt"
    assert refusal(send(EMBED, {"input": prompt}))["param"].startswith("input")


@pytest.mark.parametrize(
    ("field", "value"), [("n", 10**6), ("seed", 2**64), ("temperature", math.nan)]
)
def test_numbers_out_of_range(send, field, value):
    assert refusal(send(COMPLETE, {"prompt": "a", field: value}))["param"] == field
    assert refusal(send(CHAT, {"messages": HELLO, field: value}))["param"] == field


@pytest.mark.parametrize("fields", [{"temperature": 1e-40}, {"top_k": 1}], ids=str)
def test_nearly_greedy_settings_are_greedy_with_finite_logprobs(send, fields):
    body = {"prompt": "Hello", "logprobs": 5, "ignore_eos": True}
    choices = send(COMPLETE, body | fields).json()["choices"]
    assert choices == send(COMPLETE, body | {"temperature": 0}).json()["choices"]
    tops = choices[0]["logprobs"]["top_logprobs"]
    assert len(tops) == 16 and all(-30 < value <= 0 for top in tops for value in top.values())


@pytest.mark.parametrize(("path", "body"), BODIES, ids=lambda value: str(value)[:40])
def test_a_lone_surrogate_in_each_string(server, expected, path, body):
    with server.http.stream("POST", COMPLETE, json=STREAM | {"stream": True}) as stream:
        for broken in with_a_surrogate(body):
            status, reply = answer(server.begin(path, broken))
            assert status == 400 and reply["error"]["param"], ascii(broken)
        stream.read()
    assert "".join(event["choices"][0]["text"] for event in events(stream)) == expected
    server.post(path, **body)


@pytest.mark.parametrize(
    "schema",
    [
        {"type": "nonsense"},
        {"type": "object", "properties": 5},
        {"$ref": "#"},
        {"$ref": "#/$defs/a", "$defs": {"a": {"$ref": "#/$defs/b"}, "b": {"$ref": "#/$defs/a"}}},
        {"$ref": "#/nowhere"},
    ],
    ids=str,
)
def test_a_schema_that_is_malformed_or_only_refers_to_itself(send, schema):
    form = {"type": "json_schema", "json_schema": {"name": "n", "schema": schema}}
    error = refusal(send(CHAT, {"messages": HELLO, "response_format": form, "stream": True}))
    assert error["param"].startswith("response_format")


def test_a_body_of_100_megabytes_with_no_length(send):
    parts = (b" " * 10**6 for _ in range(100))
    assert str(limits.BODY_BYTES) in refusal(send(COMPLETE, parts), 413)["message"]


def test_nesting_is_limited_but_brackets_in_text_are_not(send):
    def nested(levels):
        return {"prompt": '\\"[{' * 101 + "\\", "ignored": json.loads("[" * levels + "]" * levels)}

    assert send(COMPLETE, nested(limits.NESTING - 1)).status_code == 200
    assert "nested deeper" in refusal(send(COMPLETE, nested(limits.NESTING)))["message"]


def test_a_grammar_that_is_too_wide_only_midway(send, server):
    wide = {"anyOf": [{"type": "object", "required": [f"k{at}"]} for at in range(2100)]}
    items = [{"type": "boolean"}, wide]
    schema = {"type": "array", "prefixItems": items, "minItems": 2}
    outputs = {"json": schema, "disable_any_whitespace": True}
    error = refusal(send(COMPLETE, {"prompt": "a", "structured_outputs": outputs}))
    assert "cannot be enforced" in error["message"] and error["param"] is None
