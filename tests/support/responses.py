"""Checks of /v1/responses against the openai client's types, which come from OpenAI's schemas."""

import json
from itertools import groupby

from openai.types.responses import Response, ResponseStreamEvent
from pydantic import TypeAdapter

EVENT = TypeAdapter(ResponseStreamEvent)
# The names of each kind of item's events, between its `added` and its `done`.
IN_A_PART = ["content_part.added", "{}.delta", "{}.done", "content_part.done"]
STEPS = {
    "message": [step.format("output_text") for step in IN_A_PART],
    "reasoning": [step.format("reasoning_text") for step in IN_A_PART],
    "function_call": ["function_call_arguments.delta", "function_call_arguments.done"],
}


def valid(response):
    Response.model_validate(response, strict=True)
    return response


def text_of(item):
    return item["arguments"] if item["type"] == "function_call" else item["content"][0]["text"]


def named_events(text):
    *frames, rest = text.split("\n\n")
    assert rest == ""
    events = []
    for frame in (frame for frame in frames if frame != ":"):
        name, data = frame.split("\n")
        events.append(json.loads(data.removeprefix("data: ")))
        assert name == f"event: {events[-1]['type']}"
    return events


def final_response(events):
    """Of a stream, which must have each event in its place, and add up to that response."""
    for number, event in enumerate(events):
        assert EVENT.validate_python(event, strict=True).sequence_number == number
    created, started, *middle, last = (event for event in events if event["type"] != "error")
    response = last["response"]
    assert (created["type"], started["type"]) == ("response.created", "response.in_progress")
    assert (created["response"]["id"], created["response"]["output"]) == (response["id"], [])
    assert last["type"] == f"response.{response['status']}"
    groups = groupby(middle, lambda event: event["output_index"])
    for at, (item, (index, group)) in enumerate(zip(response["output"], groups, strict=True)):
        added, *steps, done = group
        assert (index, added["item"]["status"], done["item"]) == (at, "in_progress", item)
        assert not (added["item"].get("content") or added["item"].get("arguments"))
        assert {step["item_id"] for step in steps} == {added["item"]["id"]} == {item["id"]}
        names = [name for name, _ in groupby(s["type"].removeprefix("response.") for s in steps)]
        assert names == [n for n in STEPS[item["type"]] if text_of(item) or "delta" not in n]
        assert "".join(step.get("delta", "") for step in steps) == text_of(item)
    return response
