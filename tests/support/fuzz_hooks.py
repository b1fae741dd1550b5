"""Steers Schemathesis past the first checks of a body, which would refuse nearly all it makes."""

import random

import schemathesis

SOURCES = "prompt", "messages", "input"
OPTIONS = 6  # fields kept beside them


@schemathesis.hook
def map_body(context, body):
    if not isinstance(body, dict):
        return body
    body = {name: value for name, value in thinned(body).items() if name != "model"}
    if isinstance(body.get("messages"), list):
        body["messages"] = [fitted(message) for message in body["messages"]]
    path = context.operation.path
    source = "input" if path in ("/v1/embeddings", "/v1/responses") else "prompt"
    if path == "/v1/chat/completions":
        body.pop("prompt", None)
    elif body.get(source) is not None:
        body.pop("messages", None)
    elif body.get("messages") is None:
        body[source] = "Hi"
    return body


def thinned(body):
    """Among 40 random fields, two nearly always clash. The draw is repeatable."""
    names = random.Random(repr(sorted(body))).sample(sorted(body), min(len(body), OPTIONS))
    return {name: body[name] for name in body if name in names or name in SOURCES}


def fitted(message):
    """The document cannot say which fields go with which role."""
    if not isinstance(message, dict) or message.get("role") == "assistant":
        return message
    kept = {name: message[name] for name in ("role", "content", "name") if message.get(name)}
    return {"content": "Hi", "tool_call_id": "1"} | kept
