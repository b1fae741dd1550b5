"""What a tiny model cannot be made to do on demand: reason, call twice, and fail midway."""

import asyncio
from types import SimpleNamespace

import httpx
import openai
import pytest

from kvlens.app.answers import EventStream
from kvlens.app.errors import ApiError
from kvlens.app.responses_api.reply import Reply
from kvlens.app.responses_api.schemas import ResponsesBody
from kvlens.app.responses_api.to_chat import chat_body
from support.families import family, tool
from support.responses import final_response, named_events, text_of

ENGINE = SimpleNamespace(info=SimpleNamespace(fingerprint="fp_0"))
CALL = SimpleNamespace(id="resp_0", service=SimpleNamespace(name="m", engine=ENGINE))
USAGE = {
    "prompt_tokens": 5,
    "completion_tokens": 9,
    "total_tokens": 14,
    "prompt_tokens_details": {"cached_tokens": 2},
    "completion_tokens_details": {"reasoning_tokens": 3},
}


def chunk(finish_reason=None, **delta):
    return {"choices": [{"delta": delta, "logprobs": None, "finish_reason": finish_reason}]}


def call(index, arguments, name=None):
    if name is None:
        return {"index": index, "function": {"arguments": arguments}}
    return {
        "index": index,
        "id": f"call_{index}",
        "function": {"name": name, "arguments": arguments},
    }


def stream(*chunks):
    """The response to a chat that gives these chunks, or raises these errors."""

    async def source():
        for item in chunks:
            if isinstance(item, ApiError):
                raise item
            yield [item]

    body = ResponsesBody.model_validate({"input": "Hi", "stream": True})
    return EventStream(Reply(CALL, body, chat_body(body)).events(source()), named=True)


def text_of_stream(*chunks):
    async def fetch():
        async with httpx.AsyncClient(transport=httpx.ASGITransport(stream(*chunks))) as client:
            return (await client.get("http://localhost")).text

    return asyncio.run(fetch())


def test_reasoning_text_and_calls_are_items_and_go_back_as_one_message():
    text = text_of_stream(
        chunk(role="assistant", content=""),
        chunk(reasoning="Hm"),
        chunk(reasoning="m.", content="I will.", tool_calls=[call(0, "", "paint")]),
        chunk(tool_calls=[call(0, '{"a"')]),
        chunk("tool_calls", tool_calls=[call(0, ": 1}"), call(1, "{}", "mix")]),
        {"choices": [], "usage": USAGE},
    )
    response = final_response(named_events(text))
    assert [text_of(item) for item in response["output"]] == ["Hmm.", "I will.", '{"a": 1}', "{}"]
    assert response["usage"]["output_tokens_details"] == {"reasoning_tokens": 3}
    assert response["usage"]["input_tokens_details"] == {
        "cached_tokens": 2,
        "cache_write_tokens": 3,
    }
    (message,) = chat_body(ResponsesBody.model_validate({"input": response["output"]})).messages
    assert (message.thought, message.text) == ("Hmm.", "I will.")
    calls = [(made.id, made.function.name, made.function.arguments) for made in message.tool_calls]
    assert calls == [("call_0", "paint", '{"a": 1}'), ("call_1", "mix", "{}")]


@pytest.mark.parametrize("step", [1, 2, 5, 11, 1000])
def test_a_models_reply_however_its_tokens_are_batched(step):
    asked = family("qwen").ask(tools=[tool("mix", {"a": {"type": "integer"}})])
    made = '<tool_call>\n{"name": "mix", "arguments": {"a": 1}}\n</tool_call>'
    deltas = asked.deltas(f"<think>\nHm.\n</think>\n\nSo.\n{made}\n{made}Done.", step)
    text = text_of_stream(*(chunk(**delta) for delta in deltas), chunk("tool_calls"))
    output = final_response(named_events(text))["output"]
    (message,) = chat_body(ResponsesBody.model_validate({"input": output})).messages
    assert (message.thought, "".join(message.text.split())) == ("Hm.", "So.Done.")
    assert [made.function.arguments for made in message.tool_calls] == ['{"a": 1}'] * 2


def test_cut_short_while_reasoning():
    response = final_response(named_events(text_of_stream(chunk("length", reasoning="Hm"))))
    assert [(i["type"], i["status"]) for i in response["output"]] == [("reasoning", "incomplete")]


def test_a_failure_ends_the_stream_and_the_client_raises():
    text = text_of_stream(chunk(content="Par"), ApiError("It broke.", status=503))
    events = named_events(text)
    assert [event["type"] for event in events[-2:]] == ["error", "response.failed"]
    response = final_response(events)
    assert response["error"] == {"code": "server_error", "message": "It broke."}
    assert [(text_of(i), i["status"]) for i in response["output"]] == [("Par", "incomplete")]

    replay = httpx.MockTransport(lambda request: httpx.Response(200, text=text))
    client = openai.OpenAI(
        api_key="-", base_url="http://localhost", http_client=httpx.Client(transport=replay)
    )
    with pytest.raises(openai.APIError, match="It broke"):
        list(client.responses.create(model="m", input="Hi", stream=True))
