"""Responses against OpenAI's published schemas, where a copy lies beside the checkout.

That copy lacks /v1/responses, which test_responses.py checks against the openai client's types.
"""

import json
from functools import cache
from pathlib import Path

import jsonschema
import pytest

from support.server import events

SCHEMAS = Path(__file__).resolve().parents[3] / "shared/openai/schemas.json"
CHAT = {"messages": [{"role": "user", "content": "Hi"}], "max_tokens": 5, "n": 2}
SCORED = {"logprobs": True, "top_logprobs": 2}
SCHEMA = {"type": "object", "properties": {}, "additionalProperties": False}
FORMAT = {"type": "json_schema", "json_schema": {"name": "nothing", "schema": SCHEMA}}
TOOL = {"type": "function", "function": {"name": "f", "parameters": SCHEMA, "strict": True}}
CALL = {"tools": [TOOL], "tool_choice": "required", "parallel_tool_calls": False, "max_tokens": 200}
STREAM = {"stream": True, "stream_options": {"include_usage": True}}

pytestmark = pytest.mark.skipif(not SCHEMAS.exists(), reason=f"{SCHEMAS} is missing")


@cache
def document():
    def with_nulls(schema):
        """OpenAPI's `nullable` is not JSON Schema."""
        return {"anyOf": [schema, {"type": "null"}]} if schema.get("nullable") is True else schema

    return json.loads(SCHEMAS.read_bytes(), object_hook=with_nulls)


def validate(value, name):
    schema = document() | {"$ref": f"#/components/schemas/{name}"}
    jsonschema.Draft202012Validator(schema).validate(value)


def test_models(server):
    validate(server.get("/v1/models"), "ListModelsResponse")
    validate(server.get("/v1/models/org/tiny"), "Model")


@pytest.mark.parametrize("extra", [{}, {"logprobs": 2}, {"echo": True, "max_tokens": 0}])
def test_completions(server, extra):
    validate(server.complete(["a", "b"], **extra), "CreateCompletionResponse")


@pytest.mark.parametrize("extra", [{}, SCORED, {"response_format": FORMAT}, CALL, CALL | SCORED])
def test_chat(server, extra):
    path = "/v1/chat/completions"
    validate(server.post(path, **CHAT | extra), "CreateChatCompletionResponse")
    for chunk in events(server.http.post(path, json=CHAT | STREAM | extra)):
        validate(chunk, "CreateChatCompletionStreamResponse")


def test_completion_chunks(server):
    body = {"prompt": ["a", "b"], "logprobs": 2, "ignore_eos": True} | STREAM
    for chunk in events(server.http.post("/v1/completions", json=body)):
        # OpenAI sends these two as null until the end, though its schema does not allow it.
        for choice in chunk["choices"]:
            choice["finish_reason"] = choice["finish_reason"] or "length"
        if chunk["usage"] is None:
            del chunk["usage"]
        validate(chunk, "CreateCompletionResponse")


def test_embeddings(server):
    validate(server.post("/v1/embeddings", input=["a", "b"]), "CreateEmbeddingResponse")


@pytest.mark.parametrize(
    "path", ["completions", "chat/completions", "responses", "embeddings", "x"]
)
def test_errors(server, path):
    validate(server.http.post(f"/v1/{path}", json={}).json(), "ErrorResponse")
